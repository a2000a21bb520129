"""A loader with workers loads no item in the main process, where a file opened on first use would be shared."""

import multiprocessing
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from torch.utils.data import DataLoader, Subset, get_worker_info

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets, rebatch, resources
from tests.helpers.processes import on_ranks
from tests.helpers.support import Counting, Stream, learner, points, weights


class WorkersOnly:
    """Needs `worker_init_fn`, and leaves a trace if it is read without."""

    def __init__(self, n):
        self.n, self.points = n, None

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        if get_worker_info() is None:
            Path("read in the main process").touch()
        return self.points[i]


def open_dataset(worker):
    dataset = get_worker_info().dataset
    getattr(dataset, "dataset", dataset).points = points(40)


def torch_dls(n=24, bs=4):
    shared = WorkersOnly(40)
    parts = Subset(shared, range(n)), Subset(shared, range(37, 40))
    return DataLoaders(*(DataLoader(part, bs, num_workers=1, worker_init_fn=open_dataset) for part in parts))


USES = {
    "size": lambda dls: [(len(dl), dl.num_workers) for dl in dls.loaders],
    "n_inp": lambda dls: dls.n_inp,
    "one_batch": lambda dls: dls.decode_batch(dls.one_batch()),
    "decode": lambda dls: dls.valid.decode((torch.zeros(2, 6), torch.zeros(2))),
    "show_batch": lambda dls: dls.show_batch(show=False),
    "new": lambda dls: dls.valid.new(points(4)),
    "get_preds": lambda dls: learner(dls).get_preds(),
    "summary": lambda dls: learner(dls).summary(),
    "cache": lambda dls: learner(rebatch(dls, cache=True, drop_last=True, bs=5, shuffle=True)).fit(3),
    "resume": lambda dls: learner(dls, cbs=ResumeCallback("run", every=4)).fit(1),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_nothing_loads_an_item_in_the_main_process(use):
    use(rebatch(torch_dls()))
    assert not Path("read in the main process").exists()


def test_an_idle_rank_loads_no_item_in_its_main_process():
    def run(dls):
        learn = learner(dls, cbs=DDPCallback())
        learn.fit(1)
        return weights(learn)

    expected = run(DataLoaders(DataLoader(points(40)[:26], 8), DataLoader(points(3), 8)))
    torch.testing.assert_close(on_ranks(lambda: run(torch_dls(n=26)), 2)[1], expected)
    assert not Path("read in the main process").exists()


def test_auto_keeps_a_worker_for_worker_init_fn_on_one_core(monkeypatch):
    monkeypatch.setattr(resources, "cpu_count", lambda: 1)
    assert [dl.num_workers for dl in rebatch(torch_dls()).loaders] == [1, 1]


def test_a_stream_that_needs_worker_init_fn_is_read_in_workers():
    def fill(worker):
        get_worker_info().dataset.held = [(i, 0) for i in range(4)]

    dl = rebatch(DataLoaders(DataLoader(Stream([(-1, 0)] * 4), 2, num_workers=1, worker_init_fn=fill))).train
    assert [x.tolist() for x, _ in dl] == [[0, 1], [2, 3]]


def test_workers_start_as_the_torch_loader_says():
    """Workers that are not forked also share a `multiprocessing.Value`, which can be pickled only for them."""

    class Shared(Counting):
        def __getitem__(self, i):
            return self.epoch.value, os.getpid()

    dataset = Shared(2)
    dataset.epoch = multiprocessing.get_context("forkserver").Value("i", 0)
    stock = DataLoader(dataset, 2, num_workers=1, multiprocessing_context="forkserver", persistent_workers=True)
    batches = iter(dl := rebatch(DataLoaders(stock), num_workers=1).train)
    epochs, pids = next(batches)
    assert epochs.tolist() == [0, 0] and "multiprocessing.forkserver" in " ".join(
        psutil.Process(int(pids[0])).cmdline()
    )
    list(batches)
    dataset.epoch.value = 1
    assert [(x.tolist(), y.tolist()) for x, y in dl] == [([1, 1], pids.tolist())]


def test_auto_takes_no_workers_for_items_that_need_a_gpu(monkeypatch):
    """With the error that torch gives a forked process, so that it runs without one."""

    class OnGpu(WorkersOnly):
        def __getitem__(self, i):
            if get_worker_info() is not None:
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
            return i, 0

    monkeypatch.setattr(resources, "cpu_count", lambda: 4)
    dl = dls_from_dsets(OnGpu(8), bs=2, shuffle=False).train
    assert dl.num_workers == 0 and dl.one_batch()[0].tolist() == [0, 1]


def test_a_cache_is_checked_and_read_in_a_worker():
    class Logging(WorkersOnly):
        def __getitem__(self, i):
            with open("loads", "a") as log:
                log.write(".")
            return super().__getitem__(i)

    dataset = Logging(40)
    dl = rebatch(DataLoaders(DataLoader(dataset, 4, num_workers=1, worker_init_fn=open_dataset)), cache=True).train
    first = [x.tolist() for x, _ in dl]
    Path("loads").unlink()
    assert [x.tolist() for x, _ in dl] == first and Path("loads").stat().st_size == 8
    assert dl.one_batch()[0].tolist() == first[0] and not Path("read in the main process").exists()


class Archive:
    """Opens its file on first use. Item `i` is (what the file holds for it, i)."""

    def __init__(self, kind, n=64):
        self.kind, self.n, self.file = kind, n, None
        with h5py.File("items.h5", "w") as file:
            file["x"] = np.arange(n)
        with zipfile.ZipFile("items.zip", "w") as file:
            for i in range(n):
                file.writestr(str(i), str(i).ljust(20_000))

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        if self.file is None:
            self.file = h5py.File("items.h5") if self.kind == "h5" else zipfile.ZipFile("items.zip")
            self.opened_by = os.getpid()
        return int(self.file["x"][i] if self.kind == "h5" else self.file.read(str(i))), i, self.opened_by


@pytest.mark.parametrize("kind", ["h5", "zip"])
def test_each_worker_opens_a_file_for_itself(kind):
    dataset = Archive(kind)
    dl = dls_from_dsets(dataset, bs=4, num_workers=2).train
    assert dl.n_inp == 2 and dl.one_batch() and dataset.file is None
    for _ in range(2):
        assert all(torch.equal(found, i) and os.getpid() not in opened_by for found, i, opened_by in dl)


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs Linux")
def test_a_file_that_stock_fastai_has_opened_here_is_not_shared_by_workers():
    stock = DataLoaders(TfmdDL(Archive("zip", 128), bs=4, num_workers=0))
    stock.one_batch()
    assert all(torch.equal(found, i) for found, i, _ in rebatch(stock, num_workers=3).train)
