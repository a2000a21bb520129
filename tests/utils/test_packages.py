"""A module's code belongs to a run wherever it is installed."""

import importlib
import sys

import pytest

from fastbatch import ResumeCallback
from tests.helpers.support import learner

SOURCE = """
from torch.nn.functional import cross_entropy

def loss(pred, y): return {factor} * cross_entropy(pred, y)
"""


@pytest.fixture(params=["project", "site-packages"])
def install(request, tmp_path, monkeypatch):
    (folder := tmp_path / request.param).mkdir()
    monkeypatch.syspath_prepend(folder)

    def run(factor=1):
        (folder / "my_library.py").write_text(SOURCE.format(factor=factor))
        sys.modules.pop("my_library", None)
        importlib.invalidate_caches()
        return importlib.import_module("my_library")

    yield run
    del sys.modules["my_library"]


def test_an_edit_of_its_loss_is_another_run(install):
    learner(loss_func=install().loss, cbs=ResumeCallback("run")).fit(1)
    with pytest.raises(ValueError, match="loss"):
        learner(loss_func=install(factor=20).loss, cbs=ResumeCallback("run")).fit(1)
