import matplotlib
import pytest
import torch
from PIL import Image
from support import make_images

matplotlib.use("Agg")
torch.set_num_threads(1)
Image.init()


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    """A folder with 60 images of different sizes in three class folders."""
    return make_images(tmp_path_factory.mktemp("images"))
