"""A rerun calls `before_epoch` for the epochs that are done. That must not change the result."""

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.mixup import MixUp
from fastai.losses import CrossEntropyLossFlat, FocalLossFlat
from fastai.optimizer import RMSProp
from fastai.torch_core import set_seed
from torch import nn

from fastbatch import ResumeCallback, dls_from_dsets
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.support import learner, points, weights


class Scaled:
    def __init__(self):
        self.items, self.scale = points(40), 1.0

    def __len__(self):
        return 40

    def __getitem__(self, i):
        return self.items[i][0] * self.scale, self.items[i][1]

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


def run(folder, *cbs, model=None, data=Scaled):
    set_seed(0)
    model = model or nn.Sequential(nn.Linear(6, 3), nn.Dropout(0.2))
    dls = dls_from_dsets(data(), points(8), bs=10, num_workers=0)
    learn = learner(dls, model.double(), cbs=[*[ResumeCallback(folder or "", 3)] * bool(folder), *cbs])
    learn.fit(3)
    return weights(learn)


class FollowsItsHistory(Callback):
    def before_fit(self):
        self.history = []

    def after_validate(self):
        self.history.append(float(self.loss))

    def before_train(self):
        self.dls.train.dataset.scale = self.history[-1] if self.epoch == 2 else 1.0


class FollowsTheRecorder(Callback):
    def before_epoch(self):
        if self.epoch:
            self.opt.set_hyper("lr", 0.01 * self.recorder.values[-1][1])


class ActsOnABadStart(Callback):
    """Never acts in an unbroken run."""

    best = 100.0

    def after_validate(self):
        self.best = float(self.loss)

    def before_epoch(self):
        if self.epoch and self.best > 10:
            self.dls.train.dataset.scale = 0.5


class EndsDropout(Callback):
    def after_step(self):
        self.model[1].eval()


class StopsOnABadStart(ActsOnABadStart):
    def before_epoch(self):
        if self.epoch and self.best > 10:
            raise CancelFitException


class TakesSteps(FollowsItsHistory):
    """`before_epoch` reads one attribute, and uses up another."""

    def before_fit(self):
        self.history, self.slopes = [], [0.5, 0.25, 0.125]

    def before_epoch(self):
        slope = self.slopes.pop()
        self.model[1].register_forward_hook(lambda module, args, out: out * (1 + slope))
        self.opt.set_hyper("lr", 0.01 * self.history[-1] if self.epoch else 0.1)


class CountsOnTheOptimizer(Callback):
    def after_step(self):
        self.opt.steps = getattr(self.opt, "steps", 0) + 1
        self.opt.set_hyper("lr", 0.1 / self.opt.steps)


@pytest.mark.parametrize(
    "kind",
    [
        FollowsItsHistory,
        FollowsTheRecorder,
        ActsOnABadStart,
        StopsOnABadStart,
        EndsDropout,
        CountsOnTheOptimizer,
        TakesSteps,
    ],
)
def test_a_callback_that_acts_on_what_the_run_has_done_so_far(kind):
    with pytest.raises(PowerCut):
        run("run", kind(), Cut(13))
    expected = run(None, kind())
    assert torch.equal(run("run", kind()), expected)
    assert torch.equal(run("run", kind()), expected)


def test_a_real_fault_in_before_epoch_is_raised():
    with pytest.raises(PowerCut):
        run("run", Cut(13))
    with pytest.raises(ZeroDivisionError):
        run("run", Callback(before_epoch=lambda cb: 1 / 0))


def test_a_fit_that_is_cancelled_before_it_is_restored_keeps_its_checkpoint():
    def cancel(cb):
        raise CancelFitException

    with pytest.raises(PowerCut):
        run("run", Cut(13))
    with pytest.raises(ValueError, match="cancelled epoch 2 or the fit"):
        run("run", Callback(before_epoch=cancel))
    assert torch.equal(run("run"), run(None))


def test_mixup_that_was_switched_off_stays_off():
    def job(folder, *cbs):
        set_seed(0)
        dls = dls_from_dsets([(x.float(), y) for x, y in points(40)], bs=10, num_workers=0)
        off = Callback(after_epoch=lambda cb: setattr(cb.learn.mix_up, "run", False))
        learn = learner(dls, nn.Linear(6, 3), cbs=[ResumeCallback(folder, 3), MixUp(), off, *cbs])
        learn.fit(3)
        return weights(learn)

    with pytest.raises(PowerCut):
        job("run", Cut(11))
    assert torch.equal(job("run"), job("unbroken"))


def test_an_optimizer_that_was_replaced_after_an_epoch_is_refused():
    def replace(cb):
        cb.learn.opt = RMSProp(cb.model.parameters(), 0.01)

    with pytest.raises(PowerCut):
        run("run", Callback(after_epoch=replace), Cut(13))
    with pytest.raises(ValueError, match="the optimizer, which that run had replaced"):
        run("run", Callback(after_epoch=replace))


class Replaces(Callback):
    """Replaces the loss or the dropout once, in `event` of the second epoch."""

    def __init__(self, part, event):
        self.part = part
        setattr(self, event, self.replace)

    def before_fit(self):
        pass

    def replace(self):
        if self.epoch == 1 and self.part == "loss_func":
            self.learn.loss_func = FocalLossFlat()
        elif self.epoch == 1:
            self.model[1] = nn.Tanh()


@pytest.mark.parametrize("part", ["loss_func", "model.1"])
@pytest.mark.parametrize("event", ["before_train", "after_epoch"])
def test_a_loss_or_layer_that_a_rerun_would_not_replace_is_refused(part, event):
    with pytest.raises(PowerCut):
        run("cut", Replaces(part, event), Cut(13))
    named = f"{part}, which that run had replaced by (Focal|Tanh)"
    for _ in range(2):  # the checkpoint stays
        with pytest.raises(ValueError, match=f"{named}.*before_epoch"):
            run("cut", Replaces(part, event))
    run("finished", Replaces(part, event))
    with pytest.warns(match=named) if part == "loss_func" else pytest.raises(ValueError, match=named):
        run("finished", Replaces(part, event))


@pytest.mark.parametrize("part", ["loss_func", "model.1"])
def test_a_loss_or_layer_that_before_epoch_replaces_is_there_again(part):
    def results(folder, *cbs):
        run(folder, cb := Replaces(part, "before_epoch"), *cbs)
        return weights(cb.learn).tolist(), cb.learn.validate()

    with pytest.raises(PowerCut):
        results("run", Cut(13))
    assert results("run") == results("run") == results(None)


@pytest.mark.parametrize("event", ["before_train", "before_batch"])
def test_a_loss_for_training_only_resumes_ahead_of_validation(event):
    def choose(cb):
        cb.learn.loss_func = FocalLossFlat() if cb.training else CrossEntropyLossFlat()

    def job(folder, *cbs):
        return run(folder, Callback(**{event: choose}, before_validate=choose), *cbs)

    with pytest.raises(PowerCut):
        job("run", Cut(15))  # the last validation batch, after the checkpoint of step 12
    assert torch.equal(job("run"), job(None))


def test_a_loss_that_was_replaced_in_one_step_is_refused_after_the_next():
    def replace(cb):
        if cb.train_iter == 2:
            cb.learn.loss_func = FocalLossFlat()

    with pytest.raises(PowerCut):
        run("run", Callback(before_batch=replace), Cut(8))
    for _ in range(2):
        with pytest.raises(ValueError, match="loss_func, which that run had replaced"):
            run("run", Callback(before_batch=replace))


def test_a_function_that_the_dataset_was_given_after_an_epoch_stops_the_rerun():
    class Mapped(Scaled):
        def __getitem__(self, i):
            return vars(self).get("tfm", torch.clone)(self.items[i][0]), self.items[i][1]

    def replace(cb):
        cb.dls.train.dataset.tfm = lambda x: -x

    with pytest.raises(PowerCut):
        run("run", Callback(after_epoch=replace), Cut(13), data=Mapped)
    with pytest.raises(ValueError, match=r"training items \(item 0.*`state_dict`"):
        run("run", Callback(after_epoch=replace), data=Mapped)


def test_items_that_before_epoch_makes_from_the_weights_stop_the_rerun():
    def relabel(cb):
        items = cb.dls.train.dataset
        items[:] = [(x * (1 + cb.model[0].bias[0].item()), y) for x, y in items]

    with pytest.raises(PowerCut):
        run("run", Callback(before_epoch=relabel), Cut(13), data=lambda: points(80))
    with pytest.raises(ValueError, match=r"training items \(item 0.*`state_dict`"):
        run("run", Callback(before_epoch=relabel), data=lambda: points(80))


@pytest.mark.parametrize(("first", "second"), [(0, 0.5), (np.float32(0.25), np.float32(0.5))])
def test_another_strength_of_an_augmentation_is_refused(first, second):
    class Noise(Callback):
        def __init__(self, std):
            self.std = std

        def before_batch(self):
            self.learn.xb = (self.x + self.std * torch.randn_like(self.x),)

    assert torch.equal(run("run", Noise(first)), run("run", Noise(first)))
    with pytest.raises(ValueError, match=r"Noise.std \(was .*, is 0.5\)"):
        run("run", Noise(second))
