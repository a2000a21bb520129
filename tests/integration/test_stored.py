"""What a release has stored still opens, and leads to the results that it led to then."""

import pickle
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch

import fastbatch
from tests.helpers import stored_draws, stored_sources, stored_state, support
from tests.helpers.processes import TESTS, on_ranks
from tests.helpers.stored import CHECKPOINTS, next_epochs, predictions, resumed
from tests.helpers.support import assert_close, learner

RELEASES = ["3d041eb", "15ffef5"]


@pytest.fixture(params=RELEASES)
def results(request, monkeypatch):
    monkeypatch.setitem(sys.modules, "support", support)  # the name by which the pickles know their datasets
    shutil.copytree(TESTS / "fixtures" / request.param, ".", dirs_exist_ok=True)
    return torch.load("results.pt", weights_only=True)


@pytest.mark.parametrize("nprocs", CHECKPOINTS)
def test_a_checkpoint_from_mid_fit(results, nprocs, capfd):
    state = resumed(nprocs)[1]
    assert_close([t.flatten().tolist() for t in state.values()], results[CHECKPOINTS[nprocs]], 1e-6)
    assert "Resuming at epoch 0, step 3" in capfd.readouterr().out


@pytest.mark.parametrize("nprocs", [1, 2])
@pytest.mark.parametrize(("version", "release"), list(enumerate(RELEASES, 1)))
def test_a_checkpoint_with_the_state_of_callbacks_and_a_dataset(version, release, nprocs, capfd):
    shutil.copytree(TESTS / "fixtures" / f"{release}-state", ".", dirs_exist_ok=True)
    expected = torch.load("results.pt", weights_only=True)[nprocs]
    if version > 1:  # what it has restored is in the next checkpoints too
        on_ranks(lambda: stored_state.job(version, nprocs, cut=17), nprocs)
    assert_close(on_ranks(lambda: stored_state.job(version, nprocs), nprocs), [expected] * nprocs, 1e-5)
    assert "Resuming at epoch 2, step 2" in capfd.readouterr().out


@pytest.mark.parametrize("name", ["images", "datasets", "torch", "text"])
def test_pickled_loaders(results, name):
    dls = pickle.loads(Path(f"{name}.pickle").read_bytes())
    assert_close(next_epochs(dls), results[name], 1e-6)
    assert (dls.train.cache, dls.train.fast_images) == (name == "images",) * 2


def test_an_export(results):
    assert_close(predictions(), results["export"], 1e-6)


@pytest.fixture(params=RELEASES)
def sources(request):
    return TESTS / "fixtures" / f"{request.param}-sources"


@pytest.fixture
def stored_dls(sources):
    return lambda name: pickle.loads(stored_sources.path_of(sources, name).read_bytes())


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("name", stored_sources.MAKERS)
def test_pickled_loaders_of_every_kind_of_source(name, sources, stored_dls):
    dls, expected = stored_dls(name), torch.load(sources / "results.pt", weights_only=True)[name]
    for loaded in (pickle.loads(pickle.dumps(dls)), fastbatch.rebatch(stored_dls(name)), dls):
        assert_close(stored_sources.two_more_epochs(loaded), expected, 1e-6)
    adapters = [[type(dl.dl_state.source) for dl in each.loaders] for each in (dls, stored_sources.MAKERS[name]())]
    assert adapters[0] == adapters[1]


def test_pickled_loaders_remember_their_bad_items(stored_dls):
    assert sorted(bad.name for bad in stored_dls("bad items").bad_items) == ["training item 2", "validation item 1"]


def test_loaders_that_were_pickled_after_a_fit_train_and_export_again(tmp_path, stored_dls):
    learn = learner(stored_dls("after a fit"), cbs=fastbatch.WorkersCallback(1))
    learn.fit(1)
    assert len(learn.get_preds()[0]) == 5
    learn.export(tmp_path / "export.pkl")


@pytest.fixture
def draws():
    shutil.copytree(TESTS / "fixtures" / "15ffef5-draws", ".", dirs_exist_ok=True)
    return torch.load("results.pt", weights_only=True)


@pytest.mark.parametrize("name", stored_draws.MAKERS)
def test_a_seed_gives_the_training_orders_and_augmentations_that_it_gave(draws, name):
    dls = stored_draws.MAKERS[name]()
    assert_close(stored_draws.two_passes(dls) + stored_draws.two_passes(dls), draws[name], 1e-6)


def test_a_global_with_the_name_of_an_attribute_changes_no_draw(draws, monkeypatch):
    monkeypatch.setattr(stored_draws, "first", random.Random(0), raising=False)
    found = stored_draws.two_passes(stored_draws.MAKERS["owned"]())
    assert_close(found, draws["owned"][: len(found)], 1e-6)


@pytest.mark.parametrize("name", stored_draws.PICKLED)
def test_pickled_loaders_go_on_with_their_own_generators_and_samplers(draws, name):
    found = stored_draws.two_passes(pickle.loads(Path(f"{name}.pickle").read_bytes()))
    assert_close(found, draws[name][len(found) :], 1e-6)


@pytest.mark.parametrize("told_by", ["fastbatch", "script"])
def test_a_checkpoint_with_a_sampler_that_is_told_its_epoch(draws, told_by, capfd):
    assert_close(stored_draws.job(told_by), draws[told_by], 1e-6)
    assert "Resuming at epoch 3, step 1" in capfd.readouterr().out
