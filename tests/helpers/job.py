"""A script for real launchers. `job.py NAME [FAULT]` trains, and leaves each rank's result in NAME-RANK.pt."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    gc.disable()  # while it imports, which is most of this script's time

import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import SaveModelCallback
from fastai.metrics import accuracy

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets
from tests.helpers.processes import rank, world
from tests.helpers.support import Noisy, assert_close, learner, weights


class Fault(Callback):
    """Strikes rank 1 at step 7, once. It may "raise", "kill" it, do so while rank 0 is "busy", or "await" SIGTERM."""

    def __init__(self, kind):
        self.kind = kind

    def after_batch(self):
        if self.train_iter != 7 or Path(f"struck-{rank()}").exists():
            return
        Path(f"struck-{rank()}").touch()
        if rank() == 0:
            if self.kind == "busy":  # so that it does not notice, and its torchrun has to end it
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                time.sleep(1000)
        elif self.kind == "raise":
            raise ZeroDivisionError("planted")
        elif self.kind == "await":
            while not self.learn.ddp.hooks.comm.wants_to_stop:
                time.sleep(0.1)
        else:
            os.kill(os.getpid(), signal.SIGKILL)


def train(name, fault=None):
    dls = dls_from_dsets(Noisy(60), Noisy(21, 1), bs=12, val_bs=4, seed=0, num_workers=1)
    cbs = [SaveModelCallback(), ResumeCallback(f"{name}-checkpoints", 2), *[Fault(fault)] * bool(fault)]
    learn = learner(dls, metrics=accuracy, cbs=DDPCallback(split_batches=True))
    learn.fit(2, cbs=cbs)
    return weights(learn), list(learn.final_record), learn.get_preds()[0].as_subclass(torch.Tensor)


def main(name, fault=None):
    result = train(name, fault)
    torch.save((world(), result), f"{name}-{rank()}.pt")


def assert_two_ranks_gave_the_result_of_one(*runs):
    """Check that the commands have succeeded, and the results that ranks have left in this folder or below it."""
    assert all(run.returncode == 0 for run in runs), "".join(run.stdout + run.stderr for run in runs)
    results = [torch.load(file, weights_only=False) for file in Path().rglob("job-?.pt")]
    assert_close(results, [(2, train("alone"))] * 2, 1e-6)


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    main(*sys.argv[1:])
