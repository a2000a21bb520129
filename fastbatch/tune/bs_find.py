"""Finding batch sizes that are fast and that fit."""

# %% ../../nbs/tuning.ipynb #api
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
from fastbatch.loop.callback import say
from fastbatch.tune import plots
from fastbatch.tune.session import NEAR, TuningSession, open_session
from fastbatch.tune.size_search import HEADROOM, BatchSizeSearch, SizeTrial
from fastbatch.tune.trial.samples import Samples
from fastbatch.tune.trial.stopwatch import device_wait
from fastbatch.utils import checks

_CONTENDING = 0.75  # sizes with this share of the best speed are timed again
_STEEP = 1.7  # after such a gain from one size to the next, the speed is far from its best
_RETIMINGS = 3
_LONGEST_TIMING = 0.5  # seconds for one size
_ENDINGS = {
    "memory": "the largest that fits",
    "time": "the largest for which there was time; raise time_limit to go on",
    "max_bs": "the largest that max_bs allows",
    "data": "the largest that the data allows",
}


class SuggestedSizes(NamedTuple):
    """The validation sizes are None if there is no validation data."""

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
    """Suggest the smallest `bs` and `val_bs` near the best speed that fit with headroom. The learner is not changed."""
    checks.known_options("bs_find", unknown, ["min_bs", "max_bs", "time_limit", "show_plot"])
    min_bs = checks.whole_number("min_bs", min_bs)
    max_bs = checks.whole_number("max_bs", max_bs, least=min_bs)
    show_plot = checks.flag("show_plot", show_plot)
    with open_session(self, "bs_find", time_limit) as session:
        train_state = session.sandbox.dl_state(0)
        if train_state.options.bs is None:
            raise ValueError(
                "The training loader makes its own batches, so bs_find has no size to vary. Set the size where they "
                "are made, or give the dataset to dls_from_dsets."
            )
        valid_state = _validation_state(session)
        train = _Search(session, train_state)
        train.run(min_bs, max_bs, until=0.0 if valid_state is None else 0.4 * session.left())
        valid = None if valid_state is None else _Search(session, valid_state, train)
        if valid is not None:
            valid.run(min_bs, max_bs, until=0.0)
    searches = [search for search in (train, valid) if search is not None]
    for line in (line for search in searches for line in search.summary()):
        say(line)
    if any(not p.requires_grad for p in self.model.parameters()):
        say("Part of the model is frozen, and will need more memory once it is not. Run bs_find after unfreeze().")
    if show_plot and session.peers.rank == 0:
        plots.plot_curves([search.curve() for search in searches])
    val_bs, max_val_bs = (None, None) if valid is None else (valid.suggested, valid.largest)
    return SuggestedSizes(train.suggested, val_bs, train.largest, max_val_bs)


def _validation_state(session: TuningSession) -> LoaderState | None:
    """None unless there is validation data whose batch size can be set."""
    dl_state = session.sandbox.dl_state(1) if len(session.sandbox.loaders) > 1 else None
    return (
        dl_state
        if all(session.peers.gather(dl_state is not None and dl_state.options.bs is not None and len(dl_state) > 0))
        else None
    )


class _Search:
    """Doubles the size, closes in on the edge of memory if it meets one, and times the best sizes again."""

    def __init__(self, session: TuningSession, dl_state: LoaderState, after: "_Search | None" = None) -> None:
        self.session, self.dl_state, self.name = session, dl_state, "bs" if after is None else "val_bs"
        # Sizes are per process, but with split_batches=True `bs` counts the items of all.
        self.factor = dl_state.shard.world if after is None and dl_state.shard.split else 1
        with session.sandbox.entered(solo=True):
            self.samples = session.peers.own(lambda: Samples(dl_state, 0.05 * session.limit, session.peers.rank))
        self.unread = any(session.peers.gather(self.samples.unread_lengths))
        self.search: BatchSizeSearch = BatchSizeSearch(
            session,
            self.samples,
            seconds=min(_LONGEST_TIMING, session.limit / 100),
            sync=_averaging_time(session) if after is None else 0.0,
            training_batch=None if after is None else after.samples.batches(after.search.rungs[0].size),
            without=(MicroBatchCallback,),  # it would hide running out of memory
        )
        self.ending = "max_bs"

    def run(self, least: int, most: int, until: float) -> None:
        """Search until `until` seconds of the lab's time are left."""
        search, layout = self.search, self.dl_state.layout
        items = min(self.session.peers.gather(self.dl_state.source.size(layout))) // (
            layout.shard.world if layout.sliced else 1
        )
        if items < most:
            most, self.ending = max(1, items), "data"
        least = min(least, most)
        obstacle = self._climb(least, most, until)
        if not search.rungs:
            ways = "min_bs=1, " * (least > 1)
            raise torch.OutOfMemoryError(
                f"Not even {self.name}={least} fits in memory. Use {ways}smaller inputs, a smaller model or mixed "
                "precision."
            )
        self.ending = obstacle or self.ending
        if search.too_large is not None:
            self._close_in(least, until)
        for _ in range(_RETIMINGS):
            best = max(map(search.rate, search.roomy()))
            contenders = [rung for rung in search.roomy() if search.rate(rung) >= _CONTENDING * best]
            if len(contenders) > 1:
                search.retime(contenders, until)

    def _climb(self, least: int, most: int, until: float) -> str | None:
        """Go up by doublings, and return what stood in the way. Those that promise little are left for last."""
        search, skipped = self.search, list[int]()
        kept = 0.25 * (self.session.left() - until)  # for timing the best sizes again, once the speed has levelled off
        size, obstacle = least, search.attempt(least)
        while obstacle is None and size < most:
            leap = search.gain() > _STEEP and 4 * size <= most and search.may_leap(4 * size)
            if leap and search.attempt(4 * size, until) is None:
                skipped.append(2 * size)
            else:
                obstacle = search.attempt(min(2 * size, most), until + kept * (search.gain() < 1 / NEAR))
            size = search.rungs[-1].size
        for size in reversed(skipped):
            search.attempt(size, until + kept / 2)
        return obstacle

    def _close_in(self, least: int, until: float) -> None:
        """Find the largest size to within an eighth, and try the largest that leaves headroom."""
        search = self.search
        while search.too_large and search.too_large - (fits := search.rungs[-1].size) > max(1, fits // 8):
            if search.attempt((fits + search.too_large) // 2, until) == "time":
                self.ending = "time"
                return
        roomy = int((1 - HEADROOM) * search.rungs[-1].size)
        roomy -= roomy % 8 if roomy >= 32 else 0
        if roomy >= least and all(rung.size != roomy for rung in search.rungs):
            search.attempt(roomy, until)

    def _chosen(self) -> SizeTrial:
        search = self.search
        best = max(map(search.rate, search.roomy()))
        return next(rung for rung in search.roomy() if search.rate(rung) >= NEAR * best)

    @property
    def suggested(self) -> int:
        """The smallest size near the best speed, among those with headroom."""
        return self.factor * self._chosen().size

    @property
    def largest(self) -> int:
        """The largest size that has run."""
        return self.factor * self.search.rungs[-1].size

    def summary(self) -> list[str]:
        """What the numbers alone do not say."""
        lines = [f"{self.name}: {self.largest} is {_ENDINGS[self.ending]}."]
        if self.ending == "time" and self.suggested == self.largest:
            lines.append(f"{self.name}: the speed had not levelled off, so {self.suggested} may be much too small.")
        if self.unread:
            lines.append(
                f"{self.name}: items differ in length and there was time to read only {self.samples.read}, so a longer "
                "one may need more memory. Raise time_limit, or add MicroBatchCallback."
            )
        return lines

    def curve(self) -> plots.Curve:
        """Speed and memory at each size."""
        rungs, ranks = self.search.rungs, self.session.peers.world
        return plots.Curve(
            title="Training" if self.name == "bs" else "Validation",
            setting=self.name,
            values=[self.factor * rung.size for rung in rungs],
            rates=[ranks * self.search.rate(rung) for rung in rungs],
            suggested=self.suggested,
            second_name="Peak memory (MiB)",
            second=[rung.peak / 2**20 for rung in rungs],
            edge=(self.largest, f"largest that fits: {self.largest}") if self.ending == "memory" else None,
        )


def _averaging_time(session: TuningSession) -> float:
    """The seconds that averaging the gradients takes. It is the same at any size, and so favours larger ones."""
    comm, model = session.peers.comm, session.sandbox.learn.model
    if comm is None or session.peers.ddp is None:
        return 0.0
    total = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    group: Any = comm.data_group
    sample = torch.zeros(min(total, 2**25) // 4 + 1, device=comm.device)  # about one of DDP's buckets
    wait, seconds = device_wait(comm.device), []
    with waiting("bs_find", comm.rank, comm.timeout):
        for _ in range(5):
            began = perf_counter()
            dist.all_reduce(sample, group=group)
            wait()
            seconds.append(perf_counter() - began)
    return min(session.peers.gather(median(seconds))) * max(1.0, total / sample.nbytes)
