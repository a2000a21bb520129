"""`Learner.bs_find`, which looks for batch sizes that are fast and that fit in memory."""

# %% ../../nbs/tuning.ipynb #api
import math
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from fastai.learner import Learner
from fastcore.basics import patch

from fastbatch.callback.micro import MicroBatchCallback
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.communicator import waiting
from fastbatch.output import say
from fastbatch.tune import plots
from fastbatch.tune.session import NEAR_BEST, Limit, TuningSession, bisect, doublings, open_session
from fastbatch.tune.size_search import HEADROOM, MIN_EPOCH_STEPS, BatchSizeSearch, SizeTrial
from fastbatch.tune.stopwatch import device_wait
from fastbatch.utils import checks

_MAX_TRIAL_SECONDS = 0.5
_RETIMINGS, _RETIME_SHARE = 3, 0.75  # how often the sizes with this share of the best speed are timed again
_LIMIT_TEXTS = {
    Limit.MEMORY: "the largest that fits",
    Limit.TIME: "the largest for which there was time; raise time_limit to go on",
    Limit.ARGUMENT: "the largest that max_bs allows",
    Limit.DATA: "the largest that the data allows",
}


class SuggestedSizes(NamedTuple):
    """The result of `bs_find`. The validation sizes are None if there is no validation data."""

    bs: int
    val_bs: int | None
    max_bs: int  # the largest that has run, on the longest inputs
    max_val_bs: int | None


@patch  # type: ignore[untyped-decorator]
def bs_find(
    self: Learner,
    *,
    min_bs: int = 2,  # The smallest size to try, per process
    max_bs: int = 8192,  # The largest size to try, per process
    time_limit: float = 60,  # The most seconds to take; the smallest size is always tried
    show_plot: bool = True,  # Plot speed and memory against size
    **unknown: Any,
) -> SuggestedSizes:
    """Suggest the smallest `bs` and `val_bs` near the best speed that fit with headroom. The learner is not changed.

    `bs` leaves an epoch at least 10 steps.
    """
    checks.known_options("bs_find", unknown, ["min_bs", "max_bs", "time_limit", "show_plot"])
    min_bs = checks.whole_number("min_bs", min_bs)
    max_bs = checks.whole_number("max_bs", max_bs, least=min_bs)
    show_plot = checks.flag("show_plot", show_plot)
    with open_session(self, "bs_find", time_limit) as session:
        train_state = session.sandbox.train_state
        if train_state.options.bs is None:
            raise ValueError(
                "The training loader makes its own batches, so bs_find has no size to vary. Set the size where they "
                "are made, or give the dataset to dls_from_dsets."
            )
        valid_state = _validation_state(session)
        train, valid = _SizeFinder(session, train_state), None
        train.find(min_bs, max_bs, reserve=0.0 if valid_state is None else 0.4 * session.time_left())
        if valid_state is not None:
            valid = _SizeFinder(session, valid_state, train)
            valid.find(min_bs, max_bs, reserve=0.0)
    finders = [train] if valid is None else [train, valid]
    for finder in finders:
        finder.print_summary()
    for note in session.notes:
        say(note)
    if any(not p.requires_grad for p in self.model.parameters()):
        say("Part of the model is frozen, and will need more memory once it is not. Run bs_find after unfreeze().")
    if show_plot and session.comm.rank == 0:
        plots.plot_curves([finder.curve() for finder in finders])
    val_bs, max_val_bs = (None, None) if valid is None else (valid.suggested, valid.largest)
    return SuggestedSizes(train.suggested, val_bs, train.largest, max_val_bs)


def _validation_state(session: TuningSession) -> LoaderState | None:
    """Return the validation loader's state, or None unless every rank has one with items and a batch size to set."""
    dl_state = session.sandbox.dl_state(1) if len(session.sandbox.loaders) > 1 else None
    usable = dl_state is not None and dl_state.options.bs is not None and len(dl_state) > 0
    return dl_state if all(session.gather(usable)) else None


class _SizeFinder(BatchSizeSearch):
    """Doubles the size, bisects if it runs out of memory, and times the best sizes again.

    With `train`, the finished search for the training loader, it looks for a validation size.
    """

    def __init__(self, session: TuningSession, dl_state: LoaderState, train: "_SizeFinder | None" = None) -> None:
        super().__init__(
            session,
            dl_state,
            scan_seconds=0.05 * session.time_limit,
            trial_seconds=min(_MAX_TRIAL_SECONDS, session.time_limit / 100),
            sync_seconds=_averaging_seconds(session) if train is None else 0.0,
            training_batch=None if train is None else train.samples.batch_maker(train.trials[0].size),
            without=(MicroBatchCallback,),  # it would hide running out of memory
        )
        self.dl_state, self.limit = dl_state, Limit.ARGUMENT  # what has ended the search
        # Sizes are tried per process, but with split_batches=True `bs` counts the items of all processes.
        self.factor = dl_state.shard.world if train is None and dl_state.shard.split else 1
        self.ceiling = math.inf  # a larger size leaves an epoch too few steps
        self.may_miss_longest = any(session.gather(self.samples.may_miss_longest))

    def find(self, min_bs: int, max_bs: int, reserve: float) -> None:
        """Search, and leave `reserve` seconds of the session's time."""
        layout = self.dl_state.layout
        items = min(self.session.gather(self.dl_state.source.size(layout)))
        items_per_rank = items // layout.shard.world if layout.sliced else items
        if self.training_batch is None:
            self.ceiling = items_per_rank // MIN_EPOCH_STEPS
        if items_per_rank < max_bs:
            max_bs, self.limit = max(1, items_per_rank), Limit.DATA
        min_bs = min(min_bs, max_bs)
        for size in doublings(min_bs, max_bs):
            if (limit := self.try_size(size, reserve)) is not None:
                self.limit = limit
                break
        if not self.trials:
            remedies = ("min_bs=1, " if min_bs > 1 else "") + "smaller inputs, a smaller model or mixed precision"
            raise torch.OutOfMemoryError(f"Not even {self.setting}={min_bs} fits in memory. Use {remedies}.")
        if self.too_large is not None:
            bisect(self.trials[-1].size, self.too_large, lambda size: self._is_too_large(size, reserve))
            size = int((1 - HEADROOM) * self.trials[-1].size)  # the largest that may be suggested
            size -= size % 8 if size >= 32 else 0
            if size >= min_bs and all(trial.size != size for trial in self.trials):
                self.try_size(size, reserve)
        for _ in range(_RETIMINGS):  # the machine's speed drifts, and a small size with one lucky timing would win
            self.time_again(self._near_best(_RETIME_SHARE), reserve)

    def _is_too_large(self, size: int, reserve: float) -> bool | None:
        limit = self.try_size(size, reserve)
        if limit is Limit.TIME:
            self.limit = limit
            return None
        return limit is Limit.MEMORY

    def candidates(self) -> list[SizeTrial]:
        """Return those that also leave an epoch enough steps, or the smallest if none does."""
        return [trial for trial in super().candidates() if trial.size <= self.ceiling] or self.trials[:1]

    def _near_best(self, share: float) -> list[SizeTrial]:
        best = max(map(self.rate, self.candidates()))
        return [trial for trial in self.candidates() if self.rate(trial) >= share * best]

    @property
    def suggested(self) -> int:
        """The smallest size near the best speed, among the candidates."""
        return self.factor * self._near_best(NEAR_BEST)[0].size

    @property
    def largest(self) -> int:
        """The largest size that has run."""
        return self.factor * self.trials[-1].size

    def print_summary(self) -> None:
        """Say what ended the search, and why its result may be wrong."""
        say(f"{self.setting}: {self.largest} is {_LIMIT_TEXTS[self.limit]}.")
        if self.trials[-1].size > self.ceiling:
            most = self.factor * self.ceiling
            say(f"bs: above {most}, an epoch has fewer than {MIN_EPOCH_STEPS} steps, which is too few to learn from.")
        if self.limit is Limit.TIME and self.suggested == self.largest:
            say(f"{self.setting}: the speed had not levelled off, so {self.suggested} may be much too small.")
        if self.may_miss_longest:
            say(
                f"{self.setting}: items differ in length and there was time to read only {self.samples.items_read}, "
                "so a longer one may need more memory. Raise time_limit, or add MicroBatchCallback."
            )

    def curve(self) -> plots.Curve:
        """Return the speed and memory at each size, for the plot."""
        return plots.Curve(
            title="Training" if self.training_batch is None else "Validation",
            setting=self.setting,
            values=[self.factor * trial.size for trial in self.trials],
            rates=[self.session.comm.world * self.rate(trial) for trial in self.trials],
            suggested=self.suggested,
            second_name="Peak memory (MiB)",
            second=[max(trial.peaks) / 2**20 for trial in self.trials],
            marker=(self.largest, f"largest that fits: {self.largest}") if self.limit is Limit.MEMORY else None,
        )


def _averaging_seconds(session: TuningSession) -> float:
    """Time the averaging of the gradients. It takes as long at any batch size, and so favours larger ones."""
    if session.ddp is None:
        return 0.0
    comm, total = session.comm, session.averaged_bytes()
    sample = torch.zeros(min(total, 2**25) // 4 + 1, device=comm.device)  # about one of DDP's buckets
    wait, seconds = device_wait(comm.device), []
    with waiting("bs_find", comm.rank, comm.timeout):
        for _ in range(5):
            began = perf_counter()
            dist.all_reduce(sample, group=comm.data_group)
            wait()
            seconds.append(perf_counter() - began)
    return min(session.gather(median(seconds))) * max(1.0, total / sample.nbytes)
