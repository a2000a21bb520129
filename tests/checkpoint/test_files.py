"""What a checkpoint costs to write, and what happens when the disk refuses."""

import os
import resource
import shutil
import signal
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn

from fastbatch import ResumeCallback
from fastbatch.checkpoint import files
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.support import learner, point_dls, weights


def with_frozen_body(folder="run", *cbs):
    """Its body has 2 MB."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 512), nn.Linear(512, 512), nn.Linear(512, 3)).double()
    torch.seed()
    model[:2].requires_grad_(False)
    return learner(point_dls(), model, cbs=[*[ResumeCallback(folder or "", 1)] * bool(folder), *cbs], lr=0.01)


def frozen_files():
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path("run").glob("frozen-*")}


def test_frozen_weights_are_written_once_and_come_back():
    class Watch(Callback):
        seen = ()

        def after_batch(self):
            self.seen = (*self.seen, frozen_files())

    with pytest.raises(PowerCut):
        with_frozen_body("run", Cut(4)).fit(1)
    first, learn, unbroken = frozen_files(), with_frozen_body("run", Watch()), with_frozen_body(None)
    for each in (learn, unbroken):
        each.fit(1), each.fit(1)
    assert torch.equal(weights(learn), weights(unbroken))
    assert len(first) == 1 and all(found == first for found in learn.watch.seen)
    assert max(path.stat().st_size for path in Path("run").glob("fit-*")) < 200_000


def test_a_frozen_weight_that_changes_is_saved_and_a_file_that_none_needs_is_removed():
    def drift(cb):
        cb.model[1].weight.data.mul_(0.99)

    def fit(folder, *cbs):
        learn = with_frozen_body(folder, Callback(after_step=drift), *cbs)
        learn.fit(1)
        return weights(learn)

    with pytest.raises(PowerCut):
        fit("run", Cut(2))
    assert len(frozen_files()) == 1  # the checkpoint before the last still names it
    assert torch.equal(fit("run"), fit(None)) and not frozen_files()


def test_a_finished_fit_keeps_one_file_and_a_later_fit_reads_none_of_them(monkeypatch):
    learn, read = with_frozen_body(), []
    learn.fit(1), learn.fit(1)
    monkeypatch.setattr(torch, "load", lambda path, **kwargs: read.append(path))
    learn.fit(1)
    learn.model.requires_grad_(True)
    learn.fit(1)
    assert sorted(path.name for path in Path("run").glob("fit-*")) == [f"fit-{i}.pt" for i in range(4)]
    assert len(frozen_files()) == 1 and not read


def test_a_folder_that_is_removed_in_mid_fit_is_made_and_locked_again(monkeypatch):
    def clean(cb):
        if cb.train_iter == 2:
            shutil.rmtree("run")
        elif cb.train_iter == 3:
            with pytest.raises(RuntimeError, match="Another run"), files.locked(Path("run").absolute()):
                pass

    monkeypatch.setattr(files, "LOCK_SECONDS", 0.05)
    with pytest.raises(PowerCut):
        with_frozen_body("run", Callback(after_batch=clean), Cut(5)).fit(1)
    learn, unbroken = with_frozen_body(), with_frozen_body(None)
    learn.fit(1), unbroken.fit(1)
    assert torch.equal(weights(learn), weights(unbroken)) and len(learn.recorder.losses) == 5


def test_a_missing_or_damaged_file_of_frozen_weights_is_named():
    with_frozen_body().fit(1)
    [path] = Path("run").glob("frozen-*")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=f"{path.name}, which is damaged"):
        with_frozen_body().fit(1)
    path.unlink()
    with pytest.raises(ValueError, match=f"{path.name}, which is missing.*whole folder"):
        with_frozen_body().fit(1)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_also_on_sigterm(capsys):
    def fill(cb):
        if cb.train_iter == 3:
            Path("run/fit-0.tmp").symlink_to("/dev/full")  # every write to it fails with ENOSPC
            os.kill(os.getpid(), signal.SIGTERM)

    def fit(folder, *cbs):
        learn = with_frozen_body(folder, *cbs)
        learn.model.requires_grad_(True)
        learn.fit(1)
        return weights(learn)

    with pytest.warns(UserWarning, match="the disk is full"), pytest.raises(SystemExit, match="143"):
        fit("run", Callback(after_batch=fill))
    assert "could not save to run (the disk is full" in capsys.readouterr().out
    assert torch.load("run/fit-0.pt", weights_only=True)["step"] == 2
    assert torch.equal(fit("run"), fit(None))


def test_a_write_that_fails_halfway_gives_the_systems_reason():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.warns(UserWarning, match=r"File too large.*no earlier one"):
            with_frozen_body().fit(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [path for path in Path("run").iterdir() if path.name != "lock"]
