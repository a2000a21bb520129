"""A script for real launchers. `job.py NAME [FAULT]` trains, and leaves each rank's result in NAME-RANK.pt."""

import os
import signal
import sys
from pathlib import Path

import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import SaveModelCallback
from fastai.metrics import accuracy

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets
from tests.helpers.processes import rank
from tests.helpers.support import Noisy, learner, weights


class Fault(Callback):
    def __init__(self, kind):
        self.kind = kind

    def after_batch(self):
        if rank() == 1 and self.train_iter == 7 and not Path("struck").exists():
            Path("struck").touch()
            if self.kind == "raise":
                raise ZeroDivisionError("planted")
            os.kill(os.getpid(), signal.SIGKILL)


def train(name, fault=None):
    dls = dls_from_dsets(Noisy(60), Noisy(21, 1), bs=12, val_bs=4, seed=0, num_workers=1)
    cbs = [SaveModelCallback(), ResumeCallback(f"{name}-checkpoints", 2), *[Fault(fault)] * bool(fault)]
    learn = learner(dls, metrics=accuracy, cbs=DDPCallback(split_batches=True))
    learn.fit(2, cbs=cbs)
    return weights(learn), list(learn.final_record), learn.get_preds()[0].as_subclass(torch.Tensor)


if __name__ == "__main__":
    result = train(*sys.argv[1:])
    torch.save((torch.distributed.get_world_size(), result), f"{sys.argv[1]}-{rank()}.pt")
