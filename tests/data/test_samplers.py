"""Passes follow a sampler or loader of the user's as stock fastai follows it."""

import itertools
import random
import warnings

import pytest
import torch
from fastai.callback.core import Callback, CancelTrainException
from fastai.data.core import DataLoaders, TfmdDL
from torch.utils.data import DataLoader, Dataset, default_collate

from fastbatch import BatchSizeCallback, DDPCallback, WorkersCallback, rebatch
from tests.data.helpers import NUMBERED, Window, WindowByEpoch
from tests.helpers.processes import on_ranks, rank
from tests.helpers.support import Stream, learner, points


class Steps(Callback):
    """Notes the items and `n_iter` of each training batch, and ends an epoch after `steps`."""

    def __init__(self, steps=None):
        self.steps, self.seen = steps, []

    def after_batch(self):
        if self.training:
            self.seen.append((self.epoch, self.n_iter, self.x[:, 0].long().tolist()))
            if self.iter + 1 == self.steps:
                raise CancelTrainException


def steps_of(train, wrap=lambda dls: dls, steps=None, cbs=()):
    learn = learner(wrap(DataLoaders(train, DataLoader(points(4), 4))), cbs=[log := Steps(steps), *cbs])
    learn.fit(3)
    return log.seen


class Endless:
    """Goes on in each epoch from where the last one stopped."""

    def __init__(self):
        self.keys = itertools.cycle(range(23))

    def __len__(self):
        return 20

    def __iter__(self):
        return self.keys


class Growing:
    """A curriculum, which moves on when an epoch has been drawn to its end."""

    size = 8

    def __len__(self):
        return self.size

    def __iter__(self):
        yield from range(self.size)
        self.size += 6


class Miscounted(Growing):
    def __len__(self):
        return 4


class EndlessIdxs(TfmdDL):
    def get_idxs(self):
        return itertools.cycle(range(self.n))


class CountingEpochs(TfmdDL):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.epochs = 0

    def __iter__(self):
        self.epochs += 1
        return (batch for i, batch in enumerate(super().__iter__()) if i % 3 != self.epochs)


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class OneIterator(DataLoader):
    """As timm's and YOLO's loaders, which keep their workers by never ending their iterator."""

    def __init__(self, *args):
        super().__init__(*args)
        vars(self)["batch_sampler"] = Repeating(self.batch_sampler)
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))


def two_steps(kind):
    return type("TwoSteps", (kind,), {"__len__": lambda self: 2})


class Resampled(Dataset):
    shift = 0

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return NUMBERED[i + self.shift]


class Resampling(TfmdDL):
    def shuffle_fn(self, idxs):
        self.dataset.shift += 1
        return idxs


LOADERS = {
    "one iterator": (lambda: OneIterator(NUMBERED, 4), None),
    "own len, torch": (lambda: two_steps(DataLoader)(NUMBERED, 4, sampler=Repeating(range(23))), 2),
    "own len, fastai": (lambda: two_steps(TfmdDL)(NUMBERED, bs=4, num_workers=0), 2),
    "own len, endless get_idxs": (lambda: two_steps(EndlessIdxs)(NUMBERED, bs=4, num_workers=0), 2),
    "a shuffle that resamples": (lambda: Resampling(Resampled(), bs=4, shuffle=True, num_workers=0), None),
    "endless, cut at its length": (lambda: DataLoader(NUMBERED, 4, sampler=Endless()), 5),
    "endless, cut later": (lambda: DataLoader(NUMBERED, 4, sampler=Endless()), 9),
    "endless get_idxs": (lambda: EndlessIdxs(NUMBERED, bs=4, num_workers=0), 8),
    "growing": (lambda: DataLoader(NUMBERED, 4, sampler=Growing()), None),
    "growing, drop_last": (lambda: DataLoader(NUMBERED, 4, sampler=Growing(), drop_last=True), None),
    "longer than it says": (lambda: DataLoader(NUMBERED, 4, sampler=Miscounted()), None),
    "own __iter__ with state": (lambda: CountingEpochs(NUMBERED, bs=4, num_workers=0), None),
}


@pytest.mark.parametrize(("make", "steps"), LOADERS.values(), ids=LOADERS)
def test_steps_are_those_of_stock_fastai(make, steps):
    expected = steps_of(make(), steps=steps)
    assert steps_of(make(), rebatch, steps) == steps_of(make(), steps=steps, cbs=[WorkersCallback(0)]) == expected


def test_a_sampler_that_follows_the_training():
    def run(wrap):
        class Following(Callback):
            def __len__(self):
                return 12

            def __iter__(self):
                return (self.learn.train_iter % 24 for _ in range(12))

        return steps_of(DataLoader(NUMBERED, 2, sampler=(sampler := Following())), wrap, cbs=[sampler])

    assert run(rebatch) == run(lambda dls: dls)


def test_a_script_that_sets_the_epoch_of_its_sampler_is_left_to_it():
    def run(wrap):
        tell = Callback(before_epoch=lambda cb: sampler.set_epoch(5 * cb.epoch))
        return steps_of(DataLoader(NUMBERED, 4, sampler=(sampler := WindowByEpoch())), wrap, cbs=[tell])

    assert run(rebatch) == run(lambda dls: dls)


def shifting(by):
    return lambda items: default_collate([(x + by, y) for x, y in items])


CHANGES = {
    "set_epoch": lambda dl, epoch: dl.sampler.set_epoch(3 * epoch + 1),
    "through the batch sampler": lambda dl, epoch: dl.batch_sampler.sampler.set_epoch(epoch + dl.batch_size),
    "collate_fn": lambda dl, epoch: (dl.sampler.set_epoch(epoch), setattr(dl, "collate_fn", shifting(9 * epoch))),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("event", ["before_epoch", "before_train"])
def test_a_script_may_change_its_torch_loader_between_epochs(change, event):
    def run(wrap=lambda dls: dls, cbs=()):
        tell = Callback(**{event: lambda cb: change(cb.dl if event == "before_train" else cb.dls.train, cb.epoch)})
        return steps_of(DataLoader(NUMBERED, 4, sampler=Window()), wrap, cbs=[tell, *cbs])

    assert run(rebatch) == run(cbs=[WorkersCallback(0)]) == run()


def test_a_size_set_on_the_batch_sampler_is_followed_or_refused():
    def run(wrap=lambda dls: dls, cbs=()):
        grow = Callback(before_epoch=lambda cb: setattr(cb.dls.train.batch_sampler, "batch_size", 4 + 4 * cb.epoch))
        return steps_of(DataLoader(NUMBERED, 4), wrap, cbs=[grow, *cbs])

    assert run(cbs=[WorkersCallback(0)]) == run()
    with pytest.raises(AttributeError, match="cannot assign to field 'batch_size'"):
        run(rebatch)


def test_a_loader_that_makes_its_own_batches_keeps_their_size():
    dls = DataLoaders(OneIterator(NUMBERED, 4), OneIterator(NUMBERED, 4))
    assert rebatch(dls).valid.bs == 4 and [len(x) for x, _ in rebatch(dls).valid] == [4] * 6
    with pytest.raises(ValueError, match="OneIterator makes its own batches, so bs=8"):
        rebatch(dls, bs=8)


def test_ranks_agree_on_what_a_loader_draws_for_a_pass_and_on_named_keys():
    class Shifting(TfmdDL):
        def before_iter(self):
            self.shift = random.randrange(20)

        def create_item(self, i):
            return NUMBERED[i + self.shift]

    class ByName:
        def __getitem__(self, name):
            return NUMBERED[ord(name) - ord("a")]

    def run():
        random.seed(rank())
        loaders = Shifting(NUMBERED[:4], bs=2, num_workers=0), DataLoader(ByName(), 2, sampler="abcd")
        return [steps_of(dl, cbs=[DDPCallback()]) for dl in loaders]

    for first, second in zip(*on_ranks(run, 2), strict=True):
        assert [b[2][0] - a[2][0] for a, b in zip(first, second, strict=True)] == [2] * 3


def test_get_preds_says_when_it_sorts_rows_that_a_torch_loader_would_not():
    learn = learner(rebatch(DataLoaders(DataLoader(NUMBERED, 4), DataLoader(NUMBERED, 4, sampler=[7, 2, 5]))))

    def rows(**kwargs):
        return learn.get_preds(with_input=True, **kwargs)[0][:, 0].tolist()

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (rows(), rows(dl=learn.dls.valid, reorder=False)) == ([2, 5, 7], [7, 2, 5])
    with pytest.warns(UserWarning, match="sampler's order. Pass reorder=False"):
        assert rows(dl=learn.dls.valid) == [2, 5, 7]


def test_looking_at_a_loader_does_not_move_its_sampler():
    class Eager(Growing):
        def __iter__(self):
            self.size += 4
            return iter(range(self.size))

    dls = rebatch(DataLoaders(DataLoader(NUMBERED, 4, sampler=(sampler := Eager()))))
    assert dls.one_batch() and dls.n_inp and len(dls.train) and sampler.size == 8


def test_n_iter_follows_a_get_idxs_whose_length_varies():
    class Curriculum(TfmdDL):
        epochs = 0

        def get_idxs(self):
            self.epochs += 1
            return list(range(8 * self.epochs))

    seen = steps_of(Curriculum(NUMBERED, bs=4, num_workers=0), rebatch)
    assert [(epoch, n_iter) for epoch, n_iter, _ in seen] == [(0, 2)] * 2 + [(1, 4)] * 4 + [(2, 6)] * 6


def test_an_endless_sampler_that_nothing_cuts_is_an_error_and_not_a_hang():
    with pytest.raises(RuntimeError, match=r"length is 5.*endless.*CancelTrainException"):
        list(rebatch(DataLoaders(DataLoader(NUMBERED, 4, sampler=Endless()))).train)


@pytest.mark.parametrize(("sampler", "steps"), [(Endless, 4), (Growing, None)])
def test_ranks_share_out_such_samplers(sampler, steps):
    def run(cbs):
        return steps_of(DataLoader(NUMBERED, 6, sampler=sampler()), steps=steps, cbs=cbs)

    first, second = on_ranks(lambda: run([DDPCallback(split_batches=True)]), 2)
    for (epoch, n_iter, items), a, b in zip(run([]), first, second, strict=True):
        assert a[:2] == b[:2] == (epoch, n_iter) and items in (a[2] + b[2], a[2])  # a short batch goes to one rank


def test_a_stream_that_is_longer_than_it_says_is_mentioned():
    class Longer(Stream):
        def __len__(self):
            return 8

    with pytest.warns(UserWarning, match="more items than its length of 8"):
        list(rebatch(DataLoaders(DataLoader(Longer(NUMBERED), 4))).train)


class Sliced(TfmdDL):
    """As tsai's loader: an unshuffled batch is a slice from its first index."""

    def create_item(self, i):
        return i or 0

    def size(self):
        return self.bs

    def create_batch(self, keys):
        return super().create_batch(self.dataset[keys[0] : keys[0] + self.size()])


class SlicedAtFour(Sliced):
    def size(self):
        return 4


def predicted(kind, wrap=lambda dls: dls, cbs=()):
    learn = learner(wrap(DataLoaders(*(kind(NUMBERED[:22], bs=4, num_workers=0) for _ in "tv"))), cbs=list(cbs))
    return learn.get_preds(with_input=True, reorder=False)[0][:, 0].tolist()


def test_a_loader_that_reads_its_own_bs_gives_each_row_once():
    for bs in (3, 4, 16):
        assert predicted(Sliced, cbs=[BatchSizeCallback(bs)]) == list(range(22))
    dl = lambda: Sliced(NUMBERED, bs=6, num_workers=0)  # noqa: E731
    slices = on_ranks(lambda: steps_of(dl(), cbs=[DDPCallback(split_batches=True)]), 2)
    assert [a[2] + b[2] for a, b in zip(*slices, strict=True)] == [items for *_, items in steps_of(dl())]


def test_one_that_keeps_a_size_of_its_own_is_left_at_it_or_refused():
    assert predicted(SlicedAtFour, rebatch) == list(range(22))
    with pytest.raises(ValueError, match="4 rows from 6 items"):
        predicted(SlicedAtFour, lambda dls: rebatch(dls, val_bs=6))


@pytest.mark.parametrize("rows", [lambda x: x.repeat(2, 1), lambda x: x.T[:4]], ids=["two views", "time first"])
def test_a_collate_function_may_give_other_rows_than_items(rows):
    def collate(items):
        return (rows(torch.stack([x for x, _ in items])),)

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        batches = list(rebatch(DataLoaders(DataLoader(NUMBERED, 4, collate_fn=collate)), bs=2).train)
    assert [x.tolist() for (x,) in batches] == [x.tolist() for (x,) in DataLoader(NUMBERED, 2, collate_fn=collate)]
