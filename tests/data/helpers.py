"""What several of the tests of loading share."""

import psutil
import pytest
import torch
from fastai.vision.core import PILImage
from torch.utils.data import default_collate

#: Each feature of an item is its index.
NUMBERED = [(torch.full((6,), float(i), dtype=torch.float64), torch.tensor(i % 3)) for i in range(24)]


def forbidden(*args, **kwargs):
    pytest.fail("The slow path was taken.")  # not an `Exception`, so no fallback can catch it


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def column(dl, index=0):
    """Return one part of all batches as a flat list."""
    return [value for batch in dl for value in batch[index].tolist()]


def darken(image: PILImage):
    return image.point(lambda value: value // 2)


def fill(items):
    """Collate, with features of -1 in place of each item that is None."""
    return default_collate([item or (torch.full((6,), -1.0).double(), torch.tensor(0)) for item in items])


class Window:
    """A sampler of eight indices that start at its epoch, which it keeps under a name of its own."""

    start = 0

    def set_epoch(self, epoch):
        self.start = epoch

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(range(self.start, self.start + 8))


class WindowByEpoch(Window):
    """Keeps it under the usual name."""

    epoch = 0
    start = property(lambda self: self.epoch, lambda self, value: setattr(self, "epoch", value))
