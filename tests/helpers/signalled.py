"""A job that SIGTERM reaches as a scheduler sends it, to the whole process group."""

import multiprocessing
import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat

from fastbatch import ResumeCallback, dls_from_dsets
from fastbatch.utils import forking
from tests.helpers.processes import wait_until


@contextmanager
def job(f, *args):
    """`f(*args)` in a process group of its own, of which nothing is left afterwards."""

    def run():
        forking.collect_only_new_objects()
        os.setsid()
        f(*args)

    process = multiprocessing.get_context("fork").Process(target=run)
    with forking.gc_disabled():
        process.start()
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def exit_code(process):
    wait_until(lambda: process.exitcode is not None)
    return process.exitcode


def terminate_the_job():
    os.killpg(0, signal.SIGTERM)


def _arrived(moment):
    """In a worker that is starting: it has been sent the dataset, and none of its own code has run."""
    if moment is not None and Path(moment).exists():
        Path(moment).unlink()
        terminate_the_job()
    return Items(moment)


class Items:
    def __init__(self, moment=None):
        self.moment = moment

    def __len__(self):
        return 160

    def __getitem__(self, i):
        return torch.tensor([i % 7, i % 5, 1.0]) + torch.rand(3), i % 2

    def __reduce__(self):
        return _arrived, (self.moment,)


def train(folder, workers=1, moment=None):
    """`moment` is "sampling" (the first worker), "starting" (that of the first pass) or "training"."""

    def arm():
        Path("armed").touch()
        os.register_at_fork(after_in_child=lambda: _arrived("armed"))

    def before_train(cb):
        if moment == "starting":
            arm()

    def after_step(cb):
        if moment == "training" and cb.train_iter == 12:
            terminate_the_job()

    torch.manual_seed(0)
    dls = dls_from_dsets(Items("armed"), bs=4, num_workers=workers, seed=0)
    cbs = [ResumeCallback(folder), Callback(before_train=before_train, after_step=after_step)]
    learn = Learner(dls, torch.nn.Linear(3, 2), CrossEntropyLossFlat(), cbs=cbs)
    if moment == "sampling":
        arm()
    learn.fit(1, 0.01)
    return learn.model.weight.detach()


def main(method, moment):
    multiprocessing.set_start_method(method, force=True)
    train("run", moment=moment)
