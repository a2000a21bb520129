"""The fallback for loaders that no adapter accepts, and for plain lists of batches."""

import random
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, count, islice
from typing import Any

import torch
from fastai.data.load import DataLoader
from torch.utils import data

from fastbatch import compat
from fastbatch.data.options import Options
from fastbatch.data.sources import stock
from fastbatch.data.sources.base import Batcher, Source
from fastbatch.data.steps import BatchRequest, Layout, PlannedSteps, StepInfo
from fastbatch.plan import Shard
from fastbatch.utils import nested, rng, summaries


class OpaqueSource(Source):
    """Runs the loader itself on each rank, from the same seed, and keeps that rank's share of the batches.

    That is correct for any loader, but every rank loads everything, and workers are the loader's own.
    """

    in_workers = False

    def __init__(self, dl: Any) -> None:
        super().__init__(dl)
        self.foreign: Any = None  # the real loader, if it is not fastai's
        self._options = Options(None)  # those that `layout` was last called with

    @classmethod
    def wrap(cls, dl: Any) -> Source:
        if not hasattr(dl, "__iter__") or not hasattr(dl, "__len__"):
            raise TypeError(f"Expected a loader or a list of batches, with a length, but got {type(dl).__name__}.")
        if isinstance(dl, DataLoader):
            self = cls(dl)
        else:
            self = cls(stock.from_torch(dl) if isinstance(dl, data.DataLoader) else DataLoader(dl, indexed=False))
            self.foreign, self.dl.bs = dl, getattr(dl, "batch_size", None)
        self._options = self.options()
        return self

    def check(self, options: Options) -> None:
        own = self.options()
        if own.bs is None and options.bs is not None:
            raise ValueError(f"This loader yields ready-made batches, so bs={options.bs} cannot apply. Leave it out.")
        if self.foreign is not None and self._resizes(options) and not _batches_as_torch_does(self.foreign):
            raise ValueError(
                f"A {type(self.foreign).__name__} makes its own batches, so bs={options.bs} cannot apply. Leave it "
                "out, and build that loader with the size that you want."
            )
        if self.foreign is not None and options.shuffle:
            raise ValueError(f"shuffle=True cannot apply to a {type(self.foreign).__name__}. Set it on that loader.")

    def _resizes(self, options: Options) -> bool:
        return options.bs not in (None, getattr(self.foreign, "batch_size", None))

    def layout(self, options: Options, shard: Shard) -> Layout:
        self._options = options
        return replace(super().layout(options, shard), bs=options.bs or 1, sliced=options.training and shard.split)

    def _loader(self, seed: int) -> Any:
        """Return a copy of the real loader with the settings of this pass."""
        options = self._options
        workers = self.options().num_workers if options.num_workers == "auto" else options.num_workers
        if self.foreign is None:
            cloned = self.clone()
            cloned.configure(replace(options, num_workers=workers))
            cloned.dl.rng = random.Random(seed)
            return cloned.dl
        if not isinstance(self.foreign, data.DataLoader):
            return self.foreign
        dl = copy(self.foreign)
        dl.num_workers, dl.prefetch_factor = int(workers), options.prefetch_factor if workers else None
        # torch refuses to assign these after construction, and a subclass's constructor is unknown.
        vars(dl).update(persistent_workers=False, generator=torch.Generator().manual_seed(seed))
        if options.bs and _batches_as_torch_does(dl) and (self._resizes(options) or options.drop_last != dl.drop_last):
            batches = data.BatchSampler(dl.sampler, options.bs, options.drop_last)
            vars(dl).update(batch_size=options.bs, drop_last=options.drop_last, batch_sampler=batches)
        return dl

    def can_plan_ahead(self) -> bool:
        return False

    def size(self, layout: Layout) -> int:
        return int(self.dl.n or self.batches(layout))

    def batches(self, layout: Layout) -> int:
        return len(self._loader(0))

    def order_state(self) -> list[Any]:
        return [self.dl, self.foreign]

    def steps(self, layout: Layout, seed: int, first_step: int = 0) -> PlannedSteps:
        dl, state = self._loader(seed), rng.PrivateRNG(seed)
        if (pinned := compat.pinned_order(self.dl)) is not None:
            dl.get_idxs = lambda: pinned
        expected, batches = len(dl), self._iterate(dl)
        with state.resumed():
            head = list(islice(batches, 1))
        steps = self._share(chain(head, batches), state, layout, seed)
        return PlannedSteps(summaries.digest(summaries.summarize(head)), islice(steps, first_step, None), expected)

    def _iterate(self, cloned: Any) -> Iterator[Any]:
        """Yield the batches of a copy of the loader, and keep what it writes on itself, such as a count of epochs."""
        original = self.dl if self.foreign is None else self.foreign
        if cloned is original:
            yield from cloned
            return
        before, end = dict(vars(cloned)), object()
        for batch in chain(cloned, [end]):  # it may also write after its last batch
            written = {name: value for name, value in vars(cloned).items() if value is not before.get(name, end)}
            before.update(written)
            kept = (written.keys() & vars(original).keys()) - {"rng", "it"}
            vars(original).update({name: written[name] for name in kept})
            if batch is not end:
                yield batch

    def _share(self, batches: Iterator[Any], state: rng.PrivateRNG, layout: Layout, seed: int) -> Iterator[StepInfo]:
        for step in count():
            with state.resumed():
                read = list(islice(batches, 1 if layout.sliced else layout.shard.world))
            if not layout.steps_per_rank(len(read)):
                return
            own = read if layout.sliced else read[layout.shard.rank :][:1]
            rows = nested.count_rows(own) or 0
            start, stop = layout.part(0, rows)
            if stop - start < rows:
                own = [nested.take_rows(own[0], slice(start, stop), rows)] if stop > start else []
            index = step if layout.training else layout.batch_of(step)
            request = BatchRequest(own, seed, start=0, bs=1, shuffle=False)
            yield StepInfo(index, request, planned=rows, spare=read[:1], read=read[0])

    def batcher(self) -> Batcher:
        return lambda request: request.keys[0]  # the loader has made the batch, and it stands in place of the keys

    def after_batch(self, batch: Any) -> Any:
        return batch if self.foreign is None else super().after_batch(batch)  # a fastai loader has applied its own

    def sample_keys(self) -> Sequence[Any]:
        return ()

    def in_memory(self) -> bool:
        return True

    def safe_to_read_here(self) -> bool:
        return not self.has_worker_hook()


def _batches_as_torch_does(dl: Any) -> bool:
    return isinstance(dl, data.DataLoader) and dl.batch_size is not None and type(dl.batch_sampler) is data.BatchSampler
