"""Each pass works on a new copy of the dataset, however its workers are started."""

import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import IndexSplitter
from fasttransform import Transform
from PIL import Image, ImageFile
from torch.utils.data import DataLoader, get_worker_info

from fastbatch import dls_from_dblock, dls_from_dsets, rebatch
from tests.data.helpers import Window, column, fill, running
from tests.helpers.processes import run_python, wait_until
from tests.helpers.support import Counting, Noisy, assert_close, learner, weights

SIZE = 1


@pytest.fixture(params=["fork", "forkserver"])
def method(request, start_by):
    start_by(request.param)
    return request.param


class Changing:
    """An item is the sum of all that the dataset holds, after it has added 1 to its own entry in three of those."""

    def __init__(self):
        self.number, self.masked, self.call = 0, np.ma.array(np.zeros(4), mask=False), lambda: 0
        self.array, self.small, self.large = np.zeros(4), torch.zeros(4), torch.zeros(4, 100_000)
        self.shared = torch.zeros(()).share_memory_()

    def __len__(self):
        return 4

    def __getitem__(self, i):
        for written in (self.array, self.small, self.large):
            written[i] += 1
        self.shared += 1
        held = self.array[i] + self.small[i].item() + self.large[i, 0].item() + self.masked.filled(5)[i]
        return self.number + self.call() + held, os.getpid()


def test_a_pass_sees_every_change_and_leaves_none(method):
    dl = rebatch(DataLoaders(DataLoader(dataset := Changing(), 2, num_workers=1))).train
    assert column(dl) == column(dl) == [3] * 4
    dataset.number, dataset.call, dataset.masked[0] = 10, lambda: 100, np.ma.masked
    dataset.array[1], dataset.small[2], dataset.large[3] = 1, 2, 3
    assert column(dl) == [118, 114, 115, 116]
    assert dataset.shared == 12 and dataset.large.sum() == 300_000 and not dataset.large.is_shared()
    pids = {*column(dl, 1), *column(dl, 1)}
    assert [running(pid) for pid in pids] == ([False, False] if method == "fork" else [True])
    if method != "fork":  # a worker that dies between passes is replaced
        os.kill(pid := pids.pop(), signal.SIGKILL)
        while running(pid):
            time.sleep(0.01)
        pids = set(column(dl, 1))
    dl.close()
    assert not any(map(running, pids))


class Truncated(Counting):
    def __getitem__(self, i):
        return torch.tensor(np.asarray(Image.open(self.file)).mean().item()), 0


def test_a_pass_follows_the_default_dtype_and_pillows_settings(method, monkeypatch, request):
    (dataset := Truncated(2)).file = file = Path("cut.jpg").absolute()
    Image.effect_noise((64, 64), 50).save(file)
    dl = rebatch(DataLoaders(DataLoader(dataset, 2, num_workers=1))).train
    assert [x.dtype for x, _ in dl] == [torch.float32]
    file.write_bytes(file.read_bytes()[:-500])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert column(dl) == [dataset[0][0].item()] * 2


class Locking(Counting):
    """Locks a file on first use, as HDF5 does."""

    file = seed = None

    def __getitem__(self, i):
        if self.file is None:
            self.file = open("lock", "w")  # noqa: SIM115
            fcntl.flock(self.file, fcntl.LOCK_SH)
        decoder = subprocess.Popen(["sleep", "20"])
        (decoder.terminate if i % 2 else lambda: decoder.send_signal(signal.SIGINT))()
        return torch.tensor(decoder.wait(10)), torch.tensor(self.seed)


def note_seed(worker):
    get_worker_info().dataset.seed = get_worker_info().seed


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"], indirect=True)  # each has its own signal mask
def test_a_pass_calls_the_hook_and_leaves_no_lock_descriptor_or_blocked_signal(method):
    dl = rebatch(DataLoaders(DataLoader(Locking(40), 1, num_workers=1, worker_init_fn=note_seed))).train
    first = list(dl)
    descriptors = psutil.Process().num_fds()
    second = list(dl)
    assert psutil.Process().num_fds() < descriptors + 10
    assert column(first) == [-signal.SIGINT, -signal.SIGTERM] * 20
    assert len({*column(first, 1), *column(second, 1)}) == 2
    for run in (list, lambda dl: next(iter(dl))):
        run(dl)
        with open("lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


KILLED = """
import multiprocessing, os, signal, sys, time
from pathlib import Path
from fastbatch import dls_from_dsets

def kill(main):
    Path("worker").write_text(str(os.getpid()))
    os.kill(main, signal.SIGKILL)
    time.sleep(1)

class Killing:
    def __init__(self): self.main = os.getpid()
    def __len__(self): return 4
    def __getitem__(self, i): kill(self.main), time.sleep(1000)

multiprocessing.set_start_method(sys.argv[1])
dataset = Killing()
if sys.argv[1] == "fork":
    os.register_at_fork(after_in_child=lambda: kill(dataset.main))
list(dls_from_dsets(dataset, bs=2, num_workers=1, n_inp=1).train)
"""


@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_worker_ends_with_a_main_process_that_is_killed_as_it_starts_or_in_mid_item(method):
    assert subprocess.run([sys.executable, "-c", KILLED, method], timeout=200).returncode == -signal.SIGKILL
    worker = int(Path("worker").read_text())
    try:
        wait_until(lambda: not running(worker), seconds=30)
    finally:
        if running(worker):
            os.kill(worker, signal.SIGKILL)


class Unpicklable(Transform):
    def __init__(self):
        self.lock = threading.Lock()

    def encodes(self, x):
        return -x


@pytest.mark.filterwarnings("error:Loading in the main process")
def test_persistent_workers_keep_their_copy_until_the_loader_is_assigned_to(method):
    stock = TfmdDL(dataset := Changing(), 2, after_batch=Unpicklable())  # which no worker is sent
    dl = rebatch(DataLoaders(stock), num_workers=1, persistent_workers=True).train
    assert column(dl) == [-3] * 4
    dataset.number = 10
    assert column(dl) == [-6] * 4
    dl.bs = 4
    assert [x.tolist() for x, _ in dl] == [[-13] * 4]


class Counted(Counting):
    def __init__(self, method):
        self.n, self.loads = 4, multiprocessing.get_context(method).Value("i", 0)

    def __getitem__(self, i):
        with self.loads.get_lock():
            self.loads.value += 1
        return super().__getitem__(i)


def test_a_shared_value_stays_shared(method):
    dl = dls_from_dsets(Counted(method), bs=2, num_workers=1).train
    assert os.getpid() not in column(dl, 1) + column(dl, 1) and dl.dataset.loads.value == 8


class Everything(Noisy):
    """Has an item that is None, a generator of its own, and a file for each item."""

    def __init__(self, n):
        super().__init__(n)
        self.rng, self.files = np.random.default_rng(0), [Path(f"{i}.txt").absolute() for i in range(n)]

    def __getitem__(self, i):
        x, y = self.points[i]
        return None if i == 3 else (x + float(self.files[i].read_text()), y)


class Shaking(Everything):
    def __getitem__(self, i):
        return None if (item := super().__getitem__(i)) is None else (item[0] + self.rng.random(), item[1])


def test_a_script_that_uses_all_of_it_gives_what_it_gives_without_workers(method):
    def run(workers):
        for i in range(12):
            Path(f"{i}.txt").write_text("0")
        sampler = Window()
        train = DataLoader(Everything(12), 4, sampler=sampler, collate_fn=fill)
        dls = rebatch(DataLoaders(train, DataLoader(Shaking(12), 4, collate_fn=fill)), num_workers=workers, seed=0)
        dls.train.cache = True
        summed = lambda pred, y: torch.nn.functional.cross_entropy(pred, y, reduction="sum")  # noqa: E731
        learn = learner(dls, loss_func=summed, cbs=Callback(before_epoch=lambda cb: sampler.set_epoch(cb.epoch)))
        learn.fit(1)
        Path("5.txt").write_text("0.5")
        dls.rng.seed(1)
        learn.fit(2)
        return weights(learn), learn.recorder.values, learn.validate(), learn.get_preds()

    assert_close(run(1), run(0), 0)


def size_from(module):
    return module.SIZE


class Configured(Counting):
    def __getitem__(self, i):
        return size_from(sys.modules[__name__]), 0


def test_forked_workers_see_a_module_that_the_script_has_changed(start_by, monkeypatch):
    start_by("fork")
    dl = dls_from_dsets(Configured(2), bs=2, num_workers=1).train
    for size in (1, 2, 3):
        monkeypatch.setitem(globals(), "SIZE", size)
        assert column(dl) == [size] * 2


def test_kept_workers_follow_the_working_directory(start_by, monkeypatch):
    class Relative(Counting):
        def __getitem__(self, i):
            return int(Path("value").read_text()), 0

    start_by("forkserver")
    dl = dls_from_dsets(Relative(2), bs=2, num_workers=1).train
    for value in (1, 2):
        Path(str(value)).mkdir(), monkeypatch.chdir(str(value)), Path("value").write_text(str(value))
        assert column(dl) == [value] * 2


@pytest.mark.parametrize("factory", ["rebatch", "dls_from_dblock"])
def test_a_getter_that_writes_in_place_never_runs_on_the_original(factory):
    rows = np.ones((10, 6))

    def halved(i):
        rows[i] /= 2
        return torch.tensor(rows[i])

    block = DataBlock((TransformBlock,) * 2, get_x=halved, get_y=lambda i: i % 3, splitter=IndexSplitter([8, 9]))
    dls = (
        rebatch(block.dataloaders(range(10), bs=4)) if factory == "rebatch" else dls_from_dblock(block, range(10), bs=4)
    )
    before = rows.copy()  # fastai has loaded the first item to set itself up
    learner(dls).fit(2)
    assert (rows == before).all() and dls.valid.num_workers == 1


def test_a_fit_leaves_no_process_to_hold_a_pipe_open(start_by):
    start_by("fork")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cat:
        (learn := learner(dls_from_dsets(Noisy(16), Noisy(16), bs=4, num_workers=2))).fit(1)
        assert cat.communicate(b"done", timeout=20)[0] == b"done" and learn.train_iter == 4


SCRIPT = """
import multiprocessing, sys
class Late:
    def __len__(self): return 8
    def __getitem__(self, i): return sys.modules["__mp_main__"].PRELOADED, 0
PRELOADED = "fastai.data.core" in sys.modules
if __name__ == "__main__":
    from fastbatch import dls_from_dsets
    sys.stderr = sys.stdout
    multiprocessing.set_start_method("forkserver")
    unfinished = iter(dls_from_dsets(Late(), bs=1, num_workers=2).train)
    print(next(unfinished)[0].item())
"""


def test_the_fork_server_has_fastai_and_a_script_may_exit_in_mid_pass():
    Path("script.py").write_text(SCRIPT)
    assert run_python("script.py", timeout=100).endswith("True\n")
