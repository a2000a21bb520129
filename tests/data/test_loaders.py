"""Sizes, options and every kind of source, in one process."""

import copy
import pickle
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import DataLoader as FastaiLoader
from fastai.tabular.data import TabularDataLoaders
from fastai.text.data import LMDataLoader, SortedDL
from fastai.torch_core import set_seed
from torch import nn
from torch.utils import data

from fastbatch import DistributedBatchSampler, WorkersCallback, dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.data.loader import PlannedLoader
from fastbatch.utils import rng
from tests.data.helpers import column
from tests.helpers.planted import Skipping
from tests.helpers.support import (
    Counting,
    Stream,
    documents,
    image_block,
    language_dls,
    learner,
    mlp,
    number_sets,
    point_dls,
    points,
    stock_dls,
    table,
    weights,
)


def numbers(dl):
    return [batch[0].tolist() for batch in dl]


def drawn(dl):
    return [round(value * 50) for x, _ in dl for value in x[:, 0].tolist()]


@pytest.mark.parametrize(
    ("stock_val_bs", "options", "expected"),
    [
        (12, {}, (12, 24)),
        (12, {"bs": 5}, (5, 10)),
        (7, {"bs": 5}, (5, 7)),
        (7, {"val_mult": 3}, (12, 36)),
        (7, {"val_mult": 3, "val_bs": 4}, (12, 4)),
        (12, {"val_mult": 0.5}, (12, 6)),
    ],
)
def test_validation_size_precedence(stock_val_bs, options, expected):
    dls = rebatch(stock_dls(n_valid=40, val_bs=stock_val_bs), **options)
    assert (dls.train.bs, dls.valid.bs) == expected
    assert tuple(len(next(iter(dl))[0]) for dl in dls) == expected


def test_a_derived_size_follows_bs_and_a_chosen_one_stays():
    dls = dls_from_dsets(points(50), points(50), bs=4, prefetch_factor=8)
    again = rebatch(dls, bs=6)
    assert (again.valid.bs, again.train.prefetch_factor, dls.valid.bs) == (12, 8, 8)
    dls.train.bs = 5
    assert (len(dls.train), dls.valid.bs, dls.test_dl(points(30)).bs) == (10, 10, 10)
    dls.valid.bs = 7
    dls.train.bs = 2
    assert dls.valid.bs == rebatch(dls, bs=9).valid.bs == 7


def test_the_original_is_untouched(images):
    original = image_block().dataloaders(images, bs=8)
    dls = rebatch(original, bs=4, drop_last=False)
    dls.add_tfms([original.after_batch.fs[0]], "after_batch")
    assert type(dls) is type(original) and isinstance(dls.train, TfmdDL)
    assert (original.bs, original.valid.bs, original.drop_last, len(original.after_batch.fs)) == (8, 8, True, 1)
    assert len(original.one_batch()[0]) == 8


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bs": 0}, ValueError, "bs=0"),
        ({"bs": True}, TypeError, "bs=True"),
        ({"bs": 2.5}, TypeError, "bs=2.5"),
        ({"val_bs": 0}, ValueError, "val_bs=0"),
        ({"val_mult": float("nan")}, ValueError, "val_mult=nan"),
        ({"num_workers": -1}, ValueError, "num_workers=-1"),
        ({"num_workers": "many"}, TypeError, "auto"),
        ({"shuffle": "False"}, TypeError, "True or False"),
        ({"valid_bs": 7}, TypeError, "Did you mean 'val_bs'"),
        ({"batch_size": 7}, TypeError, "Did you mean 'bs'"),
        ({"bs": 64, "drop_last": True}, ValueError, r"bs=64.* 45 items.*bs<=45 or drop_last=False"),
    ],
)
def test_bad_options_are_refused_by_every_factory(options, error, message, images):
    for make in (
        lambda: rebatch(stock_dls(45), **options),
        lambda: dls_from_dsets(points(45), **options),
        lambda: dls_from_dblock(image_block(), images, **options),
    ):
        with pytest.raises(error, match=message):
            make()


def test_a_refused_assignment_changes_nothing():
    dls = point_dls(drop_last=True)
    with pytest.raises(ValueError, match="bs=500"):
        dls.train.bs = 500
    assert (dls.train.bs, len(list(dls.train))) == (12, 4)


def test_things_that_are_not_what_the_factory_takes():
    with pytest.raises(TypeError, match="DataLoaders"):
        rebatch(data.DataLoader(points(5)))
    with pytest.raises(TypeError, match="rebatch"):
        dls_from_dsets(data.DataLoader(points(5)))
    with pytest.raises(ValueError, match="0 items"):
        dls_from_dsets([])


def test_a_lone_last_item_joins_the_batch_before():
    dls = point_dls(65, bs=64)
    assert [len(x) for x, _ in dls.train] == [65] and len(dls.train) == 1
    learner(dls, mlp(nn.BatchNorm1d(8))).fit(1)
    assert [len(x) for x, _ in point_dls(3, bs=1).train] == [1, 1, 1]


def test_the_order_follows_from_the_seed_and_the_count_of_passes():
    def epochs(peek, **options):
        dls = dls_from_dsets(Counting(30), bs=5, num_workers=0, **options)
        return [(peek and dls.one_batch(), column(dls.train))[1] for _ in range(2)]

    first, second = epochs(False, seed=3)
    assert first != second and sorted(first) == list(range(30))
    assert epochs(True, seed=3) == [first, second] != epochs(False, seed=4)
    assert (set_seed(1), epochs(False)) == (set_seed(1), epochs(False)) != (set_seed(2), epochs(False))


def test_loading_leaves_the_global_generators_alone(images):
    dls = dls_from_dblock(image_block(), images, bs=8, num_workers=0)
    before = repr(rng.get_state()), torch.get_rng_state()
    list(dls.train), dls.one_batch(), dls.show_batch(), dls.valid.new(bs=3)
    assert repr(rng.get_state()) == before[0] and torch.equal(torch.get_rng_state(), before[1])


def test_copies_go_on_with_the_same_plan():
    dls = dls_from_dsets(Counting(30), Counting(9), bs=5, num_workers=0)
    column(dls.train)
    copies = [copy.deepcopy(dls), pickle.loads(pickle.dumps(dls)), rebatch(dls)]
    assert [column(each.train) for each in copies] == [column(dls.train)] * 3


def test_tabular_rows_come_once_unless_weights_were_given():
    def rows(**kwargs):
        stock = TabularDataLoaders.from_df(
            table(1010), cont_names=["row"], y_names="label", valid_idx=range(1000, 1010), **kwargs
        )
        return [int(row) for _, cont, _ in rebatch(stock, bs=50).train for row in cont[:, 0]]

    assert sorted(rows()) == list(range(1000))
    assert set(rows(dl_kwargs=[{"wgts": [1] * 10 + [0] * 990}, {}])) == set(range(10))


def test_weighted_and_partial_loaders_keep_their_settings_through_new():
    weighted = rebatch(number_sets().weighted_dataloaders([1] * 5 + [0] * 35, bs=8, num_workers=0))
    partial = rebatch(number_sets().partial_dataloaders(12, bs=4, num_workers=0))
    for options in ({}, {"bs": 2}, {"bs": 2, "timeout": 0}):
        assert set(drawn(weighted.train.new(**options))) == set(range(5))
        assert len(set(drawn(partial.train.new(**options)))) == 12
    assert len(partial.train) == 3 and drawn(partial.train) != drawn(partial.train)
    for dls in (weighted, partial):
        assert len(learner(dls).get_preds(0)[0]) == 40


def test_n_and_sort_func_are_kept():
    short = rebatch(DataLoaders(TfmdDL(Counting(20), bs=4, n=8, num_workers=0)))
    assert column(short.train.new(bs=2)) == column(short.train.new(bs=2, timeout=0)) == list(range(8))
    by_remainder = SortedDL(Counting(6), sort_func=lambda item: int(item[0]) % 3, bs=2, num_workers=0)
    dl = rebatch(DataLoaders(by_remainder)).train
    assert column(dl.new(bs=3)) == [2, 5, 1, 4, 0, 3]
    assert column(dl.new(Counting(4))) == [2, 1, 0, 3]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_language_model_stream_is_laid_out_anew_for_another_size(workers):
    dls = rebatch(language_dls(), shuffle=False, num_workers=workers)
    for bs in (4, 2):
        dls.train.bs = bs
        expected = list(LMDataLoader(documents(801), bs=bs, seq_len=10))
        assert len(dls.train) == len(expected)
        for ours, theirs in zip(dls.train, expected, strict=True):
            assert all(torch.equal(a, b) and type(a) is type(b) for a, b in zip(ours, theirs, strict=True))


def test_language_model_documents_are_shuffled_alike_at_any_worker_count():
    def epochs(workers):
        dl = rebatch(language_dls(), num_workers=workers, seed=0).train
        return [torch.cat([x for x, _ in dl], 1).flatten().tolist() for _ in range(2)]

    first, second = epochs(0)
    assert [first, second] == epochs(2) and first != second and len(set(first)) == 800


class Backwards(data.Sampler):
    def __len__(self):
        return 6

    def __iter__(self):
        return iter(range(10, -1, -2))


class Doubling(data.DataLoader):
    def __iter__(self):
        return ((2 * x, y) for x, y in super().__iter__())


def negated(items):
    return -torch.stack([x for x, _ in items]), torch.zeros(len(items))


@pytest.mark.parametrize("workers", [0, 1])
def test_torch_loaders_keep_their_sampler_batch_sampler_and_collate_function(workers):
    def ours(dl, **options):
        return rebatch(DataLoaders(dl), num_workers=workers, **options).train

    dataset = Counting(12)
    assert numbers(ours(data.DataLoader(dataset, 2, sampler=Backwards(), collate_fn=negated), bs=3)) == [
        [-10, -8, -6],
        [-4, -2, 0],
    ]
    ragged = data.DataLoader(dataset, batch_sampler=[[3], [1, 2, 7], [0, 5]])
    assert numbers(ours(ragged)) == [[3], [1, 2, 7], [0, 5]] and len(ours(ragged)) == 3
    with pytest.raises(ValueError, match="batch sampler"):
        ours(ragged, bs=2)
    subset = ours(data.DataLoader(dataset, 2, sampler=data.SubsetRandomSampler([9, 1, 4, 7])))
    assert sorted(column(subset)) == column(subset.new(shuffle=False)) == [1, 4, 7, 9]
    assert numbers(ours(Doubling(dataset, 2), bs=6)) == [[0, 2, 4, 6, 8, 10], [12, 14, 16, 18, 20, 22]]


def test_a_sampler_that_already_shards_is_not_applied_twice():
    dataset = Counting(12)
    for dl in (
        data.DataLoader(dataset, 3, sampler=data.DistributedSampler(dataset, 2, 0)),
        data.DataLoader(dataset, batch_sampler=DistributedBatchSampler(dataset, 3, rank=0, world_size=2)),
    ):
        assert sorted(column(rebatch(DataLoaders(dl)).train)) == list(range(12))


def test_torch_loaders_train_as_they_do_in_stock_fastai():
    def train(wrap):
        learn = learner(wrap(DataLoaders(data.DataLoader(points(48), 12), data.DataLoader(points(20, 1), 12))))
        learn.fit(2)
        return learn

    learn = train(rebatch)
    assert torch.equal(weights(learn), weights(train(lambda dls: dls)))
    assert learn.get_preds()[1].tolist() == [int(y) for _, y in points(20, 1)]


def test_a_loader_of_ready_made_batches():
    batches = [(torch.arange(3) + 3 * i, torch.zeros(3)) for i in range(4)]
    for dl in (batches, FastaiLoader(batches, bs=None), data.DataLoader(batches, batch_size=None)):
        assert column(rebatch(DataLoaders(dl)).train) == list(range(12))
        with pytest.raises(ValueError, match="ready-made"):
            rebatch(DataLoaders(dl), bs=2)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_gives_each_item_once(workers):
    stream = Stream([(torch.tensor(i), 0) for i in range(16)])
    for dls in (
        dls_from_dsets(stream, bs=4, num_workers=workers),
        rebatch(DataLoaders(data.DataLoader(stream, 4)), num_workers=workers),
    ):
        assert column(dls.train) == column(dls.train) == list(range(16)) and len(dls.train) == 4


def test_streams_train_and_predict():
    learn = learner(dls_from_dsets(Stream(points(48)), Stream(points(21, 1)), bs=12))
    reference = learner(stock_dls(48, shuffle=False))
    learn.fit(2), reference.fit(2)
    assert torch.equal(weights(learn), weights(reference))
    assert torch.allclose(learn.get_preds()[0], reference.get_preds()[0])


def test_a_stream_must_have_a_true_length():
    class Endless(data.IterableDataset):
        def __iter__(self):
            while True:
                yield torch.tensor(random.random()), 0

    class Overstated(Stream):
        def __len__(self):
            return 20

    with pytest.raises(TypeError, match=r"no length.*__len__"):
        dls_from_dsets(Endless())
    with pytest.warns(UserWarning, match="ended after 10 items"):
        assert len(list(dls_from_dsets(Overstated(points(10)), bs=4).train)) == 3


def test_skipped_items_shorten_their_batch_at_any_worker_count():
    def run(workers):
        learn = learner(dls_from_dsets(Skipping(), Skipping(), bs=8, seed=0, num_workers=workers))
        assert len(list(learn.dls.train)) == len(learn.dls.train) == 5
        learn.fit(1)
        with pytest.raises(RuntimeError, match=r"no row for item 3, item 10"):
            learn.get_preds()
        return weights(learn), *map(torch.cat, zip(*learn.dls.valid, strict=True))

    alone = run(0)
    assert all(torch.equal(a, b) for a, b in zip(alone, run(2), strict=True))
    assert alone[2].tolist() == [int(y) for i, (_, y) in enumerate(points(40)) if i % 7 != 3]


def test_collate_fn_and_n_inp():
    class Collator:
        def join(self, items):
            return tuple(torch.as_tensor(np.array(column)) for column in zip(*items, strict=True))

    dls = dls_from_dsets([(1, 2, 3)] * 8, bs=4, collate_fn=Collator().join, n_inp=1)
    assert dls.n_inp == 1 and [column.tolist() for column in dls.one_batch()] == [[1] * 4, [2] * 4, [3] * 4]


def test_predictions_with_a_batch_sampler_that_shuffles_buckets():
    class Buckets:
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(random.sample([[0], [1, 2], [3, 4, 5]], 3))

    items = [(torch.ones(width, 6).double(), i % 3) for i, width in enumerate([1, 2, 2, 3, 3, 3])]
    dls = rebatch(DataLoaders(*(data.DataLoader(items, batch_sampler=Buckets()) for _ in range(2))))
    learn = learner(dls, nn.Sequential(mlp(), nn.AdaptiveAvgPool2d((1, 3)), nn.Flatten()))
    assert [learn.get_preds()[1].tolist() for _ in range(4)] == [[0, 1, 2] * 2] * 4


def test_a_dataset_that_grows():
    items = points(24)
    ours, stock = dls_from_dsets(items, bs=6), DataLoaders(data.DataLoader(items, 6, shuffle=True), [])
    learners = [learner(ours), learner(stock, cbs=WorkersCallback(1))]
    for steps in (4, 8):
        assert [(learn.fit(1), learn.train_iter)[1] for learn in learners] == [steps, steps]
        items += points(24, 1)


def test_a_sampler_is_told_the_epoch_and_a_loader_may_randomize():
    class Curriculum(Backwards):
        def set_epoch(self, epoch):
            epochs.append(epoch)

    class Shifting(TfmdDL):
        def randomize(self):
            self.shift = self.rng.randint(1, 10**6)

        def create_item(self, i):
            return torch.tensor(self.shift), 0

    epochs = []
    dl = rebatch(DataLoaders(data.DataLoader(Counting(12), 2, sampler=Curriculum()))).train
    list(dl), list(dl), list(dl)
    assert epochs == [0, 1, 2]
    shifts = []
    for workers in (0, 1):
        dl = rebatch(DataLoaders(Shifting(Counting(4), 2)), seed=0, num_workers=workers).train
        shifts.append(column(dl) + column(dl))
    assert shifts[0] == shifts[1] and len(set(shifts[0])) == 2


class NotALearner:
    def loop(self, dl):
        for _ in dl:
            pass


@pytest.mark.parametrize(
    ("call", "passes"),
    [
        (lambda learn: learn.fit(1), 2),
        (lambda learn: learn.validate(), 1),
        (lambda learn: learn.get_preds(), 1),
        (lambda learn: NotALearner().loop(learn.dls.train), 0),
    ],
    ids=["fit", "validate", "get_preds", "another loop"],
)
@pytest.mark.parametrize("cbs", [lambda: [], lambda: [WorkersCallback(0)]], ids=["bare", "with a callback"])
def test_a_loader_finds_the_learner_that_loops_over_it(call, passes, cbs, monkeypatch):
    learn, consumers = learner(cbs=cbs()), []
    monkeypatch.setattr(PlannedLoader, "around_pass", lambda consumer, dl: consumers.append(consumer) or nullcontext())
    call(learn)
    assert consumers == [(learn, True)] * passes


def test_any_test_dl_gives_every_item_in_order_and_a_new_training_loader_still_shuffles():
    class Own(DataLoaders):
        def test_dl(self, items):
            return self.valid.new(items)

    for kind in (DataLoaders, Own):
        dls = rebatch(kind(*(TfmdDL(Counting(10), bs=4, shuffle=True, drop_last=True, num_workers=0) for _ in "tv")))
        assert column(dls.test_dl(Counting(11))) == list(range(11))
    twice = dls.train.new(Counting(20)).new(Counting(30))
    assert len(column(twice)) == 28 and column(twice) != list(range(28))
