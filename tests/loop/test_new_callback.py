"""A callback that is added to fastbatch/callback/ is as safe as a user's, with no declaration."""

from contextlib import suppress

import torch
from fastai.callback.core import CancelStepException
from fastai.callback.training import GradientAccumulation

from fastbatch import DDPCallback, ResumeCallback
from fastbatch.loop.callback import HookedCallback
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.processes import same_as_one_process
from tests.helpers.support import learner, point_dls, weights


class NewCallback(HookedCallback):
    """Clips accumulated gradients in an event, counts batches in a hook point, and skips every third step."""

    def __init__(self):
        self.calls = 0

    def after_backward(self):
        torch.nn.utils.clip_grad_norm_(self.learn.model.parameters(), 0.05)

    def before_step(self):
        if self.calls % 3 == 0:
            raise CancelStepException

    def wrap_one_batch(self, inner, i, b):
        self.calls += self.training
        inner(i, b)


NewCallback.__module__ = NewCallback.after_backward.__module__ = "fastbatch.callback.new"
NewCallback.before_step.__module__ = "fastbatch.callback.new"


def train(*cbs):
    learn = learner(point_dls(), cbs=[NewCallback(), *cbs])
    learn.fit(3)
    return weights(learn), learn.new.calls


def test_its_events_see_the_gradients_of_the_global_batch():
    same_as_one_process(lambda: train(DDPCallback(split_batches=True), GradientAccumulation(24)), 2)


def test_its_attributes_are_resumed(capsys):
    with suppress(PowerCut):
        train(ResumeCallback("run", every=1), Cut(10))
    resumed, unbroken = train(ResumeCallback("run", every=1)), train()
    assert "Resuming at epoch 1" in capsys.readouterr().out
    assert torch.equal(resumed[0], unbroken[0]) and resumed[1] == unbroken[1]
