"""A language model's documents as one flat array, from which a batch is a single look-up."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fastai.data.core import Datasets, TfmdLists
from fastai.text.data import LMTensorText, Numericalize
from numpy.typing import NDArray
from torch import Tensor

from fastbatch import compat
from fastbatch.data.columns import column_reader
from fastbatch.data.sources import stock
from fastbatch.utils import rng
from fastbatch.utils.log import logger

_MOST_AT_ONCE = 4096  # documents
Indices = NDArray[np.int64]


class Tokens:
    """Holds the documents of an `LMDataLoader` in their own order. It reads them as the pass goes on."""

    def __init__(self, dl: Any) -> None:
        self._documents, self._tfms = dl.items.coll, stock.transforms(dl.after_item)
        self.lengths: Indices = np.array(list(dl.lens.coll), np.int64)
        self.starts: Indices = np.cumsum(self.lengths) - self.lengths
        self._flat = np.zeros(self.lengths.sum(), np.int32)
        self._read = np.zeros(len(self.lengths), bool)
        self._kind: tuple[type, torch.dtype] | None = None
        self.usable = True  # until a document turns out to be random, or not a plain row of tokens
        self._words = _numericalized(self._documents)

    def batch(self, documents: Indices, offsets: Indices) -> tuple[Tensor, Tensor] | None:
        """Return the inputs and targets at `offsets` within `documents`, or None if the array is not `usable`."""
        if not (read := self._read[documents]).all():
            # Each call has a fixed cost, so it also reads as many others as have been read so far.
            others = np.flatnonzero(~self._read)[: np.count_nonzero(self._read)]
            self._load(np.union1d(documents[~read], others[:_MOST_AT_ONCE]).tolist())
        if not self.usable or self._kind is None:
            return None
        kind, dtype = self._kind
        tokens = self._flat[self.starts[documents] + offsets]
        x, y = (torch.from_numpy(part.copy()).to(dtype) for part in (tokens[:, :-1], tokens[:, 1:]))
        return compat.retyped(x, LMTensorText), compat.retyped(y, kind)

    def _load(self, indices: list[int]) -> None:
        read = self._document if self._words is None else self._words[0]
        with rng.as_in_a_worker():
            documents, drew = rng.call_seeded(0, lambda: list(map(read, indices)))
            if self._kind is None and not drew and isinstance(first := self._document(indices[0]), Tensor):
                self._kind = type(first), first.dtype
                # Reading the first ones twice shows up a transform with a generator of its own.
                repeats = all(map(_equal, map(read, indices), documents))
                self.usable = repeats and stock.pass_unchanged(self._tfms, first, LMTensorText(first))
        self.usable = self.usable and not drew and all(map(self._keep, indices, documents))
        if not self.usable:
            logger.debug("Building batches item by item from now on: a document is random, or not a plain tensor")

    def _document(self, index: int) -> Any:
        item = self._documents[index]
        return item[0] if isinstance(item, tuple) else item

    def _keep(self, index: int, document: Any) -> bool:
        """Copy a document into the array, and return whether the array can give it back exactly."""
        start, length = self.starts.item(index), self.lengths.item(index)
        if self._words is not None and len(document) == length:  # in a tenth of the time that `Numericalize` takes
            struct.pack_into(f"{length}i", self._flat.data, 4 * start, *map(self._words[1].__getitem__, document))
            self._read[index] = True
            return True
        if not isinstance(document, Tensor) or vars(document):
            return False
        plain = compat.retyped(document, Tensor)
        if (type(document), plain.dtype) != self._kind or not plain.is_cpu or plain.shape != (length,):
            return False
        kept = self._flat[start : start + length]
        kept[:] = plain.numpy()
        self._read[index] = np.array_equal(kept, plain.numpy())  # 32 bits hold any vocabulary, but not any number
        return bool(self._read[index])


def _equal(a: Any, b: Any) -> bool:
    return np.array_equal(a, b) if isinstance(a, Tensor) else list(a) == list(b)


def _numericalized(documents: Any) -> tuple[Callable[[int], Any], dict[str, int]] | None:
    """Return a reader of a document's words, and their ids, if fastai's own `Numericalize` is all that follows."""
    column = documents.tls[0] if type(documents) is Datasets else documents
    last: Any = next(reversed(stock.transforms(column.tfms)), None) if type(column) is TfmdLists else None
    is_stock = type(last) is Numericalize and last.split_idx is None and len(last.encodes.methods) == 1
    return (column_reader(column, count=-1), last.o2i) if is_stock else None
