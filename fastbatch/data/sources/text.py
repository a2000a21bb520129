"""Adapters for fastai's text loaders."""

import struct
from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from fastai.data.core import Datasets, TfmdLists
from fastai.text.data import LMDataLoader, LMTensorText, Numericalize, SortedDL
from numpy.typing import NDArray
from torch import Tensor

from fastbatch import compat
from fastbatch.data.columns import column_reader
from fastbatch.data.options import Options
from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Batcher, Source
from fastbatch.data.steps import BatchRequest, Layout
from fastbatch.plan import item_order
from fastbatch.utils import rng
from fastbatch.utils.log import logger

_MOST_AT_ONCE = 4096  # documents
Indices = NDArray[np.int64]


class SortedSource(Source):
    """The adapter for `SortedDL`, which puts texts of similar length in a batch."""

    loader_class = SortedDL

    def size(self, layout: Layout) -> int:
        return int(self.dl.n) if self.can_plan_ahead() and not layout.shuffle else super().size(layout)

    def new_loader(self, dataset: Any, **kwargs: Any) -> Any:
        return super().new_loader(dataset, **{"sort_func": self.dl.sort_func, **kwargs})


class LanguageSource(Source):
    """The adapter for `LMDataLoader`, which cuts the joined documents into `bs` rows that run across batches."""

    loader_class = LMDataLoader
    forgotten = ()  # `n` follows from the batch size
    by_row = True
    _laid_out: tuple[tuple[Any, ...], Any] | None = None  # the settings of a pass, and a loader arranged for them

    def _columns(self, bs: int) -> int:
        """Return the number of tokens in each row. The last token of the corpus is only ever a target."""
        return max(0, int(sum(self.dl.lens.coll)) - 1) // bs

    def _resize(self, dl: Any, bs: int) -> None:
        dl.bs, dl.bl = bs, self._columns(bs)
        dl.n_batches = -(-dl.bl // dl.seq_len)
        dl.last_len = dl.bl - (dl.n_batches - 1) * dl.seq_len
        dl.n = dl.n_batches * bs

    def _reorder(self, dl: Any, documents: list[int]) -> None:
        """Give `dl` an order of documents of its own; fastai shuffles the shared one in place."""
        dl.items, dl.lens = copy(dl.items), copy(dl.lens)
        dl.items.idxs = dl.lens.idxs = documents
        dl.make_chunks()

    def configure(self, options: Options) -> None:
        super().configure(options)
        self._resize(self.dl, options.bs or 1)

    def clone(self) -> Source:
        cloned = super().clone()
        self._reorder(cloned.dl, list(range(len(self.dl.lens))))
        return cloned

    def can_plan_ahead(self) -> bool:
        return True

    def size(self, layout: Layout) -> int:
        return int(-(-self._columns(layout.bs) // self.dl.seq_len) * layout.bs)

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        return np.arange(self.size(layout))

    def _documents(self, request: BatchRequest) -> Indices:
        """Return the order of the documents in the pass that `request` belongs to."""
        return item_order(len(self.dl.lens), request.seed, request.shuffle)

    def _reads_plainly(self) -> bool:
        plain = stock.inherits(self.dl, LMDataLoader, "do_item", "create_item", "make_chunks")
        return plain and stock.only_stacks(self.dl) and stock.pass_unchanged(stock.transforms(self.dl.after_item))

    def batcher(self) -> Batcher | None:
        """Slice batches from an array of all tokens, which each pass reads anew."""
        if not self._reads_plainly():
            logger.debug("Building batches item by item: the text loader has its own way to load or collate")
            return None
        logger.debug("Building whole batches, from an array of all tokens")
        return partial(self._slice, _Tokens(self.dl), {})

    def _slice(self, tokens: "_Tokens", orders: dict[Any, Any], request: BatchRequest) -> Any:
        if not tokens.usable:
            return None
        key = request.seed if request.shuffle else None
        if key not in orders:  # persistent workers go on to the next pass with the same function
            orders.clear()
            order = self._documents(request)
            orders[key] = order, np.concatenate([[0], np.cumsum(tokens.lengths[order])])
        order, bounds = orders[key]
        columns, seq_len = (bounds[-1] - 1) // request.bs, self.dl.seq_len
        steps, rows = np.divmod(request.keys, request.bs)
        first = steps[0] * seq_len
        if (steps != steps[0]).any() or not 0 <= first < columns:
            return None
        positions = (rows * columns)[:, None] + np.arange(first, min(first + seq_len, columns) + 1)
        nth = np.searchsorted(bounds, positions, side="right") - 1
        return tokens.batch(order[nth], positions - bounds[nth])

    def in_memory(self) -> bool:
        return self._reads_plainly()

    def begin(self, request: BatchRequest) -> None:
        key = (request.bs, request.shuffle and request.seed, self.dl.seq_len, id(self.dl), id(self.dl.after_item))
        if self._laid_out is None or self._laid_out[0] != key:
            dl = stock.clone(self.dl)
            dl.after_item = self.dl.after_item
            self._resize(dl, request.bs)
            self._reorder(dl, self._documents(request).tolist())
            self._laid_out = key, dl

    def item(self, key: Any) -> Any:
        assert self._laid_out is not None
        return self._laid_out[1].do_item(key)

    def sample_keys(self) -> Sequence[Any]:
        return range(len(self.dl.lens))

    def item_makers(self) -> Any:
        return self.dl.dataset, self.dl.seq_len, self.dl.after_item, self.dl.before_batch

    def describe(self, key: Any, position: int) -> str:
        return f"sequence {key} of the token stream"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_laid_out": None}


class _Tokens:
    """The documents of an `LMDataLoader` as one flat array, filled as the pass goes on. A batch is one look-up."""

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
