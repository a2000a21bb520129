"""`workers_find` against planted delays and limits. test_sandbox.py shows that it leaves no trace."""

from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from torch.utils import data

from fastbatch import DDPCallback, WorkersCallback, dls_from_dsets, resources
from fastbatch.tune import workers_find
from fastbatch.tune.trial import runner
from tests.helpers.planted import Busy, Waiting
from tests.helpers.processes import on_ranks, rank
from tests.helpers.support import Noisy, learner, mlp, stock_dls


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    """Trials have their fewest steps, so that a long time limit makes a test sure to finish but not slow."""
    monkeypatch.setattr("fastbatch.tune.workers_find._MAX_TRIAL_SECONDS", 0)


def test_a_dataset_that_waits_gets_more_workers_than_cores(monkeypatch):
    monkeypatch.setattr(resources, "cpu_count", lambda: 1)
    learn = learner(dls_from_dsets(Waiting(400, 0.06), bs=2), mlp(Busy(step=0.02)), cbs=WorkersCallback(0))
    before = len(psutil.Process().children())
    assert learn.workers_find(max_workers=4, time_limit=600, show_plot=False).num_workers > 1
    assert len(psutil.Process().children()) <= before


def test_a_model_that_never_waits_for_data_gets_the_fewest():
    learn = learner(stock_dls(400, bs=2), mlp(Busy(step=0.1)))
    assert learn.workers_find(time_limit=3, show_plot=False).num_workers <= 1


def test_no_workers_are_started_that_shared_memory_cannot_hold(monkeypatch, capsys):
    monkeypatch.setattr(resources, "free_shared_memory", lambda: 100)
    assert learner(dls_from_dsets(Waiting(40, 0.01), bs=2)).workers_find(time_limit=4, show_plot=False) == (0,)
    assert "/dev/shm" in capsys.readouterr().out


def test_all_ranks_return_the_workers_that_the_slowest_needs(monkeypatch):
    """Ranks, workers and steps are real. The times follow from the workers seen to load, and not from the machine."""

    class Marking(Noisy):
        def __getitem__(self, i):
            if (worker := data.get_worker_info()) is not None:
                Path(f"worker-{rank()}-{worker.id}").touch()
            return super().__getitem__(i)

    def with_planted_times(*args, **kwargs):
        for mark in Path().glob(f"worker-{rank()}-*"):
            mark.unlink()
        result = runner.run_trial(*args, **kwargs)
        workers = len(list(Path().glob(f"worker-{rank()}-*")))
        step = {"forward": 0.05, "data": 0.08 * rank() / max(1, workers)}  # by its own times, rank 0 needs none
        return replace(result, steps=[step] * len(result.steps))

    def run():
        learn = learner(dls_from_dsets(Marking(400), bs=2), cbs=DDPCallback(timeout=60))
        return learn.workers_find(max_workers=2, time_limit=600, show_plot=False)

    monkeypatch.setattr(workers_find, "run_trial", with_planted_times)
    assert on_ranks(run, 2) == [(2,), (2,)]
