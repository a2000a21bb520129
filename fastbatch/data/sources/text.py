"""Adapters for fastai's text loaders."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import numpy as np
from fastai.text.data import LMDataLoader, SortedDL
from numpy.typing import NDArray

from fastbatch.data.options import Options
from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Batcher, Source
from fastbatch.data.sources.indexed import IndexedSource
from fastbatch.data.sources.tokens import Tokens
from fastbatch.data.steps import BatchRequest, Layout
from fastbatch.plan import item_order
from fastbatch.utils.log import logger


class SortedSource(IndexedSource):
    """The adapter for `SortedDL`, which puts texts of similar length in a batch."""

    loader_class = SortedDL

    def can_plan_ahead(self) -> bool:
        return stock.inherits(self.dl, SortedDL, "get_idxs", "shuffle_fn")

    def size(self, layout: Layout) -> int:
        return int(self.dl.n) if self.can_plan_ahead() and not layout.shuffle else super().size(layout)

    def new_loader(self, dataset: Any, **kwargs: Any) -> Any:
        return self.dl.new(dataset, **{"sort_func": self.dl.sort_func, **kwargs})


class LanguageSource(IndexedSource, speed_ups_hold=True):
    """The adapter for `LMDataLoader`, which cuts the joined documents into `bs` rows that run across batches."""

    loader_class = LMDataLoader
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

    def carry_over(self, new: Any) -> None:
        """Copy nothing, since `n` follows from the batch size."""

    def can_plan_ahead(self) -> bool:
        return True

    def size(self, layout: Layout) -> int:
        return int(-(-self._columns(layout.bs) // self.dl.seq_len) * layout.bs)

    def order(self, layout: Layout, seed: int) -> NDArray[Any]:
        return np.arange(self.size(layout))

    def documents(self, request: BatchRequest) -> NDArray[np.int64]:
        """Return the order of the documents in the pass that `request` belongs to."""
        return item_order(len(self.dl.lens), request.seed, request.shuffle)

    def loads_by_key(self) -> bool:
        return False

    def _reads_plainly(self) -> bool:
        plain = stock.inherits(self.dl, LMDataLoader, "do_item", "create_item", "make_chunks") and self.stacks()
        return plain and stock.pass_unchanged(stock.transforms(self.dl.after_item))

    def batcher(self) -> Batcher | None:
        """Slice batches from an array of all tokens, which each pass reads anew."""
        if not self._reads_plainly():
            logger.debug("Building batches item by item: the text loader has its own way to load or collate")
            return None
        logger.debug("Building whole batches, from an array of all tokens")
        return partial(self._slice, Tokens(self.dl), {})

    def _slice(self, tokens: Tokens, orders: dict[Any, Any], request: BatchRequest) -> Any:
        if not tokens.usable:
            return None
        key = request.seed if request.shuffle else None
        if key not in orders:  # persistent workers go on to the next pass with the same function
            orders.clear()
            order = self.documents(request)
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
            self._reorder(dl, self.documents(request).tolist())
            self._laid_out = key, dl

    def item(self, key: Any) -> Any:
        assert self._laid_out is not None
        return self._laid_out[1].do_item(key)

    def sample_keys(self) -> Sequence[Any]:
        return range(len(self.dl.lens))

    def sample(self, key: Any, build_alone: Callable[[], Any]) -> Any:
        return self.dl.items.coll[key]  # a document, since the sequences of the stream depend on the batch size

    def item_makers(self) -> Any:
        return self.dl.dataset, self.dl.seq_len, self.dl.after_item, self.dl.before_batch

    def describe(self, key: Any, position: int) -> str:
        return f"sequence {key} of the token stream"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_laid_out": None}
