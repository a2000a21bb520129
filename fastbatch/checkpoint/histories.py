"""The lists to which fastai adds a number in every step, kept as tensors so that saving them stays cheap."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbatch.checkpoint.encoding import bare
from fastbatch.checkpoint.files import plain


class Histories:
    """Converts only what has been appended to each list since the last time."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[list[Any], Any, Tensor]] = {}  # the list, the last member seen, and the tensor

    def packed(self, values: Any) -> Any:
        """A list of numbers or of scalar tensors as one tensor; any other as a plain list."""
        _, last, known = self._known.get(id(values), (None, None, torch.empty(0)))
        if not 0 < len(known) <= len(values) or values[len(known) - 1] is not last:
            known = torch.empty(0)
        new = list(values[len(known) :])
        if not new:
            return known
        kinds = set(map(type, new))
        if all(issubclass(kind, Tensor) for kind in kinds) and not new[0].ndim:
            tail = bare(torch.stack(new)).cpu()
        elif all(issubclass(kind, int | float | np.number | Tensor) for kind in kinds):
            tail = torch.from_numpy(np.fromiter(map(float, new), np.float64, len(new)))
        else:
            return plain(values)
        known = torch.cat([known, tail]) if len(known) else tail
        self._known[id(values)] = values, values[-1], known
        return known


def unpacked(values: Any) -> list[Any]:
    """The list of numbers again. Format 1 has the list itself."""
    return values.tolist() if isinstance(values, Tensor) else list(values)
