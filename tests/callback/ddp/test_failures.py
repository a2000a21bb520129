"""Ranks that differ are refused before step 1, and ranks that fail end the job."""

import multiprocessing
import os
import random
import shutil
import signal
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IndexSplitter, Normalize, RandomSplitter
from fastai.learner import load_learner
from fastai.tabular.data import TabularDataLoaders
from fastai.tabular.learner import tabular_learner
from fastai.torch_core import distrib_barrier
from torch.utils import data

from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dsets, environment, launch
from fastbatch.errors import RankError
from tests.helpers.processes import has_ended, on_ranks, rank, wait_until
from tests.helpers.support import Noisy, convnet, image_block, learner, mlp, point_dls, points, table


def unseeded(f):
    """Forked ranks have the same generators, and those of torchrun do not."""
    torch.manual_seed(rank()), random.seed(rank())
    return f


def tabular(columns=("row", "size"), **kwargs):
    options = {"cont_names": list(columns), "y_names": "label", "valid_idx": range(150, 200), "bs": 8, **kwargs}
    return tabular_learner(unseeded(TabularDataLoaders.from_df)(table()[[*columns, "label"]], **options), layers=[4])


class Wrapped(data.Dataset):
    """Wraps a subset, and fills a list as items are read."""

    def __init__(self, subset):
        self.subset, self.loaded = subset, [None] * len(subset)

    def __len__(self):
        return len(self.subset)

    def __getitem__(self, i):
        self.loaded[i] = self.subset[i]
        return self.loaded[i]


class OwnShard(data.Sampler):
    def __len__(self):
        return 24

    def __iter__(self):
        return iter(range(rank(), 48, 2))


def mismatches(images):
    """Learners that differ between ranks, by what the error must say."""

    def vision(**kwargs):
        return learner(unseeded(image_block(**kwargs).dataloaders)(images, bs=4, num_workers=0), convnet())

    def labelled(vocab):
        getters = [lambda i: torch.zeros(6), lambda i: "abc"[i % 3]]
        block = DataBlock(
            (TransformBlock, CategoryBlock(vocab, sort=False)), getters=getters, splitter=IndexSplitter([0])
        )
        return learner(block.dataloaders(range(40), bs=4, num_workers=0))

    return {
        r"training items.*validation items.*RandomSplitter\(seed=42\)": vision(splitter=RandomSplitter()),
        "training items.*valid_idx": tabular(valid_idx=None),
        "training items.*seed": learner(dls_from_dsets(*unseeded(data.random_split)(Noisy(50), [40, 10]), bs=4)),
        r"column order.*\['row', 'size', 'label'\] on rank 0.*cont_names": tabular(
            columns=["size", "row"] if rank() else ["row", "size"]
        ),
        "vocabulary.*vocab": labelled(list("cba" if rank() else "abc")),
        r"training size \(50 on rank 0, 51 on rank 1\)": learner(point_dls(50 + rank())),
        r"batch size \(\d+ on rank 0": learner(point_dls(bs=4 + rank())),
        "training items.*For a random split": learner(
            dls_from_dsets(*map(Wrapped, unseeded(data.random_split)(Noisy(50), [40, 10])), bs=4)
        ),
        "model.*same model": learner(model=mlp(out=3 + rank())),
        "statistics.*from_stats": vision(batch_tfms=Normalize()),
        "learning rates": learner(lr=0.1 + rank()),
        "fastbatch callbacks": learner(cbs=[ShapeLogCallback()] * (rank() == 0)),
        "order.*sharding of your own": learner(DataLoaders(data.DataLoader(points(50), 4, sampler=OwnShard()), [])),
    }


def test_ranks_that_differ_are_refused_before_the_first_step(images):
    def run():
        for message, learn in mismatches(images).items():
            with pytest.raises(ValueError, match=message):
                learn.fit(1, cbs=DDPCallback(timeout=30))
            assert not vars(learn).get("train_iter")
        return True

    assert on_ranks(run, 2) == [True] * 2


def test_the_check_allows_for_mount_points(images, tmp_path):
    def run():
        own = shutil.copytree(images, tmp_path / ("mnt/deep/data" if rank() else "local"))
        learn = learner(image_block().dataloaders(own, bs=4, num_workers=0), convnet(), cbs=DDPCallback())
        learn.fit(0)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_what_a_dataset_notes_down_as_it_is_read_is_no_difference():
    def run():
        dls = dls_from_dsets(Wrapped(Noisy(40)), bs=4, num_workers=0)
        for _ in range(2):
            learner(dls, cbs=DDPCallback()).fit(1)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_weights_that_drift_apart_are_an_error():
    class Meddle(Callback):
        def after_step(self):
            self.model[0].bias.data += rank()

    with pytest.raises(RuntimeError, match="no longer hold the same weights"):
        launch(lambda: learner(cbs=[DDPCallback(), Meddle()]).fit(1), nprocs=2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: learner(point_dls(20, drop_last=True), cbs=DDPCallback()), r"global batch of 24.*20 items.*bs<=10"),
        (lambda: learner(point_dls(bs=1), cbs=DDPCallback(split_batches=True)), "bs>=2"),
    ],
)
def test_impossible_settings(make, message):
    with pytest.raises(ValueError, match=message):
        launch(lambda: make().fit(1), nprocs=2)


def test_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ValueError, match=r"3 processes.*2 can be seen"):
        launch(print, nprocs=3)
    monkeypatch.setattr(environment, "export_rank_info", lambda info: None)
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match=r"4 processes.*2 can be seen"):
        DDPCallback()


def test_distrib_ctx_is_refused():
    from fastai.distributed import DistributedTrainer

    def run():
        learner(cbs=DDPCallback()).fit(1, cbs=DistributedTrainer(cpu=True))

    with pytest.raises(ValueError, match="distrib_ctx"):
        launch(run, nprocs=2)


def test_load_learner_on_one_rank_is_an_error_at_once():
    def run():
        learn = learner(cbs=DDPCallback())
        learn.fit(1)
        learn.export("model.pkl")
        load_learner("model.pkl") if rank() else distrib_barrier()  # these two are in step
        with pytest.raises(RankError, match=r"rank 0 is at load_learner.*local_only"):
            learn.fit(1) if rank() else load_learner("model.pkl")

    on_ranks(run, 2)


class Accident(Callback):
    """Notes the ids of this rank and its workers, and then lets something happen on rank 1."""

    def __init__(self, happen):
        self.happen = happen

    def after_batch(self):
        if self.train_iter == 1:  # only once, so that the end of the job cannot cut the file short
            family = [psutil.Process(), *multiprocessing.active_children()]
            Path(f"pids-{rank()}").write_text(" ".join(str(process.pid) for process in family))
        if rank() == 1 and self.train_iter == 3:
            self.happen()


def wait_until_none_is_left():
    pids = [int(pid) for file in Path().glob("pids-*") for pid in file.read_text().split()]
    assert len(pids) >= 4
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            wait_until(partial(has_ended, psutil.Process(pid)), seconds=15)


def train_until(happen):
    learner(dls_from_dsets(Noisy(400), bs=4, num_workers=1), cbs=[DDPCallback(), Accident(happen)]).fit(50)


def test_launch_raises_the_first_real_error_and_leaves_no_process():
    def divide():
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        launch(train_until, divide, nprocs=3)
    assert "on rank 1" in str(caught.value.__cause__) and "in divide" in str(caught.value.__cause__)
    wait_until_none_is_left()


def test_a_killed_rank():
    with pytest.raises(RankError, match="Rank 1 was killed by SIGKILL"):
        launch(train_until, lambda: os.kill(os.getpid(), signal.SIGKILL), nprocs=2)
    wait_until_none_is_left()


def test_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(KeyboardInterrupt):
        launch(train_until, lambda: os.kill(os.getppid(), signal.SIGINT), nprocs=2)
    wait_until_none_is_left()
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]


@pytest.mark.parametrize("after_a_fit", [False, True])
def test_a_rank_that_never_comes(after_a_fit):
    def run():
        learn = learner(cbs=DDPCallback(timeout=4))
        learn.fit(1) if after_a_fit else None
        time.sleep(100) if rank() else learn.get_preds()

    with pytest.raises(RankError, match=r"Rank 0 waited 4 s at get_preds.*local_only"):
        launch(run, nprocs=2)


def test_ranks_in_different_calls():
    def run():
        learn = learner(cbs=DDPCallback())
        if rank() == 0:
            learn.get_preds()
        learn.fit(1)

    with pytest.raises(RankError, match="rank 0 is at get_preds; rank 1 is at the start of fit"):
        launch(run, nprocs=2)
