import multiprocessing
import time
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import Datasets

from fastbatch import BatchSizeCallback, dls_from_dsets
from tests.helpers.support import learner, points


class Traced:
    """The input of a fastai pipeline. It writes down each item that it loads, in whichever process."""

    def __init__(self, n, name):
        self.name, self.points, self.scale = name, points(n), 1

    def __call__(self, i):
        with open(self.name, "a") as log:
            log.write(f"{i}\n")
        return self.scale * self.points[i][0]


def traced(n, name):
    dataset = Datasets(range(n), [[inputs := Traced(n, name)], [lambda i: torch.tensor(i % 3)]])
    dataset.inputs = inputs
    return dataset


def loaded(name):
    return [int(line) for line in Path(name).read_text().split()]


def traced_dls(**options):
    options = {"bs": 4, "n_inp": 1, "seed": 0, "num_workers": 1, **options}
    dls = dls_from_dsets(traced(48, "train"), traced(16, "valid"), **options)
    for name in ("train", "valid"):
        Path(name).write_text("")
    return dls


def wait_for(name, count):
    """Wait until `count` items have loaded. Nothing asks for a batch meanwhile, so only prefetching can do that."""
    deadline = time.monotonic() + 30
    while len(loaded(name)) < count:
        assert time.monotonic() < deadline, f"{len(loaded(name))} of {count} items of {name} were loaded"
        time.sleep(0.01)


class Waits(Callback):
    def before_validate(self):
        wait_for("valid", 16 * self.epoch + self.dl.bs)

    def before_train(self):
        if self.epoch:
            wait_for("train", 48 * self.epoch + self.dl.bs)


@pytest.mark.parametrize("cbs", [lambda: [], lambda: [BatchSizeCallback(bs=6)]], ids=["plain", "resized"])
def test_each_pass_finds_its_first_batch_ready_and_nothing_is_loaded_twice(cbs):
    learner(traced_dls(), cbs=[Waits(), *cbs()]).fit(3)
    for name, n in (("train", 48), ("valid", 16)):
        items = loaded(name)
        assert [sorted(items[n * epoch : n * (epoch + 1)]) for epoch in range(3)] == [list(range(n))] * 3


def new_workers(before):
    """Return the child processes that are not in `before`. A worker shows at once, and its items only later."""
    return set(multiprocessing.active_children()) - before


def test_validation_workers_do_not_start_until_training_nears_its_end():
    dls = traced_dls()
    before = set(multiprocessing.active_children())
    workers_at_step = [len(new_workers(before)) for _ in dls.train]
    assert workers_at_step == [1] * 7 + [2] * 5
    wait_for("valid", dls.valid.bs)


@pytest.mark.parametrize(
    "change",
    [
        lambda dl: setattr(dl, "bs", 6),
        lambda dl: setattr(dl.dataset.inputs, "scale", 2),
        lambda dl: dl.dl_state.epoch_seed.set_state((5, 9)),
    ],
    ids=["size", "dataset", "seed"],
)
def test_batches_that_were_built_ahead_are_dropped_after_a_change(change):
    def second_epoch(num_workers):
        dl = traced_dls(num_workers=num_workers).train
        list(dl)
        wait_for("train", 48 + 4 * num_workers)
        change(dl)
        return [x.tolist() for x, _ in dl]

    assert second_epoch(1) == second_epoch(0)


def test_nothing_is_built_ahead_by_workers_that_do_not_persist():
    dls = traced_dls(persistent_workers=False)
    before = set(multiprocessing.active_children())
    list(dls.train)
    assert not new_workers(before)
    assert (len(loaded("train")), loaded("valid")) == (48, [])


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
