import gc
import importlib.metadata
import os
from contextlib import suppress
from functools import cache

import matplotlib
import pytest
import torch
from PIL import Image

from tests.helpers.support import make_images

# A process that has touched CUDA cannot fork ranks, so the tests see no GPU. gpus.py hands them to those that need one.
_all_gpus = ",".join(map(str, range(torch.cuda.device_count())))
os.environ.setdefault("FASTBATCH_TEST_GPUS", _all_gpus and os.environ.get("CUDA_VISIBLE_DEVICES", _all_gpus))
os.environ["CUDA_VISIBLE_DEVICES"] = ""

matplotlib.use("Agg")
torch.set_num_threads(1)
# If the first backward pass followed a test's `torch.compile`, autograd would start threads, and ranks be spawned.
torch.ones((), requires_grad=True).backward()
Image.init()

# With more ranks than cores, gloo's thread would wake, displace the thread whose lock it needs, and spin on that lock.
with suppress(AttributeError, OSError):  # only Linux has this policy, in which a thread that wakes waits for its turn
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

# Each forked rank would read the metadata of all installed packages, to look for other backends.
importlib.metadata.entry_points = cache(importlib.metadata.entry_points)
importlib.metadata.entry_points(group="torch.distributed.backends")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the imported libraries: it takes 0.4 s to go through them, and more in a fork."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A folder with 60 images of different sizes in three class folders."""
    return make_images(tmp_path_factory.mktemp("images"))
