"""fastai's callbacks, and cancellations, on 2 and 3 real ranks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback import core
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback, TerminateOnNaNCallback
from fastai.callback.training import BnFreeze
from fastai.metrics import Dice, accuracy
from fastai.optimizer import Adam
from torch import nn

from fastbatch import DDPCallback, MicroBatchCallback
from tests.helpers.applications import mask_learner
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.support import assert_close, float_dls, learner, mlp, point_dls, weights


def shared(n=50, n_valid=21, **kwargs):
    """A learner at a global batch of 12, whose rank has a folder of its own, as on a node with no shared disk."""
    cbs = [DDPCallback(timeout=30), *kwargs.pop("cbs", [])]
    return learner(point_dls(n, n_valid, bs=12 // world()), path=f"node-{world()}-{rank()}", cbs=cbs, **kwargs)


def test_lr_find_takes_all_its_steps_and_restores_every_rank():
    def run():
        learn = shared(opt_func=Adam, lr=0.01)
        learn.fit(1)
        before = weights(learn)
        suggestion = learn.lr_find(end_lr=1, num_it=40, stop_div=False, show_plot=False).valley
        assert len(learn.recorder.lrs) == 40 and torch.equal(weights(learn), before)
        learn.fit(1)
        return suggestion, weights(learn)

    same_as_one_process(run, 2)


def test_trackers_decide_alike_without_a_shared_folder():
    def run():
        learn = shared(cbs=[SaveModelCallback(comp=np.greater), ReduceLROnPlateau(min_delta=1)])
        learn.fit(3)
        dice = mask_learner([Dice()])
        dice.fit(9, cbs=EarlyStoppingCallback("dice", min_delta=1))
        assert len(dice.recorder.values) == 2
        return weights(learn), learn.opt.hypers[0]["lr"], weights(dice)

    same_as_one_process(run, 2)


def test_save_then_load():
    def run():
        learn = shared(opt_func=Adam, lr=0.01)
        learn.fit(1), learn.save("one"), learn.fit(1), learn.load("one"), learn.fit(1)
        with pytest.raises(FileNotFoundError, match="absent"):
            learn.load("absent")
        return weights(learn)

    same_as_one_process(run, 2)


def test_a_nan_on_one_rank_stops_all_on_that_step():
    class Spoil(Callback):
        def before_batch(self):
            if self.train_iter == 2 and rank() == 1:
                self.learn.xb = (self.x * float("nan"),)

    def run():
        learn = shared(cbs=[Spoil(), TerminateOnNaNCallback()])
        learn.fit(2)
        return learn.train_iter, learn.iter

    assert on_ranks(run, 3) == [(3, 2)] * 3


class Cancel(Callback):
    """Raises once, on the last rank only."""

    def __init__(self, event, what, at):
        self.calls = 0

        def fire():
            self.calls += 1
            if self.calls == at and rank() == world() - 1:
                raise getattr(core, f"Cancel{what}Exception")

        setattr(self, event, fire)


CANCELLATIONS = [
    *[(event, "Batch", 2) for event in ("before_batch", "after_pred", "after_loss", "before_step")],
    ("before_backward", "Backward", 2),
    ("before_step", "Step", 2),
    *[(event, "Train", 2) for event in ("before_train", "before_batch", "after_backward", "after_batch")],
    ("before_validate", "Valid", 1),
    *[(event, "Epoch", 1) for event in ("after_train", "after_validate")],
    *[(event, "Epoch", 2) for event in ("before_epoch", "after_loss")],
    *[(event, "Fit", 2) for event in ("before_batch", "before_step", "after_batch")],
    ("after_batch", "Fit", 3),  # the last step of a pass
    ("after_epoch", "Fit", 1),
    ("after_epoch", "Fit", 2),  # the last epoch
    ("before_fit", "Fit", 1),
]


@pytest.mark.parametrize(("nprocs", "micro"), [(2, True), (3, False)])
def test_when_one_rank_cancels_all_do(nprocs, micro):
    def run():
        results = {}
        for event, what, at in CANCELLATIONS:
            learn = shared(26, 9, cbs=[MicroBatchCallback()] * micro)
            learn.fit(3 if event == "before_epoch" else 2, cbs=Cancel(event, what, at))
            results[event, what, at] = weights(learn), learn.train_iter
        return results

    same_as_one_process(run, nprocs)


def test_ranks_stay_equal_when_one_cancels_after_its_optimizer_step():
    def run():
        learn = shared()
        learn.fit(2, cbs=Cancel("after_step", "Epoch", 2))
        return weights(learn), learn.train_iter

    assert_close(*on_ranks(run, 2), 0)


def test_logs_are_written_and_printed_once(capfd):
    def run():
        logs = [
            CSVLogger(append=True),
            TensorBoardCallback("board", trace_model=False, log_preds=False),
            SaveModelCallback(),
        ]
        learner(cbs=[DDPCallback(), *logs], metrics=accuracy).fit(2)

    on_ranks(run, 2)
    out = capfd.readouterr().out
    assert pd.read_csv("history.csv")["epoch"].tolist() == [0, 1] and len(list(Path("board").iterdir())) == 1
    assert out.count("Better model found at epoch 0") == 1


def test_mixup_mixed_precision_bn_freeze_and_hooks():
    def run():
        model = mlp(nn.BatchNorm1d(8).requires_grad_(False)).float()
        cbs = [DDPCallback(), MixUp(), MixedPrecision("bf16"), BnFreeze(), ActivationStats()]
        learn = learner(float_dls(51, bs=4), model, cbs=cbs)
        learn.fit(4)
        assert not model[2].running_mean.any() and len(learn.activation_stats.stats) == 20
        assert learn.recorder.values[-1][1] < learn.recorder.values[0][1]
        return weights(learn), learn.recorder.values

    first, *others = on_ranks(run, 3)
    assert_close(others, [first] * len(others), 0)


def test_the_learner_is_usable_after_an_exception_in_fit():
    class Fail(Callback):
        def after_pred(self):
            if self.iter == 2:
                raise ZeroDivisionError("planted")

    def run():
        learn = shared()
        with pytest.raises(ZeroDivisionError):
            learn.fit(1, cbs=Fail())
        assert type(learn.model) is nn.Sequential
        learn.fit(1)
        return weights(learn), learn.get_preds()

    same_as_one_process(run, 2)
