"""A log of the shapes that the model really sees."""

# %% ../../../nbs/tutorial_sizes.ipynb #api
from typing import Any

import pandas as pd
from fastai.callback.progress import ProgressCallback
from torch import Tensor

from fastbatch.callback.shapes.runs import Run, Runs, describe
from fastbatch.data.epoch_seed import EpochSeed
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources import source_for
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Body
from fastbatch.output import say
from fastbatch.step.way import loaded_item_count
from fastbatch.utils import checks, nested

#: The runs of one epoch, by rank and phase.
Epoch = dict[tuple[int, str], list[Run]]


class ShapeLogCallback(HookedCallback):
    """Prints the sizes in effect, and then each run of equal batches with the reason why it differs."""

    order = ProgressCallback.order - 1  # so that the first line comes above fastai's table

    def __init__(
        self,
        *,
        every_batch: bool = False,  # Also print a line for each batch
        **unknown: Any,
    ) -> None:
        checks.known_options("ShapeLogCallback", unknown, ["every_batch"])
        self.every_batch = checks.flag("every_batch", every_batch)
        self._epochs: list[tuple[int, Epoch]] = []
        self._open: dict[str, Runs] = {}
        self._recording: Runs | None = None
        self._last: Any = None  # the shapes of the last batch, to count a repeat cheaply
        self._printed: dict[str, list[str]] = {}

    def to_df(self) -> pd.DataFrame:
        """One row for each run of equal batches in the last fit, in order, with those of all ranks."""
        rows = [
            (epoch, phase, rank, run.batches, run.sizes[1], run.shapes, run.note)
            for epoch, runs in self._epochs
            for (rank, phase), each in runs.items()
            for run in each
        ]
        return pd.DataFrame(rows, columns=["epoch", "phase", "rank", "batches", "bs", "shapes", "note"])

    def before_fit(self) -> None:
        if self.hooks.fitting and self.hooks.stages == ["fit"]:
            self._epochs, self._printed = [], {}
            say(self._headline())

    def _dl_state(self, dl: Any) -> LoaderState:
        if isinstance(dl, PlannedLoader):
            return dl.dl_state
        source = source_for(dl)
        return LoaderState(source, source.options(), EpochSeed(0))

    def _headline(self) -> str:
        train, *rest = (self.hooks.loaders.for_pass(dl, not i) for i, dl in enumerate(self.learn.dls.loaders[:2]))
        dl_state = self._dl_state(train)
        bs, shard = dl_state.options.bs, dl_state.shard
        ranks = f"{shard.world} process{'es' * (shard.world > 1)}"
        size = f"batches as the loader makes them, {ranks}"
        if bs is not None:
            size = f"batch {shard.local_bs(bs)} per process, {shard.global_bs(bs)} global on {ranks}"
        count = dl_state.worker_count()
        parts, workers = [size, f"{len(train)} steps an epoch"], f"{count} worker{'s' * (count != 1)}"
        for valid in (self._dl_state(dl) for dl in rest if len(dl)):
            parts.append(f"validation batch {valid.options.bs or 'as made'}")
            workers += f" ({valid.worker_count()} in validation)" * (valid.worker_count() != count)
        return "fastbatch: " + ", ".join([*parts, workers])

    # Recording

    def wrap_epoch(self, inner: Body) -> None:
        fitting, complete = self.hooks.fitting, False
        try:
            inner()
            complete = True
        finally:
            if fitting:
                self._close_epoch(complete)

    def wrap_pass(self, inner: Body, training: bool) -> None:
        runs = self._open.setdefault("train" if training else "valid", Runs()) if self.hooks.in_own_pass else None
        outer, self._recording, self._last = self._recording, runs, None
        try:
            inner()
        finally:
            self._recording, self._last = outer, None

    def wrap_do_one_batch(self, inner: Body) -> None:
        step = self.hooks.step
        if (runs := self._recording) is not None and not (step and step.way.is_repeating):
            held = vars(self.learn)
            xb, yb = held["xb"], held["yb"]
            idle = step is not None and step.way.runs_placeholder
            # The usual case, plain tensors in the shapes of the batch before, is counted without being described.
            signature = [t.shape if type(t) is Tensor else object() for t in (*xb, *yb)], idle
            if signature == self._last and not self.every_batch:
                runs.runs[-1].batches += 1
            else:
                self._last = signature
                self._record(xb, yb, idle, runs)
        inner()

    def _record(self, xb: Any, yb: Any, idle: bool, runs: Runs) -> None:
        shapes: list[tuple[int, ...]] = []
        form = " -> ".join(", ".join(describe(part, shapes) for part in side) for side in (xb, yb))
        runs.add(run := self._new_run(form, shapes, idle, runs))
        if self.every_batch:
            phase = "train" if self.training else "valid"
            say(f"  epoch {self.epoch} {phase} batch {self.iter}: {run.shapes}", mid_pass=True)

    def _new_run(self, form: str, shapes: list[tuple[int, ...]], idle: bool, runs: Runs) -> Run:
        if idle:
            return Run("nothing", (), (0, 0), "too few items for every process; this one only joins the averaging")
        rows = nested.count_items((*self.learn.xb, *self.learn.yb), loaded_item_count(self.hooks.current_iterator))
        ranges = tuple(tuple((int(n), int(n)) for n in shape) for shape in shapes)
        return Run(form, ranges, (rows, rows), self._reason(rows, runs))

    def _reason(self, rows: int, runs: Runs) -> str:
        """Return why a batch of `rows` differs from the one before."""
        learn, current = self.learn, self.hooks.current_iterator
        dl, step_info = learn.dl, current and current.step_info
        bs = getattr(dl, "bs", getattr(dl, "batch_size", None))
        loaded = step_info.loaded if step_info and dl.dl_state.source.in_workers else rows
        whole, full = (step_info.planned, current.layout.bs) if step_info and current else (rows, bs)
        if step_info and step_info.lost:
            return f"{len(step_info.lost)} of its items skipped"
        if bs is None or full is None:
            return "as the loader makes them"
        if rows != loaded and (self.hooks.step is not None or not learn.training or "micro_batch" in vars(learn)):
            if rows < loaded:
                return f"micro-batches of a batch of {loaded}"
            return "changed by a callback or the collate function"
        if learn.iter >= learn.n_iter - 1 and whole < full:
            return f"short last batch: {whole} item{'s' * (whole != 1)} left"
        if learn.iter >= learn.n_iter - 1 and whole == full + 1:
            return "a lone last item joined this batch, since BatchNorm cannot train on one"
        if rows != loaded or whole != full:
            return "changed by a callback, the loader or its collate function"
        if runs.runs:
            return "full batches again" if runs.runs[-1].sizes[1] != rows else "other lengths than the batch before"
        if learn.training:
            return "full batches" if rows == whole else f"this process's share of {whole}"
        mult = dl.dl_state.options.val_mult if isinstance(dl, PlannedLoader) else None
        return "the validation loader's size" if mult is None else f"{mult:g} × training: validation keeps no gradients"

    # Reporting

    def _close_epoch(self, complete: bool) -> None:
        """Store and print the runs of all ranks. After an error the others cannot be asked, so only this rank's."""
        own, self._open = {phase: list(runs) for phase, runs in self._open.items()}, {}
        comm = self.hooks.comm
        everyone = {comm.rank: own}
        if complete:
            everyone = dict(enumerate(comm.all_gather_object("the end of an epoch's shape log", own)))
        phases = [phase for phase in ("train", "valid") if any(phase in runs for runs in everyone.values())]
        epoch = {(rank, phase): runs.get(phase, []) for phase in phases for rank, runs in everyone.items()}
        self._epochs.append((self.learn.epoch, epoch))
        for phase in phases:
            lines = _lines(phase, {rank: runs for (rank, p), runs in epoch.items() if p == phase}, comm.world > 1)
            # Ranges of lengths shift a little with every shuffle, which is no news.
            compared = [line if "vary" not in line else "vary" for line in lines]
            if lines and compared != self._printed.get(phase):
                self._printed[phase] = compared
                say("\n".join(lines), mid_pass=not complete)


def _lines(phase: str, by_rank: dict[int, list[Run]], name_ranks: bool) -> list[str]:
    """Return a line for each run. A run that several ranks have is printed once."""
    ranks: dict[tuple[int, str], list[int]] = {}
    for rank, runs in by_rank.items():
        for place, run in enumerate(runs):
            ranks.setdefault((place, f"{run.batches:>4} × {run.size:<4} {run.shapes}  ({run.note})"), []).append(rank)
    lines = []
    for (_, text), which in sorted(ranks.items(), key=lambda entry: entry[0][0]):
        who = "each rank" if len(which) == len(by_rank) > 1 else f"rank {','.join(map(str, which))}"
        lines.append(f"  {phase} {f'{who:<9} ' if name_ranks else ''}{text}")
    return lines
