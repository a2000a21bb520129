import gc
import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.vision.augment import Resize
from fastcore.basics import defaults
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from fastbatch import WorkersCallback, dls_from_dblock, dls_from_dsets, rebatch, resources
from tests.data.helpers import column, running
from tests.helpers.planted import garbage_for_children
from tests.helpers.processes import on_ranks
from tests.helpers.support import Counting, Noisy, image_block, learner, mlp, point_dls, points, weights

OFFSET = 0


def pids(dl):
    return set(column(dl, 1))


def train_noisy(num_workers, callback=False, **options):
    dls = dls_from_dsets(Noisy(60), Noisy(20, 1), bs=8, seed=5, num_workers=0 if callback else num_workers, **options)
    learn = learner(dls, mlp(nn.Dropout(0.3)), cbs=[WorkersCallback(num_workers)] * callback)
    learn.fit(1), learn.fit(1)
    return weights(learn).tolist(), learn.recorder.values


def test_weights_are_bit_identical_at_any_worker_count():
    expected = train_noisy(0)
    assert train_noisy(1) == train_noisy(3, prefetch_factor=8) == expected
    assert train_noisy(2, persistent_workers=True) == train_noisy(2, callback=True) == expected


def test_the_main_process_sums_on_one_thread_as_a_worker_does():
    class Summing(Noisy):
        def __getitem__(self, i):
            return torch.randn(300_000).sum(), torch.get_num_threads()

    def batches(count):
        return [
            [part.tolist() for part in b] for b in dls_from_dsets(Summing(4), bs=2, seed=0, num_workers=count).train
        ]

    torch.set_num_threads(2)
    try:
        assert batches(0) == batches(1) and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def test_two_thousand_items_at_twenty_are_a_hundred_steps_with_ten_workers():
    batches = [x.tolist() for x, _ in dls_from_dsets(Counting(2000), bs=20, num_workers=10).train]
    assert [len(batch) for batch in batches] == [20] * 100 and len({i for batch in batches for i in batch}) == 2000


def test_workers_persist_if_asked_and_each_epoch_has_a_new_order():
    dl = dls_from_dsets(Counting(24), bs=4, num_workers=2, persistent_workers=True).train
    epochs = [[torch.cat(column).tolist() for column in zip(*dl, strict=True)] for _ in range(3)]
    assert len({pid for _, loaded_by in epochs for pid in loaded_by}) == 2
    assert len({tuple(order) for order, _ in epochs}) == 3
    dl.persistent_workers = False
    assert len(pids(dl) | pids(dl) | pids(dl)) == 6


def test_assigning_num_workers_loses_no_data():
    dl = dls_from_dsets(Counting(40), bs=5, num_workers=0).train
    dl.num_workers = 4
    assert dl.num_workers == len(pids(dl)) == 4 and sorted(column(dl)) == list(range(40))


def test_workers_end_on_close_and_with_their_loader():
    dls = dls_from_dsets(Counting(24), bs=4, num_workers=2, persistent_workers=True)
    first = pids(dls.train)
    dls.train.close()
    assert not any(map(running, first))
    second = pids(dls.train)
    del dls
    gc.collect()
    assert not any(map(running, second))


def test_a_pass_left_early_and_a_pass_within_a_pass():
    def run(count):
        dl = dls_from_dsets(Counting(24), bs=4, seed=0, num_workers=count).train
        next(iter(dl))
        return [(a[0].tolist(), b[0].tolist()) for a, b in zip(dl, dl, strict=True)], [x.tolist() for x, _ in dl]

    assert run(2) == run(0)


class Adjustable(Dataset):
    shift = 0

    def __init__(self):
        self.scale, self.array, self.tensor, self.labels = 0, np.zeros(200), torch.zeros(200), [0] * 200
        self.settings = {"nested": [0]}
        self.weak, self.strong = lambda: 0, lambda: 1
        self.extra = self.weak

    def __len__(self):
        return 8

    def __getitem__(self, i):
        held = self.scale + self.array[150] + self.tensor[150] + self.labels[150] + self.settings["nested"][0]
        return held + self.shift + OFFSET + self.extra(), 0


def test_a_changed_dataset_is_seen(monkeypatch):
    dl = dls_from_dsets(dataset := Adjustable(), bs=2, num_workers=1).train
    changes = {
        "nothing": lambda: None,
        "attribute": lambda: setattr(dataset, "scale", 1),
        "array": lambda: dataset.array.__setitem__(150, 1),
        "tensor": lambda: dataset.tensor.add_(1),
        "list": lambda: dataset.labels.__setitem__(150, 1),
        "nested": lambda: dataset.settings["nested"].insert(0, 1),
        "class attribute": lambda: monkeypatch.setattr(Adjustable, "shift", 1),
        "global": lambda: monkeypatch.setitem(globals(), "OFFSET", 1),
        "switch": lambda: setattr(dataset, "extra", dataset.strong),
    }
    for count, (name, change) in enumerate(changes.items()):
        change()
        assert set(column(dl)) == {count}, name


def test_progressive_resizing_is_seen(images):
    dl = dls_from_dblock(image_block(), images, bs=8, num_workers=1).train
    assert {x.shape[-1] for x, _ in dl} == {16}
    dl.after_item.resize.size = Resize(20).size
    assert {x.shape[-1] for x, _ in dl} == {20}
    dl.after_item.fs[0] = Resize(12)
    assert {x.shape[-1] for x, _ in dl} == {12}


def test_worker_init_fn_sees_the_users_dataset():
    def start(worker):
        get_worker_info().dataset.scale = 5

    dl = rebatch(DataLoaders(DataLoader(Adjustable(), 2, num_workers=1, worker_init_fn=start)), num_workers=1).train
    assert set(column(dl)) == {5}


def test_workers_that_are_not_forked_give_the_same_batches_and_take_lambdas(start_by, images):
    def epochs(count):
        block = image_block(get_y=lambda path: path.parent.name)
        dl = dls_from_dblock(block, images, bs=8, seed=0, num_workers=count).train
        return [[(type(x), x.tolist(), y.tolist()) for x, y in dl] for _ in range(2)]

    start_by("forkserver")
    dl_workers = len(multiprocessing.active_children())
    assert epochs(1) == epochs(0) and len(multiprocessing.active_children()) <= dl_workers + 2


def test_data_that_cannot_be_spawned_is_loaded_here_with_a_warning(start_by):
    start_by("spawn")
    dataset = Counting(8)
    dataset.lock = threading.Lock()
    dl = dls_from_dsets(dataset, bs=2, num_workers=2).train
    with pytest.warns(UserWarning, match="main process in place of 2 workers.*pickled"):
        assert pids(dl) == {os.getpid()}
    assert dl.num_workers == 0


class Failing(Counting):
    def __init__(self, fail):
        self.n, self.fail = 16, fail

    def __getitem__(self, i):
        return self.fail() if i == 9 else (torch.zeros(1), torch.zeros(1))


def test_a_dead_worker_is_an_error_that_names_the_setting():
    dl = dls_from_dsets(Failing(lambda: os.kill(os.getpid(), signal.SIGKILL)), bs=2, num_workers=2).train
    with pytest.raises(RuntimeError, match=r"worker died.*num_workers=2"):
        list(dl)


def test_a_worker_that_dies_during_a_step():
    class Kill(Callback):
        def after_pred(self):
            (worker,) = {child.pid for child in multiprocessing.active_children()} - others
            os.kill(worker, signal.SIGKILL)
            time.sleep(20)

    others = {child.pid for child in multiprocessing.active_children()}
    dls = dls_from_dsets(Noisy(64), bs=4, num_workers=1)
    learn = learner(dls)
    with pytest.raises(RuntimeError, match=r"worker died.*num_workers=1"):
        learn.fit(1, cbs=Kill())
    learn.fit(1)
    assert learn.train_iter == 16


def test_full_shared_memory_is_an_error_and_not_a_hang():
    def limit_files(worker):
        import resource

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))  # shared memory is made of files

    big = DataLoader([torch.zeros(500_000)] * 4, 2, num_workers=1, worker_init_fn=limit_files, collate_fn=torch.stack)
    with pytest.raises(RuntimeError, match=r"Shared memory ran out.*num_workers"):
        list(rebatch(DataLoaders(big), num_workers=1).train)


@pytest.mark.parametrize("workers", [0, 1])
def test_images_of_different_sizes_are_not_taken_for_full_shared_memory(workers, images):
    dl = dls_from_dblock(image_block(item_tfms=None), images, bs=8, num_workers=workers).train
    with pytest.raises(RuntimeError) as caught:
        list(dl)
    assert "not the same size" in str(caught.value) and "Shared memory" not in str(caught.value)


@pytest.mark.parametrize("text", ["No space left on device", "no shared memory here", "see /torch_utils.py"])
def test_an_error_of_the_users_keeps_its_message(text):
    def collate(items):
        raise RuntimeError(text)

    with pytest.raises(RuntimeError, match=text):
        list(dls_from_dsets(Counting(8), bs=2, num_workers=1, collate_fn=collate).train)


@pytest.mark.parametrize("kind", [StopIteration, SystemExit])
def test_no_exception_in_a_worker_ends_a_pass_in_silence(kind):
    def collate(items):
        raise kind("planted")

    with pytest.raises(RuntimeError, match="planted"):
        list(dls_from_dsets(Counting(8), bs=2, num_workers=1, collate_fn=collate).train)


@pytest.mark.parametrize("at", [1, 30])
def test_a_stream_that_loses_its_connection_is_not_taken_for_a_dead_worker(at):
    class Stream(IterableDataset):
        def __len__(self):
            return 40

        def __iter__(self):
            yield from range(at)
            raise ConnectionError("planted")

    with pytest.raises(ConnectionError, match="planted"):
        list(dls_from_dsets(Stream(), bs=2, num_workers=1).train)


def test_a_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    dl = dls_from_dsets(Counting(8), bs=2, num_workers=1, collate_fn=lambda items: threading.Lock()).train
    with pytest.raises(TypeError, match="pickle"):
        list(dl)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """16 cores, and a cgroup folder that a test fills in."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    (tmp_path / "membership").write_text("0::/job/step\n3:cpu,cpuacct:/\n")
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "cpu").mkdir()
    return tmp_path


def test_auto_follows_cores_quota_ranks_and_shared_memory(machine, monkeypatch):
    def auto(dataset=None):
        return dls_from_dsets(Counting(400) if dataset is None else dataset, bs=4).train.num_workers

    assert (auto(), auto(points(400)), auto(Counting(4)), auto(Counting(12))) == (16, 0, 0, 3)
    (machine / "job/cpu.max").write_text("800000 100000")
    assert auto() == 8
    (machine / "cpu/cpu.cfs_quota_us").write_text("550000")
    (machine / "cpu/cpu.cfs_period_us").write_text("100000")
    assert auto() == 6
    with monkeypatch.context() as patch:
        patch.setenv("WORLD_SIZE", "4")
        patch.setenv("LOCAL_WORLD_SIZE", "2")
        assert auto() == 3
    (machine / "job/step/memory.max").write_text("2000")
    (machine / "job/step/memory.current").write_text("400")
    assert resources.available_memory() == 1600 and auto() == 2  # 64 bytes a batch, three in flight, a quarter each


def test_rebatch_keeps_a_chosen_count_and_takes_only_fastais_default_for_auto(machine, monkeypatch):
    monkeypatch.setattr(defaults, "cpus", 3)
    counts = [rebatch(DataLoaders(TfmdDL(Counting(400), bs=4, num_workers=n))).train.num_workers for n in (0, 1, None)]
    assert counts == [0, 1, 16]
    assert rebatch(DataLoaders(DataLoader(points(8), 4, num_workers=3))).train.num_workers == 3
    dls = dls_from_dsets(Counting(40), Counting(40), bs=4, num_workers=2, val_num_workers=0)
    assert [dl.num_workers for dl in rebatch(dls, num_workers=3)] == [3, 0]


def test_a_new_worker_or_rank_collects_none_of_its_parents_garbage():
    """On a GPU that garbage holds pinned batches, and freeing one aborts a forked process."""

    class Pinned:
        owner = os.getpid()

        def __del__(self):
            if os.getpid() != self.owner:
                os._exit(1)

    dls = point_dls(num_workers=1)
    with garbage_for_children(Pinned):
        assert len(list(dls.train)) == 5
        assert on_ranks(lambda: gc.collect() >= 0, 2) == [True, True]


def test_a_pinned_batch_is_copied_to_a_gpu_without_blocking(monkeypatch):
    """Checks only what torch is asked to do, so that it runs without a GPU."""
    dl, asked = dls_from_dsets(points(8), bs=8, num_workers=0).train, []
    dl.device = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: asked.append("pin") or t)
    monkeypatch.setattr(
        "fastbatch.data.loader_state.to_device", lambda b, device, non_blocking: asked.append(non_blocking) or b
    )
    list(dl)
    assert asked == ["pin", "pin", True]
