"""Setting scheduled hyperparameters without tensors.

fastai's `combine_scheds`, which is behind `fit_one_cycle`, finds the current phase with a dozen operations on float32
tensors. The same operations on NumPy's float32 give the same number.
"""

from bisect import bisect_right
from typing import Any

import numpy as np
import torch
from fastai.callback.schedule import ParamScheduler
from fastai.optimizer import Optimizer

from fastbatch import compat
from fastbatch.utils.packages import keeps_fastai_methods


def value_at(schedule: Any, position: Any) -> Any:
    """Return `schedule(position)`."""
    phases = compat.combined_schedules(schedule)
    if phases is None or type(position) is not float or position < 0 or phases[0].dtype is not torch.float32:
        return schedule(position)
    bounds, schedules, now = phases[0].tolist(), phases[1], np.float32(position)
    phase = min(bisect_right(bounds, float(now)), len(bounds) - 1) - 1
    start, end = np.float32(bounds[phase]), np.float32(bounds[phase + 1])
    return schedule(position) if start == end else schedules[phase](float((now - start) / (end - start)))


def set_hypers(scheduler: Any) -> None:
    """Do what `ParamScheduler.before_batch` does."""
    if not keeps_fastai_methods(scheduler, compat.SCHEDULE_SETTER):
        ParamScheduler.before_batch(scheduler)
        return
    opt, position = scheduler.opt, scheduler.pct_train
    is_usual = type(opt) is Optimizer and keeps_fastai_methods(opt, *compat.HYPER_SETTERS)
    for name, schedule in scheduler.scheds.items():
        value = value_at(schedule, position)
        if is_usual and isinstance(value, float):
            for hypers in opt.hypers:
                hypers[name] = value
        else:
            opt.set_hyper(name, value)
