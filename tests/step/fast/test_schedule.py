import random

import numpy as np
from fastai.callback.schedule import SchedExp, SchedLin, SchedNo, combine_scheds, combined_cos

from fastbatch import compat
from fastbatch.step.fast.schedule import value_at


def outcome(function, *args):
    try:
        return repr(np.asarray(function(*args)).tolist())
    except ValueError as error:  # past the end of a last phase that has no length
        return str(error)


def test_combined_schedules_give_fastais_values_to_the_bit():
    choice, three = random.Random(0), [SchedLin(0, 1), SchedNo(2, 2), SchedExp(3, 4)]
    schedules = [combined_cos(pct, 0.1, 1.0, 0.001) for pct in (0.0, 0.25, 0.3, 0.99, 1.0)]
    schedules += [combined_cos(0.25, *np.array([[1, 2], [3, 4], [5, 6.0]])), combine_scheds([0.2, 0.3, 0.5], three)]
    for schedule in schedules:
        assert compat.combined_schedules(schedule) is not None, "fastai has changed this; update fastbatch/compat.py"
        edges = [edge + off for edge in (0.2, 0.25, 0.3, 0.5, 0.99, 1.0) for off in (-1e-7, -1e-9, 0, 1e-9, 1e-7)]
        for position in [0, 0.0, *edges, *(choice.random() for _ in range(100))]:
            assert outcome(value_at, schedule, position) == outcome(schedule, position)
