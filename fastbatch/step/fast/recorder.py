"""Recording the smoothed training loss, and showing it in the progress bar, without waiting for the device.

fastai fetches the loss from the GPU in every step. Here the copy is queued, and goes into the average once it has
arrived. Code that reads or sets one of the `_LATE_ATTRIBUTES` first waits for the rest, so it finds what fastai leaves.
"""

import sys
from collections import deque
from typing import Any, NamedTuple

import fastai.torch_core
import torch
from fastai.learner import AvgSmoothLoss, Learner, Recorder
from fastai.torch_core import TensorBase
from torch import Tensor

from fastbatch import compat, fastai_patches
from fastbatch.utils.host_copy import HostCopy
from fastbatch.utils.packages import is_fastai_function, keeps_fastai_methods
from fastbatch.utils.tensors import detach_plain, strip_subclass, with_type

_LATE_ATTRIBUTES = ((Learner, "smooth_loss"), (Recorder, "losses"), (AvgSmoothLoss, "val"))
#: By the id of a learner, recorder or average: the object that has losses on their way to it.
_owed: dict[int, "LateLosses"] = {}


class _Loss(NamedTuple):
    copy: HostCopy
    kind: type
    beta: float
    steps: int  # in the average, with this one


def _catch_up(holder: Any) -> None:
    if (late := _owed.get(id(holder))) is not None:
        late.catch_up()


def _references(attributes: dict[str, Any]) -> int:
    return sys.getrefcount(attributes["losses"])


_UNSHARED = _references({"losses": []})


class LateLosses:
    """Stands in for `after_batch` of `Recorder` and of `ProgressCallback`."""

    def __init__(self) -> None:
        self._pending: deque[_Loss] = deque()
        self._holders: tuple[Any, ...] = ()  # the learner, recorder and average to which those belong

    def __reduce__(self) -> tuple[Any, ...]:
        return LateLosses, ()  # CUDA's events cannot be copied

    def record(self, recorder: Any) -> None:
        """Do what `Recorder.after_batch` does."""
        learn, average = recorder.learn, recorder.smooth_loss
        if not (learn.training and len(learn.yb) and _is_usual(recorder, average, learn.loss)):
            Recorder.after_batch(recorder)
            return
        if self._holders != (learn, recorder, average):
            self.catch_up()
            self._holders = learn, recorder, average
        loss = detach_plain(learn.loss)
        loss = fastai.torch_core.maybe_gather(loss.mean() if loss.ndim else loss)
        average.count += 1
        self._pending.append(_Loss(HostCopy(loss), type(learn.loss), average.beta, average.count))
        # Code that has kept the list of losses could read it unnoticed.
        self.catch_up(wait=_references(vars(recorder)) > _UNSHARED)
        if self._pending:
            fastai_patches.call_before_access(_LATE_ATTRIBUTES, _catch_up)
            _owed.update(dict.fromkeys(map(id, self._holders), self))
        recorder.lrs.append(learn.opt.hypers[-1]["lr"])

    def catch_up(self, wait: bool = True) -> None:
        """Add the losses that have arrived to the average and the record. With `wait`, add all of them."""
        while self._pending and (wait or self._pending[0].copy.has_arrived):
            learn, recorder, average = (holder.__dict__ for holder in self._holders)
            loss = self._pending[0]
            kind = type(average["val"]) if loss.kind is Tensor else loss.kind
            biased = torch.lerp(loss.copy.wait(), strip_subclass(average["val"]), loss.beta)
            smooth = biased / (1 - loss.beta**loss.steps)
            self._pending.popleft()
            average["val"], learn["smooth_loss"] = with_type(biased, kind, {}), with_type(smooth.clone(), kind, {})
            recorder["losses"].append(with_type(smooth, kind, {}))
        for holder in () if self._pending else self._holders:
            _owed.pop(id(holder), None)

    def show(self, progress: Any) -> None:
        """Do what `ProgressCallback.after_batch` does, with the last smoothed loss that has arrived."""
        learn = progress.learn
        progress.pbar.update(learn.iter + 1)
        smooth = vars(learn).get("smooth_loss")
        if smooth is not None:
            progress.pbar.comment = f"{strip_subclass(smooth).reshape(()).tolist():.4f}"


def _is_usual(recorder: Any, average: Any, loss: Any) -> bool:
    """Whether fastai's own code would smooth this loss and no more, on tensors with nothing of the user's."""
    attributes = vars(recorder)
    return (
        isinstance(average, AvgSmoothLoss)
        and keeps_fastai_methods(average, "accumulate")
        and is_fastai_function(getattr(type(average).value, "fget", None))
        and is_fastai_function(getattr(compat.training_metrics_property(type(recorder)), "fget", None))
        and "losses" in attributes
        and not attributes.get("cancel_train")
        and not (recorder.train_metrics and recorder.learn.metrics)  # which wait for the device themselves
        and all(type(t) in (Tensor, TensorBase) and not vars(t) for t in (loss, vars(average).get("val")))
    )
