"""What a script controls in a stock loader, it still controls: the epoch, the seed, and what becomes of None."""

import copy
import pickle
import random

import datasets
import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.torch_core import set_seed
from fastai.vision.augment import RandTransform
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, default_collate

from fastbatch import DDPCallback, ItemError, WorkersCallback, dls_from_dsets, rebatch
from tests.data.helpers import NUMBERED, Window, WindowByEpoch, fill
from tests.helpers.processes import same_as_one_process, world
from tests.helpers.support import Noisy, Stream, learner, number_sets, points, weights

WAYS = {"rebatch": (rebatch, list), "callback": (lambda dls: dls, lambda: [WorkersCallback(0)])}
ways = pytest.mark.parametrize(("wrap", "cbs"), WAYS.values(), ids=WAYS)


class Firsts(Callback):
    """Notes the number of the first item of each training pass."""

    def __init__(self):
        self.seen = []

    def before_batch(self):
        self.seen += [int(self.x[0, 0])] * (self.training and not self.iter)


def fine_tune(learn, sampler):
    learn.fine_tune(3, cbs=Callback(before_epoch=lambda cb: sampler.set_epoch(cb.epoch)))


def after_lr_find(learn, sampler):
    learn.add_cb(Callback(before_epoch=lambda cb: sampler.set_epoch(cb.epoch)))
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None), learn.fit(3)


def once(learn, sampler):
    sampler.set_epoch(5), learn.fit(3)


def by_assignment(learn, sampler):
    learn.fit(3, cbs=Callback(before_epoch=lambda cb: setattr(sampler, "start", 7 + 2 * cb.epoch)))


@pytest.mark.parametrize("kind", [Window, WindowByEpoch])
@pytest.mark.parametrize("script", [fine_tune, after_lr_find, once, by_assignment])
def test_the_scripts_epoch_wins(script, kind):
    def run(wrap, cbs):
        dls = wrap(DataLoaders(DataLoader(NUMBERED, 4, sampler=(sampler := kind())), DataLoader(NUMBERED[:4], 4)))
        script(learn := learner(dls, cbs=[Firsts(), *cbs], lr=0), sampler)
        return learn.firsts.seen

    assert [run(wrap, cbs()) for wrap, cbs in WAYS.values()] == [run(lambda dls: dls, [])] * 2


def test_the_scripts_epoch_wins_in_a_stream_of_datasets():
    rows = datasets.Dataset.from_dict({"i": range(16)}).to_iterable_dataset(4).shuffle(seed=0, buffer_size=4)
    dl = dls_from_dsets(rows, n=16, bs=16, num_workers=0).train
    for epoch in (0, 0, 1):
        rows.set_epoch(epoch)
        expected = [row["i"] for row in rows]
        assert next(iter(dl))["i"].tolist() == expected


def test_a_copy_of_a_sampler_has_its_own_epoch_and_nothing_of_ours():
    rebatch(DataLoaders(DataLoader(NUMBERED, 4, sampler=(sampler := Window()))))
    for copied in (copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))):
        copied.set_epoch(3)
        assert (copied.start, sampler.start) == (3, 0)
    assert b"fastbatch" not in pickle.dumps(sampler)


def fastai_loaders():
    return DataLoaders(TfmdDL(Noisy(24), 4, True, num_workers=0), TfmdDL(Noisy(8), 4, num_workers=0))


def torch_loaders(**kwargs):
    return DataLoaders(DataLoader(Noisy(24), 4, **kwargs), DataLoader(Noisy(8), 4))


def seeded(seed=1):
    return torch.Generator().manual_seed(seed)


RESEEDING = {
    "rng.seed": (fastai_loaders, lambda dls, seed: dls.rng.seed(seed)),
    "rng": (fastai_loaders, lambda dls, seed: setattr(dls.train, "rng", random.Random(seed))),
    "rng.setstate": (fastai_loaders, lambda dls, seed: dls.rng.setstate(random.Random(seed).getstate())),
    "seed": (fastai_loaders, lambda dls, seed: setattr(dls.train, "seed", seed)),
    "generator": (
        lambda: torch_loaders(shuffle=True, generator=seeded()),
        lambda dls, seed: dls.train.generator.manual_seed(seed),
    ),
    "a sampler's generator": (
        lambda: torch_loaders(sampler=RandomSampler(range(24), True, generator=seeded())),
        lambda dls, seed: dls.train.sampler.generator.manual_seed(seed),
    ),
}


def run_again(dls, cbs=()):
    (learn := learner(dls, cbs=cbs)).fit(2)
    return weights(learn).tolist(), learn.recorder.values


@pytest.mark.parametrize(("make", "reseed"), RESEEDING.values(), ids=RESEEDING)
def test_reseeding_repeats_a_run_on_the_same_loaders(make, reseed):
    dls = rebatch(make())
    runs = [(reseed(dls, seed), run_again(dls))[1] for seed in (1, 1, 2, 1, 2)]
    assert runs[0] == runs[1] == runs[3] != runs[2] == runs[4] != run_again(dls)


def test_reseeding_repeats_the_order_on_ranks_and_under_a_callback():
    def run():
        stock = DataLoaders(DataLoader(points(24), 4 // world(), True, generator=seeded()), DataLoader(NUMBERED[:4], 4))
        found = []
        for dls in (stock, rebatch(stock)):
            set_seed(0)
            learn = learner(dls, cbs=DDPCallback(), lr=0.01)
            start = copy.deepcopy(learn.model.state_dict())
            for _ in range(2):
                stock.train.generator.manual_seed(3), learn.model.load_state_dict(start), learn.fit(2)
                found.append(weights(learn))
        assert torch.equal(found[0], found[1]) and torch.equal(found[2], found[3])
        return found[2]  # in one process the stock loader runs by itself, in torch's order

    same_as_one_process(run, 2)


def test_an_assigned_seed_is_that_of_rebatch():
    dls = rebatch(fastai_loaders(), seed=0)
    run_again(dls)
    dls.train.seed = 5
    assert dls.train.seed == 5 and run_again(dls) == run_again(rebatch(fastai_loaders(), seed=5))
    with pytest.raises(ValueError, match="seed=-1"):
        dls.train.seed = -1


def test_a_loader_that_has_a_seed_of_its_own_keeps_it():
    class Seeded(TfmdDL):
        seed = 0

        def get_idxs(self):
            return random.Random(self.seed).sample(range(self.n), self.n)

    dl = rebatch(DataLoaders(Seeded(list(range(8)), 8, num_workers=0))).train
    dl.seed = 3
    assert dl.seed == 3 and next(iter(dl)).tolist() == random.Random(3).sample(range(8), 8)


class Corrupted(Noisy):
    def __init__(self, n):
        super().__init__(n)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, i):
        return self.points[i][0] + torch.tensor(self.rng.normal(size=6)), self.points[i][1]


class CorruptedStream(IterableDataset):
    def __init__(self, n):
        self.corrupted = Corrupted(n)

    def __len__(self):
        return len(self.corrupted)

    def __iter__(self):
        return map(self.corrupted.__getitem__, range(len(self)))


@ways
@pytest.mark.parametrize("loader", [DataLoader, lambda *args: TfmdDL(*args, num_workers=0)], ids=["torch", "fastai"])
@pytest.mark.parametrize("kind", [Corrupted, CorruptedStream])
def test_a_validation_sets_own_generator_repeats_and_a_training_sets_does_not(kind, loader, wrap, cbs):
    learn = learner(wrap(DataLoaders(loader(kind(8), 4), loader(kind(12), 4))), cbs=cbs())
    passes = {True: [], False: []}
    learn.add_cb(Callback(before_batch=lambda cb: passes[cb.training].append(cb.x)))
    learn.fit(2), learn.validate(), learn.get_preds(dl=learn.dls.valid, reorder=False)
    training, validation = torch.cat(passes[True]), torch.cat(passes[False]).view(4, 12, 6)
    assert len(training.unique()) == training.numel()
    assert (validation == validation[0]).all() and len(validation.unique()) == 12 * 6


def test_tta_draws_afresh_from_a_transforms_own_generator():
    class Shake(RandTransform):
        rng = random.Random(0)

        def encodes(self, x: torch.Tensor):
            return x + self.rng.random() if x.ndim else x

    learn = learner(rebatch(number_sets().dataloaders(bs=4, after_item=Shake(p=1), num_workers=0)))
    augmented, _ = learn.tta(n=3, beta=None, use_max=False)[0]
    assert not torch.equal(augmented, learn.tta(n=3, beta=None)[0][0])


def with_holes(n=12, holes=(3,)):
    return [None if i in holes else item for i, item in enumerate(NUMBERED[:n])]


def drop(items):
    return default_collate([item for item in items if item is not None])


MAKERS = {
    "torch": lambda collate: rebatch(DataLoaders(*[DataLoader(with_holes(), 4, collate_fn=collate)] * 2)),
    "stream": lambda collate: rebatch(DataLoaders(*[DataLoader(Stream(with_holes()), 4, collate_fn=collate)] * 2)),
    "datasets": lambda collate: dls_from_dsets(with_holes(), with_holes(), bs=4, collate_fn=collate, num_workers=0),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_collate_function_gets_none_and_predictions_never_shift(make):
    expected = [0, 1, 2, -1, *range(4, 12)]
    assert learner(make(fill)).get_preds(with_input=True, reorder=False)[0][:, 0].tolist() == expected
    for collate in (drop, None):
        learn = learner(make(collate))
        assert [value for x, _ in learn.dls.valid for value in x[:, 0].tolist()] == [i for i in expected if i >= 0]
        with pytest.raises(ItemError, match=r"no row for (item|position) 3"):
            learn.get_preds(reorder=False)


def test_a_test_set_keeps_the_collate_functions_view_of_none():
    learn = learner(MAKERS["torch"](fill))
    assert len(learn.get_preds(dl=learn.dls.test_dl(with_holes(6)))[0]) == 6


def test_ranks_train_as_one_process_when_a_collate_function_drops_a_whole_slice():
    def run():
        train = [None if i in (0, 1, 6) else item for i, item in enumerate(points(12))]
        dls = dls_from_dsets(train, bs=4 // world(), collate_fn=drop, shuffle=False, num_workers=0)
        (learn := learner(dls, cbs=DDPCallback())).fit(2)
        return weights(learn)

    same_as_one_process(run, 2)
