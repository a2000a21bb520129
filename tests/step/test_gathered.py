"""Losses and callbacks that fastbatch knows nothing of, among ranks and in micro-batches, against stock fastai."""

import random
import weakref
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat, LabelSmoothingCrossEntropy
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import SGD, Adam
from fastai.torch_core import TensorBase, TensorImage, set_seed
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from fastbatch import FastStepCallback, MicroBatchCallback, ShapeLogCallback, dls_from_dsets, rebatch
from fastbatch.distributed import gather
from tests.helpers.applications import classifier, language_model, segmentation, without_batch_effects
from tests.helpers.dividing import SetLoss, contrastive, ddp, fit, in_every_way
from tests.helpers.planted import CLASS_WEIGHTS, Holds, Tempered
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.support import (
    CpuPrecision,
    Stream,
    assert_close,
    float_dls,
    learner,
    mlp,
    point_dls,
    points,
    weights,
)

POINTS = points(8)
Pair = namedtuple("Pair", "logits scale")


def uneven():
    """Batches of 7, 7 and 2, which leave uneven slices and idle ranks."""
    return point_dls(16, 8, bs=7, val_bs=8)


def on(event, f):
    return type("Handler", (Callback,), {event: f, "run_valid": False})()


def each_is_exact(make_learners, nprocs=2, tolerance=1e-6):
    def run(*kinds):
        return {name: fit(learn, *kinds) for name, learn in make_learners().items()}

    expected = run()
    assert all(outcome[0].isfinite().all() and not warned for outcome, warned in expected.values())
    assert_close(in_every_way(run, nprocs), [expected] * (1 + 2 * nprocs), tolerance)


def rmse(pred, y):
    return functional.cross_entropy(pred, y).sqrt()


def dice(pred, y):
    found, wanted = pred.softmax(1), functional.one_hot(y, 3)
    return 1 - (2 * (found * wanted).sum(0) / (found + wanted).sum(0)).mean()


def triplet(pred, y):
    distances, same = (pred[:, None] - pred).pow(2).sum(2), y[:, None] == y
    return (distances.where(same, 0).amax(1) - distances.where(~same, 9).amin(1) + 1).relu().mean()


class Pooled(CrossEntropyLossFlat):
    def __call__(self, pred, y):
        return super().__call__(pred, y).sqrt()


LOSSES = {
    "pooled Dice": dice,
    "root of a mean": rmse,
    "masked mean": lambda pred, y: (pred.pow(2).sum(1) * (y > 1)).sum() / (y > 1).sum().clamp(min=1),
    "contrastive": partial(contrastive, gather=lambda z: z),
    "contrastive that gathers": contrastive,
    "triplet": triplet,
    "hardest half": lambda pred, y: functional.cross_entropy(pred, y, reduction="none").topk(len(y) // 2)[0].mean(),
    "a mean and a sum": lambda pred, y: functional.cross_entropy(pred, y) + 0.1 * pred.pow(2).sum(),
    "subclass of a known one": Pooled(),
    "smoothing with class weights": LabelSmoothingCrossEntropy(weight=CLASS_WEIGHTS),
}


def test_any_loss():
    def learners():
        tempered = Tempered()
        splitter = lambda model: [*model.parameters(), tempered.temperature]  # noqa: E731
        own = learner(uneven(), loss_func=lambda pred, y: tempered(pred, y).sqrt(), splitter=splitter)
        return {"parameters": own, **{name: learner(uneven(), loss_func=loss) for name, loss in LOSSES.items()}}

    each_is_exact(learners)


class Returns(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.body, self.unused, self.form = mlp(), mlp(), form
        self.scale = nn.Parameter(torch.full((5,), 0.1, dtype=torch.float64))

    def forward(self, x):
        return self.form(self.body(x), self, x)


def test_any_structure_of_outputs():
    forms = {
        "mapping": (lambda z, m, x: {"a": [z, {"b": 2 * z}], "n": None}, lambda out: out["a"][0] * out["a"][1]["b"]),
        "a learned scale": (lambda z, m, x: Pair(z, m.scale.exp()), lambda out: out.logits * out.scale.sum()),
        "one for each item": (
            lambda z, m, x: [r.expand(9, 3) for r in z],
            lambda out: torch.stack(out)[:, 0],
        ),
        "an unused head": (lambda z, m, x: (z, m.unused(x)), lambda out: out[0]),
        "unused, with no rows": (lambda z, m, x: (z, z.mean(), SimpleNamespace(z=z)), lambda out: out[0]),
        "integers": (lambda z, m, x: (z, z.argmax(1)), lambda out: out[0] * (1 + out[1][:, None])),
        "a subclass": (
            lambda z, m, x: (z.float().as_subclass(TensorImage),),
            lambda out: _only(TensorImage, out[0]).double(),
        ),
    }

    def learners():
        return {
            name: learner(uneven(), Returns(form), loss_func=lambda out, y, read=read: rmse(read(out), y), wd=0.1)
            for name, (form, read) in forms.items()
        }

    each_is_exact(learners)


def _only(kind, x):
    assert type(x) is kind
    return x.as_subclass(torch.Tensor)


def test_any_structure_of_targets():
    def collate(items):
        x, y = data.default_collate(items)
        boxes = tuple({"box": x[i, : 1 + n].expand(9, -1)} for i, n in enumerate(y))
        return x, {"y": TensorBase(y, note="kept"), "names": ["abc"[n] for n in y]}, boxes

    def loss(pred, labels, boxes):
        assert labels["y"].note == "kept" and labels["names"] == ["abc"[n] for n in labels["y"]]
        sizes = torch.stack([each["box"].sum() for each in boxes])
        return rmse(pred * sizes[:, None] / 9, _only(TensorBase, labels["y"]))

    def learners():
        dls = partial(dls_from_dsets, points(16), bs=7, n_inp=1, collate_fn=collate, shuffle=False)
        return {len(cbs): learner(dls(), loss_func=loss, cbs=cbs) for cbs in ([], [on("after_loss", lambda cb: None)])}

    each_is_exact(learners)


def padded(items):
    return tuple(pad_sequence(column, batch_first=True, padding_value=-1) for column in zip(*items, strict=True))


def padded_learner(collate=padded, **options):
    """Its loss counts the padding too, so that only the padding of one process gives that result."""
    items = [(x.expand(1 + i % 7, 6), x[:3].expand(1 + i % 7, 3)) for i, (x, _) in enumerate(points(44))]
    dls = dls_from_dsets(items, bs=7, collate_fn=collate, shuffle=False, num_workers=options.pop("num_workers", 0))
    return learner(dls, loss_func=lambda pred, y: (pred - y).pow(2).mean().sqrt(), **options)


def test_slices_that_are_padded_to_different_lengths():
    def learners():
        with_callback = padded_learner(cbs=SetLoss(lambda learn: (learn.pred * learn.x[..., :3]).mean(), add=True))
        return {"loss": padded_learner(), "workers": padded_learner(num_workers=1), "callback": with_callback}

    each_is_exact(learners)


def test_a_collate_function_that_numbers_the_items_or_lists_them():
    def numbered(items):
        x, y = data.default_collate(items)
        return x, torch.stack([torch.arange(len(y)), y], 1)

    def listed(items):
        return data.default_collate(items)[0], [x[None, :3] for x, _ in items]

    def learners():
        dls = lambda collate, items=POINTS: dls_from_dsets(items, bs=2, collate_fn=collate, shuffle=False)  # noqa: E731
        by_index = lambda pred, y: rmse(pred[y[:, 0]], y[:, 1])  # noqa: E731
        by_boxes = lambda pred, boxes: sum((p - b).pow(2).sum() for p, b in zip(pred, boxes, strict=True))  # noqa: E731
        return {
            "numbered": learner(dls(numbered), loss_func=by_index),
            "stream": learner(dls(numbered, Stream(POINTS)), loss_func=by_index),
            "listed": learner(dls(listed), loss_func=by_boxes, lr=0.01),
        }

    each_is_exact(learners)


@pytest.mark.parametrize("size", [2, 3])
def test_outputs_that_are_as_long_as_a_part_by_chance(size):
    def run(*kinds):
        prototypes = nn.Parameter(torch.eye(size, 3, dtype=torch.float64))
        forms = {
            lambda z, m, x: (z, prototypes): lambda out, y: (out[0] @ out[1].T).logsumexp(1).mean(),
            lambda z, m, x: [z, -z, [[4, 4], [2, 2]]]: lambda out, y: rmse(out[0] * out[1] * len(out[2]), y),
        }
        made = [learner(point_dls(12, 0, bs=2 * size), Returns(form), loss_func=f) for form, f in forms.items()]
        return [fit(learn, *kinds) for learn in made]

    assert_close([run(partial(MicroBatchCallback, size)), *on_ranks(lambda: run(ddp), 2)], [run()] * 3, 1e-6)


def test_validation_in_micro_batches_gives_the_outputs_of_a_model_without_gradients():
    def run(*cbs):
        model = Returns(lambda z, m, x: z + torch.is_grad_enabled() * x[:, :3])
        return learner(model=model, loss_func=dice, cbs=list(cbs)).validate()

    assert_close(run(MicroBatchCallback(3)), run(), 1e-9)


def test_outputs_that_stay_of_different_lengths_stop():
    def run():
        learn = learner(uneven(), Returns(lambda z, m, x: z.repeat(1, 1 + rank())), loss_func=rmse)
        with pytest.raises(ValueError, match=r"(?s)\[\(4, 3\), \(3, 6\)\].*LossWeightCallback\(\)"):
            fit(learn, ddp)
        return True

    assert on_ranks(run, 2) == [True, True]


def keep_hardest(cb):
    keep = functional.cross_entropy(cb.pred, cb.y, reduction="none").topk(len(cb.y) // 2).indices
    cb.learn.pred, cb.learn.yb = cb.pred[keep], (cb.y[keep],)


class Distil(Callback):
    """Keeps the teacher's output from `before_batch`."""

    def before_batch(self):
        self.taught = self.x[:, :3].softmax(1)

    def after_loss(self):
        self.learn.loss_grad += functional.kl_div(self.pred.log_softmax(1), self.taught, reduction="sum").sqrt()


class TwoViews(Callback):
    """Doubles the batch, and brings its own loss, as the callbacks for SimCLR do."""

    def before_fit(self):
        self.learn.loss_func = self.lf

    def before_batch(self):
        self.learn.xb, self.learn.yb = (torch.cat([self.x, self.x.flip(1)]),), (torch.arange(2 * len(self.x)),)

    def lf(self, pred, y):
        return functional.cross_entropy(pred @ pred.T, y.roll(len(y) // 2))


def gradient_penalty(cb):
    (gradient,) = torch.autograd.grad(cb.loss_grad, cb.x, create_graph=True)
    cb.learn.loss_grad = cb.loss_grad + 9 * gradient.norm()


def test_callbacks_see_the_global_batch():
    def learners():
        callbacks = {
            "mining": [on("after_pred", keep_hardest), GradientAccumulation(5)],
            "distillation": [Distil()],
            "two views": [TwoViews()],
            "penalty": [on("before_batch", lambda cb: cb.x.requires_grad_()), on("after_loss", gradient_penalty)],
            "centred": [on("before_batch", lambda cb: cb.x.sub_(cb.x.mean(0))), on("before_step", lambda cb: None)],
        }
        made = {name: learner(uneven(), loss_func=dice, cbs=cbs) for name, cbs in callbacks.items()}
        made["mining"].metrics, made["mining"].recorder.train_metrics = [accuracy, F1Score(average="macro")], True
        return made

    each_is_exact(learners, nprocs=3)


def test_the_penalty_on_an_inputs_gradient_with_synchronised_batch_norm():
    def run():
        cbs = [on("before_batch", lambda cb: cb.x.requires_grad_()), on("after_loss", gradient_penalty)]
        cbs.append(on("after_backward", lambda cb: dice(cb.model(-cb.x.detach()), cb.y).backward()))
        learn = learner(uneven(), mlp(nn.BatchNorm1d(8)), loss_func=dice, cbs=cbs, lr=0.01)
        return fit(learn, ddp), dict(learn.model.state_dict())

    same_as_one_process(run, 3)


def test_without_such_a_callback_the_others_see_their_slice():
    def run():
        sizes = []
        note = lambda cb: sizes.append([len(t) for t in (cb.x, cb.y, cb.pred)])  # noqa: E731
        learn = learner(point_dls(7, 0, bs=7), loss_func=dice, cbs=[on("after_step", note), on("after_batch", note)])
        fit(learn, ddp)
        return sizes

    assert on_ranks(run, 2) == [[[4] * 3] * 2, [[3] * 3] * 2]


def test_a_callback_on_one_rank_only():
    def run():
        sizes = []
        logger = [on("after_loss", lambda cb: sizes.append(len(cb.x)))] * (rank() == 0)
        return fit(learner(uneven(), cbs=logger), ddp), sizes if rank() == 0 else [7, 7, 2]

    same_as_one_process(run, 2)


def test_a_loss_that_is_swapped_in_mid_pass_and_a_step_of_the_learners_own():
    class OwnStep(Learner):
        def _do_one_batch(self):
            self.pred = self.model(input=self.x)
            self("after_pred")
            self.loss_grad = self.loss = self.loss_func(self.pred, self.y).sqrt().float()
            self("after_loss")
            if self.training:
                self._do_grad_opt()

    def learners():
        swap = on("before_batch", lambda cb: setattr(cb.learn, "loss_func", dice) if cb.iter == 1 else None)
        own = OwnStep(uneven(), mlp(), nn.CrossEntropyLoss(), opt_func=SGD, lr=0.1)
        return {"swapped": learner(uneven(), loss_func=nn.CrossEntropyLoss(), cbs=swap), "own": own}

    each_is_exact(learners)


def test_with_accumulation_clipping_training_metrics_and_the_fast_step():
    def learners():
        made = {}
        for fast in ([], [FastStepCallback()]):
            cbs = [GradientAccumulation(14), GradientClip(0.01), *fast]
            options = {"opt_func": Adam, "lr": 0.01, "metrics": [accuracy, F1Score(average="macro")]}
            learn = made[len(fast)] = learner(point_dls(30, 8, bs=7, val_bs=8), loss_func=dice, cbs=cbs, **options)
            learn.recorder.train_metrics = True
        return made

    each_is_exact(learners)


def test_with_mixed_precision():
    def learners():
        model = Returns(lambda z, m, x: (z, z.mean())).float()
        return {"": learner(float_dls(), model, loss_func=lambda out, y: dice(out[0], y), cbs=CpuPrecision())}

    each_is_exact(learners, tolerance=3e-3)
    assert not torch.is_autocast_enabled("cpu")


def test_mixup_and_a_random_loss_draw_alike_on_all_ranks():
    """The answer is plain torch's, on the mixed batches and with the draws that the loss has seen."""

    class Noisy(nn.Module):
        y_int, reduction = True, "mean"

        def forward(self, pred, y):
            draws.append((torch.rand(len(y)) + random.random(), y))
            return functional.cross_entropy(pred, y, reduction="none") * draws[-1][0] / pred.std()

    def run():
        set_seed(0)
        model, batches = mlp().float(), []
        learn = learner(float_dls(24, bs=12), model, loss_func=Noisy(), cbs=MixUp())
        learn.dls.valid = []
        learn.add_cb(on("after_batch", lambda cb: batches.append((cb.x, cb.mix_up.lam))))
        fit(learn, ddp)
        plain = mlp().float()
        for (x, lam), *pair in zip(batches, draws[::2], draws[1::2], strict=True):
            pred = plain(x)
            terms = [functional.cross_entropy(pred, y, reduction="none") * noise / pred.std() for noise, y in pair]
            torch.lerp(*terms, lam).mean().backward()
            torch.optim.SGD(plain.parameters(), learn.lr).step()
            plain.zero_grad()
        assert len(batches[0][0]) == 12 and not torch.equal(draws[0][0], draws[2][0])
        return weights(learn), torch.cat([p.detach().flatten() for p in plain.parameters()])

    draws = []
    for trained, expected in on_ranks(run, 2):
        assert_close(trained, expected, 1e-6)


@pytest.mark.parametrize("make", [segmentation, language_model, classifier])
def test_fastais_models_with_hooks_or_extra_outputs_need_no_declaration(make, images):
    def run(*kinds):
        results = []
        for cbs in ([], [on("after_loss", lambda cb: None)]):
            learn = without_batch_effects(make(images, lambda dls: rebatch(dls, seed=0), cbs=cbs)[0])
            known = learn.loss_func
            learn.loss_func, learn.metrics = (lambda pred, y, known=known: known(pred, y).sqrt().clone()), []
            results.append(fit(learn, *kinds)[0][0])
        return results

    expected = run()
    assert_close(on_ranks(lambda: run(ddp), 2), [expected] * 2, 1e-4)
    if make is not language_model:
        assert_close(run(partial(MicroBatchCallback, 3)), expected, 1e-4)


# Micro-batches


def test_the_second_pass_of_a_micro_batch_repeats_the_first_and_changes_nothing():
    class Jitter(nn.Module):
        def forward(self, x):
            return x * (1 + random.random())

    def make():
        set_seed(0)
        return mlp(nn.BatchNorm1d(8), nn.Dropout(0.5), Jitter(), nn.utils.spectral_norm(nn.Linear(8, 8)))

    items, log = points(12), ShapeLogCallback()
    learn = learner(DataLoaders(data.DataLoader(items, 12), data.DataLoader([])), make(), loss_func=dice)
    learn.add_cb(on("before_batch", lambda cb: set_seed(1)))
    learn.fit(1, cbs=[MicroBatchCallback(4), log])
    plain, (x, y) = make(), data.default_collate(items)
    set_seed(1)
    dice(torch.cat([plain(part) for part in x.split(4)]), y).backward()
    torch.optim.SGD(plain.parameters(), learn.lr).step()
    assert_close(dict(learn.model.state_dict()), dict(plain.state_dict()), 1e-12)
    assert log.to_df()[["batches", "bs"]].values.tolist() == [[3, 4]]


def test_only_one_micro_batchs_activations_are_alive():
    model, activations, alive = mlp(), [], []

    def note(module, args, output):
        alive.append(sum(ref() is not None for ref in activations))
        activations.append(weakref.ref(output.untyped_storage()))

    model[1].register_forward_hook(note)
    fit(learner(point_dls(24, 0), model, loss_func=dice), partial(MicroBatchCallback, 3))
    assert alive == [0] * 14  # two batches of four forward passes, and three of them again


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_when_only_one_rank_runs_out_of_memory(where):
    def run():
        holds, micro = Holds(2, 3, where) if rank() == world() - 1 else Holds(), MicroBatchCallback()
        learn = learner(point_dls(36, 16), mlp(holds), loss_func=dice, cbs=[GradientAccumulation(24), Distil(), micro])
        return fit(learn, ddp)

    expected = fit(learner(point_dls(36, 16), mlp(), loss_func=dice, cbs=[GradientAccumulation(24), Distil()]))
    assert_close([run(), *on_ranks(run, 2)], [expected] * 3, 1e-6)


# What is said, and what stops


def test_rank_0_says_once_why_it_gathers_and_how_much(capfd):
    def run():
        learn = learner(point_dls(2000, 8, bs=1000), loss_func=dice, cbs=ddp())
        learn.fit(2), learn.fit(1)

    on_ranks(run, 2)
    (line,) = (line for line in capfd.readouterr().out.splitlines() if "gathers" in line)
    assert "0.032 MB a step" in line and "the loss dice" in line and "LossWeightCallback()" in line


@pytest.mark.parametrize("micro", [[], [MicroBatchCallback]])
def test_running_out_of_memory_in_the_gather_says_the_same(micro, monkeypatch):
    def full(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def run():
        with pytest.raises(torch.OutOfMemoryError, match=r"(?s)out of memory.*MB a step.*dice.*LossWeightCallback\(\)"):
            fit(learner(loss_func=dice), ddp, *micro)
        return True

    monkeypatch.setattr(gather, "all_gather", full)
    assert on_ranks(run, 2) == [True, True]


def test_diagnose_shows_the_share_of_gathering():
    def run():
        reports = [
            learner(point_dls(96), loss_func=loss, cbs=ddp()).diagnose(time_limit=3) for loss in (dice, nn.NLLLoss())
        ]
        return [("gathering" in repr(report), report.phases[0]["gather"] > 0) for report in reports]

    assert on_ranks(run, 2) == [[(True, True), (False, False)]] * 2


@pytest.mark.parametrize("term", [lambda kept, y: kept.pow(2).mean(), lambda kept, y: (kept[:, 0] * y).mean()])
def test_a_loss_that_reads_activations_stops_before_any_update(term):
    def run(*kinds):
        model = mlp()
        with hook_output(model[0], detach=False) as hook:
            learn = learner(model=model, loss_func=lambda pred, y: dice(pred, y) + term(hook.stored, y))
            in_callback = learner(model=model, cbs=SetLoss(lambda learn: term(hook.stored, learn.y), add=True))
            for each in (learn, in_callback):
                with pytest.raises((ValueError, RuntimeError), match=r"add LossWeightCallback\(\)"):
                    fit(each, *kinds)
            if world() == 1:
                with pytest.raises((ValueError, RuntimeError), match=r"add LossWeightCallback\(\)"):
                    learn.validate(cbs=MicroBatchCallback(4))
        return weights(learn)

    assert_close(in_every_way(run), [weights(learner())] * 5, 0)


def test_what_else_ranks_cannot_gather_stops():
    def summed_over_ranks(t):
        dist.all_reduce(t := t.detach().clone())
        return t

    def double(cb):
        cb.learn.xb, cb.learn.yb = (cb.x.repeat(2, 1),), (cb.y.repeat(2),)

    def number(cb):
        cb.learn.yb = (torch.arange(len(cb.x)) % 3,)

    def run():
        own = random.Random(rank())
        scripts = {
            "generator of its own": {"loss_func": lambda pred, y: dice(pred, y) * own.random()},
            "replaces its targets or its rows": {"loss_func": dice, "cbs": on("before_batch", double)},
            "empty after_pred": {"loss_func": dice, "cbs": on("before_batch", number)},
            "calls all_reduce": {"loss_func": lambda pred, y: pred.sum() / summed_over_ranks(y.sum() / 2)},
            "all_reduce was called": {"cbs": on("after_loss", lambda cb: summed_over_ranks(cb.loss))},
        }
        for message, options in scripts.items():
            with pytest.raises((ValueError, RuntimeError), match=f"(?s){message}.*LossWeightCallback"):
                fit(learner(uneven(), **options), ddp)
        return True

    assert on_ranks(run, 2) == [True, True]
