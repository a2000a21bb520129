"""Wherever a dataset keeps its state, each epoch has the items that new workers would load."""

import functools
import logging
import multiprocessing
import os
import signal
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from types import ModuleType

import numpy as np
import psutil
import pytest
import torch
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.text.data import LMDataLoader, TensorText
from PIL import Image
from torch.utils.data import DataLoader

from fastbatch import dls_from_dblock, dls_from_dsets, rebatch, resources
from fastbatch.data import changes
from fastbatch.data.workers import pool
from tests.helpers.support import Counting, Noisy, image_block, learner

config = sys.modules["config_of_a_script"] = ModuleType("config_of_a_script")


def in_a_shared_value():
    value = multiprocessing.Value("i", 0)
    return lambda: value.value, lambda epoch: setattr(value, "value", epoch)


def in_a_shared_tensor():
    value = torch.zeros(1).share_memory_()
    return lambda: int(value), value.numpy().fill


def in_a_tensor_written_through_numpy():
    value = torch.zeros(1)
    return lambda: int(value), value.numpy().fill


def in_a_file():
    return lambda: int(Path("epoch").read_text()), lambda epoch: Path("epoch").write_text(str(epoch))


def in_whether_files_exist():
    return lambda: sum(Path(str(i)).exists() for i in (1, 2)), lambda epoch: Path(str(epoch)).touch()


def in_a_mapped_file():
    value = np.memmap("epoch", np.int64, "w+", shape=1)
    return lambda: int(value[0]), value.fill


def in_a_database():
    def read():
        with closing(sqlite3.connect("epoch.db")) as db:
            return db.execute("pragma user_version").fetchone()[0]

    def write(epoch):
        with closing(sqlite3.connect("epoch.db")) as db:
            db.execute(f"pragma user_version = {epoch}")

    return read, write


def in_the_environment():
    return lambda: int(os.getenv("EPOCH_OF_A_TEST")), lambda epoch: os.environ.update(EPOCH_OF_A_TEST=str(epoch))


def in_a_module():
    return lambda: max(config.epoch for _ in "a"), lambda epoch: setattr(config, "epoch", epoch)


def in_a_module_by_name():
    name = "epoch"
    return lambda: getattr(config, name), lambda epoch: setattr(config, name, epoch)


def in_a_cached_function():
    read, write = in_a_file()
    cached = functools.cache(read)
    return cached, lambda epoch: (write(epoch), cached.cache_clear())


def in_an_object_written_in_c():
    image = Image.new("L", (1, 1))
    return lambda: image.getpixel((0, 0)), lambda epoch: image.putpixel((0, 0), epoch)


def in_a_list_too_long_to_scan():
    values = [0] * (changes.QUICK + 1)
    return lambda: values[4321], lambda epoch: values.__setitem__(4321, epoch)


def in_a_file_that_is_mapped_anew():
    held = {}

    def write(epoch):
        np.save(f"{epoch}.npy", epoch * (np.arange(5000) == 1))
        held["labels"] = np.load(f"{epoch}.npy", mmap_mode="r")

    return lambda: int(held["labels"][1]), write


STATES = [f for name, f in list(globals().items()) if name.startswith("in_")]


class Reading(Counting):
    def __init__(self, read):
        self.n, self.read = 12, read

    def __getitem__(self, i):
        return torch.tensor([self.read()]), 0


LOADERS = {
    "a class": lambda read: dls_from_dsets(Reading(read), bs=2, num_workers=2),
    "fastai": lambda read: dls_from_dsets(
        Datasets(range(12), [[lambda i: torch.tensor([read()])]]), bs=2, num_workers=2
    ),
    "cached": lambda read: dls_from_dsets(Reading(read), bs=2, num_workers=0, cache=True),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("state", STATES)
def test_each_epoch_sees_its_own_state(state, loader, monkeypatch):
    monkeypatch.setenv("EPOCH_OF_A_TEST", "0")
    read, write = state()
    write(0)
    dl = LOADERS[loader](read).train
    for epoch in range(3):
        write(epoch)
        assert {value for batch in dl for value in batch[0].flatten().tolist()} == {epoch}
        time.sleep(0.03)  # for workers to run ahead


@pytest.mark.parametrize("state", STATES)
def test_each_epoch_of_a_language_model_sees_its_own_state(state, monkeypatch):
    monkeypatch.setenv("EPOCH_OF_A_TEST", "0")
    read, write = state()
    write(0)
    documents = Datasets(range(6), [[lambda i: TensorText([read()] * 9)]])
    dl = rebatch(DataLoaders(LMDataLoader(documents, bs=2, seq_len=4))).train
    for epoch in range(3):
        write(epoch)
        assert {value for x, _ in dl for value in x.flatten().tolist()} == {epoch}


def test_state_behind_an_underscore_or_a_decorated_getitem():
    class Private(TfmdDL):
        def create_item(self, i):
            return torch.tensor([self._epoch]), 0

    class Decorated(Counting):
        @functools.cache  # noqa: B019
        def __getitem__(self, i):
            return torch.tensor([config.epoch]), 0

    for dl in rebatch(DataLoaders(Private(range(4), 2), DataLoader(Decorated(4), 2)), num_workers=1).loaders:
        for epoch in range(2):
            config.epoch = epoch
            if isinstance(dl, Private):
                dl._epoch = epoch
            assert [x.tolist() for x, _ in dl][-1][-1] == [epoch]


def test_images_that_are_rewritten_between_epochs(tmp_path):
    def write(shade):
        for i in range(12):
            (tmp_path / "ab"[i % 2]).mkdir(exist_ok=True)
            Image.new("RGB", (16, 16), (shade,) * 3).save(tmp_path / "ab"[i % 2] / f"{i}.png")

    write(0)
    dl = dls_from_dblock(image_block(), tmp_path, bs=2, num_workers=2).train
    list(dl), time.sleep(0.2), write(255)
    assert [x.min().item() for x, _ in dl] == [1] * 4


class Accumulating(Counting):
    """Augments its own array in place. Stock workers start from the untouched one in each epoch."""

    def __init__(self):
        self.n, self.data = 8, np.zeros((8, 1))

    def __getitem__(self, i):
        x = self.data[i]
        x += 1
        return x.copy(), os.getpid()


def test_what_a_worker_does_to_its_copy_lasts_for_one_pass(caplog):
    caplog.set_level(logging.DEBUG, "fastbatch")
    dl = dls_from_dsets(Accumulating(), bs=2, num_workers=1).train
    assert [{value for x, _ in dl for value in x.flatten().tolist()} for _ in range(3)] == [{1}] * 3
    assert "Stopping 1 workers: loading items has changed their copy of the data." in caplog.messages


def test_auto_keeps_a_worker_for_code_that_had_one_and_writes_in_place(monkeypatch):
    monkeypatch.setattr(resources, "cpu_count", lambda: 1)
    popping = lambda items: (torch.tensor([item.pop("x") for item in items]), 0)  # noqa: E731
    make = functools.partial(DataLoader, batch_size=8, num_workers=1)
    stock = make(Accumulating()), make([{"x": 1}, {"x": 1}], collate_fn=popping)
    for dl in rebatch(DataLoaders(*stock)).loaders:
        assert [{value for x, _ in dl for value in x.flatten().tolist()} for _ in range(2)] == [{1}] * 2


def test_workers_are_kept_whatever_they_do_if_the_user_says_so():
    def loaders():
        yield DataLoader(Accumulating(), 2, num_workers=1, persistent_workers=True)
        yield rebatch(
            DataLoaders(DataLoader(Accumulating(), 2, num_workers=1, persistent_workers=True)), num_workers=1
        )[0]
        yield dls_from_dsets(Accumulating(), bs=2, num_workers=1, persistent_workers=True).train

    for dl in loaders():
        assert [{value for x, _ in dl for value in x.flatten().tolist()} for _ in range(3)] == [{1}, {2}, {3}]


def test_a_scan_does_not_touch_what_is_over_its_limit():
    class Untouchable(str):
        def __repr__(self):
            raise AssertionError

    assert not changes.Scan({"names": [Untouchable()] * (changes.QUICK + 1)}).complete
    loop = []
    loop.append(loop)
    assert not changes.Scan(loop).complete


def children():
    return {child.pid for child in multiprocessing.active_children()}


def test_kept_learners_hold_few_idle_workers_and_still_train():
    kept = [learner(dls_from_dsets(Noisy(16), Noisy(16), bs=4, num_workers=2)) for _ in range(4)]
    for learn in [*kept, kept[0]]:
        learn.fit(1)
        assert len(children()) <= pool.MAX_IDLE_WORKERS


def test_a_fit_keeps_its_own_workers_however_many():
    before, learn = children(), learner(dls_from_dsets(Noisy(16), Noisy(16), bs=4, num_workers=5))
    learn.fit(1)
    first = children() - before
    learn.fit(1)
    assert len(first) == 10 and first == children() - before


@pytest.mark.parametrize("loader", ["a class", "fastai"])
def test_a_worker_that_is_killed_while_idle_is_replaced_in_silence(loader, caplog):
    caplog.set_level(logging.DEBUG, "fastbatch")
    before, dl = children(), LOADERS[loader](lambda: 7).train
    list(dl), time.sleep(0.1)
    victim = psutil.Process(min(children() - before))
    victim.send_signal(signal.SIGKILL)
    while victim.is_running() and victim.status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    time.sleep(0.05)  # torch's handler would raise here
    assert [batch[0].tolist() for batch in dl] == [[[7], [7]]] * 6
    assert "Stopping 2 workers: one of them has died." in caplog.messages
