"""Wrappers nest by position, live with methods that the user sets, and leave the learner as it was."""

import copy
from inspect import signature
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.learner import load_learner

from fastbatch import BatchSizeCallback, DDPCallback, MicroBatchCallback
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.wrapper import Position, Wrapper
from tests.helpers.processes import same_as_one_process
from tests.helpers.support import learner, point_dls, stock_dls, weights

HOOK_POINTS = [name for name in vars(Wrapper) if name.startswith("wrap_")]


def noting(calls, position, *hook_points):
    """A wrapper that appends (its position, the hook point) to `calls` each time that it is entered."""

    def hook(name):
        def method(self, *args, **kwargs):
            calls.append((position, name))
            return getattr(Wrapper, name)(self, *args, **kwargs)

        return method

    return type("Noting", (Wrapper,), {"position": position, **{name: hook(name) for name in hook_points}})()


def test_a_fit_reaches_every_hook_point_and_trains_as_stock_fastai():
    calls, ours, stock = [], learner(stock_dls()), learner(stock_dls())
    Hooks.of(ours).attach(noting(calls, Position.DEFAULT, *HOOK_POINTS))
    ours.fit(1), stock.fit(1)
    assert {name for _, name in calls} == set(HOOK_POINTS)
    assert torch.equal(weights(ours), weights(stock))


@pytest.mark.parametrize("hook_point", ["wrap_fit", "wrap_all_batches", "wrap_one_batch"])
@pytest.mark.parametrize("direction", [1, -1])
def test_wrappers_nest_by_position_in_whatever_order_they_come(hook_point, direction):
    calls, learn, positions = [], learner(stock_dls()), [Position.DDP, Position.RESUME, Position.DEFAULT]
    for position in positions[::direction]:
        Hooks.of(learn).attach(noting(calls, position, hook_point))
    learn.fit(1)
    assert [position for position, _ in calls[:3]] == positions


def test_a_wrapper_at_the_default_position_runs_for_each_micro_batch():
    calls, learn = [], learner(stock_dls(), cbs=MicroBatchCallback(6))
    for position in (Position.RESUME, Position.DEFAULT):
        Hooks.of(learn).attach(noting(calls, position, "wrap_do_one_batch"))
    learn.fit(1)
    assert [position for position, _ in calls[:4]] == [Position.RESUME, *[Position.DEFAULT] * 2, Position.RESUME]


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_method_that_the_user_sets_on_the_learner_is_wrapped_and_then_put_back(when):
    def run():
        def backward():
            (2 * learn.loss_grad).backward()

        learn, ddp = learner(cbs=BatchSizeCallback() if when == "after" else None), DDPCallback(split_batches=True)
        learn.add_cbs([ddp] * (when == "after"))
        learn._backward = backward
        learn.fit(1, cbs=[ddp] * (when == "before"))
        learn.remove_cbs([DDPCallback, BatchSizeCallback])
        assert learn._backward is backward
        return weights(learn)

    twice_the_rate = learner(lr=0.2)
    twice_the_rate.fit(1)
    assert torch.allclose(same_as_one_process(run, 2), weights(twice_the_rate))


def test_a_method_that_the_user_puts_around_ours_runs_once_and_is_exported_alone():
    calls, learn = [], learner(point_dls(val_bs=100), cbs=BatchSizeCallback())
    Hooks.of(learn).attach(wrapper := noting(calls, Position.DEFAULT, "wrap_one_batch"))
    earlier = learn.one_batch
    learn.one_batch = lambda i, b: earlier(i, b)
    learn.fit(1)
    Hooks.of(learn).detach(wrapper)
    assert len(calls) == len(learn.dls.train) + 1
    learn.export("model.pkl")
    assert b"fastbatch" not in Path("model.pkl").read_bytes()
    assert load_learner("model.pkl").one_batch.__name__ == "<lambda>"


def test_a_copy_made_in_mid_fit_is_in_no_stage_until_it_runs():
    class Copy(Callback):
        def before_epoch(self):
            self.stages = list(Hooks.of(self.learn).stages)
            self.twin = getattr(self, "twin", None) or copy.deepcopy(self.learn)

    learn = learner(stock_dls(), cbs=[MicroBatchCallback(), Copy()])
    learn.fit(1)
    twin = learn.copy.twin
    assert Hooks.of(twin).stages == []
    twin.fit(1)
    assert twin.copy.stages == ["fit", "epoch"]


def test_a_misspelt_hook_point_is_refused():
    with pytest.raises(TypeError, match=r"Slow\.wrap_fits is not a hook point.*wrap_fit,"):

        class Slow(HookedCallback):
            def wrap_fits(self, inner):
                inner()


@pytest.mark.parametrize("cb", [BatchSizeCallback, DDPCallback])
def test_public_methods_keep_their_help_and_one_that_is_set_later_is_exported(cb):
    learn, stock = learner(cbs=cb()), learner()
    for name in ("export", "load", "predict"):
        ours, theirs = getattr(learn, name), getattr(stock, name)
        assert (ours.__name__, ours.__doc__, signature(ours)) == (name, theirs.__doc__, signature(theirs))
    learn.fit(1)
    learn.predict = abs
    learn.export("model.pkl")
    assert load_learner("model.pkl").predict is abs


def test_a_new_callback_may_share_the_position_of_micro_batching():
    beside = type("Beside", (HookedCallback,), {"position": Position.MICRO_BATCH})
    found = [learner(point_dls(val_bs=None), cbs=cbs).validate() for cbs in ([beside()], [])]
    assert found[0] == found[1]
