"""Recognising observers: callbacks that log, save or stop a fit, and that trials therefore leave out."""

import re
from typing import Any

from fastai.callback.hook import ActivationStats
from fastai.callback.progress import ProgressCallback, ShowGraphCallback
from fastai.callback.tracker import TerminateOnNaNCallback, TrackerCallback
from fastai.callback.training import ShortEpochCallback
from fastai.learner import Recorder, SkipToEpoch

from fastbatch.loop.wrapper import Wrapper
from fastbatch.utils.packages import package_of

STEP_EVENTS = (
    "before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "before_step", "after_step",
    "after_batch",
)  # fmt: skip
_OBSERVER_CLASSES = (
    ProgressCallback, ShowGraphCallback, TrackerCallback, TerminateOnNaNCallback, ActivationStats, ShortEpochCallback,
    SkipToEpoch,
)  # fmt: skip
_OBSERVER_NAME = re.compile(
    r"(Log|Logger|Logging|Save|Saver|(?<!Gradient)(?<!Activation)Checkpoint(er)?|Resume|Tracker|CollectData"
    r"|TensorBoard|Wandb|Comet|AzureML|Neptune|ML[Ff]low)(?![a-z])"
)


def is_observer(cb: Any) -> bool:
    """Whether `cb` is an observer, judged by its class, its name and the events that it handles."""
    if isinstance(cb, Recorder):  # its work is part of every step, and other callbacks read it
        return False
    attributes = {*vars(cb), *dir(type(cb))}
    return (
        isinstance(cb, _OBSERVER_CLASSES)
        or ("remove_on_fetch" in attributes and bool(cb.remove_on_fetch))
        or any(_OBSERVER_NAME.search(cls.__name__) for cls in type(cb).__mro__)
        or ("after_epoch" in attributes and attributes.isdisjoint(STEP_EVENTS) and not isinstance(cb, Wrapper))
    )


def is_user_callback(cb: Any) -> bool:
    """Whether `cb` comes from neither fastai nor fastbatch."""
    return package_of(type(cb)) not in ("fastai", "fastbatch")
