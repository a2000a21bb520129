"""Running one pass of a loader: from its plan to batches on the device."""

import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from fastbatch import compat
from fastbatch.data.bad_items import missing_rows_error
from fastbatch.data.build import BatchResult, Builder
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import is_doubled
from fastbatch.data.sources import stock
from fastbatch.data.sources.drawing import too_many
from fastbatch.data.sources.stream import ShardedSource
from fastbatch.data.steps import BatchRequest, StepInfo
from fastbatch.data.streams.reader import ShortStreamError
from fastbatch.data.streams.sharded_pass import ShardedPass
from fastbatch.data.workers.pool import Results
from fastbatch.data.workers.starting import CannotStartError
from fastbatch.errors import ItemError
from fastbatch.plan import Shard, derive_seed
from fastbatch.utils import rng
from fastbatch.utils.log import logger
from fastbatch.utils.rollback import rolled_back
from fastbatch.utils.summaries import Summary, summarize

_SPARE_KEYS = 1000  # the most keys that are tried for a stand-in batch


class Halves(NamedTuple):
    """The two batches, each built by itself, that a doubled validation batch stands for."""

    batches: list[Any]
    sizes: list[int]


class EpochIterator:
    """One pass over a loader. It is planned on creation, so that ranks can compare `digest` before it starts."""

    _steps: Iterator[StepInfo]
    needs_every_row = False  # as for `get_preds` and a test set, whose rows are matched to its items by position
    in_halves = False  # a doubled batch is to be yielded as `Halves`
    cuts_from_whole = False  # a rank's slices are to be collated as rows of the whole batch
    sharded: ShardedPass | None = None  # gives the steps if each rank has its own stream

    def __init__(self, dl_state: LoaderState, first_step: int = 0) -> None:
        self.dl_state = dl_state
        dl_state.source.epoch = dl_state.epoch_seed.passes
        stock.call_pass_hooks(dl_state.source.dl, dl_state.epoch_seed.peek())
        self.epoch_seed_state, self.seed = dl_state.epoch_seed.get_state(), dl_state.epoch_seed.peek()
        self._plan(first_step)
        self.read: list[Summary] = []  # samples of what a stream or sampler has given so far, for ranks to compare
        if dl_state.shard.world > 1 and self.sharded is None:
            sampled = _sampling_reads(self._steps, self.read)
            self._steps = chain(list(islice(sampled, 1)), sampled)
        self.step_info: StepInfo | None = None  # the step whose batch was yielded last
        self.lost: list[int] = []  # the positions of the items skipped so far
        self.on_step: Callable[[StepInfo], None] | None = None  # is told of each step before its batch is yielded

    def _plan(self, first_step: int) -> None:
        self.layout = self.dl_state.layout
        if isinstance(self.dl_state.source, ShardedSource):
            self.sharded = sharded = ShardedPass(self.dl_state, self.seed, first_step)
            self.digest, self._steps, batches = sharded.plan.digest(), sharded.steps, len(sharded.plan)
        else:
            self.digest, self._steps, batches = self.dl_state.source.steps(self.layout, self.seed, first_step)
        self.length = self.layout.length(batches)  # the loader's `len` for this pass
        self._first_step = self._next_step = first_step

    def share_cache(self, all_gather_object: Callable[[Any], Sequence[Any]]) -> None:
        """Let the ranks on a node keep one copy of the cache. All ranks must call this."""
        if self.dl_state.options.cache:
            self.dl_state.builder()
        self.dl_state.shared.cache.share(self.dl_state.source, all_gather_object)

    def batches(self) -> Generator[Any, None, None]:
        """Yield the batches. Among several ranks there is one for each step, even on a rank that is idle in it."""
        dl_state, builder = self.dl_state, self.dl_state.builder()
        dl_state.epoch_seed.advance()
        try:
            yield from self._batches(builder)
        except Exception as error:
            may_be_the_size = is_doubled(dl_state.options) and not isinstance(error, ItemError | ShortStreamError)
            if not may_be_the_size or self.in_halves or dl_state.probed.undoubled or self.sharded is not None:
                raise
            yield from self._at_training_size(builder, error)
        finally:
            self._stop_reading()
        dl_state.source.dl.after_iter()
        if dl_state.options.cache and not dl_state.bad_item_log.of_test_set:
            dl_state.shared.cache.report_once(dl_state.source, dl_state.options.training)
        if dl_state.shard.world == 1:
            self.check_rows()

    def first_batch(self) -> Any:
        """Return the first batch that has any items, without starting the loader's workers."""
        dl_state, builder = self.dl_state, self.dl_state.builder()
        if self.sharded is not None:
            self.sharded.most_workers = 1
        try:
            for step_info in self._steps:
                built = dl_state.probe(partial(builder, step_info.request))
                self._record(step_info, built)
                if not step_info.idle:
                    return dl_state.note_types(dl_state.finish(built.batch))
        finally:
            self._stop_reading()
        why = "" if self.sharded is None else ": this rank's share of the stream is empty. Look at it on another rank."
        raise ValueError(f"This DataLoader does not contain any batches{why}")

    def _stop_reading(self) -> None:
        if self.sharded is not None:
            self.sharded.steps.close()

    def _batches(self, builder: Builder) -> Generator[Any, None, None]:
        dl_state = self.dl_state
        steps = map(_cut_from_whole, self._steps) if self.cuts_from_whole else self._steps
        with closing(self._halved(builder) if self.in_halves else self._results(builder, steps)) as results:
            for step_info, built in results:
                self._record(step_info, built)
                if type(built.batch) is Halves:
                    finished = [dl_state.note_types(dl_state.finish(batch)) for batch in built.batch.batches]
                    yield built.batch._replace(batches=finished)
                elif not step_info.idle:
                    batch = dl_state.finish(built.batch)
                    yield batch if self._next_step > self._first_step else dl_state.note_types(batch)
                elif dl_state.shard.world > 1 and self.layout.training:
                    spare = list(islice(step_info.spare, _SPARE_KEYS))
                    batch = dl_state.finish(dl_state.probe(partial(_stand_in, builder, step_info.request, spare)))
                    yield batch if self._next_step > self._first_step else dl_state.note_types(batch)
                elif dl_state.shard.world > 1:
                    yield None
                self._next_step += 1

    def _record(self, step_info: StepInfo, built: BatchResult) -> None:
        if step_info.error is not None:
            raise step_info.error
        if step_info.index > self.length and step_info.index > too_many(self.length):
            raise RuntimeError(
                f"This loader has given {step_info.index} batches in one pass, though its length is {self.length}, "
                "so its sampler seems endless. End the sampler, or raise CancelTrainException when an epoch should end."
            )
        if built.bad:
            self.dl_state.bad_item_log.add(built.bad, self.dl_state.options.max_bad_items)
        if built.warning:
            self.dl_state.warn_once(built.warning)
        self.lost += built.lost
        self.step_info, step_info.lost, step_info.idle = step_info, built.lost, built.batch is None
        if self.on_step is not None:
            self.on_step(step_info)

    def _at_training_size(self, builder: Builder, error: Exception) -> Generator[Any, None, None]:
        """Yield the rest of a validation pass at half its size, after `error` at the doubled size that we chose."""
        dl_state, doubled, step = self.dl_state, self.layout.bs, self._next_step
        if dl_state.shard.world > 1 or self.layout.sliced:  # batches of the two sizes do not line up
            advice = f"If the batch size is the cause, set val_bs={doubled // 2}: fastbatch has doubled it by default."
            warnings.warn(f"A validation batch of {doubled} could not be built. {advice}", stacklevel=2)
            raise error
        self.lost = [position for position in self.lost if position < step * doubled]
        logger.debug("Trying the rest of the validation pass at the training batch size", exc_info=error)
        dl_state.probed.undoubled = True
        self._plan(2 * step)
        try:
            yield from self._batches(builder)
        except Exception:  # so the size was not the cause
            dl_state.probed.undoubled = False
            raise
        dl_state.warn_once(
            f"Validation batches could not be built at twice the training size ({type(error).__name__}), so they now "
            f"have {doubled // 2} items. Set val_bs={doubled // 2} to avoid this warning."
        )

    def _halved(self, builder: Builder) -> Results:
        """Yield each step with its batch, which is built as two of the undoubled size."""
        half, whole_steps = self.dl_state.half or 1, deque[StepInfo]()

        def halves() -> Iterator[StepInfo]:
            for step_info in self._steps:
                whole_steps.append(step_info)
                request = step_info.request._replace(bs=half)
                for at in (0, half):
                    part = request._replace(keys=request.keys[at : at + half], start=request.start + at)
                    yield replace(step_info, request=part)

        with closing(self._results(builder, halves())) as results:
            for pair in zip(results, results, strict=True):
                (_, a), (_, b) = pair
                sizes = [len(step_info.request.keys) - len(built.lost) for step_info, built in pair]
                made = [built.batch for built in (a, b) if built.batch is not None]
                batch = Halves(made, sizes) if len(made) == 2 else next(iter(made), None)
                yield whole_steps.popleft(), BatchResult(batch, a.lost + b.lost, a.bad + b.bad, a.warning)

    def _results(self, builder: Builder, steps: Iterator[StepInfo]) -> Results:
        dl_state = self.dl_state
        count = dl_state.workers_for(builder) if self.sharded is None else 0  # whose workers read, and do not build
        logger.debug("Starting a pass of %d batches with %d workers", self.length, count)
        if count:
            seed = derive_seed(self.seed, dl_state.shard.rank)
            try:
                return dl_state.pool.run(builder, dl_state.worker_settings(builder, count), steps, seed)
            except CannotStartError as reason:
                warnings.warn(f"Loading in the main process in place of {count} workers: {reason}.", stacklevel=2)
                dl_state.options = replace(dl_state.options, num_workers=0)
        dl_state.pool.close()
        return _build_here(builder, steps, dl_state.pinned)

    def check_rows(self) -> None:
        """Raise an `ItemError` that names the items skipped so far, if there are any and every row is needed."""
        if not (self.needs_every_row and self.lost):
            return
        source, lost = self.dl_state.source, sorted(self.lost)
        keys = compat.pinned_order(source.dl)
        if keys is None and source.can_plan_ahead():
            keys = source.order(self.layout, self.seed).tolist()
        raise missing_rows_error([f"position {at}" if keys is None else source.describe(keys[at], at) for at in lost])


def one_batch(dl_state: LoaderState) -> Any:
    """Return the first batch of a pass that leaves the count of passes and the random state alone."""
    uncounted = replace(dl_state, epoch_seed=dl_state.epoch_seed.branch("one_batch"), shard=Shard())
    with rng.fork_rng(uncounted.epoch_seed.seed, cuda=True), rolled_back(*dl_state.source.order_state()):
        return EpochIterator(uncounted).first_batch()


def _sampling_reads(steps: Iterator[StepInfo], samples: list[Summary]) -> Iterator[StepInfo]:
    """Yield `steps`, and add to `samples` what was read for steps 1, 2, 4, 8 and so on, and for the last."""
    last = None
    for count, step_info in enumerate(steps, 1):
        if (last := step_info.read) is not None and count.bit_count() == 1:
            samples.append(summarize(last))
            last = None
        yield step_info
    if last is not None:
        samples.append(summarize(last))


def _cut_from_whole(step_info: StepInfo) -> StepInfo:
    return replace(step_info, request=step_info.request._replace(cut_from_whole=True))


def _build_here(builder: Builder, steps: Iterator[StepInfo], pinned: bool) -> Results:
    for step_info in steps:
        built = builder(step_info.request)
        yield step_info, built.pin_memory() if pinned else built


def _stand_in(builder: Builder, request: BatchRequest, spare: list[Any]) -> Any:
    """Return a batch of two items for an idle rank, which must still run the model to take part in the step."""

    def build(keys: list[Any]) -> Any:
        return builder(request._replace(keys=keys, start=0, whole=False, around=((), ()))).batch

    for key in spare:
        if build([key]) is not None and (batch := build([key, key])) is not None:
            return batch
    raise RuntimeError("No training item could be loaded: all were skipped.")
