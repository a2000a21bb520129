"""Saving and restoring what a fit has changed in the attributes of callbacks, layers, losses and data."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from fastbatch.checkpoint.inspection import class_name_of, has_state_dict, loss_names, named_callbacks
from fastbatch.checkpoint.state import encoding, owners
from fastbatch.checkpoint.state.decoding import ABSENT, Decoder, NotRebuiltError
from fastbatch.checkpoint.state.encoding import Encoded, Encoder, Node, digests_in, equal, named_in
from fastbatch.checkpoint.state.owners import Kind, Owner
from fastbatch.data.sources import Source
from fastbatch.utils.log import logger

#: An attribute: the path of its owner, and its name.
Key = tuple[str, str]
#: Some attributes as plain data. `Tracker._state` lists the entries, and `Tracker.capture` those that it adds.
State = dict[str, Any]

_MAX_UNCHANGED_BYTES = 2**28  # that are stored for callbacks though they have not changed, such as a teacher's weights
_SMALL_BYTES = 2**16  # an attribute up to this size is copied in case it changes later
_TOO_LARGE = ("constant", "large")


@dataclass
class _Scan:
    """The attributes of some owners at one moment."""

    encoder: Encoder
    owners: dict[str, Owner]
    values: dict[Key, Encoded]

    @property
    def nodes(self) -> dict[Key, Node]:
        return {key: value.node for key, value in self.values.items()}

    def differing(self, earlier: Mapping[Key, Node]) -> set[Key]:
        """Return the attributes that have changed, come or gone, except those of an owner that has gone."""
        now = self.nodes
        keys = {(path, name) for path, name in {**earlier, **now} if path in self.owners}
        return {key for key in keys if not equal(now.get(key, ABSENT), earlier.get(key, ABSENT))}

    def small(self) -> list[Key]:
        return [key for key, value in self.values.items() if value.size <= _SMALL_BYTES]


class Tracker:
    """Finds which attributes one fit changes on one rank, by comparing scans of them.

    It must be made before `before_fit`. The `note_*` methods tell it how far the fit has come.
    """

    def __init__(self, learn: Any, sources: Callable[[], list[Source]]) -> None:
        self.learn, self.sources = learn, sources
        self.changed: set[Key] = set()  # at any time in this fit, also before it was resumed
        self.set_by_before_epoch: set[Key] = set()  # of the attributes of callbacks
        self.initial_digests: set[str] = set()  # of the tensors that were there when training began
        self._initial_tensors: dict[str, Any] = {}  # weak references to them, by path
        self._initial_constants: set[tuple[str, Node]] | None = None
        self._copies: dict[str, Tensor] = {}  # the tensors of the last capture, by digest
        self._named: set[str] = set()  # what the user has been told cannot be saved
        scan = self._scan()
        self._start, self._start_values = scan.nodes, self._state(scan, scan.small())
        self._start_callbacks, self._start_structure = set(named_callbacks(learn)), _structure(learn)
        self._pass_start = self._state(scan, [])

    # Watching

    def _scan(self, wanted: Callable[[Owner], bool] = lambda _: True, read_tensors: bool = True) -> _Scan:
        found = owners.of_learner(self.learn, self.sources(), self.changed)
        encoder = Encoder(owners.known_objects(self.learn, found), read_tensors)
        scan = _Scan(encoder, {path: owner for path, owner in found.items() if wanted(owner)}, {})
        for path, owner in scan.owners.items():
            for name, value in owner.attributes().items():
                scan.values[path, name] = _encode(encoder, (path, name), value, owner)
        return scan

    def note_before_fit_done(self) -> None:
        """Note what `before_fit` has set, and the tensors that training starts from."""
        scan = self._scan()
        self.changed |= scan.differing(self._start)
        self.initial_digests.update(digest for value in scan.values.values() for digest in value.tensors)
        held = scan.encoder.objects.items()
        self._initial_tensors = {at: weakref.ref(x) for at, x in held if issubclass(type(x), Tensor | np.ndarray)}

    @contextmanager
    def noting_before_epoch(self) -> Iterator[None]:
        """Note which attributes of callbacks the block sets. A rerun sets those again, and needs the others for it."""
        before = self._scan(_is_callback, read_tensors=False).nodes
        yield
        self.set_by_before_epoch |= self._scan(_is_callback, read_tensors=False).differing(before)
        self.changed |= self.set_by_before_epoch

    def note_pass_start(self) -> None:
        """Note the data before a training pass is planned. Resuming plans the pass again from this state."""
        if self._initial_constants is None:  # the hooks and functions that a rerun will have too
            values = self._scan(read_tensors=False).values.values()
            self._initial_constants = {pair for x in values for pair in x.constants.items()}
        scan = self._scan(lambda owner: owner.is_data)
        self.changed |= scan.differing(self._start) | set(filter(owners.is_in_state_dict, scan.values))
        self._pass_start = self._state(scan, {*scan.small(), *(self.changed & scan.values.keys())})

    def changed_by_now(self) -> set[Key]:
        """Return the attributes that may differ from the start. It reads no tensor, since a device may have failed."""
        return self._scan(read_tensors=False).differing(self._start)

    def unreadable(self) -> set[tuple[int, str]]:
        """Return the attributes that hold more than plain data, each as the id of its owner and its name."""
        scan = self._scan(lambda owner: not owner.is_data, read_tensors=False)
        return {(id(scan.owners[path].obj), name) for (path, name), value in scan.values.items() if value.opaque}

    # Saving

    def _state(self, scan: _Scan, keys: Iterable[Key], without_tensors: Iterable[Key] = ()) -> State:
        wanted, held = set(keys), scan.encoder.objects
        stored = wanted - set(without_tensors)
        tensors = {d: t for key, value in scan.values.items() if key in stored for d, t in value.tensors.items()}
        copies = {d: self._copies[d] if d in self._copies else t.to("cpu", copy=True) for d, t in tensors.items()}
        return {
            "values": {key: value.node for key, value in scan.values.items() if key in wanted},
            "classes": {path: class_name_of(scan.owners[path].obj) for path, _ in wanted if path in scan.owners},
            "removed": [key for key in wanted if key not in scan.values],
            "replaced": [at for at, old in self._initial_tensors.items() if at in held and old() is not held[at]],
            "tensors": copies,  # by digest
        }

    def start_values(self, keys: set[Key]) -> State:
        """Return a state that takes the small ones among these attributes back to the start of the fit."""
        return {**_subset(self._start_values, keys), "removed": [key for key in keys if key not in self._start]}

    def present_values(self, keys: set[Key]) -> State:
        """Return a state that takes these attributes back to what they are now."""
        return self._state(self._scan(), keys)

    def capture(self, mid_pass: bool, warn: bool) -> State:
        """Return all that has changed, and all tensors of the user's callbacks, which a rerun may draw differently."""
        scan, callbacks = self._scan(), named_callbacks(self.learn)
        self.changed |= scan.differing(self._start) | set(filter(owners.is_in_state_dict, scan.values))
        keys = {(path, name) for path, name in self.changed if path in scan.owners}
        room, only_checked = _MAX_UNCHANGED_BYTES, []
        for key, value in scan.values.items():
            if _is_callback(scan.owners[key[0]]) and value.tensors and key not in keys:
                keys.add(key)
                if value.size > room:
                    only_checked.append(key)
                else:
                    room -= value.size
        read_again = {key for key in keys if mid_pass and scan.owners[key[0]].kind is Kind.STREAM}
        state, unsaved = self._state(scan, keys - read_again, only_checked), self._unsaved(scan, keys)
        state.update(
            changed=[key for key in keys if key in self.changed],
            set_by_before_epoch=list(self.set_by_before_epoch),
            only_checked=only_checked,  # of these, only the digests are stored
            state_dicts={},  # of callbacks
            taken_off=sorted(self._start_callbacks - callbacks.keys()),
            added=sorted(name for name in callbacks.keys() - self._start_callbacks if name in scan.owners),
            pass_start=None,
            made_by_before_fit=[] if mid_pass else self._needing_before_fit(scan, keys),
        )
        for name, cb in callbacks.items():
            if has_state_dict(cb):
                found = Encoder({}).encode(cb.state_dict(), f"{name}.state_dict()")
                state["state_dicts"][name] = found.node
                state["tensors"].update({digest: t.to("cpu", copy=True) for digest, t in found.tensors.items()})
                unsaved |= {at: node[1] for at, node in found.constants.items()} | found.opaque
        if mid_pass:
            start = _subset(self._pass_start, keys)
            state["tensors"].update(start.pop("tensors"))
            new = keys - self._start.keys() - start["values"].keys()
            state["pass_start"] = {**start, "removed": [key for key in new if owners.is_data_path(key[0])]}
        if warn:
            self._warn(unsaved)
        self._copies = dict(state["tensors"])
        return state

    def _needing_before_fit(self, scan: _Scan, saved: set[Key]) -> list[str]:
        """Return the callbacks that have set up what no checkpoint holds: a hook, a function, an optimizer's part."""
        with_files = {path for (path, _), value in scan.values.items() if value.opaque}  # they might overwrite a log
        candidates = [path for path, owner in scan.owners.items() if _is_callback(owner) and path not in with_files]
        if _structure(self.learn) != self._start_structure:  # and nothing tells which of them has changed it
            return candidates
        made = {key: x for key, x in scan.values.items() if key[0] in candidates and key in saved & self.changed}
        return sorted({path for (path, _), x in made.items() if x.constants or _names_own_parameter(x.node)})

    def _unsaved(self, scan: _Scan, saved: set[Key]) -> dict[str, str]:
        """Return, by path, the class of each thing in a callback, a `state_dict` or the learner that is not saved."""
        found: dict[str, str] = {}
        for key, value in scan.values.items():
            owner = scan.owners[key[0]]
            is_whole = owner.kind is Kind.CALLBACK or key[1] == owners.RESULTS.get(type(owner.obj))
            if is_whole or owners.is_in_state_dict(key) or (owner.kind is Kind.LEARNER and key in saved):
                found.update(value.opaque)
                if key in saved and self._initial_constants is not None:
                    made_later = sorted(value.constants.items() - self._initial_constants)
                    found.update({at: node[1] for at, node in made_later[:1]})
        return found

    def _warn(self, unsaved: Mapping[str, str]) -> None:
        new = {at: why for at, why in unsaved.items() if at.partition("[")[0] not in self._named}
        self._named.update(at.partition("[")[0] for at in new)
        if new:
            names = ", ".join(f"{at} ({why})" for at, why in list(new.items())[:8])
            warnings.warn(
                f"ResumeCallback cannot save {names}. A resumed run starts these afresh, and may end differently. Keep "
                "state in attributes that are tensors, modules, numbers or collections of them, or give the callback "
                "`state_dict` and `load_state_dict` to say what matters; an empty dict will do.",
                stacklevel=2,
            )

    # Restoring

    def restore(self, state: State, only: Callable[[Key], bool] = lambda _: True) -> list[str]:
        """Put `state` into the attributes that `only` accepts, and return those that could not be put back."""
        scan, lost = self._scan(), []
        # A callback may have swapped a loss or a transform for one of another class, and may do so again.
        alike = {at: o for at, o in scan.owners.items() if state["classes"].get(at) in (None, class_name_of(o.obj))}
        device = next(self.learn.model.parameters()).device
        decoder = Decoder(scan.encoder, state["tensors"], device, set(state["replaced"]))
        values: dict[str, dict[str, Any]] = {path: {} for path in alike}
        for key, node in state["values"].items():
            path, name = key
            if path not in alike or not only(key) or (key in scan.values and equal(scan.values[key].node, node)):
                continue
            present = ABSENT if owners.is_in_state_dict(key) else alike[path].attributes().get(name, ABSENT)
            try:
                values[path][name] = decoder.decode(node, f"{path}.{name}", present)
            except NotRebuiltError as error:
                logger.debug("%s.%s is not restored, since this process cannot rebuild %s.", path, name, error)
                if key in state.get("only_checked", ()):
                    raise ValueError(
                        f"{path}.{name} holds other values than in the run that wrote the checkpoint. Build it as "
                        "that run did, or give another run another path."
                    ) from None
                if alike[path].kind in (Kind.CALLBACK, Kind.LEARNER) and node[0] not in ("constant", "opaque"):
                    lost.append(f"{path}.{name}")
        for path, name in state["removed"]:
            if (path, name) in scan.values and path in alike and only((path, name)):
                values[path][name] = ABSENT
        for path, owner in alike.items():
            owner.update(values[path])
        return lost

    def undo_all_but(self, state: State) -> None:
        """Undo what the fit has changed in layers, loss and data, unless `state` has it too."""
        scan = self._scan(lambda owner: owner.kind in (Kind.LAYER, Kind.LOSS, Kind.DATA))
        self.restore(_subset(self._start_values, scan.differing(self._start) - {*state["values"], *state["removed"]}))

    def load_state_dicts(self, state: State) -> None:
        """Call `load_state_dict` on the callbacks that have one, with what their `state_dict` gave."""
        device = next(self.learn.model.parameters()).device
        for name, cb in named_callbacks(self.learn).items():
            if name in state["state_dicts"] and has_state_dict(cb):
                decoder, node = Decoder(Encoder({}), state["tensors"], device), state["state_dicts"][name]
                cb.load_state_dict(decoder.decode_parts(node, f"{name}.state_dict()", cb.state_dict))


def _is_callback(owner: Owner) -> bool:
    return owner.kind is Kind.CALLBACK


def _encode(encoder: Encoder, key: Key, value: Any, owner: Owner) -> Encoded:
    path = ".".join(key)
    holds_items = owner.is_data and not owners.is_in_state_dict(key)  # as a sampler or a stream may
    try:
        return encoder.encode(value, path, encoding.NARROW if holds_items else encoding.WIDE)
    except encoding.TooLargeError:
        return Encoded(_TOO_LARGE, opaque={path: "too large"})
    except encoding.UNREADABLE as error:
        logger.debug("%s cannot be read for checkpoints.", path, exc_info=True)
        return Encoded(("opaque", type(value).__name__), opaque={path: f"{type(error).__name__}: {error}"})


def _names_own_parameter(node: Node) -> bool:
    """Whether `node` refers to a parameter that a callback has added to the optimizer."""
    return any(path.startswith("parameter <optimizer>") for path in named_in(node, "same", "id", "view"))


def _structure(learn: Any) -> list[Any]:
    """Return what the loss is, the identity of each layer, and the number of hooks on it."""
    layers = [(id(layer), sum(map(len, encoding.hooks_of(layer)))) for layer in learn.model.modules()]
    return [loss_names(learn), *layers]


def _subset(state: State, keys: set[Key]) -> State:
    values = {key: node for key, node in state["values"].items() if key in keys}
    needed = digests_in(values)
    return {**state, "values": values, "tensors": {d: t for d, t in state["tensors"].items() if d in needed}}
