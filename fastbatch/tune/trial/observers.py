"""Telling the callbacks that shape a step from those that only watch it."""

import re
from typing import Any

from fastai.callback.hook import ActivationStats
from fastai.callback.progress import ProgressCallback, ShowGraphCallback
from fastai.callback.tracker import TerminateOnNaNCallback, TrackerCallback
from fastai.callback.training import ShortEpochCallback
from fastai.learner import Recorder, SkipToEpoch

from fastbatch.loop.wrapper import Wrapper

STEP_EVENTS = (
    "before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "before_step", "after_step",
    "after_batch",
)  # fmt: skip


_ONLOOKERS = (
    ProgressCallback, ShowGraphCallback, TrackerCallback, TerminateOnNaNCallback, ActivationStats, ShortEpochCallback,
    SkipToEpoch,
)  # fmt: skip


_ONLOOKER_NAME = re.compile(
    r"(Log|Logger|Logging|Save|Saver|(?<!Gradient)(?<!Activation)Checkpoint(er)?|Resume|Tracker|CollectData"
    r"|TensorBoard|Wandb|Comet|AzureML|Neptune|ML[Ff]low)(?![a-z])"
)


def is_observer(cb: Any) -> bool:
    """Whether a callback checkpoints, logs, tracks or cuts a fit short, as opposed to shaping its steps."""
    if isinstance(cb, Recorder):  # its work is part of every step, and other callbacks read it
        return False
    own = vars(cb).keys() | set(dir(type(cb)))
    return (
        isinstance(cb, _ONLOOKERS)
        or ("remove_on_fetch" in own and bool(cb.remove_on_fetch))
        or any(_ONLOOKER_NAME.search(kind.__name__) for kind in type(cb).__mro__)
        or ("after_epoch" in own and own.isdisjoint(STEP_EVENTS) and not isinstance(cb, Wrapper))
    )  # fmt: skip


def is_users(cb: Any) -> bool:
    """Whether a callback is neither fastai's nor ours."""
    return type(cb).__module__.partition(".")[0] not in ("fastai", "fastbatch")
