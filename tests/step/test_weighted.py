"""Declared losses, among ranks and in micro-batches, against stock fastai."""

import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.metrics import accuracy
from torch import nn
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.nn.functional import all_gather
from torch.nn import functional
from torch.utils import data

from fastbatch import LossWeightCallback, MicroBatchCallback, launch, local_only
from tests.helpers.cpu_sync_bn import Collectives
from tests.helpers.dividing import SetLoss, contrastive, ddp, fit, in_every_way
from tests.helpers.processes import on_ranks, same_as_one_process, world
from tests.helpers.support import assert_close, learner, mlp, point_dls, weights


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


def by_labels(added=None):
    return LossWeightCallback(lambda learn: (learn.y != -100).sum(), added)


def by_labels_after_forward():
    return LossWeightCallback(lambda learn: (learn.y != -100).sum() if learn.pred is not None else None)


def token_recipes(**kwargs):
    """Return learners whose loss is a mean over labels, each with whether it can be gathered."""
    own, make = (lambda learn: learn.pred[1]), partial(tagging, **kwargs)
    zero = lambda: lambda pred, y: 0 * pred[0].mean()  # noqa: E731
    return {
        "function": (make(from_logits), True),
        "model": (make(own_loss), False),
        "callback": (make(zero_loss, SetLoss(own)), False),
        "added by a callback": (make(zero, SetLoss(own, add=True)), False),
        "a sum that a callback divides": (make(summed, SetLoss(divided)), True),
        "items that a callback reduces": (make(partial(summed, "none"), SetLoss(divided)), True),
        "only the loss": (make(lambda: lambda pred, y: pred, UnpackLoss()), False),
        "accumulated": (make(own_loss, GradientAccumulation(16)), False),
    }


def test_a_declared_weight_is_exact_and_silent():
    def run(*kinds):
        full = {name: fit(learn, by_labels, *kinds) for name, (learn, _) in token_recipes().items()}
        sparse = list(token_recipes(labels=(0, 3)).values())[:4]
        return full, [fit(learn, by_labels_after_forward, *kinds) for learn, _ in sparse]

    def stock(labels):
        return {name: (fit(learn)[0], []) for name, (learn, _) in token_recipes(labels=labels).items()}

    expected = stock((1, 5)), list(stock((0, 3)).values())[:4]
    for result in [run(), *in_every_way(run)]:
        assert_close(result, expected, 1e-6)


def with_background(at_least):
    """Return a loss like a detector's: a sum over all positions, divided by the few that have a label."""
    return lambda: lambda pred, y: pred[0].pow(2).sum() / 50 / (y != -100).sum().clamp(min=at_least)


def test_a_part_with_no_label_keeps_a_loss_that_is_divided_by_at_least_one():
    def run(*kinds):
        made = [[], [SetLoss(penalty, add=True), GradientAccumulation(16)]]
        declared = partial(by_labels, "items")
        return [fit(tagging(with_background(1), *cbs, labels=(0, 3)), declared, *kinds) for cbs in made]

    assert_close(in_every_way(run), [run()] * 5, 1e-6)


def test_without_it_a_loss_is_exact_or_stops_and_names_the_callback():
    def run(*kinds):
        results = {}
        for name, (learn, can_be_gathered) in token_recipes(labels=(0, 3)).items():
            if can_be_gathered:
                results[name] = fit(learn, *kinds)
            elif kinds:
                before = weights(learn)
                with pytest.raises(ValueError, match=r"(?s)cannot be joined.*LossWeightCallback\(\)"):
                    fit(learn, *kinds)
                assert torch.equal(weights(learn), before)
        return results

    assert_close(in_every_way(run), [run()] * 5, 1e-6)


def labelled_penalty(learn):
    return learn.pred[0][learn.y != -100].pow(2).sum() / (learn.y != -100).sum()


@pytest.mark.parametrize(("added", "term"), [("items", penalty), ("count", labelled_penalty)])
def test_a_term_that_a_callback_adds_is_weighted_as_declared_and_stops_otherwise(added, term):
    def run(*kinds):
        make = partial(tagging, own_loss, SetLoss(term, add=True))
        if kinds:
            with pytest.raises(ValueError, match=r'added="items".*added="count"'):
                fit(make(), by_labels, *kinds)
        declared = partial(by_labels, added)
        return [fit(make(labels=labels), declared, *kinds) for labels in ((1, 5), (0, 3))], fit(
            make(labels=(2, 2)), by_labels, *kinds
        )

    assert_close(in_every_way(run), [run()] * 5, 1e-6)


def test_with_no_function_the_loss_is_a_mean_over_items_and_callbacks_see_their_part():
    def run(*kinds):
        sizes, model = set(), mlp()
        look = Callback(after_pred=lambda cb: sizes.add(len(cb.pred)) if cb.training else None)
        with hook_output(model[0], detach=False) as hook:
            loss = lambda pred, y: functional.cross_entropy(pred, y) + hook.stored.pow(2).mean()  # noqa: E731
            learn = learner(point_dls(14, 8, bs=7, val_bs=8), model, loss_func=loss, cbs=look)
            return fit(learn, LossWeightCallback, *kinds), sizes

    results, sizes = zip(*in_every_way(run), strict=True)
    assert_close(list(results), [run()[0]] * 5, 1e-6)
    assert sizes == ({1}, {4}, {2}, {3}, {1, 2})


def test_a_known_or_declared_loss_costs_one_small_message_a_step(capfd):
    def run():
        counts = []
        for options in ({}, {"loss_func": lambda p, y: p.sum(1).mean(), "cbs": LossWeightCallback()}):
            marks, collectives = [], Collectives()
            mark = Callback(after_batch=lambda cb, m=marks, c=collectives: m.append(len(c.calls)))
            learn = learner(point_dls(48, 0), **options).add_cbs([mark, GradientClip()])
            with collectives:
                fit(learn, ddp)
            counts.append([name for name, *_ in collectives.calls[marks[2] : marks[3]]])
        return counts

    assert on_ranks(run, 2) == [[["allgather_.default", "allreduce_.default"]] * 2] * 2
    assert "gathers" not in capfd.readouterr().out


@pytest.mark.parametrize("reader", [None, "metrics", "after_batch"])
def test_micro_batches_keep_training_predictions_only_if_something_reads_them(reader):
    model, outputs, alive, seen = mlp(), [], [], []

    def note(module, args, output):
        alive.append(sum(ref() is not None for ref in outputs[-3:]))
        outputs.append(weakref.ref(output.untyped_storage()))

    model.register_forward_hook(note)
    learn = learner(point_dls(12, 0), model, metrics=accuracy, cbs=MicroBatchCallback(3))
    learn.recorder.train_metrics = reader == "metrics"
    if reader == "after_batch":
        learn.add_cb(Callback(after_batch=lambda cb: seen.append(len(cb.pred))))
    fit(learn)
    assert alive == ([0, 1, 2, 3] if reader else [0] * 4) and seen == [12] * (reader == "after_batch")


@pytest.mark.parametrize("spoiled", [0, 1])
@pytest.mark.parametrize("declared", [[], [LossWeightCallback]])
def test_a_real_nan_is_not_taken_for_a_part_with_no_label(spoiled, declared):
    items = [[torch.full((6,), i / 9).double(), torch.ones(3).double()] for i in range(16)]
    items[13][spoiled][0] = float("nan")
    dls = DataLoaders(data.DataLoader(items, 8), data.DataLoader(items[:8], 8))
    learn = learner(dls, loss_func=lambda pred, y: (pred - y).pow(2).mean())
    assert fit(learn, partial(MicroBatchCallback, 1), *declared)[0][0].isnan().any()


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
            learn = learner(point_dls(6, 24, bs=6), **{"loss_func": nn.CrossEntropyLoss(), **options})
            with pytest.raises(ValueError, match=r"\[8, 0\] items.*val_bs"):
                fit(learn, ddp, LossWeightCallback)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_a_loss_that_stores_its_group_stops_and_is_exact_once_declared():
    def run():
        make = lambda loss: learner(point_dls(12, 0, bs=6), loss_func=loss)  # noqa: E731
        if world() == 1:
            return fit(make(contrastive))[0][0]
        for loss in (stored_group(), stored_world_size()):
            with pytest.raises(RuntimeError, match=r"must not store the world size.*LossWeightCallback\(\)"):
                fit(make(loss), ddp)
        return fit(make(stored_group()), ddp, LossWeightCallback)[0][0]

    same_as_one_process(run, 2)


@pytest.mark.parametrize("make", [stored_world_size, stored_group])
def test_a_loss_that_cannot_validate_alone_does_so_with_all_ranks_or_stops(make):
    def run():
        (_, values), warned = fit(learner(point_dls(12, 16, bs=6), loss_func=make(), lr=0.0), ddp, LossWeightCallback)
        for n in (24, 13):
            with pytest.raises(ValueError, match=r"stored world size.*\[8, [05]\] items.*val_bs"):
                learner(point_dls(12, n, bs=6), loss_func=make(), cbs=ddp()).validate()
        return values[0][1], warned

    whole = learner(point_dls(12, 16, val_bs=16), loss_func=contrastive).validate()[0]
    for loss, warned in on_ranks(run, 2):
        assert loss == pytest.approx(whole) and len(warned) == 1 and "batches of all ranks together" in warned[0]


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
    with pytest.raises(ValueError, match="added='rows' is not a divisor"):
        by_labels("rows")
    learn = learner(cbs=[by_labels(), MicroBatchCallback(4)])
    learn.fit(1)
    learn.export("model.pkl")
    assert b"fastbatch." not in Path("model.pkl").read_bytes()
