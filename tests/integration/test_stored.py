"""What a release has stored still opens, and leads to the results that it led to then."""

import importlib
import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fastbatch
from tests.helpers import stored_sources, support
from tests.helpers.processes import TESTS
from tests.helpers.stored import CHECKPOINTS, next_epochs, predictions, resumed
from tests.helpers.support import assert_close, learner


@pytest.fixture(params=["3d041eb"])
def results(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "support", support)  # the name by which the pickles know their datasets
    shutil.copytree(TESTS / "fixtures" / request.param, ".", dirs_exist_ok=True)
    return torch.load("results.pt", weights_only=True)


@pytest.mark.parametrize("nprocs", CHECKPOINTS)
def test_a_checkpoint_from_mid_fit(results, nprocs, capfd):
    state = resumed(nprocs)[1]
    assert_close([t.flatten().tolist() for t in state.values()], results[CHECKPOINTS[nprocs]], 1e-6)
    assert "Resuming at epoch 0, step 3" in capfd.readouterr().out


@pytest.mark.parametrize("name", ["images", "datasets", "torch", "text"])
def test_pickled_loaders(results, name):
    dls = pickle.loads(Path(f"{name}.pickle").read_bytes())
    assert_close(next_epochs(dls), results[name], 1e-6)
    assert (dls.train.cache, dls.train.fast_images) == (name == "images",) * 2


def test_an_export(results):
    assert_close(predictions(), results["export"], 1e-6)


SOURCES = TESTS / "fixtures" / "3d041eb-sources"


def stored_dls(name):
    return pickle.loads(stored_sources.path_of(SOURCES, name).read_bytes())


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("name", stored_sources.MAKERS)
def test_pickled_loaders_of_every_kind_of_source(name):
    dls, expected = stored_dls(name), torch.load(SOURCES / "results.pt", weights_only=True)[name]
    for loaded in (pickle.loads(pickle.dumps(dls)), fastbatch.rebatch(stored_dls(name)), dls):
        assert_close(stored_sources.two_more_epochs(loaded), expected, 1e-6)
    adapters = [[type(dl.dl_state.source) for dl in each.loaders] for each in (dls, stored_sources.MAKERS[name]())]
    assert adapters[0] == adapters[1]


def test_pickled_loaders_remember_their_bad_items():
    assert sorted(bad.name for bad in stored_dls("bad items").bad_items) == ["training item 2", "validation item 1"]


def test_loaders_that_were_pickled_after_a_fit_train_and_export_again(tmp_path):
    learn = learner(stored_dls("after a fit"), cbs=fastbatch.WorkersCallback(1))
    learn.fit(1)
    assert len(learn.get_preds()[0]) == 5
    learn.export(tmp_path / "export.pkl")


@pytest.mark.parametrize(
    ("module", "name"), [("fastbatch.data.bad_items", "ItemError"), ("fastbatch.distributed.team", "RankError")]
)
def test_errors_import_from_where_a_release_had_them(module, name):
    assert getattr(importlib.import_module(module), name) is getattr(fastbatch, name)
