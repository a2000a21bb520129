"""Running one pass of a loader: from its plan to batches on the device."""

import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from fastbatch import compat
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import is_doubled
from fastbatch.data.sources.drawing import too_many
from fastbatch.data.steps import BatchRequest, StepInfo
from fastbatch.data.workers import starting
from fastbatch.errors import ItemError
from fastbatch.plan import Shard
from fastbatch.utils import rng
from fastbatch.utils.rollback import rolled_back
from fastbatch.utils.summaries import Summary, summarize

_SPARE_KEYS = 1000  # that are tried for a stand-in batch


class EpochIterator:
    """One pass over a feed. It is planned on creation, so that ranks can compare `digest` before it starts."""

    _steps: Iterator[StepInfo]

    def __init__(self, dl_state: LoaderState, first_step: int = 0) -> None:
        dl_state.source.start_pass(dl_state.epoch_seed.peek(), dl_state.epoch_seed.passes)
        self.dl_state = dl_state
        self.clock_state, self.seed = dl_state.epoch_seed.get_state(), dl_state.epoch_seed.peek()
        self._plan(first_step)
        self.read: list[Summary] = []  # of some of what was read from a stream or sampler so far, for ranks to compare
        if dl_state.shard.world > 1:
            noted = _noting_reads(self._steps, self.read)
            self._steps = chain(list(islice(noted, 1)), noted)
        self.step_info: StepInfo | None = None  # of the batch last yielded
        self.lost: list[int] = []  # the positions of the items skipped so far

    def _plan(self, first_step: int) -> None:
        self.layout = self.dl_state.layout
        self.digest, self._steps, batches = self.dl_state.source.steps(self.layout, self.seed, first_step)
        self.length = self.layout.length(batches)  # the loader's `len` for this pass
        self._name = (self.digest, self.layout, self.seed, first_step)
        self._next_turn = first_step

    def share_cache(self, all_gather_object: Callable[[Any], Sequence[Any]]) -> None:
        """Let the ranks on a node keep one copy of the cache. All call it, with a way to gather a value from each."""
        if self.dl_state.options.cache:
            self.dl_state.builder()
        self.dl_state.shared.cache.share(self.dl_state.source, all_gather_object)

    def batches(self, then: LoaderState | None = None) -> Generator[Any, None, None]:
        """The batches. Among several ranks there is one for each turn, even if this rank has no items in it.

        The feed `then` is primed when the workers of this pass are about to run out of jobs.
        """
        dl_state, builder = self.dl_state, self.dl_state.builder()
        dl_state.epoch_seed.advance()
        try:
            yield from self._batches(builder, then)
        except Exception as error:
            if isinstance(error, ItemError) or not is_doubled(dl_state.options) or dl_state.probed.undoubled:
                raise
            yield from self._at_training_size(builder, error)
        dl_state.source.dl.after_iter()
        if dl_state.shard.world == 1:
            self.settle_order()
        if compat.pinned_order(dl_state.source.dl) is None:
            dl_state.prime()

    def first_batch(self) -> Any:
        """The first batch that has any items, without starting the loader's workers."""
        dl_state, builder = self.dl_state, self.dl_state.builder()
        for step_info in self._steps:
            built = dl_state.probe(partial(builder, step_info.request))
            self._note(step_info, built)
            if not step_info.idle:
                return dl_state.note_types(dl_state.finish(built.batch))
        raise ValueError("This DataLoader does not contain any batches")

    def _batches(self, builder: Builder, then: LoaderState | None) -> Generator[Any, None, None]:
        dl_state = self.dl_state
        near_end = (
            0 if then is None else self.length - 1 - max(2, dl_state.worker_count()) * dl_state.options.prefetch_factor
        )
        with closing(self._built(builder)) as results:
            for step_info, built in results:
                self._note(step_info, built)
                if then is not None and step_info.index >= near_end:
                    then.prime()
                    then = None
                if not step_info.idle:
                    batch = dl_state.finish(built.batch)
                    yield batch if self._next_turn else dl_state.note_types(batch)
                elif dl_state.shard.world > 1 and self.layout.training:
                    spare = list(islice(step_info.spare, _SPARE_KEYS))
                    yield dl_state.finish(dl_state.probe(partial(_stand_in, builder, step_info.request, spare)))
                elif dl_state.shard.world > 1:
                    yield None
                self._next_turn += 1

    def _note(self, step_info: StepInfo, built: BatchResult) -> None:
        if step_info.index > self.length and step_info.index > too_many(self.length):
            raise RuntimeError(
                f"This loader has given {step_info.index} batches in one pass, though its length is {self.length}, "
                "so its sampler seems endless. End the sampler, or raise CancelTrainException when an epoch should end."
            )
        if built.bad:
            self.dl_state.bad_item_log.add(built.bad, self.dl_state.options.max_bad_items)
        if built.warning:
            self.dl_state.say_once(built.warning)
        self.lost += built.lost
        self.step_info, step_info.lost, step_info.idle = step_info, built.lost, built.batch is None

    def _at_training_size(self, builder: Builder, error: Exception) -> Generator[Any, None, None]:
        """The rest of a validation pass that has raised `error` at a size which the user never asked for."""
        dl_state, doubled, turn = self.dl_state, self.layout.bs, self._next_turn
        if dl_state.shard.world > 1 or self.layout.sliced:  # batches of the two sizes do not line up
            advice = f"If the batch size is the cause, set val_bs={doubled // 2}: fastbatch has doubled it by default."
            warnings.warn(f"A validation batch of {doubled} could not be built. {advice}", stacklevel=2)
            raise error
        self.lost = [position for position in self.lost if position < turn * doubled]
        dl_state.probed.undoubled = True
        self._plan(2 * turn)
        try:
            yield from self._batches(builder, None)
        except Exception:  # so the size was not the cause
            dl_state.probed.undoubled = False
            raise
        dl_state.say_once(
            f"Validation batches could not be built at twice the training size ({type(error).__name__}), so they now "
            f"have {doubled // 2} items. Set val_bs={doubled // 2} to avoid this warning."
        )

    def _built(self, builder: Builder) -> Generator[tuple[StepInfo, BatchResult], None, None]:
        dl_state = self.dl_state
        count = dl_state.workers_for(builder)
        if not count and dl_state.worker_count():
            dl_state.pool.close()
        if count and (reason := starting.obstacle(builder)) is not None:
            warnings.warn(f"Loading in the main process in place of {count} workers: {reason}.", stacklevel=2)
            count, dl_state.options = 0, replace(dl_state.options, num_workers=0)
        if count:
            return dl_state.pool.run(builder, dl_state.worker_settings(builder, count), self._steps, self._name)
        return _build_here(builder, self._steps, dl_state.pinned)

    def settle_order(self) -> None:
        """Take the skipped items out of the list by which `get_preds` sorts its rows, and say which they are."""
        order = compat.pinned_order(self.dl_state.source.dl)
        if order is None or not self.lost:
            return
        lost = set(self.lost)
        missing = [self.dl_state.source.describe(order[position], position) for position in sorted(lost)]
        order[:] = [key for position, key in enumerate(order) if position not in lost]
        warnings.warn(
            f"The predictions have no row for {len(missing)} skipped items, so later rows have moved up: "
            + ", ".join(missing),
            stacklevel=2,
        )


def one_batch(dl_state: LoaderState) -> Any:
    """The first batch of a pass that does not count."""
    fork_rng = replace(dl_state, epoch_seed=dl_state.epoch_seed.branch("one_batch"), shard=Shard())
    with rng.fork_rng(fork_rng.epoch_seed.seed, cuda=True), rolled_back(*dl_state.source.ordering()):
        return EpochIterator(fork_rng).first_batch()


def _noting_reads(steps: Iterator[StepInfo], notes: list[Summary]) -> Iterator[StepInfo]:
    """`steps`, of which the first, second, fourth, eighth and so on are noted, and the last."""
    last = None
    for count, step_info in enumerate(steps, 1):
        if (last := step_info.read) is not None and count.bit_count() == 1:
            notes.append(summarize(last))
            last = None
        yield step_info
    if last is not None:
        notes.append(summarize(last))


def _build_here(
    builder: Builder, steps: Iterator[StepInfo], pinned: bool
) -> Generator[tuple[StepInfo, BatchResult], None, None]:
    for step_info in steps:
        built = builder(step_info.request)
        yield step_info, built.pin_memory() if pinned else built


def _stand_in(builder: Builder, request: BatchRequest, spare: list[Any]) -> Any:
    """A batch of two, for a rank that has no items in a step but must take part in it."""

    def build(keys: list[Any]) -> Any:
        return builder(BatchRequest(keys, request.seed, 0, request.bs, request.shuffle, whole=False)).batch

    for key in spare:
        if build([key]) is not None and (batch := build([key, key])) is not None:
            return batch
    raise RuntimeError("No training item could be loaded: all were skipped.")
