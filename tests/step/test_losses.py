"""Losses that do not divide by the number of items, among ranks and in micro-batches, against stock fastai."""

import math
import re
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.losses import CrossEntropyLossFlat, DiceLoss, FocalLossFlat
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.nn.functional import all_gather
from torch.nn import functional
from torch.utils import data

import fastbatch
from fastbatch import DDPCallback, LossWeightCallback, MicroBatchCallback, launch, local_only
from tests.helpers.processes import on_ranks, world
from tests.helpers.support import assert_close, float_dls, learner, mlp, point_dls, weights

PACKAGE = str(Path(fastbatch.__file__).parent)


def sentences(n, labels):
    """Return (tokens, labels, labels) items. Of each 8, the first 4 have `labels[0]` labels, the rest `labels[1]`."""
    x = torch.randint(9, (n, 5), generator=torch.Generator().manual_seed(n))
    y = x.roll(1, 1)
    for i in range(n):
        y[i, labels[i % 8 >= 4] :] = -100
    return list(zip(x, y, y, strict=True))


def token_loss(logits, y):
    losses = functional.cross_entropy(logits.transpose(1, 2), y, reduction="none")
    return losses.sum() / (y != -100).sum()


class Tagger(nn.Module):
    """Returns its own loss beside its logits, as a transformers model does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)).double()

    def forward(self, x, y):
        logits = self.body(x)
        self.loss = token_loss(logits, y)
        return logits, self.loss


class SetLoss(Callback):
    """Sets the loss to `f(learn)`, or adds that."""

    def __init__(self, f, add=False):
        self.f, self.add = f, add

    def after_loss(self):
        term = self.f(self.learn)
        self.learn.loss_grad = self.loss_grad + term if self.add else term
        self.learn.loss = self.loss + term if self.add else term.clone()


class UnpackLoss(Callback):
    def after_pred(self):
        self.learn.pred = self.pred[1]


def tagging(loss_func, *cbs, labels=(1, 5)):
    dls = DataLoaders(*(data.DataLoader(sentences(n, labels), 8) for n in (16, 8)))
    dls.train.n_inp = dls.n_inp = 2
    return learner(dls, Tagger(), loss_func=loss_func(), cbs=list(cbs))


def zero_loss():
    return lambda pred, y: torch.zeros((), dtype=torch.float64)


def own_loss():
    return lambda pred, y: pred[1]


def from_logits():
    return lambda pred, y: token_loss(pred[0], y)


def summed(reduction="sum"):
    return lambda pred, y: functional.cross_entropy(pred[0].transpose(1, 2), y, reduction=reduction)


def divided(learn):
    loss = learn.loss_grad.sum() if learn.loss_grad.ndim else learn.loss_grad
    return loss / (learn.y != -100).sum().item()


def penalty(learn):
    return learn.pred[0].pow(2).mean()


def by_labels():
    return LossWeightCallback(lambda learn: (learn.y != -100).sum())


def by_rows():
    return LossWeightCallback(lambda learn: len(learn.y))


def by_labels_after_forward():
    return LossWeightCallback(lambda learn: (learn.y != -100).sum() if learn.pred is not None else None)


def token_recipes(**kwargs):
    """Return learners whose loss is a mean over labels, each with the warning it gets if no weight is declared."""
    own, make = (lambda learn: learn.pred[1]), partial(tagging, **kwargs)
    zero = lambda: lambda pred, y: 0 * pred[0].mean()  # noqa: E731
    return {
        "function": (make(from_logits), "not a plain mean"),
        "model": (make(own_loss), "The model computes"),
        "callback": (make(zero_loss, SetLoss(own)), "A callback computes"),
        "added by a callback": (make(zero, SetLoss(own, add=True)), "A callback computes"),
        "with a mean over items": (make(own_loss, SetLoss(penalty, add=True)), "The model computes"),
        "a sum that a callback divides": (make(summed, SetLoss(divided)), "A callback computes"),
        "items that a callback reduces": (make(partial(summed, "none"), SetLoss(divided)), "A callback computes"),
        "only the loss": (make(lambda: lambda pred, y: pred, UnpackLoss()), "The model computes"),
        "accumulated": (make(own_loss, GradientAccumulation(16)), "The model computes"),
    }


def fit(learn, *kinds):
    """Return the result of a fit with these callbacks, and fastbatch's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, cbs=[kind() for kind in kinds])
    warned = [str(w.message) for w in caught if w.filename.startswith(PACKAGE) and w.category is UserWarning]
    return (weights(learn), learn.recorder.values), warned


def ddp():
    return DDPCallback(split_batches=True, timeout=30)


def in_every_way(run):
    """Return what `run(*kinds)` gives in micro-batches of one item, on two ranks, and on two ranks in micro-batches."""
    on_two = on_ranks(lambda: [run(ddp), run(ddp, partial(MicroBatchCallback, 2))], 2)
    return [run(partial(MicroBatchCallback, 1)), *on_two[0], *on_two[1]]


def test_a_declared_weight_is_exact_and_silent():
    def run(*kinds):
        full = {name: fit(learn, by_labels, *kinds) for name, (learn, _) in token_recipes().items()}
        sparse = list(token_recipes(labels=(0, 3)).values())[:5]
        return full, [fit(learn, by_labels_after_forward, *kinds) for learn, _ in sparse]

    def stock(labels):
        return {name: (fit(learn)[0], []) for name, (learn, _) in token_recipes(labels=labels).items()}

    expected = stock((1, 5)), list(stock((0, 3)).values())[:5]
    for result in [run(), *in_every_way(run)]:
        assert_close(result, expected, 1e-6)


def with_background(at_least):
    """Return a loss like a detector's: a sum over all positions, divided by the few that have a label."""
    return lambda: lambda pred, y: pred[0].pow(2).sum() / 50 / (y != -100).sum().clamp(min=at_least)


def test_a_part_with_no_label_keeps_a_loss_that_is_divided_by_at_least_one():
    def run(*kinds):
        made = [[], [SetLoss(penalty, add=True), GradientAccumulation(16)]]
        return [fit(tagging(with_background(1), *cbs, labels=(0, 3)), by_labels, *kinds) for cbs in made]

    assert_close(in_every_way(run), [run()] * 5, 1e-6)


@pytest.mark.parametrize(
    ("loss_func", "labels"),
    [
        (summed, (1, 5)),
        (with_background(0.5), (0, 3)),
        (lambda: lambda pred, y: token_loss(pred[0], y) + pred[0].pow(2).mean(), (1, 5)),
    ],
)
def test_a_loss_that_does_not_divide_by_its_declared_weight_gets_a_warning(loss_func, labels):
    size = 4 if 0 in labels else 3
    _, warned = fit(tagging(loss_func, labels=labels), by_labels, partial(MicroBatchCallback, size))
    assert len(warned) == 1 and "not a mean over the number that LossWeightCallback gives" in warned[0]


def on_ranks_or_in_micro_batches(run):
    return [*on_ranks(lambda: run(ddp), 2), run(partial(MicroBatchCallback, 4))]


def test_without_it_there_is_one_warning_that_names_the_callback():
    def run(*kinds):
        return [(fit(learn, *kinds)[1], message) for learn, message in token_recipes().values()]

    for results in on_ranks_or_in_micro_batches(run):
        for warned, message in results:
            assert len(warned) == 1 and re.search(f"{message}.*LossWeightCallback", warned[0]), (message, warned)
    assert not any(warned for warned, _ in run(ddp, MicroBatchCallback))  # whole batches


def test_a_part_with_no_label_is_left_out():
    def run(*kinds):
        return {name: fit(learn, *kinds) for name, (learn, _) in token_recipes(labels=(0, 3)).items()}

    expected = run()
    for results in on_ranks_or_in_micro_batches(run):
        for name, (outcome, warned) in results.items():
            assert outcome[0].isfinite().all() and all(math.isfinite(v) for row in outcome[1] for v in row), name
            assert len(warned) == 1 and "LossWeightCallback" in warned[0]
            if name not in ("added by a callback", "a sum that a callback divides"):
                assert_close({name: outcome}, {name: expected[name][0]}, 1e-6)  # the labelled rows weigh alike


@pytest.mark.parametrize("spoiled", [0, 1])
@pytest.mark.parametrize("declared", [[], [lambda: LossWeightCallback(lambda learn: len(learn.y))]])
def test_a_real_nan_is_not_taken_for_a_part_with_no_label(spoiled, declared):
    items = [[torch.full((6,), i / 9).double(), torch.ones(3).double()] for i in range(16)]
    items[13][spoiled][0] = float("nan")
    dls = DataLoaders(data.DataLoader(items, 8), data.DataLoader(items[:8], 8))
    learn = learner(dls, loss_func=lambda pred, y: (pred - y).pow(2).mean())
    assert fit(learn, partial(MicroBatchCallback, 1), *declared)[0][0].isnan().any()


class Scaled(nn.Module):
    """Returns a learned scale beside its output, as CLIP does."""

    def __init__(self):
        super().__init__()
        self.body, self.scale = mlp(), nn.Parameter(torch.zeros((), dtype=torch.float64))

    def forward(self, x):
        return self.body(x), self.scale.exp()


class CountingLoss(nn.Module):
    """A loss that changes with each call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.seen = []

    def forward(self, pred, y):
        self.calls += 1
        self.seen.append(len(y))
        return functional.cross_entropy(pred, y)


def test_what_is_exact_gets_no_warning():
    def distillation(learn):
        return functional.kl_div(learn.pred.log_softmax(1), learn.x[:, :3].softmax(1), reduction="batchmean")

    terms = [
        lambda learn: learn.pred.abs().mean() + functional.mse_loss(learn.pred.flatten(), learn.x[:, :3].flatten()) / 2,
        lambda learn: 0.01 * sum(p.abs().sum() + p.norm() for p in learn.model.parameters()),
        lambda learn: learn.loss_func(learn.model(learn.x + 0.1), learn.y),
        distillation,
    ]

    def run(*kinds):
        made = [
            learner(point_dls(16, 8, bs=8), loss_func=nn.CrossEntropyLoss(), cbs=SetLoss(f, add=True)) for f in terms
        ]
        scaled = lambda pred, y: functional.cross_entropy(pred[0] * pred[1], y)  # noqa: E731
        made.append(learner(point_dls(16, 8, bs=8), Scaled(), loss_func=scaled))
        return [fit(learn, *kinds) for learn in made]

    expected = run()
    for result in in_every_way(run):
        assert [warned for _, warned in result] == [[]] * 5
        assert_close(result, expected, 1e-6)
    mixed = learner(float_dls(), mlp().float(), cbs=[MixUp(), GradientAccumulation(24)])
    assert fit(mixed, partial(MicroBatchCallback, 4))[1] == []


@pytest.mark.parametrize(
    "term",
    [
        lambda learn: learn.pred.pow(2).sum(),
        lambda learn: learn.pred.pow(2).mean() / learn.x.abs().mean().item(),
        lambda learn: learn.pred[learn.pred > 0].mean(),
        lambda learn: (learn.pred - learn.pred.mean(0)).pow(2).mean(),
        lambda learn: functional.cross_entropy(learn.pred @ learn.pred.T, torch.arange(len(learn.y))),
    ],
)
def test_an_added_term_that_is_no_mean_over_items_gets_a_warning(term):
    _, warned = fit(
        learner(cbs=SetLoss(term, add=True), loss_func=nn.CrossEntropyLoss()), partial(MicroBatchCallback, 4)
    )
    assert len(warned) == 1 and "A callback computes the loss, scales it by a count, or adds a term" in warned[0]


def test_a_term_that_the_loss_takes_from_an_attribute_of_the_model_gets_a_warning():
    learn = tagging(zero_loss)
    learn.loss_func = lambda pred, y: pred[0].pow(2).mean() + learn.model.loss
    assert "The model computes" in fit(learn, partial(MicroBatchCallback, 4))[1][0]


def test_probing_leaves_no_trace_in_the_loss():
    loss = CountingLoss()
    fit(learner(point_dls(16, 8, bs=8), loss_func=loss), partial(MicroBatchCallback, 4))
    assert loss.calls == 6 and loss.seen == [4] * 6


def test_a_subclass_of_a_library_loss_is_probed():
    class Pooled(CrossEntropyLossFlat):
        def __call__(self, pred, y):
            return super().__call__(pred, y).sqrt()

    assert "not a plain mean" in fit(learner(loss_func=Pooled()), partial(MicroBatchCallback, 4))[1][0]


def test_the_advice_for_focal_and_dice_works():
    def run(reduction, *kinds):
        torch.manual_seed(0)
        items = list(zip(torch.randn(16, 2, 4, 4), torch.randint(3, (16, 4, 4)), strict=True))
        focal, dice = FocalLossFlat(axis=1), DiceLoss(reduction=reduction)
        dls = DataLoaders(data.DataLoader(items, 8), data.DataLoader(items, 8))
        return fit(learner(dls, nn.Conv2d(2, 3, 1), loss_func=lambda p, y: focal(p, y) + dice(p, y)), *kinds)

    assert 'DiceLoss(reduction="mean")' in run("sum", partial(MicroBatchCallback, 4))[1][0]
    assert_close(in_every_way(partial(run, "mean")), [run("mean")] * 5, 1e-5)


def contrastive(pred, y, gather=lambda z: torch.cat(all_gather(z)) if world() > 1 else z):
    z = gather(pred)
    return functional.cross_entropy(z[:, :2] @ z[:, 1:].T, torch.arange(len(z)))


def test_the_advice_for_a_contrastive_loss_works_with_any_number_of_validation_batches():
    def run():
        return [fit(learner(point_dls(12, n, bs=6), loss_func=contrastive), ddp) for n in (16, 24, 35)]

    alone = partial(contrastive, gather=lambda z: z)
    assert "all_gather" in fit(learner(loss_func=alone), partial(MicroBatchCallback, 4))[1][0]
    assert_close(on_ranks(run, 3), [run()] * 3)


def stored_world_size():
    size = world()

    def gather(z):
        parts = [torch.empty_like(z) for _ in range(size)]
        dist.all_gather(parts, z.detach())
        parts[dist.get_rank()] = z
        return torch.cat(parts)

    return partial(contrastive, gather=gather)


def stored_group():
    group = dist.group.WORLD
    return partial(contrastive, gather=lambda z: torch.cat(all_gather(z, group)))


def test_a_callback_or_a_functional_collective_does_not_wait_for_a_rank_with_no_validation_batch():
    def run():
        group = dist.group.WORLD
        stored = partial(contrastive, gather=lambda z: all_gather_tensor_autograd(z, 0, group))
        for options in ({"loss_func": stored}, {"cbs": SetLoss(lambda learn: contrastive(learn.pred, None), add=True)}):
            with pytest.raises(ValueError, match=r"\[8, 0\] items.*val_bs"):
                fit(learner(point_dls(6, 24, bs=6), **{"loss_func": nn.CrossEntropyLoss(), **options}), ddp)
        return fit(learner(point_dls(6, 8, bs=6), loss_func=contrastive, cbs=by_rows()), ddp)[1]

    for warned in on_ranks(run, 2):
        assert len(warned) == 1 and "communicates between ranks, and LossWeightCallback" in warned[0]


@pytest.mark.parametrize("make", [stored_world_size, stored_group])
def test_a_loss_that_cannot_validate_alone_does_so_with_all_ranks_or_stops(make):
    def run():
        (_, values), warned = fit(learner(point_dls(12, 16, bs=6), loss_func=make(), lr=0.0), ddp)
        for n in (24, 13):
            with pytest.raises(ValueError, match=r"stored world size.*\[8, [05]\] items.*val_bs"):
                learner(point_dls(12, n, bs=6), loss_func=make(), cbs=ddp()).validate()
        return values[0][1], warned

    whole = learner(point_dls(12, 16, val_bs=16), loss_func=contrastive).validate()[0]
    for loss, warned in on_ranks(run, 2):
        assert loss == pytest.approx(whole) and len(warned) == 1 and "batches of all ranks together" in warned[0]


def test_a_loss_that_gathers_refuses_idle_ranks_and_micro_batches_and_warns_of_unequal_slices():
    def normalised(pred, y):
        count = torch.tensor(float(len(y)))
        dist.all_reduce(count)
        return functional.cross_entropy(pred, y, reduction="sum") / (count / dist.get_world_size())

    def run():
        with pytest.raises(ValueError, match=r"\[2, 0\] items.*drop_last=True"):
            learner(point_dls(14, bs=6), loss_func=contrastive, cbs=ddp()).fit(1)
        with pytest.raises(ValueError, match="cannot be run in micro-batches"):
            learner(loss_func=contrastive, cbs=[ddp(), MicroBatchCallback(3)]).fit(1)
        return fit(learner(point_dls(14, bs=7), loss_func=normalised), ddp)

    expected, _ = fit(learner(point_dls(14, bs=7), loss_func=nn.CrossEntropyLoss()))
    for outcome, warned in on_ranks(run, 2):
        assert_close(outcome, expected, 1e-6)
        assert len(warned) == 1 and "[4, 3] items" in warned[0]


def test_one_rank_may_run_a_loss_that_gathers_alone():
    def run():
        learn = learner(point_dls(12, 16, bs=6), loss_func=contrastive, cbs=ddp())
        together = learn.validate()
        if dist.get_rank() == 0:
            with local_only():
                return together, learn.validate()

    assert_close(*launch(run, nprocs=2))


@pytest.mark.parametrize(
    ("weight", "error", "message"),
    [
        (-1, ValueError, "returned -1"),
        (float("nan"), ValueError, "returned nan"),
        (None, TypeError, "returned None, which is not a number"),
        (torch.ones(4), TypeError, r"shape \(4,\)"),
    ],
)
def test_an_invalid_weight_is_refused(weight, error, message):
    learn = learner(cbs=LossWeightCallback(lambda learn: weight))
    learn.fit(1)  # whole batches never ask for it
    with pytest.raises(error, match=f"LossWeightCallback.*{message}"):
        learn.fit(1, cbs=MicroBatchCallback(4))


def test_the_callback_takes_a_function_and_stays_out_of_an_export():
    with pytest.raises(TypeError, match="takes a function of the learner, not 5"):
        LossWeightCallback(5)
    learn = learner(cbs=[by_labels(), MicroBatchCallback(4)])
    learn.fit(1)
    learn.export("model.pkl")
    assert b"fastbatch." not in Path("model.pkl").read_bytes()
