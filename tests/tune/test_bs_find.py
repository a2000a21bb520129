"""`bs_find` against planted speeds and memory limits. test_sandbox.py shows that it leaves no trace."""

import gc
import time
import weakref

import psutil
import pytest
import torch
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from fastai.optimizer import Adam
from fastai.text.data import SortedDL, TensorText, pad_input
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from fastbatch import DDPCallback, MicroBatchCallback, WorkersCallback, dls_from_dsets, resources
from fastbatch.tune import bs_find, memory
from tests.helpers.planted import Busy, wait
from tests.helpers.processes import on_ranks, rank, run_python
from tests.helpers.support import Noisy, learner, mlp, point_dls, points

MIB = 2**20


class Limited(nn.Module):
    """Runs out of memory above a number of rows, which differs between training and validation."""

    def __init__(self, train, valid):
        super().__init__()
        self.room = {True: train, False: valid}

    def forward(self, x):
        if len(x) > self.room[self.training]:
            raise torch.OutOfMemoryError("planted")
        return x


def sizes(learn, **options):
    return learn.bs_find(**{"time_limit": 600, "show_plot": False, **options})


def test_the_smallest_size_near_the_best_speed_is_suggested(monkeypatch, clock):
    monkeypatch.setattr("fastbatch.tune.bs_find.MIN_EPOCH_STEPS", 1)

    class Device(nn.Module):
        """Full at 16 rows in training and at 32 in validation. Beyond that it slows down."""

        def forward(self, x):
            wait(0.02 * max(1, len(x) / (16 if self.training else 32)) ** 2.5)
            return x

    found = sizes(learner(point_dls(32, 64), mlp(Device())), min_bs=8)
    assert found._asdict() == {"bs": 16, "val_bs": 32, "max_bs": 32, "max_val_bs": 64}


def test_a_size_that_was_timed_while_the_machine_was_slow_is_timed_again(clock):
    seen = []

    class Drifting(nn.Module):
        """16 rows are 10% faster for each row than 8, but they first run during a slow spell."""

        def forward(self, x):
            seen.extend([len(x)] if seen[-1:] != [len(x)] else [])
            wait(0.001 * len(x) * (1 if len(x) == 8 else 1.1 if seen == [8, 16] else 0.9))
            return x

    assert sizes(learner(point_dls(160, 0), mlp(Drifting())), min_bs=8, max_bs=16).bs == 16 and seen[:2] == [8, 16]


@pytest.mark.parametrize(("nprocs", "split", "most"), [(1, False, 16), (2, False, 8), (2, True, 16)])
def test_the_suggestion_leaves_an_epoch_ten_steps(nprocs, split, most, capfd, clock):
    def run():
        learn = learner(point_dls(160, 0), mlp(Busy(step=0.005)), cbs=DDPCallback(split, timeout=60))
        return sizes(learn, min_bs=4, max_bs=64)

    found = run() if nprocs == 1 else on_ranks(run, nprocs)[0]
    assert found.bs == most < found.max_bs
    assert f"above {most}, an epoch has fewer than 10 steps" in capfd.readouterr().out


def test_the_largest_size_is_found_and_the_suggestion_leaves_headroom(capsys, clock):
    """Neither micro-batches nor the guard on a derived val_bs may hide the limits."""
    dls = dls_from_dsets(points(400), points(400), bs=8)
    found = sizes(learner(dls, mlp(Limited(50, 100), Busy(step=0.005)), cbs=MicroBatchCallback()), min_bs=16)
    assert 50 * 7 / 8 <= found.max_bs <= 50 and 100 * 7 / 8 <= found.max_val_bs <= 100
    assert found.bs <= 0.85 * found.max_bs and found.val_bs <= 0.85 * found.max_val_bs
    assert f"bs: {found.max_bs} is the largest that fits" in capsys.readouterr().out


class Bag(nn.Module):
    """Has room for 1,000 tokens."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(2, 2)

    def forward(self, x):
        if x.numel() > 1000:
            raise torch.OutOfMemoryError("planted")
        return self.embedding(x)


def padded(items):
    return pad_sequence([x for x, _ in items], batch_first=True), torch.stack([y for _, y in items])


@pytest.mark.parametrize("kind", ["padded", "sorted"])
def test_the_longest_input_counts(kind):
    texts = [(TensorText(torch.ones(100 if i == 173 else 5, dtype=torch.long)), torch.tensor(0)) for i in range(300)]
    if kind == "padded":
        dls = dls_from_dsets(texts, collate_fn=padded)
    else:
        dls = DataLoaders(SortedDL(texts, before_batch=pad_input, shuffle=True, num_workers=0))
    assert sizes(learner(dls, Bag()), min_bs=4)[1:] == (None, 10, None)


def test_the_optimizers_state_counts_though_accumulation_puts_it_off():
    class Crowded(nn.Module):
        def forward(self, x):
            if len(x) > (8 if any("sqr_avg" in state for state in learn.opt.state.values()) else 32):
                raise torch.OutOfMemoryError("planted")
            return x

    learn = learner(point_dls(64, 64), mlp(Crowded()), opt_func=Adam, cbs=GradientAccumulation(10_000))
    assert sizes(learn, min_bs=8)[2:] == (8, 8)


def test_on_the_cpu_it_stays_inside_the_available_memory():
    # In a new process, since what is resident depends on the heap that earlier tests have left.
    run_python("-c", f"import {__name__} as tests; tests.check_that_it_stays_inside_480_mib()")


def check_that_it_stays_inside_480_mib():
    asked = []

    class Hungry(nn.Module):
        def forward(self, x):
            asked.append(len(x) * 32 * MIB)  # large, since the process itself drifts by tens of megabytes
            held = torch.ones(asked[-1], dtype=torch.uint8)
            time.sleep(0.02)
            return x * held[0]

    bs_find._MAX_TRIAL_SECONDS = 0  # no fixture reaches this process
    sizes(learner(), max_bs=2)  # what a first trial imports is no part of the 480
    gc.collect()
    ceiling = memory.HostMemory().baseline + 480 * MIB
    resources.available_memory = lambda: ceiling - psutil.Process().memory_info().rss
    found = sizes(learner(point_dls(64, 0), mlp(Hungry())))
    assert max(asked) <= 480 * MIB
    assert 6 <= found.max_bs <= 15 and found.bs < found.max_bs, found


def test_memory_that_grows_as_the_square_of_the_size_is_foreseen(monkeypatch, caplog):
    taken = [0]

    class Pairwise(nn.Module):
        def forward(self, x):
            taken.append(len(x) ** 2)
            return x

    monkeypatch.setattr(memory.HostMemory, "used", lambda self: taken[-1])
    monkeypatch.setattr(memory.HostMemory, "available", lambda self: 3000)
    with caplog.at_level("DEBUG", "fastbatch"):
        assert 48 <= sizes(learner(point_dls(400, 0), mlp(Pairwise()))).max_bs <= 54
    assert max(taken) <= 3000
    assert "bs=64 is forecast to run out of memory." in caplog.messages


def test_no_trial_holds_memory_during_the_next():
    """Not even until the next garbage collection, as a reference cycle would."""
    earlier, alive = {}, []

    class Watching(nn.Module):
        def forward(self, x):
            trial = id(learn.opt), len(x), self.training
            earlier.setdefault(trial, []).extend(map(weakref.ref, (x, learn.xb[0], learn.opt)))
            alive.extend(
                ref() for key, refs in earlier.items() if key[0] != trial[0] for ref in refs if ref() is not None
            )
            return x

    learn = learner(dls_from_dsets(Noisy(64), Noisy(64), bs=8), mlp(Watching(), Limited(8, 8)), cbs=WorkersCallback(0))
    gc.disable()
    try:
        sizes(learn, min_bs=4)
    finally:
        gc.enable()
    assert alive == []


@pytest.mark.parametrize("split", [False, True])
def test_all_ranks_return_what_fits_on_every_rank(split):
    def run():
        model = mlp(Limited(*[(40, 12), (12, 40)][rank()]), nn.SyncBatchNorm(8))
        return sizes(learner(point_dls(200, 200), model, cbs=DDPCallback(split, timeout=60)), min_bs=8)

    first, second = on_ranks(run, 2)
    assert first == second
    assert first[2:] == (24 if split else 12, 12)


def test_an_error_on_one_rank_is_raised_on_all():
    class Faulty(nn.Module):
        def __init__(self):
            super().__init__()
            self.rank = rank()  # in validation, a model is told that it is the only rank

        def forward(self, x):
            return x * (1 // (1 - self.rank * (len(x) > 2)))

    def run():
        with pytest.raises(ZeroDivisionError):
            sizes(learner(model=mlp(Faulty()), cbs=DDPCallback(timeout=60)))

    on_ranks(run, 2)


def test_the_time_limit_ends_the_search_and_that_is_said(capsys, clock):
    found = sizes(learner(point_dls(400, 0), mlp(Busy(item=0.01))), time_limit=1)
    assert found.max_bs <= 16
    assert "raise time_limit" in capsys.readouterr().out


def test_sizes_that_cannot_be_found_are_refused_with_the_way_out():
    with pytest.raises(torch.OutOfMemoryError, match=r"Not even bs=2 fits in memory. Use min_bs=1"):
        sizes(learner(model=mlp(Limited(1, 1))))
    with pytest.raises(ValueError, match=r"max_bs=4 is too small. Use a whole number of at least 8"):
        sizes(learner(), min_bs=8, max_bs=4)
    with pytest.raises(ValueError, match="makes its own batches"):
        sizes(learner(DataLoaders(data.DataLoader(points(8), batch_sampler=[[0, 1], [2, 3]]), device="cpu")))
    with pytest.raises(TypeError, match="Did you mean 'show_plot'"):
        sizes(learner(), showplot=False)


def test_a_loader_with_its_own_way_of_batching_is_resized():
    class Own(DataLoader):
        def create_batches(self, samples):
            yield from super().create_batches(samples)

    assert sizes(learner(DataLoaders(Own(points(64), bs=4)), mlp(Limited(16, 16))), min_bs=8).max_bs == 16
