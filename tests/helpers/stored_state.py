"""The job behind tests/fixtures/*-state: checkpoints that hold the state of callbacks, a layer and the dataset.

`python stored_state.py FOLDER VERSION`, with the release of that format installed, writes them and the results that
they lead to. They are never written again. It imports nothing of the tests, since they differ between releases.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Adam
from fastai.torch_core import set_seed
from torch import nn

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets, launch


class Scaled:
    def __init__(self):
        self.x, self.scale = torch.linspace(-2, 2, 240).view(40, 6).mul(7).sin(), 1.0

    def __len__(self):
        return 40

    def __getitem__(self, i):
        return self.x[i] * self.scale, i % 3


class Anneal(Callback):
    def after_epoch(self):
        self.dls.train.dataset.scale *= 1.5
        self.model[1].negative_slope *= 3


class Declared(Callback):
    def before_fit(self):
        self.total = torch.zeros(8)

    def after_step(self):
        self.total += self.model[0].bias.detach()
        self.model[0].bias.data += self.total / 100

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class Undeclared(Callback):
    """Format 1 does not hold such state."""

    def __init__(self, every):
        self.every, self.history, self.noise = every, [], np.random.default_rng(0)

    def before_fit(self):
        self.params = list(self.model.parameters())
        self.means = {id(p): p.detach().clone() for p in self.params}

    def before_epoch(self):
        if self.epoch:
            self.opt.set_hyper("lr", self.history[-1] / 50)

    def after_step(self):
        for p in self.params if self.train_iter % self.every == 0 else ():
            self.means[id(p)].lerp_(p.detach(), self.noise.random())

    def after_epoch(self):
        self.history.append(float(self.smooth_loss))

    def after_fit(self):
        for p in self.params:
            p.data.copy_(self.means[id(p)])


def job(version, nprocs, cut=None):
    def fail(cb):
        if cb.train_iter == cut:
            raise InterruptedError("planted")

    set_seed(0)
    dls = dls_from_dsets(Scaled(), Scaled(), bs=8 // nprocs, num_workers=0, seed=0, device="cpu")
    model = nn.Sequential(nn.Linear(6, 8), nn.LeakyReLU(), nn.Linear(8, 3))
    cbs = [ResumeCallback(f"ranks-{nprocs}", 2), DDPCallback(), Anneal(), Declared(), Callback(after_batch=fail)]
    learn = Learner(dls, model, CrossEntropyLossFlat(), opt_func=Adam, cbs=cbs + [Undeclared(2)] * (version > 1))
    with suppress(InterruptedError), learn.no_bar():
        learn.fit(4, 0.02)
    return torch.cat([p.detach().flatten() for p in model.parameters()])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    results = {}
    for n in (1, 2):
        results[n] = launch(job, int(sys.argv[2]), n, nprocs=n)
        shutil.rmtree(f"ranks-{n}")
        launch(job, int(sys.argv[2]), n, 13, nprocs=n)
        for path in (path for path in Path(f"ranks-{n}").iterdir() if path.name != "fit-0.pt"):
            path.unlink()
    torch.save(results, "results.pt")
