"""Giving every rank the metrics and predictions of all batches, in the order of one process.

While a rank runs a batch, what it would add to the metrics and predictions is put in a record. The ranks exchange their
records, and each adds all of them. A metric that is known to keep only sums sends those; any other gets the batch.
"""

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
    AccumMetric,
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
from fastbatch.distributed.single_rank import SingleRank
from fastbatch.utils import nested
from fastbatch.utils.log import logger
from fastbatch.utils.packages import package_of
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
#: The attributes of the learner that a metric may read, and the lists that `GatherPredsCallback` fills.
_BATCH_ATTRS = ("xb", "yb", "pred", "loss")
_PREDICTION_LISTS = ("inputs", "preds", "targets", "losses")


@dataclass
class BatchRecord:
    """What one rank's batch adds to the metrics and to the result of `get_preds`."""

    index: int = 0  # of the batch in the pass
    # A validation batch that was doubled by default has an entry in these lists for each of its halves.
    sums: list[tuple[int, dict[str, Any]]] = field(default_factory=list)  # a metric's position, and sums by attribute
    batches: list[dict[str, Any]] = field(default_factory=list)  # for metrics that must see the batch itself
    predictions: dict[str, list[Any]] = field(default_factory=dict)  # by the name of the list


def _add(a: Any, b: Any) -> Any:
    """Add two sums. `DiceMulti` keeps dicts of them, by class."""
    return {key: a.get(key, 0) + b.get(key, 0) for key in {**a, **b}} if isinstance(a, dict) else a + b


def _summed_attributes(metric: Any, slices: bool) -> tuple[str, ...] | None:
    """Return the attributes in which `metric` keeps its sums, or None if it must be shown whole batches."""
    accumulate = getattr(metric.accumulate, "__func__", None)
    return None if slices and accumulate is AvgMetric.accumulate and not is_mean(metric) else _SUMS.get(accumulate)


def _reads_no_inputs(metric: Any) -> bool:
    """Whether fastai's own code accumulates `metric`, from predictions and targets alone."""
    own = vars(metric).get("accumulate")
    is_stock = type(metric).accumulate in (AccumMetric.accumulate, AvgMetric.accumulate)
    return is_stock and (own is None or package_of(getattr(own, "func", own)) == "fastbatch")


def is_mean(metric: Any) -> bool:
    """Whether `metric` averages a function that is known to be a mean over items."""
    function = getattr(metric, "func", None)
    function = function.func if isinstance(function, partial) else function
    return isinstance(metric, AvgMetric) and any(function is known for known in _MEANS)


def single_rank_metric_values(own_group: Any) -> AbstractContextManager[None]:
    """Have metrics compute their value as a job of one rank, inside the block.

    They have seen the batches of all ranks, so they must not add up the ranks again, as torchmetrics would. A metric
    that accumulates nothing, such as a `ValueMetric`, may well have to, and keeps the real process group.
    """

    def read(value_of: Callable[[Any], Any], metric: Any) -> Any:
        accumulates = getattr(type(metric), "accumulate", None) is not Metric.accumulate
        with SingleRank(own_group) if accumulates else nullcontext():
            return value_of(metric)

    return fastai_patches.reading_metrics_with(read)


class MetricGatherer:
    """Records what this rank's batches add to the metrics and predictions of one pass, and adds all ranks' records."""

    def __init__(self, learn: Any, training: bool, slices: bool, own_group: Any) -> None:
        recorder = next((cb for cb in learn.cbs if isinstance(cb, Recorder)), None)
        self.learn = learn
        self.metrics = [] if recorder is None else compat.recorder_metrics(recorder, training)
        self._accumulate = [metric.accumulate for metric in self.metrics]
        self._summed = [_summed_attributes(metric, slices) for metric in self.metrics]
        shown = [metric for metric, names in zip(self.metrics, self._summed, strict=True) if names is None]
        self._needs_inputs = not all(map(_reads_no_inputs, shown))
        self._single_rank = SingleRank(own_group)
        self._gather_preds = next((cb for cb in learn.cbs if isinstance(cb, GatherPredsCallback)), None)
        if self.needs_batches:
            unknown = [type(metric).__name__ for metric in shown]
            logger.debug("The ranks exchange their batches, since these metrics are not known to be sums: %s", unknown)

    @property
    def needs_batches(self) -> bool:
        """Whether some metric must be shown the batches themselves."""
        return None in self._summed

    @contextmanager
    def recording(self, index: int) -> Iterator[BatchRecord]:
        """Put what the batch inside the block would add to the metrics and predictions into a record instead."""
        record = BatchRecord(index)
        lists = self._prediction_lists()
        lengths = {name: len(values) for name, values in lists.items()}
        try:
            with ExitStack() as stack:
                for position, metric in enumerate(self.metrics):
                    stack.enter_context(patched(metric, accumulate=partial(self._record_metric, record, position)))
                yield record
        finally:
            for name, values in lists.items():
                if len(values) > lengths[name]:
                    record.predictions[name] = [nested.detached(value) for value in values[lengths[name] :]]
                    del values[lengths[name] :]

    def _prediction_lists(self) -> dict[str, list[Any]]:
        attrs = {} if self._gather_preds is None else vars(self._gather_preds)
        return {name: attrs[name] for name in _PREDICTION_LISTS if isinstance(attrs.get(name), list)}

    def _record_metric(self, record: BatchRecord, position: int, learn: Any) -> None:
        names = self._summed[position]
        if names is None:
            if position == self._summed.index(None):
                record.batches.append(_current_batch(learn, self._needs_inputs))
            return
        blank = copy(self.metrics[position])
        blank.reset()
        with self._single_rank:
            self._accumulate[position].__func__(blank, learn)
        record.sums.append((position, {name: nested.detached(getattr(blank, name)) for name in names}))

    def add_records(self, records: list[BatchRecord], slices: bool, device: Any) -> None:
        """Add `records` to the metrics and predictions. Each is a batch or, with `slices`, a slice of the same one."""
        for record in records:
            for position, sums in record.sums:
                metric = self.metrics[position]
                for name, value in sums.items():
                    setattr(metric, name, _add(getattr(metric, name), value))
        for record in _join_slices(records) if slices else records:
            for name, values in record.predictions.items():
                self._prediction_lists()[name].extend(values)
            for batch in record.batches:
                self._show_batch(record.index, nested.map_tensors(lambda t: t.to(device), batch))

    def _show_batch(self, index: int, batch: dict[str, Any]) -> None:
        """Have the metrics that need it accumulate `batch`, as if this learner had just run it."""
        loss_terms = batch.pop("loss_terms")
        with_terms = patched(self.learn.loss_func, **loss_terms) if loss_terms else nullcontext()
        with patched(self.learn, iter=index, **batch), with_terms, self._single_rank:
            for accumulate, names in zip(self._accumulate, self._summed, strict=True):
                if names is None:
                    accumulate(self.learn)


def _current_batch(learn: Any, with_inputs: bool) -> dict[str, Any]:
    """Return what a metric may read of the current batch, with the scalars that the loss function keeps on itself."""
    batch = {name: getattr(learn, name) for name in _BATCH_ATTRS} | ({} if with_inputs else {"xb": ()})
    loss_attrs = getattr(learn.loss_func, "__dict__", {})
    batch["loss_terms"] = {k: v for k, v in loss_attrs.items() if torch.is_tensor(v) and not v.ndim}
    return dict(nested.detached(batch))


def _join_slices(records: list[BatchRecord]) -> list[BatchRecord]:
    """Return the slices of a batch as one record, or separately if each was padded to a width of its own."""
    records = [record for record in records if record.batches or record.predictions]
    if not records:
        return []
    try:
        predictions = nested.join_rows([record.predictions for record in records])
        batches = [record.batches for record in records if record.batches]
        joined = nested.join_rows(batches) if batches else []
        return [BatchRecord(records[0].index, batches=joined, predictions=predictions)]
    except ValueError:
        return records
