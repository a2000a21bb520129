"""A module is the user's wherever it is installed."""

import importlib
import sys

import pytest

from fastbatch import ResumeCallback, dls_from_dsets
from tests.helpers.support import learner

SOURCE = """
import random
from torch.nn.functional import cross_entropy

noise = random.Random(0)

class Draws:
    def __len__(self): return 8
    def __getitem__(self, i): return noise.random(), i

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


def test_its_generator_draws_the_same_with_any_workers(install):
    def draws(workers):
        dls = dls_from_dsets(install().Draws(), bs=2, num_workers=workers, seed=0)
        return [x for batch, _ in dls.train for x in batch.tolist()]

    assert draws(0) == draws(2) and len(set(draws(2))) == 8


def test_an_edit_of_its_loss_is_another_run(install):
    learner(loss_func=install().loss, cbs=ResumeCallback("run")).fit(1)
    with pytest.raises(ValueError, match="loss"):
        learner(loss_func=install(factor=20).loss, cbs=ResumeCallback("run")).fit(1)
