"""A module's code belongs to a run, and its objects to the learner, wherever it is installed."""

import importlib
import sys

import pytest

from fastbatch import ResumeCallback
from tests.helpers.support import learner

SOURCE = """
from fastai.callback.core import Callback
from torch.nn.functional import cross_entropy

class Counter:
    steps = 0

class Counting(Callback):
    def __init__(self): self.counter = Counter()
    def before_step(self): self.counter.steps += 1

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


def test_a_trial_restores_the_helpers_of_its_callback(install):
    learn = learner(cbs=install().Counting())
    learn.fit(1)
    learn.diagnose(time_limit=0.1)
    assert learn.counting.counter.steps == len(learn.dls.train)
