"""A new kind of loader takes one short adapter and one import of it."""

import os
import random
from contextlib import suppress

import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from torch.utils.data import TensorDataset, default_collate

from fastbatch import DDPCallback, ResumeCallback, rebatch
from fastbatch.data import sources
from fastbatch.data.sources import Source, registry
from fastbatch.data.sources.batched import BatchedSource
from fastbatch.data.sources.indexed import IndexedSource
from fastbatch.data.sources.opaque import OpaqueSource
from fastbatch.data.sources.torch_loader import TorchSource
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.processes import same_as_one_process, world
from tests.helpers.support import Counting, Noisy, Seen, learner, weights

# Two loaders that fastbatch does not know, and their adapters. Both take even indices before odd ones.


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


class LibrarySource(Source):
    @classmethod
    def accepts(cls, dl):
        return isinstance(dl, LibraryLoader)

    @classmethod
    def wrap(cls, dl):
        return cls(TfmdDL(dl.rows, bs=dl.size, shuffle=dl.shuffled, num_workers=0))

    def draw_keys(self, layout):
        return evens_first(self.dl.n, layout.shuffle)


class OwnLoop(TfmdDL):
    """A fastai loader with its own `__iter__`, which only `OpaqueSource` would take."""

    def __init__(self, dataset, bs, shuffle=False, **kwargs):
        super().__init__(dataset, bs, shuffle, **{"num_workers": 0, **kwargs})

    def __iter__(self):
        return iter(LibraryLoader(self.dataset, self.bs, self.shuffle))


class OwnLoopSource(Source):
    @classmethod
    def accepts(cls, dl):
        return isinstance(dl, OwnLoop)

    def draw_keys(self, layout):
        return evens_first(self.dl.n, layout.shuffle)

    def item(self, key):
        return self.dl.dataset[key]

    def collate(self, items):
        return tuple(default_collate(items))


def register(adapter, monkeypatch):
    monkeypatch.setattr(registry, "ADAPTERS", list(registry.ADAPTERS))
    registry.register(adapter)


@pytest.fixture(params=[(LibraryLoader, LibrarySource), (OwnLoop, OwnLoopSource)], ids=["foreign", "fastai"])
def kind(request, monkeypatch):
    loader, adapter = request.param
    assert type(sources.source_for(loader(Counting(4), 2))) is OpaqueSource
    register(adapter, monkeypatch)
    assert type(sources.source_for(loader(Counting(4), 2))) is adapter
    return loader


def train(kind, cbs=(), **options):
    stock = DataLoaders(kind(Noisy(36), 12, True), kind(Noisy(10, 1), 4))
    learn = learner(rebatch(stock, bs=12 // world(), val_bs=4, seed=0, **options), cbs=list(cbs))
    learn.fit(2)
    return weights(learn), learn.get_preds()


def test_it_is_resized_and_loaded_in_workers_in_its_own_order(kind):
    batches = list(rebatch(DataLoaders(kind(Counting(8), 2)), bs=4, num_workers=2).train)
    assert [x.tolist() for x, _ in batches] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert len({int(pids[0]) for _, pids in batches} - {os.getpid()}) == 2


def test_workers_do_not_change_the_result(kind):
    here, in_workers = train(kind, num_workers=0), train(kind, num_workers=2)
    assert torch.equal(here[0], in_workers[0])
    assert here[1][1].tolist() == [int(y) for _, y in Noisy(10, 1).points]  # predictions come in dataset order


def test_two_ranks_train_as_one_process_does(kind):
    same_as_one_process(lambda: train(kind, [DDPCallback()]), 2)


def test_a_resumed_fit_ends_as_an_unbroken_one(kind, capsys):
    with suppress(PowerCut):
        train(kind, [ResumeCallback("run", every=1), Cut(8)])
    resumed = train(kind, [ResumeCallback("run", every=1)])
    assert "Resuming at epoch 1" in capsys.readouterr().out
    assert torch.equal(resumed[0], train(kind)[0])


class ShiftingSource(Source):
    """Changes the items and the batches of an ordinary loader, for which every speed-up would otherwise be on."""

    shift = 0

    @classmethod
    def accepts(cls, dl):
        return True

    def item(self, key):
        return (self.dl.dataset[key][0] + self.shift + 10 * self.epoch,)

    def collate(self, items):
        return (-torch.stack([x for (x,) in items]),)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_no_speed_up_bypasses_a_new_adapter(num_workers, monkeypatch):
    stock = TfmdDL(TensorDataset(torch.arange(4)), bs=4)
    assert IndexedSource(stock).batcher() is not None
    register(ShiftingSource, monkeypatch)
    dl = rebatch(DataLoaders(stock), num_workers=num_workers, cache=True, fast_images=True).train
    with pytest.warns(UserWarning, match="has no effect") as caught:
        assert [x.tolist() for (x,) in dl] == [[0, -1, -2, -3]]
    assert {"cache", "fast_images"} <= {str(warning.message).split()[0] for warning in caught}
    assert [x.tolist() for (x,) in dl] == [[-10, -11, -12, -13]]
    dl.dl_state.source.shift = 100
    assert [x.tolist() for (x,) in dl] == [[-120, -121, -122, -123]]


def test_a_new_adapter_assumes_nothing():
    source = ShiftingSource(TfmdDL(TensorDataset(torch.arange(4)), bs=4))
    for name in ("plain_order", "can_plan_ahead", "in_memory", "safe_to_read_here", "stacks", "loads_by_key"):
        assert getattr(source, name)() is False and getattr(IndexedSource(source.dl), name)() is True
    assert source.batcher() is None and source.fetcher() is None


@pytest.mark.parametrize("parent", [IndexedSource, TorchSource])
@pytest.mark.parametrize("method", ["draw_keys", "item", "collate"])
def test_a_subclass_of_a_built_in_adapter_cannot_inherit_speed_ups_that_would_bypass_it(parent, method):
    with pytest.raises(TypeError, match=rf"overrides {method}.*Subclass Source"):
        type("Unsafe", (parent,), {method: lambda self, argument: None})


def test_another_dataset_never_loses_an_adapters_own_items(monkeypatch):
    class Negating(LibrarySource):
        def item(self, key):
            return -self.dl.dataset[key][0], 0

    register(LibrarySource, monkeypatch)
    plain = rebatch(DataLoaders(LibraryLoader(Counting(8), 4)), num_workers=0).train
    assert [x.tolist() for x, _ in plain.new(Counting(4))] == [[0, 1, 2, 3]]
    register(Negating, monkeypatch)
    with pytest.raises(TypeError, match="would lose the `item` and `collate` of Negating"):
        rebatch(DataLoaders(LibraryLoader(Counting(8), 4)), num_workers=0).train.new(Counting(4))


# A loader whose batches differ in size


class Buckets:
    def __init__(self, rows, sizes, shuffled=False):
        self.rows, self.sizes, self.shuffled = rows, sizes, shuffled


class BucketSource(BatchedSource):
    @classmethod
    def accepts(cls, dl):
        return isinstance(dl, Buckets)

    @classmethod
    def wrap(cls, dl):
        source = cls(TfmdDL(dl.rows, bs=max(dl.sizes), shuffle=dl.shuffled, num_workers=0))
        source.sizes = dl.sizes
        return source

    def draw_batch_keys(self, layout):
        keys = iter(evens_first(self.dl.n, layout.shuffle))
        return [[next(keys) for _ in range(size)] for size in self.sizes]


def train_on_buckets(*cbs, **options):
    stock = DataLoaders(Buckets(Noisy(36), [16, 8, 12], True), Buckets(Noisy(10, 1), [3, 5, 2]))
    learn = learner(rebatch(stock, seed=0, **options), cbs=list(cbs))
    learn.fit(2)
    return weights(learn), learn.get_preds()


def test_batches_of_different_sizes_are_kept_and_a_batch_size_is_refused(monkeypatch):
    register(BucketSource, monkeypatch)
    stock, seen = DataLoaders(Buckets(Counting(6), [1, 3, 2])), Seen()
    assert [x.tolist() for x, _ in rebatch(stock, num_workers=0).train] == [[0], [2, 4, 1], [3, 5]]
    with pytest.raises(ValueError, match="sizes its own batches, so bs=4"):
        rebatch(stock, bs=4)
    _, (_, targets) = train_on_buckets(seen, num_workers=0)
    assert [len(x) for x in seen.valid_batches] == [3, 5, 2]
    assert targets.tolist() == [int(y) for _, y in Noisy(10, 1).points]


def test_batches_of_different_sizes_train_alike_with_workers_on_ranks_and_after_a_resume(monkeypatch):
    register(BucketSource, monkeypatch)
    expected, _ = same_as_one_process(lambda: train_on_buckets(DDPCallback(split_batches=True), num_workers=0), 2)
    assert torch.equal(train_on_buckets(num_workers=2)[0], expected)
    with suppress(PowerCut):
        train_on_buckets(ResumeCallback("run", every=1), Cut(8))
    assert torch.equal(train_on_buckets(ResumeCallback("run", every=1))[0], expected)
