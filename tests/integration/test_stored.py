"""What a release has stored still opens, and leads to the results that it led to then."""

import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import support
from tests.helpers.processes import TESTS
from tests.helpers.stored import CHECKPOINTS, next_epochs, predictions, resumed
from tests.helpers.support import assert_close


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
