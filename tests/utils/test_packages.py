"""A module's code belongs to a run, and its objects to the learner, wherever it is installed."""

import importlib
import sys

import pytest
import torch
from fastai.data.core import DataLoaders
from torch.utils.data import DataLoader

from fastbatch import ResumeCallback, dls_from_dsets, rebatch
from tests.helpers.support import learner, points

SOURCE = """
import numpy as np
from fastai.callback.core import Callback
from torch.nn.functional import cross_entropy

class Counter:
    steps = 0

class Counting(Callback):
    def __init__(self): self.counter = Counter()
    def before_step(self): self.counter.steps += 1

RNG = np.random.default_rng(0)

def noise(): return RNG.random()

class Rotating:
    def __init__(self): self.counter = Counter()
    def __iter__(self):
        self.counter.steps += 1
        yield from np.roll(np.arange(8), self.counter.steps).reshape(4, 2).tolist()

def loss(pred, y): return {factor} * cross_entropy(pred, y)
"""


@pytest.fixture(params=["project", "site-packages"])
def install(request, tmp_path, monkeypatch):
    (folder := tmp_path / request.param).mkdir()
    monkeypatch.syspath_prepend(folder)
    name = f"library_in_{request.param[:4]}"  # what is known of a package is kept by its name

    def run(factor=1):
        (folder / f"{name}.py").write_text(SOURCE.format(factor=factor))
        sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield run
    del sys.modules[name]


def test_an_edit_of_its_loss_is_another_run(install):
    learner(loss_func=install().loss, cbs=ResumeCallback("run")).fit(1)
    with pytest.raises(ValueError, match="loss"):
        learner(loss_func=install(factor=20).loss, cbs=ResumeCallback("run")).fit(1)


def test_a_trial_restores_the_helpers_of_its_callback(install):
    learn = learner(cbs=install().Counting())
    learn.fit(1)
    learn.diagnose(time_limit=0.1)
    assert learn.counting.counter.steps == len(learn.dls.train)


def test_its_generator_gives_the_same_items_at_any_worker_count(install):
    library = install()

    class Noisy:
        def __len__(self):
            return 8

        def __getitem__(self, i):
            return library.noise(), 0

    loaders = [dls_from_dsets(Noisy(), Noisy(), bs=2, seed=0, num_workers=n).train for n in (0, 2)]
    alone, in_workers = (torch.cat([x for x, _ in dl]).tolist() for dl in loaders)
    assert alone == in_workers and len(set(alone)) == 8


def test_counting_batches_restores_the_helpers_of_its_sampler(install):
    library, items = install(), [(i, 0) for i in range(8)]
    stock, ours = (DataLoader(items, batch_sampler=library.Rotating()) for _ in range(2))
    ours = rebatch(DataLoaders(ours, DataLoader(items)), num_workers=0).train
    assert len(ours) == 4
    assert [x.tolist() for x, _ in ours] == [x.tolist() for x, _ in stock]


def test_the_fingerprint_counts_in_a_module_of_the_users_that_is_named_datasets(monkeypatch):
    monkeypatch.delitem(sys.modules, "datasets.arrow_dataset", raising=False)

    def fit(fingerprint):
        items = type("Items", (list,), {"__module__": "datasets", "fingerprint": fingerprint})(points(16))
        learner(dls_from_dsets(items, points(8), bs=4, num_workers=0, seed=0), cbs=ResumeCallback("run")).fit(1)

    fit("first")
    with pytest.raises(ValueError, match="fingerprint"):
        fit("second")
