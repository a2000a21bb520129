"""Fixtures with which a test of a measurement depends on neither the speed nor the load of the machine."""

from importlib import import_module

import pytest
import torch._dynamo  # noqa: F401  (DDP imports it, and would do so anew on each forked rank)

from fastbatch.tune.trial import StepTimer
from tests.helpers import planted

_TIMING_MODULES = ("session", "stopwatch", "trial", "size_search", "sample_batches", "workers_find", "diagnose.loading")


@pytest.fixture(autouse=True)
def fewest_steps(monkeypatch):
    """Trials have few steps and no least time, so that a long time limit makes a test sure to finish but not slow."""
    init = StepTimer.__init__

    def without_least_time(timer, endless, length, comm):
        init(timer, endless, length._replace(min_seconds=0), comm)

    monkeypatch.setattr(StepTimer, "__init__", without_least_time)
    monkeypatch.setattr("fastbatch.tune.diagnose.method._MIN_STEPS", 7)
    monkeypatch.setattr("fastbatch.tune.diagnose.loading._MAX_ITEMS", 16)


@pytest.fixture
def one_larger_size(monkeypatch):
    """`diagnose` doubles the batch size only once."""
    monkeypatch.setattr("fastbatch.tune.diagnose.method._MAX_GROWTH", 2)


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only in `planted.wait`, which then returns at once, and by a microsecond at each reading."""
    now = 0.0

    def advance(seconds=1e-6):
        nonlocal now
        now += seconds
        return now

    monkeypatch.setattr(planted, "sleep", advance)
    for name in _TIMING_MODULES:
        monkeypatch.setattr(import_module(f"fastbatch.tune.{name}"), "perf_counter", advance)
