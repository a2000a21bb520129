"""A fit with `FastStepCallback` against the same fit without it."""

import logging
import random
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import MethodType

import pytest
import torch
from fastai import losses
from fastai.callback.core import Callback, CancelBackwardException, CancelBatchException, CancelStepException
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import CastToTensor, Learner, Recorder, load_learner
from fastai.metrics import accuracy
from fastai.optimizer import Adam, RAdam, ranger
from fastai.torch_core import TensorBase, TensorImage, set_seed
from torch import nn

from fastbatch import DDPCallback, FastStepCallback, MicroBatchCallback, ResumeCallback, dls_from_dsets
from fastbatch.step.fast.events import STEP_EVENTS
from fastbatch.step.fast.loss import loss_and_copy
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.processes import on_ranks
from tests.helpers.support import (
    assert_close,
    first_and_rest,
    float_dls,
    learner,
    mlp,
    number_sets,
    points,
    stock_dls,
    weights,
)


def make(*cbs, dls=None, model=None, **kwargs):
    set_seed(0)
    model = mlp(nn.LayerNorm(8)).float() if model is None else model
    kwargs = {"opt_func": Adam, "lr": 0.01, "metrics": accuracy, **kwargs}
    return learner(
        float_dls(num_workers=0) if dls is None else dls, model, cbs=list(cbs), splitter=first_and_rest, **kwargs
    )


def results(learn):
    recorder, state = learn.recorder, learn.opt.state_dict()["state"]
    return weights(learn), recorder.losses, recorder.lrs, [list(row) for row in recorder.values], state


def assert_same_without_it(script, tolerance=2e-6):
    assert_close(script(FastStepCallback()), script(), tolerance)


class CpuAutocast(MixedPrecision):
    """fastai's mixed precision with the CPU's autocast and scaler. The first steps overflow, and are skipped."""

    def before_fit(self):
        self.autocast, self.scales = torch.autocast("cpu", torch.float16), []
        self.learn.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21)


def with_training_metrics(learn):
    learn.recorder.train_metrics = True
    learn.fit_flat_cos(2)


SCRIPTS = {
    "one cycle": (list, lambda learn: learn.fit_one_cycle(2, slice(1e-3, 1e-2), wd=0.1)),
    "fine_tune": (list, lambda learn: learn.fine_tune(2)),
    "sgdr": (list, lambda learn: learn.fit_sgdr(2, 1)),
    "lr_find": (list, lambda learn: (learn.fit(1), learn.lr_find(num_it=20, show_plot=False), learn.fit(1))),
    "training metrics": (list, with_training_metrics),
    "accumulation": (lambda: [GradientAccumulation(30), GradientClip(0.1)], lambda learn: learn.fit(3)),
    "MixUp": (lambda: [MixUp()], lambda learn: learn.fit(2)),
    "mixed precision": (lambda: [CpuAutocast()], lambda learn: learn.fit(3)),
    "micro-batches": (lambda: [MicroBatchCallback(5)], lambda learn: learn.fit_one_cycle(2)),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_fit_gives_what_it_gives_without_the_callback(name, caplog):
    def script(*fast):
        others, train = SCRIPTS[name]
        train(learn := make(*others(), *fast))
        return results(learn), learn.get_preds(with_loss=True)

    caplog.set_level(logging.INFO, "fastbatch")
    assert_same_without_it(script, 2e-3 if name == "mixed precision" else 2e-6)  # float16 rounds coarsely
    assert set(caplog.messages) == {"FastStepCallback: the optimizer runs as multi-tensor operations"}


def test_in_fit_cbs_on_stock_loaders_and_with_another_optimizer(caplog):
    def script(*fast):
        learn = make(dls=stock_dls(), model=mlp(), opt_func=ranger)
        learn.fit(2, cbs=list(fast))
        return results(learn)

    caplog.set_level(logging.INFO, "fastbatch")
    assert_same_without_it(script, 0)
    assert len(caplog.messages) == 1 and "runs as it is, since the step of this Lookahead" in caplog.messages[0]


@pytest.mark.parametrize("micro", [False, True])
def test_ranks_give_what_one_process_gives_without_it(micro):
    def script(*cbs):
        learn = make(*cbs, opt_func=RAdam)
        learn.fine_tune(2)
        return results(learn)

    ours = [partial(DDPCallback, split_batches=True), FastStepCallback, *[partial(MicroBatchCallback, 4)] * micro]
    assert_close(on_ranks(lambda: script(*(kind() for kind in ours)), 2), [script()] * 2, 2e-6)


@pytest.mark.parametrize(("before", "after"), [(True, True), (True, False), (False, True)])
def test_saved_files_and_checkpoints_go_with_or_without_it(before, after):
    def new(fast, *cbs):
        return make(*cbs, *[FastStepCallback()] * fast)

    (expected := make()).fit_one_cycle(3)
    with pytest.raises(PowerCut):
        new(before, ResumeCallback("run", every=2), Cut(11)).fit_one_cycle(3)
    (resumed := new(after, ResumeCallback("run", every=2))).fit_one_cycle(3)
    assert_close(results(resumed), results(expected), 2e-6)

    (saver := new(before)).fit_one_cycle(3)
    saver.save("model")
    loader = new(after).load("model")
    for learn in (loader, expected):
        learn.dls = float_dls(num_workers=0)
        learn.fit(1)
    assert_close(results(loader), results(expected), 2e-6)


# Events


class Noting(Callback):
    def __init__(self, log, tag):
        self.log, self.tag = log, tag

    def note(self, event):
        self.log.append((self.tag, event, self.learn and (self.training, self.iter)))

    def after_pred(self):
        self.note("after_pred")

    def after_batch(self):
        self.note("after_batch")


class AnyEvent(Noting):
    def __call__(self, event):
        if event in STEP_EVENTS or "cancel" in event:
            self.note(event)


class Delegating(Callback):
    _default = "inner"

    def __init__(self, inner):
        self.inner = inner


@pytest.mark.parametrize("seed", range(3))
def test_events_reach_the_same_handlers_in_the_same_order_whatever_changes(seed):
    def script(*fast):
        class Late(Noting):
            pass

        def meddle(cb):
            learn, event, what = cb.learn, choice.choice(sorted(STEP_EVENTS)), choice.randrange(16)
            other = choice.choice([each for each in learn.cbs if isinstance(each, Noting)])
            if what == 0:
                learn.add_cb(choice.choice([Noting, Late])(log, len(log)))
            elif what == 1 and other.tag:
                learn.remove_cb(other)
            elif what == 2:
                other.order = choice.randrange(-5, 70)
            elif what < 6:
                setattr(other, ["run", "run_train", "run_valid"][what - 3], choice.random() < 0.5)
            elif what == 6:
                vars(other)[event] = partial(other.note, f"own {event}")
            elif what == 7:
                setattr(Late, event, lambda self: self.note(f"class {event}"))
            elif what == 8 and choice.random() < 0.2:
                setattr(choice.choice([learn, learn.model]), event, lambda: log.append(f"inherited {event}"))
            elif what == 9:
                learn.recorder.run_train = not (learn.train_iter > 1 and choice.random() < 0.3)

        def cancel(kind, cb):
            if choice.random() < 0.1:
                raise kind

        log, choice = [], random.Random(seed)
        inner = type("Inner", (), {"after_step": lambda self: log.append("delegated")})()
        cancels = {"after_loss": CancelBatchException, "before_backward": CancelBackwardException}
        cancels["before_step"] = CancelStepException
        meddler = Callback(before_batch=meddle, after_pred=meddle, after_backward=meddle, after_batch=meddle)
        canceller = Callback(**{event: partial(cancel, kind) for event, kind in cancels.items()})
        learn = make(Noting(log, 0), Late(log, 0), AnyEvent(log, 0), Delegating(inner), meddler, canceller, *fast)
        learn.fit_one_cycle(5)
        return log, results(learn)

    (log, result), (expected_log, expected) = script(FastStepCallback()), script(Callback())
    assert log == expected_log and len(log) > 300
    assert_close(result, expected, 2e-6)


def test_a_patched_handler_of_fastais_runs(monkeypatch):
    stock, calls = Recorder.after_batch, []
    learn = make(FastStepCallback())
    monkeypatch.setattr(Recorder, "after_batch", lambda self: calls.append(stock(self)))
    learn.fit(1)
    assert len(calls) == len(learn.dls.train) + len(learn.dls.valid)


METHODS = ["one_batch", "_split", "_set_device", "_with_events", "_do_one_batch", "_do_grad_opt", "_backward", "_step"]


@pytest.mark.parametrize("how", ["subclass", "instance", "in mid-pass"])
def test_the_learners_own_methods_run(how):
    def script(*fast):
        def counting(name):
            return lambda self, *args: (calls.append(name), getattr(Learner, name)(self, *args))[1]

        def assign(cb=None):
            if cb is None or (cb.epoch, cb.iter, cb.training) == (0, 1, True):
                vars(learn).update({name: MethodType(method, learn) for name, method in methods.items()})

        calls, methods = [], {name: counting(name) for name in [*METHODS, "_call_one"]}
        kind = type("Own", (Learner,), methods if how == "subclass" else {})
        learn = kind(float_dls(num_workers=0), mlp().float(), losses.CrossEntropyLossFlat(), cbs=list(fast))
        if how == "instance":
            assign()
        learn.fit(2, cbs=Callback(after_batch=assign) if how == "in mid-pass" else None)
        return calls

    assert script(FastStepCallback()) == script()


# Types


@pytest.mark.parametrize("casts", [True, False])
def test_the_users_code_sees_the_same_types(casts):
    def script(*fast):
        def note(cb):
            held = [*cb.xb, *cb.yb, cb.pred, cb.loss, cb.loss_grad, cb.smooth_loss, cb.recorder.losses[-1]]
            seen.append([(type(t), t.dtype, t.shape, t.requires_grad, vars(t)) for t in held])

        seen, items = [], [(TensorImage(x.float()), y) for x, y in points(24)]
        learn = make(noting := Callback(after_batch=note), *fast, dls=dls_from_dsets(items, items, bs=12))
        noting.order = 70
        if not casts:
            learn.remove_cb(CastToTensor)
        learn.fit(1)
        return seen

    assert script(FastStepCallback()) == script()


CLASSES, VALUES = torch.arange(12).view(4, 3) % 3, torch.linspace(0, 1, 36).view(4, 3, 3)
LOSSES = [
    (losses.CrossEntropyLossFlat(), CLASSES.to(torch.int8)),
    (losses.CrossEntropyLossFlat(axis=1, weight=torch.tensor([1.0, 2, 3]), reduction="none"), CLASSES),
    (losses.LabelSmoothingCrossEntropyFlat(), CLASSES),
    (losses.FocalLossFlat(), CLASSES),
    (losses.BCEWithLogitsLossFlat(pos_weight=torch.ones(3)), VALUES > 0.5),
    (losses.MSELossFlat(), VALUES.double()),
    (losses.L1LossFlat(), VALUES),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("loss_func", "y"), LOSSES)
def test_a_flattened_loss_and_its_gradient_are_fastais_to_the_bit(loss_func, y, dtype):
    pred = torch.randn(4, 3, 3, dtype=dtype, generator=torch.Generator().manual_seed(0), requires_grad=True)
    ours, expected = loss_and_copy(loss_func, pred, (y,)), loss_func(pred, y)
    assert [type(t) for t in ours] == [type(expected)] * 2
    assert_close(ours, [expected] * 2, 0)
    assert_close(*(torch.autograd.grad(loss.sum(), pred) for loss in (ours[0], expected)), 0)


def test_a_hook_or_a_module_of_the_users_inside_a_flattened_loss_gets_fastais_types():
    class Own(nn.CrossEntropyLoss):
        def forward(self, pred, y):
            seen.append(type(pred))
            return super().forward(pred, y)

    seen, hooked = [], losses.CrossEntropyLossFlat()
    hooked.func.register_forward_pre_hook(lambda module, args: seen.append(type(args[0])))
    for loss_func in (hooked, losses.BaseLoss(Own)):
        loss_and_copy(loss_func, VALUES, (CLASSES,))
    assert seen == [TensorBase] * 2


# What is left behind


@pytest.mark.parametrize("error", [PowerCut("planted"), KeyboardInterrupt()])
@pytest.mark.parametrize("where", ["loss", "metric", "step"])
def test_nothing_is_left_to_undo_after_an_error(error, where):
    def script(*fast):
        def fail(*args, **kwargs):
            raise error

        learn = make()
        learn.recorder.train_metrics = True
        cbs = [*fast, Callback(before_step=fail)] if where == "step" else list(fast)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(type(error)):
            if where != "step":
                patch.setattr(
                    *((learn.metrics[0], "func") if where == "metric" else (nn.functional, "cross_entropy")), fail
                )
            patch.setattr(type(learn.metrics[0]), "name", "metric")
            learn.fit(1, cbs=cbs)
        left = [sorted(vars(each)) for each in (learn, learn.opt, learn.loss_func, *learn.cbs)]
        learn.fit(1)
        return left, results(learn)

    assert_same_without_it(script)


def test_exports_and_copies():
    def in_mid_pass(cb):
        if cb.training and cb.iter == 2:
            cb.learn.export("early.pkl")

    random.seed(0)
    learn = make(FastStepCallback(), dls=number_sets().dataloaders(bs=8, num_workers=0), model=mlp())
    copy = deepcopy(learn)
    learn.fit(1, cbs=Callback(after_batch=in_mid_pass))
    copy.fit(1)
    assert_close(weights(copy), weights(learn), 0)
    learn.export()
    assert b"fastbatch" not in Path("export.pkl").read_bytes() + Path("early.pkl").read_bytes()
    assert_close(weights(load_learner("export.pkl")), weights(learn), 0)


def test_it_takes_no_options_and_no_second_one():
    with pytest.raises(TypeError, match="fused"):
        FastStepCallback(fused=True)
    with pytest.raises(ValueError, match="already has a FastStepCallback"):
        make(FastStepCallback(), FastStepCallback())
