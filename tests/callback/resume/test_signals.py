"""SIGTERM to a whole job, as a scheduler sends it."""

import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from torch.utils.data import DataLoader

from fastbatch import ResumeCallback, dls_from_dsets
from fastbatch.utils import signals
from tests.helpers import signalled
from tests.helpers.processes import wait_until
from tests.helpers.signalled import exit_code, job
from tests.helpers.support import Noisy, learner


class OwnLoop(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_a_loader_whose_own_workers_die_of_it():
    def run():
        def terminate(cb):
            if cb.train_iter == 2:
                signalled.terminate_the_job()
                time.sleep(0.3)

        dls = DataLoaders(OwnLoop(Noisy(50), 5, num_workers=1), OwnLoop(Noisy(5), 5), device="cpu")
        learner(dls, cbs=[ResumeCallback("run"), Callback(after_pred=terminate)]).fit(1)

    with job(run) as process:
        assert exit_code(process) == 143
    assert torch.load("run/fit-0.pt", weights_only=True)["step"] == 3


def stuck_in_c():
    """As in a collective: the wait is never interrupted, so no handler of Python's gets to run."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # which the signal then goes to
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    Path("stuck").touch()
    time.sleep(999)


class StuckItems(Noisy):
    def __getitem__(self, i):
        Path("stuck").touch()
        time.sleep(999)


def signal_twice(process, file):
    wait_until(Path(file).exists)
    process.terminate()
    time.sleep(2 * signals.SAME_REQUEST_SECONDS)
    assert process.exitcode is None
    process.terminate()


@pytest.mark.parametrize("where", ["main thread", "worker"])
def test_a_second_one_ends_a_stuck_job(where, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.1)

    def run():
        dls = dls_from_dsets((StuckItems if where == "worker" else Noisy)(20), bs=4, num_workers=1)
        learner(dls, cbs=[ResumeCallback("run"), Callback(after_step=lambda cb: stuck_in_c())]).fit(1)

    with job(run) as process:
        signal_twice(process, "stuck")
        assert exit_code(process) == 143


def test_a_second_one_waits_for_a_checkpoint_that_is_being_written(monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.1)

    def slow_disk(descriptor):
        Path("writing").touch()
        wait_until(Path("go on").exists)

    def run():
        slow_down = Callback(after_step=lambda cb: setattr(os, "fsync", slow_disk))
        learner(cbs=[ResumeCallback("run", 1), slow_down]).fit(1)

    with job(run) as process:
        signal_twice(process, "writing")
        time.sleep(0.5)
        Path("go on").touch()
        assert exit_code(process) == 143
    assert torch.load("run/fit-0.pt", weights_only=True)["step"] >= 1


def test_a_process_that_a_callback_starts_can_be_terminated_without_stopping_the_fit():
    def start_and_end(cb):
        child = multiprocessing.get_context("fork").Process(target=lambda: (Path("up").touch(), time.sleep(999)))
        child.start()
        wait_until(Path("up").exists)
        child.terminate()
        assert exit_code(child) == -signal.SIGTERM

    with job(lambda: learner(cbs=[ResumeCallback("run"), Callback(before_train=start_and_end)]).fit(1)) as process:
        assert exit_code(process) == 0
