"""A rerun calls `before_epoch` ahead of restoring, and checkpoints run the model. Neither may change the result."""

import warnings

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.mixup import MixUp
from fastai.optimizer import RMSProp
from fastai.torch_core import set_seed
from torch import nn

from fastbatch import ResumeCallback, dls_from_dsets
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.support import learner, points, weights

calls = 0


class Scaled:
    def __init__(self):
        self.items, self.scale = points(40), 1.0

    def __len__(self):
        return 40

    def __getitem__(self, i):
        return self.items[i][0] * self.scale, self.items[i][1]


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


class CountsOnTheOptimizer(Callback):
    def after_step(self):
        self.opt.steps = getattr(self.opt, "steps", 0) + 1
        self.opt.set_hyper("lr", 0.1 / self.opt.steps)


@pytest.mark.parametrize(
    "kind",
    [FollowsItsHistory, FollowsTheRecorder, ActsOnABadStart, StopsOnABadStart, EndsDropout, CountsOnTheOptimizer],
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


def test_a_function_that_the_dataset_was_given_after_an_epoch_is_missed():
    class Mapped(Scaled):
        def __getitem__(self, i):
            return vars(self).get("tfm", torch.clone)(self.items[i][0]), self.items[i][1]

    def replace(cb):
        cb.dls.train.dataset.tfm = lambda x: -x

    with pytest.raises(PowerCut):
        run("run", Callback(after_epoch=replace), Cut(13), data=Mapped)
    with pytest.warns(UserWarning, match=r"changed in its training data \(item 0"):
        run("run", Callback(after_epoch=replace), data=Mapped)


def test_items_that_before_epoch_makes_from_the_weights_are_named():
    def relabel(cb):
        items = cb.dls.train.dataset
        items[:] = [(x * (1 + cb.model[0].bias[0].item()), y) for x, y in items]

    with pytest.raises(PowerCut):
        run("run", Callback(before_epoch=relabel), Cut(13), data=lambda: points(80))
    with pytest.warns(UserWarning, match=r"could not restore dataset\[:\]\[0\]"):
        run("run", Callback(before_epoch=relabel), data=lambda: points(80))


def test_checkpoints_leave_the_variables_of_the_script_alone_and_name_them():
    def job(folder):
        global calls
        calls, noise, sizes = 0, np.random.default_rng(0), []

        class Net(nn.Linear):
            count = 0

            def forward(self, x):
                global calls
                calls, Net.count = calls + 1, Net.count + 1
                return super().forward(x * noise.random()) * (calls + Net.count) / 20

        set_seed(0)
        model = Net(6, 3)
        model.register_forward_hook(lambda module, args, out: sizes.append(len(out)))
        return run(folder, model=model).tolist(), sizes

    with pytest.warns(UserWarning, match="cannot save the variable `count` of Net.*`calls`.*`noise`"):
        assert job("run") == job(None)


def test_a_cache_outside_the_model_is_not_named():
    ones = {}

    class Net(nn.Linear):
        def forward(self, x):
            return super().forward(x * ones.setdefault(len(x), torch.ones_like(x)))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ResumeCallback")
        run("run", model=Net(6, 3))
    assert set(ones) == {8, 10}


@pytest.mark.parametrize(("first", "second"), [(0, 0.5), (np.float32(0.25), np.float32(0.5))])
def test_another_strength_of_an_augmentation_is_refused_and_another_deadline_is_not(first, second):
    class Noise(Callback):
        def __init__(self, std, deadline):
            self.std, self.deadline = std, deadline

        def before_batch(self):
            self.learn.xb = (self.x + self.std * torch.randn_like(self.x),)

    assert torch.equal(run("run", Noise(first, 1.8e9)), run("run", Noise(first, 1.9e9)))
    with pytest.raises(ValueError, match=r"Noise.std \(was .*, is 0.5\)"):
        run("run", Noise(second, 1.8e9))
