import os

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


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A folder with 60 images of different sizes in three class folders."""
    return make_images(tmp_path_factory.mktemp("images"))
