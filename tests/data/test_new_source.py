"""A new kind of loader takes one short adapter, which describes it with a fastai or torch loader."""

import os
import random
from contextlib import suppress

import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from torch.utils.data import DataLoader, TensorDataset, default_collate

from fastbatch import DDPCallback, ResumeCallback, rebatch
from fastbatch.data import sources
from fastbatch.data.sources import Source, source_for
from fastbatch.data.sources.opaque import OpaqueSource
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.processes import same_as_one_process, world
from tests.helpers.support import Counting, Noisy, Seen, learner, weights

# A loader that fastbatch does not know, and its adapter. It takes even indices before odd ones.


def evens_first(n, shuffle):
    halves = [list(range(start, n, 2)) for start in (0, 1)]
    return [i for half in halves for i in (random.sample(half, len(half)) if shuffle else half)]


class LibraryLoader:
    """Has nothing to do with fastai's or torch's loaders."""

    def __init__(self, rows, size, shuffled=False):
        self.rows, self.size, self.shuffled = rows, size, shuffled

    def __len__(self):
        return -(-len(self.rows) // self.size)

    def __iter__(self):
        keys = evens_first(len(self.rows), self.shuffled)
        for start in range(0, len(keys), self.size):
            yield default_collate([self.rows[key] for key in keys[start : start + self.size]])


class EvensFirst(TfmdDL):
    def get_idxs(self):
        return evens_first(self.n, self.shuffle)


class LibrarySource(Source):
    @classmethod
    def accepts(cls, dl):
        return isinstance(dl, LibraryLoader)

    @classmethod
    def wrap(cls, dl):
        return cls(EvensFirst(dl.rows, bs=dl.size, shuffle=dl.shuffled, num_workers=0))


@pytest.fixture(autouse=True)
def adapters(monkeypatch):
    assert type(source_for(LibraryLoader(Counting(4), 2))) is OpaqueSource
    monkeypatch.setattr(sources, "ADAPTERS", [LibrarySource, BucketSource, *sources.ADAPTERS])


def train(cbs=(), **options):
    stock = DataLoaders(LibraryLoader(Noisy(36), 12, True), LibraryLoader(Noisy(10, 1), 4))
    learn = learner(rebatch(stock, bs=12 // world(), val_bs=4, seed=0, **options), cbs=list(cbs))
    learn.fit(2)
    return weights(learn), learn.get_preds()


def test_it_is_resized_and_loaded_in_workers_in_its_own_order():
    batches = list(rebatch(DataLoaders(LibraryLoader(Counting(8), 2)), bs=4, num_workers=2).train)
    assert [x.tolist() for x, _ in batches] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert len({int(pids[0]) for _, pids in batches} - {os.getpid()}) == 2


def test_workers_do_not_change_the_result():
    here, in_workers = train(num_workers=0), train(num_workers=1)
    assert torch.equal(here[0], in_workers[0])
    assert here[1][1].tolist() == [int(y) for _, y in Noisy(10, 1).points]  # predictions come in dataset order


def test_two_ranks_train_as_one_process_does():
    same_as_one_process(lambda: train([DDPCallback()]), 2)


def test_a_resumed_fit_ends_as_an_unbroken_one(capsys):
    with suppress(PowerCut):
        train([ResumeCallback("run", every=1), Cut(8)])
    resumed = train([ResumeCallback("run", every=1)])
    assert "Resuming at epoch 1" in capsys.readouterr().out
    assert torch.equal(resumed[0], train()[0])


def test_another_dataset_has_its_order_too():
    dl = rebatch(DataLoaders(LibraryLoader(Counting(8), 4)), num_workers=0).train
    assert [x.tolist() for x, _ in dl.new(Counting(4))] == [[0, 2, 1, 3]]


@pytest.mark.filterwarnings("ignore:.* has no effect")
@pytest.mark.parametrize("num_workers", [0, 1])
def test_no_speed_up_bypasses_a_loaders_own_methods(num_workers):
    class Shifting(TfmdDL):
        def create_item(self, key):
            return (self.dataset[key or 0][0] + 10,)

        def create_batch(self, items):
            return (-torch.stack([x for (x,) in items]),)

    stock = Shifting(TensorDataset(torch.arange(4)), bs=4)
    for options in ({}, {"cache": True, "fast_images": True}):
        dl = rebatch(DataLoaders(stock), num_workers=num_workers, **options).train
        assert [x.tolist() for _ in range(2) for (x,) in dl] == [[-10, -11, -12, -13]] * 2


# A loader whose batches differ in size


class Buckets:
    """Gives the keys of each batch."""

    def __init__(self, rows, sizes, shuffled=False):
        self.rows, self.sizes, self.shuffled = rows, sizes, shuffled

    def __iter__(self):
        keys = iter(evens_first(len(self.rows), self.shuffled))
        return iter([[next(keys) for _ in range(size)] for size in self.sizes])


class BucketSource(Source):
    @classmethod
    def accepts(cls, dl):
        return isinstance(dl, Buckets)

    @classmethod
    def wrap(cls, dl):
        return source_for(DataLoader(dl.rows, batch_sampler=dl))


def train_on_buckets(*cbs, **options):
    stock = DataLoaders(Buckets(Noisy(36), [16, 8, 12], True), Buckets(Noisy(10, 1), [3, 5, 2]))
    learn = learner(rebatch(stock, seed=0, **options), cbs=list(cbs))
    learn.fit(2)
    return weights(learn), learn.get_preds()


def test_batches_of_different_sizes_are_kept_and_a_batch_size_is_refused():
    stock, seen = DataLoaders(Buckets(Counting(6), [1, 3, 2])), Seen()
    assert [x.tolist() for x, _ in rebatch(stock, num_workers=0).train] == [[0], [2, 4, 1], [3, 5]]
    with pytest.raises(ValueError, match="come from its own Buckets, so bs=4"):
        rebatch(stock, bs=4)
    _, (_, targets) = train_on_buckets(seen, num_workers=0)
    assert [len(x) for x in seen.valid_batches] == [3, 5, 2]
    assert targets.tolist() == [int(y) for _, y in Noisy(10, 1).points]


def test_batches_of_different_sizes_train_alike_with_workers_on_ranks_and_after_a_resume():
    expected, _ = same_as_one_process(lambda: train_on_buckets(DDPCallback(split_batches=True), num_workers=0), 2)
    assert torch.equal(train_on_buckets(num_workers=1)[0], expected)
    with suppress(PowerCut):
        train_on_buckets(ResumeCallback("run", every=1), Cut(8))
    assert torch.equal(train_on_buckets(ResumeCallback("run", every=1))[0], expected)
