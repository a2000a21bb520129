"""Giving every rank the metrics and predictions of all batches, in the order of one process."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from fastai.callback.core import GatherPredsCallback
from fastai.learner import AvgLoss, AvgMetric, Metric, Recorder
from fastai.metrics import (
    Dice,
    DiceMulti,
    LossMetric,
    accuracy,
    accuracy_multi,
    error_rate,
    mae,
    mse,
    msle,
    top_k_accuracy,
)

from fastbatch import compat, fastai_patches
from fastbatch.distributed.single import SingleRank
from fastbatch.utils import nested
from fastbatch.utils.patches import patched

#: `accumulate` methods that only add to these attributes. Such metrics send their sums, and no predictions.
_SUMS = {
    AvgLoss.accumulate: ("total", "count"),
    AvgMetric.accumulate: ("total", "count"),
    LossMetric.accumulate: ("total", "count"),
    Dice.accumulate: ("inter", "union"),
    DiceMulti.accumulate: ("inter", "union"),
    Metric.accumulate: (),
}
#: Metric functions that are means over items, so that slices of a batch add up to the whole.
_MEANS = (accuracy, accuracy_multi, error_rate, top_k_accuracy, mae, mse, msle)
_BATCH = ("xb", "yb", "pred", "loss")
_GATHERED = ("inputs", "preds", "targets", "losses")


@dataclass
class Record:
    """What one rank's batch adds."""

    index: int = 0
    sums: dict[int, dict[str, Any]] = field(default_factory=dict)  # by the metric's place
    batch: dict[str, Any] | None = None  # for metrics that must see the batch itself
    gathered: dict[str, Any] = field(default_factory=dict)  # for `get_preds`


def _add(a: Any, b: Any) -> Any:
    return {key: a.get(key, 0) + b.get(key, 0) for key in {**a, **b}} if isinstance(a, dict) else a + b


def _summed_attributes(metric: Any, slices: bool) -> tuple[str, ...] | None:
    """Those of `_SUMS`, or None if the metric must be shown whole batches."""
    accumulate = getattr(metric.accumulate, "__func__", None)
    if slices and accumulate is AvgMetric.accumulate:
        function = metric.func.func if isinstance(metric.func, partial) else metric.func
        if not any(function is known for known in _MEANS):
            return None
    return _SUMS.get(accumulate)


def values_from_one_rank(own_group: Any) -> AbstractContextManager[None]:
    """A metric has been shown the batches of all ranks, so it must not add up the ranks again, as torchmetrics would.

    One that is shown nothing, such as a `ValueMetric`, may well have to.
    """

    def read(value_of: Callable[[Any], Any], metric: Any) -> Any:
        shown = getattr(type(metric), "accumulate", None) is not Metric.accumulate
        with SingleRank(own_group) if shown else nullcontext():
            return value_of(metric)

    return fastai_patches.reading_metrics_with(read)


class MetricGatherer:
    """Stands between the `Recorder` and its metrics for one pass.

    A metric of unknown workings is shown every rank's batch, so it needs no notion of ranks.
    """

    def __init__(self, learn: Any, training: bool, slices: bool, own_group: Any) -> None:
        recorder = next((cb for cb in learn.cbs if isinstance(cb, Recorder)), None)
        self.learn, self.record = learn, Record()
        self.metrics = [] if recorder is None else compat.recorder_metrics(recorder, training)
        self._accumulate = [metric.accumulate for metric in self.metrics]
        self._sums = [_summed_attributes(metric, slices) for metric in self.metrics]
        self._single = SingleRank(own_group)
        self._gatherer = next((cb for cb in learn.cbs if isinstance(cb, GatherPredsCallback)), None)

    @property
    def needs_batches(self) -> bool:
        """Whether some metric must be shown the batches."""
        return None in self._sums

    @contextmanager
    def recording(self, index: int) -> Iterator[Record]:
        """Divert what one batch would add into a record."""
        self.record = Record(index)
        lists = self._lists()
        lengths = {name: len(values) for name, values in lists.items()}
        try:
            with ExitStack() as stack:
                for place, metric in enumerate(self.metrics):
                    stack.enter_context(patched(metric, accumulate=partial(self._divert, place)))
                yield self.record
        finally:
            for name, values in lists.items():
                if len(values) > lengths[name]:
                    self.record.gathered[name] = nested.detached(values.pop())

    def _lists(self) -> dict[str, list[Any]]:
        held = {} if self._gatherer is None else vars(self._gatherer)
        return {name: held[name] for name in _GATHERED if isinstance(held.get(name), list)}

    def _divert(self, place: int, learn: Any) -> None:
        if (names := self._sums[place]) is None:
            terms = {
                k: v for k, v in getattr(learn.loss_func, "__dict__", {}).items() if torch.is_tensor(v) and not v.ndim
            }
            batch = {name: getattr(learn, name) for name in _BATCH}
            self.record.batch = self.record.batch or nested.detached({**batch, "terms": terms})
            return
        blank = copy(self.metrics[place])
        blank.reset()
        with self._single:
            self._accumulate[place].__func__(blank, learn)
        self.record.sums[place] = {name: nested.detached(getattr(blank, name)) for name in names}

    def absorb(self, records: list[Record], slices: bool, device: Any) -> None:
        """Add `records`: one batch each or, with `slices`, the parts of one batch."""
        for record in records:
            for place, sums in record.sums.items():
                for name, value in sums.items():
                    setattr(self.metrics[place], name, _add(getattr(self.metrics[place], name), value))
        for record in _joined(records) if slices else records:
            for name, value in record.gathered.items():
                self._lists()[name].append(value)
            if record.batch is not None:
                batch = nested.map_tensors(lambda t: t.to(device), record.batch)
                terms = batch.pop("terms")  # scalars that the loss has noted down
                noted = patched(self.learn.loss_func, **terms) if terms else nullcontext()
                with patched(self.learn, iter=record.index, **batch), noted, self._single:
                    for accumulate, names in zip(self._accumulate, self._sums, strict=True):
                        if names is None:
                            accumulate(self.learn)


def _joined(records: list[Record]) -> list[Record]:
    """The slices of a batch as the whole batch. Each part that was padded to a width of its own stays apart."""
    records = [record for record in records if record.batch is not None or record.gathered]
    if not records:
        return []
    try:
        gathered = nested.join_rows([record.gathered for record in records])
        batches = [record.batch for record in records if record.batch is not None]
        return [Record(records[0].index, {}, nested.join_rows(batches) if batches else None, gathered)]
    except ValueError:
        return records
