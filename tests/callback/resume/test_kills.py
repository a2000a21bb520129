"""Kill a job at random moments, and terminate one. FASTBATCH_KILLS=20 (`make kills`) runs the long version."""

import io
import os
import random
import signal
import threading
import time
from itertools import product
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback

from fastbatch.checkpoint.identity import data
from fastbatch.errors import RankError
from tests.helpers import signalled
from tests.helpers.processes import on_ranks, rank
from tests.helpers.scripts import small_script
from tests.helpers.signalled import exit_code, job
from tests.helpers.support import assert_close

KILLS = int(os.environ.get("FASTBATCH_KILLS", 4))
STEPS = 20  # of training in `small_script`, which writes a checkpoint after each here


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class KillSoonAfter(Callback):
    """From another thread, so that the kill lands anywhere in the steps, validation or exchanges that follow."""

    def __init__(self, step, delay):
        self.left, self.delay = step, delay

    def after_batch(self):
        self.left -= self.training
        if self.left == 0 and self.training:
            threading.Timer(self.delay, die).start()


def kill_during_write(count, moment):
    """In the middle of writing the file, or between the two renames."""
    save, replace, calls = torch.save, os.replace, [0]

    def save_half(content, file, **kwargs):
        calls[0] += isinstance(file, io.BufferedWriter)
        save(content, file, **kwargs)
        if calls[0] == count and moment == "write":
            file.truncate(file.tell() // 2)
            die()

    def replace_once(source, target):
        replace(source, target)
        if calls[0] == count and moment == "rename":
            die()

    torch.save, os.replace = save_half, replace_once


@pytest.fixture(scope="module")
def unbroken():
    return {}


@pytest.mark.parametrize("seed", range(KILLS))
def test_a_killed_job_ends_on_the_weights_of_an_unbroken_one(seed, unbroken):
    dice = random.Random(seed)
    step, victim, delay = dice.randint(1, STEPS), dice.randint(0, 1), dice.uniform(0, 0.05)
    moment = ("any", "write", "any", "rename")[seed % 4]

    def doomed():
        if moment != "any" and rank() == 0:
            kill_during_write(step, moment)
        small_script(every=1, workers=1, cbs=[KillSoonAfter(step, delay)] * (moment == "any" and rank() == victim))
        time.sleep(30)  # the kill may come after the last step

    with pytest.raises(RankError, match="killed by SIGKILL"):
        on_ranks(doomed, 2)
    assert moment != "write" or list(Path("run").glob("*.tmp"))
    if not unbroken:
        unbroken["results"] = on_ranks(lambda: small_script("unbroken"), 2)
    assert_close(on_ranks(small_script, 2), unbroken["results"], 0)


MOMENTS = list(product(["fork", "forkserver", "spawn"], ["sampling", "starting", "training"]))
if not os.environ.get("FASTBATCH_KILLS"):  # each new interpreter takes seconds
    MOMENTS = [*MOMENTS[:3], ("forkserver", "training"), ("spawn", "starting")]


@pytest.mark.parametrize(("method", "moment"), MOMENTS)
def test_sigterm_to_the_whole_job_saves_and_exits_with_143(method, moment, monkeypatch):
    monkeypatch.setattr(data, "SAMPLED_ITEMS", 64 if moment == "sampling" else 0)  # which needs no worker
    with job(signalled.main, method, moment) as process:
        assert exit_code(process) == 143
    assert torch.load("run/fit-0.pt", weights_only=True)["step"] == (13 if moment == "training" else 1)
    assert torch.equal(signalled.train("run", workers=0), signalled.train("unbroken", workers=0))
