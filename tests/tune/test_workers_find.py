"""`workers_find` against planted delays and limits. test_sandbox.py shows that it leaves no trace."""

from dataclasses import replace
from pathlib import Path

import psutil
from fastai.data.core import DataLoaders
from torch.utils import data

from fastbatch import DDPCallback, WorkersCallback, dls_from_dsets, resources
from fastbatch.tune import trial, workers_find
from tests.helpers.planted import Busy, Waiting
from tests.helpers.processes import on_ranks, rank
from tests.helpers.support import Noisy, learner, mlp, stock_dls


def test_a_dataset_that_waits_gets_more_workers_than_cores(monkeypatch):
    monkeypatch.setattr(resources, "cpu_count", lambda: 1)
    learn = learner(dls_from_dsets(Waiting(400, 0.05), bs=2), mlp(Busy(step=0.01)), cbs=WorkersCallback(0))
    before = len(psutil.Process().children())
    assert learn.workers_find(max_workers=2, time_limit=600, show_plot=False).num_workers == 2
    assert len(psutil.Process().children()) <= before


def test_the_workers_of_to_fast_do_not_override_those_of_a_trial():
    class Marking(Noisy):
        def __getitem__(self, i):
            Path(f"workers-{getattr(data.get_worker_info(), 'num_workers', 0)}").touch()
            return super().__getitem__(i)

    learn = learner().to_fast(num_workers=0)
    learn.dls = dls = DataLoaders(data.DataLoader(Marking(24), 2), device="cpu")
    learn.workers_find(max_workers=1, time_limit=600, show_plot=False)
    assert sorted(path.name for path in Path().iterdir()) == ["workers-0", "workers-1"] and learn.dls is dls


def test_a_model_that_never_waits_for_data_gets_the_fewest(clock):
    learn = learner(stock_dls(400, bs=2), mlp(Busy(step=0.1)))
    assert learn.workers_find(time_limit=600, show_plot=False).num_workers == 0


def test_counts_between_two_doublings_are_tried(monkeypatch):
    tried = []

    def planted_trial(sandbox, length, dl_state, comm):
        tried.append(count := dl_state.options.num_workers)
        step = {"forward": 0.01, "data": max(0.0, 0.06 / max(1, count) - 0.01)}  # six keep up with the model
        return trial.TrialResult([step] * length.min_steps, [2] * length.min_steps, 1, resources.available_memory())

    monkeypatch.setattr(workers_find, "run_trial", planted_trial)
    assert learner(stock_dls(400, bs=2)).workers_find(time_limit=600, show_plot=False) == (6,)
    assert tried == [0, 1, 2, 4, 8, 6, 5]


def test_no_workers_are_started_that_shared_memory_cannot_hold(monkeypatch, capsys, clock):
    monkeypatch.setattr(resources, "free_shared_memory", lambda: 100)
    assert learner(dls_from_dsets(Waiting(40, 0.01), bs=2)).workers_find(time_limit=600, show_plot=False) == (0,)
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
        result = trial.run_trial(*args, **kwargs)
        workers = len(list(Path().glob(f"worker-{rank()}-*")))
        step = {"forward": 0.05, "data": 0.08 * rank() / max(1, workers)}  # by its own times, rank 0 needs none
        return replace(result, steps=[step] * len(result.steps))

    def run():
        learn = learner(dls_from_dsets(Marking(400), bs=2), cbs=DDPCallback(timeout=60))
        return learn.workers_find(max_workers=2, time_limit=600, show_plot=False)

    monkeypatch.setattr(workers_find, "run_trial", with_planted_times)
    assert on_ranks(run, 2) == [(2,), (2,)]
