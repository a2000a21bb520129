"""Layers, datasets, losses and callbacks with a planted fault, delay or quirk."""

import gc
from contextlib import contextmanager
from functools import partial
from multiprocessing.util import register_after_fork
from time import sleep

import torch
from fastai.callback.core import Callback
from fastai.data.load import SkipItemException
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from torch import nn
from torch.nn import functional
from torch.utils import data

from tests.helpers.processes import world
from tests.helpers.support import Noisy, points


class Holds(nn.Module):
    """Runs out of memory above a number of items: in forward, or in backward once the last layer has its gradient."""

    def __init__(self, train=None, valid=None, where="forward"):
        super().__init__()
        self.most, self.where = {True: train, False: valid}, where

    def forward(self, x):
        def overflow(*_):
            raise torch.OutOfMemoryError("CUDA out of memory")

        if len(x) > (self.most[self.training] or len(x)):
            x.register_hook(overflow) if self.where == "backward" and self.training else overflow()
        return x


def wait(seconds):
    """Take this long: in real time, or on the `clock` of the tuning tests."""
    sleep(seconds)


class Waiting(Noisy):
    """A dataset that sleeps for each item, as one on a slow disk does."""

    def __init__(self, n, seconds):
        super().__init__(n)
        self.seconds = seconds

    def __getitem__(self, i):
        wait(self.seconds)
        return super().__getitem__(i)


class Busy(nn.Module):
    """A layer that takes a set time for each step and for each item, however loaded the machine is."""

    def __init__(self, step=0.0, item=0.0):
        super().__init__()
        self.step, self.item = step, item

    def forward(self, x):
        wait(self.step + self.item * len(x))
        return x


class Skipping(data.Dataset):
    """A dataset that skips every seventh item."""

    def __len__(self):
        return 40

    def __getitem__(self, i):
        if i % 7 == 3:
            raise SkipItemException
        return points(40)[i]


class PowerCut(Exception):
    """The error with which a test interrupts a run."""


class Cut(Callback):
    """Raises `PowerCut` in batch `at`, counted from 1 over all fits. Among ranks, only training batches count."""

    def __init__(self, at):
        self.left = at

    def after_batch(self):
        self.left -= self.training or world() == 1
        if self.left == 0:
            raise PowerCut("planted")


class Tempered(nn.Module):
    """A loss that has a parameter of its own, and stores its value in `ce` for a metric to read."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, pred, y):
        self.ce = functional.cross_entropy(pred * self.temperature, y)
        return self.ce


CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=torch.float64)


def summed(pred, y):
    return functional.cross_entropy(pred, y, reduction="sum") / 10


LOSSES = {
    "mean": CrossEntropyLossFlat(),
    "sum": CrossEntropyLossFlat(reduction="sum"),
    "a function that sums": summed,
    "class weights": CrossEntropyLossFlat(weight=CLASS_WEIGHTS.float()),
    "a class of weight zero": nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2, 0], dtype=torch.float64)),
    "ignore_index": nn.CrossEntropyLoss(ignore_index=0),
    "partial": partial(functional.cross_entropy, weight=CLASS_WEIGHTS, ignore_index=1, label_smoothing=0.1),
    "smoothing": LabelSmoothingCrossEntropy(),
}


@contextmanager
def garbage_for_children(make):
    """Turn the result of `make()` into old garbage, and have each forked child allocate enough to collect it."""

    class Key:
        pass

    key, cycle = Key(), [make()]
    register_after_fork(key, lambda _: [[] for _ in range(2_000_000)])
    cycle.append(cycle)
    gc.collect()
    del cycle
    try:
        yield
    finally:
        gc.collect()  # or a child of a later test would
