"""Which callbacks a trial leaves out, so that it saves no weights and logs no run."""

from inspect import getattr_static
from typing import Any

from fastai.callback.core import Callback
from fastai.callback.data import CollectDataCallback
from fastai.callback.hook import ActivationStats
from fastai.callback.progress import CSVLogger, ProgressCallback, ShowGraphCallback
from fastai.callback.tracker import TerminateOnNaNCallback, TrackerCallback
from fastai.callback.training import ShortEpochCallback
from fastai.learner import Recorder, SkipToEpoch

from fastbatch.callback.resume import ResumeCallback
from fastbatch.callback.shapes import ShapeLogCallback
from fastbatch.checkpoint.inspection import STEP_EVENTS, has_event
from fastbatch.utils.packages import package_of

#: The events in which callbacks save and report, with `after_batch`. None of these four is fired in a trial.
END_EVENTS = ("after_train", "after_validate", "after_epoch", "after_fit")
_LEFT_OUT = (
    ProgressCallback, ShowGraphCallback, CSVLogger, TrackerCallback, TerminateOnNaNCallback, ActivationStats,
    CollectDataCallback, ShortEpochCallback, SkipToEpoch, ShapeLogCallback, ResumeCallback,
)  # fmt: skip
#: fastai's loggers. Each module can be imported only where its service's package is installed.
_LOGGER_MODULES = {f"fastai.callback.{name}" for name in ("azureml", "comet", "tensorboard", "wandb")}


def _is_known(kind: type) -> bool:
    return kind is not Callback and package_of(kind) in ("fastai", "fastbatch")


def is_users(cb: Any) -> bool:
    """Whether the handlers of `cb` may come from neither fastai nor fastbatch."""
    return not _is_known(type(cb))


def is_left_out(cb: Any) -> bool:
    """Whether trials run without `cb`. A callback can declare that by `run_in_trials`.

    Otherwise one of fastai's or ours is left out if it is listed here, and its subclasses with it. Any other is left
    out if it hears only of finished batches, passes or fits, since it could overwrite a file from there.
    """
    # `getattr` would go on to the learner and the model.
    if (declared := getattr_static(cb, "run_in_trials", None)) is not None:
        return not declared
    if isinstance(cb, Recorder):  # its work is part of every step, and other callbacks read it
        return False
    known = [kind for kind in type(cb).__mro__ if _is_known(kind)]
    is_logger = any(kind.__module__ in _LOGGER_MODULES for kind in known)
    if is_logger or isinstance(cb, _LEFT_OUT) or getattr_static(cb, "remove_on_fetch", False):
        return True
    return not known and has_event(cb, "after_batch", *END_EVENTS) and not has_event(cb, *STEP_EVENTS)
