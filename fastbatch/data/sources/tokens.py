"""A language model's documents as one flat array, from which a batch is a single look-up."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from fastai.text.data import LMTensorText
from numpy.typing import NDArray
from torch import Tensor

from fastbatch import compat
from fastbatch.data.changes import Scan, opened_files
from fastbatch.data.sources import stock
from fastbatch.utils import rng
from fastbatch.utils.log import logger

Indices = NDArray[np.int64]


class Tokens:
    """Holds the documents of an `LMDataLoader` in their own order. Each is read when a batch first needs it."""

    def __init__(self, dl: Any, scan: Scan) -> None:
        self._scan = scan  # of the data that they come from
        self._files: opened_files.Files = {}  # those that the user's own code has read for them
        self._documents, self._tfms = dl.items.coll, stock.transforms(dl.after_item)
        self.lengths: Indices = np.array(list(dl.lens.coll), np.int64)
        self.starts: Indices = np.cumsum(self.lengths) - self.lengths
        self._flat = np.zeros(self.lengths.sum(), np.int32)
        self._read = np.zeros(len(self.lengths), bool)
        self._kind: tuple[type, torch.dtype] | None = None
        self.usable = True  # until a document turns out to be random, or not a plain row of tokens

    def up_to_date(self, scan: Scan) -> bool:
        """Whether a new `scan` of the data shows that the documents have not changed."""
        return scan.conclusive and scan.signature == self._scan.signature and not opened_files.changed(self._files)

    def batch(self, documents: Indices, offsets: Indices) -> tuple[Tensor, Tensor] | None:
        """Return the inputs and targets at `offsets` within `documents`, or None if the array is not `usable`."""
        if not (read := self._read[documents]).all():
            self._load(np.unique(documents[~read]).tolist())
        if not self.usable or self._kind is None:
            return None
        kind, dtype = self._kind
        tokens = self._flat[self.starts[documents] + offsets]
        x, y = (torch.from_numpy(part.copy()).to(dtype) for part in (tokens[:, :-1], tokens[:, 1:]))
        return compat.retyped(x, LMTensorText), compat.retyped(y, kind)

    def _load(self, indices: list[int]) -> None:
        noting_files = opened_files.recorded(self._files) if self._scan.reach.users_code else nullcontext()
        with rng.as_in_a_worker(), noting_files:
            documents, drew = rng.call_seeded(0, lambda: [self._document(i) for i in indices])
            if self._kind is None and not drew and isinstance(first := documents[0], Tensor):
                self._kind = type(first), first.dtype
                # Reading the first ones twice shows up a transform with a generator of its own.
                repeats = all(np.array_equal(self._document(i), d) for i, d in zip(indices, documents, strict=True))
                self.usable = repeats and stock.pass_unchanged(self._tfms, first, LMTensorText(first))
        self.usable = self.usable and not drew and all(map(self._keep, indices, documents))
        if not self.usable:
            logger.debug("Building batches item by item from now on: a document is random, or not a plain tensor")

    def _document(self, index: int) -> Any:
        item = self._documents[index]
        return item[0] if isinstance(item, tuple) else item

    def _keep(self, index: int, document: Any) -> bool:
        """Copy a document into the array, and return whether the array can give it back exactly."""
        if not isinstance(document, Tensor) or vars(document):
            return False
        plain = compat.retyped(document, Tensor)
        if (type(document), plain.dtype) != self._kind or not plain.is_cpu or plain.shape != (self.lengths[index],):
            return False
        kept = self._flat[self.starts[index] :][: len(plain)]
        kept[:] = plain.numpy()
        self._read[index] = np.array_equal(kept, plain.numpy())  # 32 bits hold any vocabulary, but not any number
        return bool(self._read[index])
