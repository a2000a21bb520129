"""Fitting a learner among ranks and in micro-batches, to compare it with stock fastai."""

import warnings
from functools import partial
from pathlib import Path

import torch
from fastai.callback.core import Callback
from torch.distributed.nn.functional import all_gather
from torch.nn import functional

import fastbatch
from fastbatch import DDPCallback, MicroBatchCallback
from tests.helpers.processes import on_ranks, world

PACKAGE = str(Path(fastbatch.__file__).parent)


class SetLoss(Callback):
    """Sets the loss to `f(learn)`, or adds that."""

    def __init__(self, f, add=False):
        self.f, self.add = f, add

    def after_loss(self):
        term = self.f(self.learn)
        self.learn.loss_grad = self.loss_grad + term if self.add else term
        self.learn.loss = self.loss + term if self.add else term.clone()


def contrastive(pred, y, gather=lambda z: torch.cat(all_gather(z)) if world() > 1 else z):
    z = gather(pred)
    return functional.cross_entropy(z[:, :2] @ z[:, 1:].T, torch.arange(len(z)))


def fit(learn, *kinds):
    """Return all that a fit with these callbacks has trained and logged, and fastbatch's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, cbs=[kind() for kind in kinds])
    warned = [str(w.message) for w in caught if w.filename.startswith(PACKAGE) and w.category is UserWarning]
    trained = torch.cat([p.detach().flatten() for group in learn.opt.param_lists for p in group])
    return (trained, learn.recorder.values), warned


def ddp():
    return DDPCallback(split_batches=True, timeout=60)


def in_every_way(run, nprocs=2):
    """Return what `run(*kinds)` gives in micro-batches of one item, and on each rank without and in micro-batches."""
    by_rank = on_ranks(lambda: [run(ddp), run(ddp, partial(MicroBatchCallback, 2))], nprocs)
    return [run(partial(MicroBatchCallback, 1)), *(result for results in by_rank for result in results)]
