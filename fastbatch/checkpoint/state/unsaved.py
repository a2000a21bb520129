"""Warning the user of state that a checkpoint cannot hold."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from fastbatch.checkpoint.state import encoding
from fastbatch.checkpoint.state.encoding import Encoder, Node
from fastbatch.checkpoint.state.outer_variables import outer_variables
from fastbatch.checkpoint.state.owners import Kind, Owner


class UnsavedState:
    """Names each thing that cannot be saved once in a fit, and watches outer variables for changes."""

    def __init__(self, owners: Mapping[str, Owner], known: Encoder) -> None:
        self._named: set[str] = set()
        self._lengths: dict[str, int] = {}  # of the collections that layers keep outside themselves
        self._first_values = self._read_variables(owners, known)

    def changed_variables(self, owners: Mapping[str, Owner], known: Encoder) -> list[str]:
        """Return the outer variables of callbacks, layers and the loss that have changed since they were first seen."""
        now = self._read_variables(owners, known).items()
        return [at for at, node in now if not encoding.equal(node, self._first_values.setdefault(at, node))]

    def has_variable(self, name: str) -> bool:
        """Whether the user has been warned that an outer variable of this name changes."""
        return any(at.startswith(f"the variable `{name}` ") for at in self._named)

    def warn(self, reasons: Mapping[str, str]) -> None:
        """Warn of those paths among `reasons` that have not been named before."""
        new = {at: why for at, why in reasons.items() if at.partition("[")[0] not in self._named}
        self._named.update(at.partition("[")[0] for at in new)
        if new:
            names = ", ".join(f"{at} ({why})" for at, why in list(new.items())[:8])
            warnings.warn(
                f"ResumeCallback cannot save {names}. A resumed run starts these afresh, and may end differently. Keep "
                "state in attributes that are tensors, modules, numbers or collections of them, or give the callback "
                "`state_dict` and `load_state_dict` to say what matters; an empty dict will do.",
                stacklevel=2,
            )

    def _read_variables(self, owners: Mapping[str, Owner], known: Encoder) -> dict[str, Node]:
        encoder, found = Encoder(known.objects), dict[str, Node]()
        for path, owner in owners.items():
            is_layer = owner.kind is Kind.LAYER
            if not (is_layer or owner.kind is Kind.CALLBACK or path.startswith("loss_func")):
                continue
            for name, value in outer_variables(owner.obj).items():
                at = f"the variable `{name}` of {type(owner.obj).__name__ if is_layer else path}"
                sized = is_layer and isinstance(value, list | dict | set)
                if at in found or (sized and self._lengths.setdefault(at, len(value)) != len(value)):
                    continue  # one that grows is a log or a cache; if the output depends on it, the probe tells
                if at not in self._named and id(value) not in known.paths:
                    found[at] = _comparable(encoder, value, at)
        return found


def _comparable(encoder: Encoder, value: Any, path: str) -> Node:
    """Return a node that changes when `value` does, or at least when a large one grows or is replaced."""
    try:
        return encoder.encode(value, path, encoding.WIDE if isinstance(value, nn.Module) else encoding.NARROW).node
    except (encoding.TooLargeError, *encoding.UNREADABLE):
        return "large", len(value) if isinstance(value, list | dict) else id(value)
