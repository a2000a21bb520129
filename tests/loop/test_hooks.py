"""The hook points: each is reached, they nest as `Position` says, and a mistake in a wrapper is an error."""

import copy
import logging

import pytest
import torch
from fastai.callback.core import Callback

from fastbatch import MicroBatchCallback
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.order import Position
from fastbatch.loop.patcher import METHOD_HOOKS, STAGE_HOOKS
from fastbatch.loop.wrapper import Wrapper
from tests.helpers.support import learner, stock_dls, weights

HOOK_POINTS = [name for name in vars(Wrapper) if name.startswith("wrap_")]


def noting(calls, position, *hook_points):
    """A wrapper that appends (its position, the hook point) to `calls` each time that it is entered."""

    def hook(name):
        def method(self, *args, **kwargs):
            calls.append((position, name))
            return getattr(Wrapper, name)(self, *args, **kwargs)

        return method

    return type("Noting", (Wrapper,), {"position": position, **{name: hook(name) for name in hook_points}})()


def test_every_hook_point_is_tied_to_the_learner():
    tied = *STAGE_HOOKS.values(), *METHOD_HOOKS.values(), Wrapper.wrap_with_events  # the next test shows it of the last
    assert sorted(hook.__name__ for hook in tied) == sorted(HOOK_POINTS)


def test_a_fit_enters_the_hook_points_in_the_documented_order_and_trains_as_stock_fastai():
    calls, ours, stock = [], learner(stock_dls()), learner(stock_dls())
    Hooks.of(ours).attach(noting(calls, Position.SHAPE_LOG, *set(HOOK_POINTS) - {"wrap_event", "wrap_add_cbs"}))
    ours.fit(1), stock.fit(1)
    assert [name.removeprefix("wrap_") for _, name in dict.fromkeys(calls)] == [
        "fit_call", "fit", "with_events", "epoch", "train", "all_batches", "one_batch", "batch", "do_one_batch",
        "do_grad_opt", "backward", "opt_step", "validate",
    ]  # fmt: skip
    assert torch.equal(weights(ours), weights(stock))


@pytest.mark.parametrize("hook_point", ["wrap_batch", "wrap_backward"])
@pytest.mark.parametrize("direction", [1, -1])
def test_wrappers_nest_by_position_in_whatever_order_they_come(hook_point, direction):
    calls, learn, positions = [], learner(stock_dls()), [Position.DDP, Position.RESUME, Position.SHAPE_LOG]
    for position in positions[::direction]:
        Hooks.of(learn).attach(noting(calls, position, hook_point))
    learn.fit(1)
    assert [position for position, _ in calls[:3]] == positions


def test_a_wrapper_below_micro_batching_runs_for_each_micro_batch():
    calls, learn = [], learner(stock_dls(), cbs=MicroBatchCallback(6))
    for position in (Position.RESUME, Position.SHAPE_LOG):
        Hooks.of(learn).attach(noting(calls, position, "wrap_do_one_batch"))
    learn.fit(1)
    assert [position for position, _ in calls[:4]] == [Position.RESUME, *[Position.SHAPE_LOG] * 2, Position.RESUME]


def test_a_method_that_the_user_has_set_on_the_learner_is_wrapped_and_then_put_back():
    calls, learn = [], learner(stock_dls())
    own = learn.one_batch = lambda i, b: calls.append("own")
    wrapper = noting(calls, Position.DDP, "wrap_one_batch")
    Hooks.of(learn).attach(wrapper)
    learn.one_batch(0, None)
    Hooks.of(learn).detach(wrapper)
    assert calls == [(Position.DDP, "wrap_one_batch"), "own"] and learn.one_batch is own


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
    with pytest.raises(TypeError, match=r"Slow\.wrap_backwards is not a hook point.*wrap_backward,"):

        class Slow(HookedCallback):
            def wrap_backwards(self, inner):
                inner()


def test_a_wrapper_without_a_position_is_refused():
    class Lost(HookedCallback):
        pass

    with pytest.raises(TypeError, match=r"Lost has no `position`.*loop/order\.py"):
        learner(cbs=Lost())


def test_the_log_names_the_wrappers(caplog):
    with caplog.at_level(logging.DEBUG, "fastbatch"):
        learner(cbs=MicroBatchCallback())
    assert "Wrappers from the outermost: ['MicroBatchCallback']" in caplog.text
