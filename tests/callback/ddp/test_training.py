"""Training on 2 and 3 real ranks against one process at the same global batch."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam, OptimWrapper
from fastai.text.data import SortedDL
from fastai.torch_core import TensorImage, set_seed
from torch import nn
from torch.utils import data
from torch.utils.checkpoint import checkpoint

from fastbatch import BatchSizeCallback, DDPCallback, WorkersCallback, dls_from_dsets, rebatch
from tests.helpers.applications import classifier, collab, language_model, segmentation, tabular, without_batch_effects
from tests.helpers.planted import LOSSES
from tests.helpers.processes import on_ranks, rank, ranks, same_as_one_process, world
from tests.helpers.support import (
    Noisy,
    Seen,
    Stream,
    assert_close,
    first_and_rest,
    float_dls,
    language_dls,
    learner,
    mlp,
    number_sets,
    point_dls,
    points,
    stock_dls,
    weights,
)


def outcome(learn):
    return weights(learn), learn.recorder.values, learn.recorder.losses


def fitted(dls=None, model=None, cbs=(), epochs=2, **kwargs):
    learn = learner(dls, model, cbs=[DDPCallback(split_batches=True), *cbs], **kwargs)
    learn.fit(epochs)
    return outcome(learn)


def test_499_and_101_items():
    def run():
        dls = dls_from_dsets(Noisy(499), Noisy(101, 1), bs=48 // world(), val_bs=16, drop_last=False, seed=rank())
        metrics = [accuracy, F1Score(average="macro")]
        learn = learner(
            dls, mlp(seed=rank()), metrics=metrics, opt_func=Adam, cbs=[WorkersCallback(rank()), DDPCallback()]
        )
        learn.fit_one_cycle(2, 0.01), learn.fit(1)
        assert type(learn.model) is nn.Sequential
        return outcome(learn)

    same_as_one_process(run, 3)


def test_stock_loaders_end_where_stock_fastai_does():
    def run():
        learn = learner(stock_dls(bs=12 // world()), cbs=[DDPCallback()] * (world() > 1), metrics=accuracy)
        learn.fit(2), learn.fit(1)
        return outcome(learn)

    same_as_one_process(run, 2)


def test_gradients_are_exact_on_uneven_and_empty_slices():
    # Batches of 7 leave slices of 3, 2 and 2; the last batch, of 2, leaves ranks with nothing.
    same_as_one_process(
        lambda: {name: fitted(point_dls(23, 8, bs=7, seed=2), loss_func=f) for name, f in LOSSES.items()}, 3
    )


def test_a_regulariser_from_a_callback_keeps_its_weight():
    class Penalty(Callback):
        def after_loss(self):
            self.learn.loss_grad += self.pred.pow(2).mean()

    same_as_one_process(
        lambda: [fitted(point_dls(16, 8, bs=7), cbs=[Penalty()], loss_func=f) for f in LOSSES.values()], 2
    )


@ranks
def test_batch_norm_survives_slices_of_one_and_ranks_end_equal(nprocs):
    def run():
        states = []
        for n, bs in ((4 * nprocs + nprocs + 1, 4), (3 * nprocs + 1, 1)):
            learn = learner(point_dls(n, bs=bs), mlp(nn.BatchNorm1d(8)), cbs=DDPCallback())
            learn.fit(2)
            states.append((dict(learn.model.state_dict()), learn.recorder.values))
        return states

    first, *others = on_ranks(run, nprocs)
    assert all(torch.isfinite(t).all() for state, _ in first for t in state.values())
    assert_close(others, [first] * len(others), 0)


class Branching(nn.Module):
    """One layer is never used, one only for some items, and one sits behind reentrant checkpointing."""

    def __init__(self, reentrant):
        super().__init__()
        self.body, self.never, self.rare, self.reentrant = mlp(), mlp(seed=1), mlp(seed=2), reentrant

    def forward(self, x):
        out = (
            checkpoint(self.body, x.requires_grad_(), use_reentrant=True)
            if self.reentrant and self.training
            else self.body(x)
        )
        rare = x[:, :1] > 1.5
        return out + rare * self.rare(x) if rare.any() else out


@pytest.mark.parametrize("reentrant", [False, True])
def test_unused_parameters_are_left_as_one_process_leaves_them(reentrant):
    same_as_one_process(lambda: fitted(model=Branching(reentrant), opt_func=Adam, wd=0.1, lr=0.01), 2)


def test_accumulation_and_clipping():
    def run():
        split = fitted(point_dls(110, bs=25), cbs=[GradientAccumulation(50), GradientClip(0.05)])
        learn = learner(point_dls(bs=6 // world()), cbs=[GradientAccumulation(24 // world()), DDPCallback()])
        learn.fit(2), learn.fit(1)
        return split, outcome(learn)

    same_as_one_process(run, 2)


def test_one_gradient_all_reduce_for_each_optimizer_step_and_one_small_collective_for_each_batch():
    def collectives(n):
        learn = learner(point_dls(n, bs=3), cbs=[DDPCallback(), GradientAccumulation(12), GradientClip()])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            learn.fit(1)
        names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
        return sum("allreduce" in name for name in names), sum("allreduce" not in name for name in names)

    for short, long in on_ranks(lambda: (collectives(48), collectives(96)), 2):
        assert (long[0] - short[0], long[1] - short[1]) == (2, 8)  # 8 more batches, 4 to a step


@pytest.mark.parametrize(("rule", "factor"), [("linear", 2), ("sqrt", 2**0.5)])
def test_scale_lr_composes_with_schedules_and_leaves_no_trace(rule, factor):
    def run():
        scale = factor if world() == 1 else 1
        learn = learner(point_dls(bs=12 // world()), cbs=DDPCallback(scale_lr=rule))
        learn.fit_one_cycle(1, 0.1 * scale)
        rates = learn.recorder.lrs
        learn.fit(2, 0.05 * scale)
        return weights(learn), rates, learn.recorder.lrs, learn.lr, learn.opt.hypers[0]["lr"] / scale

    same_as_one_process(run, 2)


class Thaw(Callback):
    def before_batch(self):
        if self.training and self.train_iter in (2, 7):
            self.learn.unfreeze() if self.train_iter == 2 else self.learn.freeze()


def test_fine_tune_and_freezing_in_mid_fit():
    def run():
        learn = learner(
            splitter=first_and_rest,
            opt_func=Adam,
            cbs=[BatchSizeCallback(9, val_bs=5), DDPCallback(split_batches=True)],
        )
        learn.fine_tune(1)
        learn.freeze()
        learn.fit(2, 0.01, cbs=Thaw())
        return outcome(learn)

    same_as_one_process(run, 2)


def test_a_torch_optimizer():
    same_as_one_process(lambda: fitted(opt_func=partial(OptimWrapper, opt=torch.optim.AdamW), lr=0.01), 2)


class Gaps(data.Dataset):
    """Skips single items, a rank's whole slice and a whole batch."""

    def __len__(self):
        return 30

    def __getitem__(self, i):
        if i in (1, 18, 19, 20, 29) or 6 <= i < 12:
            raise SkipItemException
        return points(30)[i]


class Tripling(data.DataLoader):
    def __iter__(self):
        return ((3 * x, y) for x, y in super().__iter__())


def loaders(bs):
    def torch_dls(train):
        return DataLoaders(train, data.DataLoader(points(9, 1), 4))

    collate = lambda items: data.default_collate([(-x, y) for x, y in items])  # noqa: E731
    batches = [list(range(i, i + bs)) for i in range(0, 24, bs)]
    by_value = SortedDL(points(24), sort_func=lambda item: float(item[0][0]), bs=bs, shuffle=True, num_workers=0)
    return {
        "weighted": number_sets(22, 6).weighted_dataloaders(range(22), bs=bs, num_workers=0),
        "partial": number_sets(22, 6).partial_dataloaders(14, bs=bs, num_workers=0),
        "sorted": DataLoaders(by_value, TfmdDL(points(9), num_workers=0)),
        "sampler": torch_dls(data.DataLoader(points(26), bs, sampler=data.WeightedRandomSampler(range(26), 20))),
        "collate_fn": torch_dls(data.DataLoader(points(26), bs, shuffle=True, collate_fn=collate)),
        "batch_sampler": torch_dls(data.DataLoader(points(24), batch_sampler=batches)),
        "subclass": torch_dls(Tripling(points(26), bs, shuffle=True)),
        "stream": DataLoaders(data.DataLoader(Stream(points(26)), bs), data.DataLoader(Stream(points(9, 1)), 4)),
        "skips": DataLoaders(TfmdDL(Gaps(), bs, num_workers=0), TfmdDL(Gaps(), 3, num_workers=0)),
    }


@pytest.mark.parametrize(("nprocs", "split"), [(2, False), (3, True)])
def test_every_kind_of_loader_keeps_its_meaning(nprocs, split):
    def run():
        results = {}
        for name, stock in loaders(6 if split else 6 // world()).items():
            learn = learner(rebatch(stock, seed=0, val_bs=4), cbs=DDPCallback(split_batches=split), metrics=accuracy)
            learn.fit_one_cycle(2)
            results[name] = outcome(learn)
        return results

    same_as_one_process(run, nprocs)


def test_len_is_the_number_of_steps():
    def run():
        counts = []
        for n in range(12, 18):
            for drop_last in (True, False):
                learn = learner(point_dls(n, 0, bs=6 // world(), drop_last=drop_last), cbs=DDPCallback())
                learn.fit(1)
                counts.append((learn.train_iter, learn.pct_train))
        return counts

    assert all(abs(done - 1) < 1e-9 for _, done in same_as_one_process(run, 3))


def test_language_model_rows_are_continuous_and_each_token_comes_once():
    def run():
        rows = []
        for tokens in (801, 97, 150):
            torch.manual_seed(0)
            model = nn.Sequential(nn.Embedding(801, 4), nn.Linear(4, 801))
            learn = learner(language_dls(tokens, bs=2), model, cbs=[DDPCallback(), Seen()])
            learn.fit(1)
            rows.append(torch.cat(learn.seen.train_batches, 1))
        return rows

    for corpus, parts in zip((801, 97, 150), zip(*on_ranks(run, 3), strict=True), strict=True):
        stream = torch.cat(parts).flatten()
        assert len(set(stream.tolist())) == len(stream) == (corpus - 1) // 6 * 6
        assert (stream.diff() != 1).sum() <= 6  # only where one of the 7 documents ends


@pytest.mark.parametrize(
    ("application", "nprocs"), [(language_model, 3), (classifier, 3), (tabular, 2), (collab, 2), (segmentation, 2)]
)
def test_real_models_match_one_process(application, nprocs, images):
    def run():
        wrap = partial(rebatch, seed=0, val_bs=4, num_workers=0)
        learn, _ = application(images, wrap, cbs=DDPCallback(split_batches=True), opt_func=partial(Adam, eps=1e-2))
        without_batch_effects(learn).fit(1, 1e-3)
        return outcome(learn), learn.get_preds(reorder=application is not language_model)

    same_as_one_process(run, nprocs, 1e-4)


def test_dropout_differs_between_ranks_and_repeats_between_runs():
    def run():
        set_seed(42)
        model, masks = mlp(nn.Dropout(0.5)), []
        model[2].register_forward_hook(lambda module, args, out: masks.append((out == 0).tolist()))
        learner(model=model, cbs=DDPCallback()).fit(1)
        return masks[0], torch.rand(1).item()

    first = on_ranks(run, 2)
    assert first == on_ranks(run, 2) and first[0][0] != first[1][0] and first[0][1] == first[1][1]


def test_batch_norm_is_synchronised_in_a_subclass_and_for_tensor_subclasses_and_a_copy_is_plain():
    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(TensorImage(x.view(-1, 2, 2, 2))).relu().flatten(1).as_subclass(torch.Tensor)

    def run():
        copies = []
        copy = Callback(after_step=lambda cb: copies.append(deepcopy(cb.model)))
        model = mlp(WithActivation(2, momentum=None)).float()
        learn = learner(float_dls(27, bs=12), model, cbs=[DDPCallback(split_batches=True), copy])
        learn.fit(1)
        return dict(model.state_dict()), copies[-1](torch.eye(6)).detach() if rank() == 0 else None

    first, *_ = on_ranks(run, 2)
    assert_close(first, run(), 1e-5)
