"""Callbacks that call backward themselves, among ranks and in micro-batches, against stock fastai."""

import warnings
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback, CancelBackwardException, CancelStepException
from fastai.callback.training import GradientAccumulation
from fastai.optimizer import OptimWrapper
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

from fastbatch import LossWeightCallback, MicroBatchCallback, launch
from tests.helpers.dividing import ddp
from tests.helpers.planted import CLASS_WEIGHTS
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.support import assert_close, learner, point_dls, weights


def backward_on(cb, x):
    cb.loss_func(cb.model(x), cb.y).backward()


def second_view(cb):
    if cb.training:
        backward_on(cb, cb.x + 0.1)


def attack_weights(cb):
    """FGM and AWP: a second gradient at weights that the first one has moved."""
    weight = cb.model[0].weight
    step = 0.5 * weight.grad / weight.grad.norm()
    weight.data += step
    backward_on(cb, cb.x)
    weight.data -= step


def sharpness_aware(cb):
    """SAM, with the learner's own events and backward."""
    steps = [(p, 0.2 * p.grad) for p in cb.model.parameters()]
    for p, step in steps:
        p.data += step
    cb.opt.zero_grad()
    cb.learn.pred = cb.model(cb.x)
    cb.learn.loss_grad = cb.loss_func(cb.pred, cb.y)
    cb.learn("after_loss")
    cb.learn._backward()
    for p, step in steps:
        p.data -= step


def attack_inputs(cb):
    """Move the inputs by the gradient itself and not by its sign, so that its scale counts."""
    if cb.training:
        x = cb.x.clone().requires_grad_()
        backward_on(cb, x)
        cb.opt.zero_grad()
        cb.learn.xb = (cb.x + 5 * x.grad,)


def attack_early(cb):
    if cb.training:
        cb.loss_grad.backward(retain_graph=True)
        attack_weights(cb)


def own_backward(cb):
    (2 * cb.loss_grad).backward()
    raise CancelBackwardException


def checkpointed(cb):
    cb.loss_func(checkpoint(cb.model, cb.x.clone().requires_grad_(), use_reentrant=True), cb.y).backward()


def on(event, f):
    return type("Handler", (Callback,), {event: f})()


class TwoPasses(torch.optim.SGD):
    def step(self):
        backward_on(self.learn, -self.learn.x)
        super().step()


def recipes():
    events = ("before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "before_step")
    return {
        **{event: {"cbs": [on(event, second_view)]} for event in events},
        "weights": {"cbs": [on("after_backward", attack_weights)]},
        "accumulated": {"cbs": [on("after_backward", attack_weights), GradientAccumulation(14)]},
        "sharpness": {"cbs": [on("before_step", sharpness_aware)]},
        "inputs": {"cbs": [on("before_batch", attack_inputs)]},
        "own": {"cbs": [on("before_backward", own_backward)]},
        "checkpointed": {"cbs": [on("before_step", checkpointed)]},
        "optimizer": {"opt_func": partial(OptimWrapper, opt=TwoPasses)},
    }


def fit(*kinds, loss_func=None, n_valid=4, **options):
    """Fit on batches of 7, 7 and 2, which leave uneven slices and an idle rank."""
    learn = learner(point_dls(16, n_valid, bs=7), loss_func=loss_func or nn.CrossEntropyLoss(CLASS_WEIGHTS), **options)
    learn.create_opt()
    getattr(learn.opt, "opt", learn.opt).learn = learn
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="fastbatch")
        learn.fit(1, cbs=[kind() for kind in kinds])
    return weights(learn), learn.recorder.values


micro_batches = partial(MicroBatchCallback, 2)


def by_class_weights():
    return LossWeightCallback(lambda learn: CLASS_WEIGHTS[learn.y].sum())


def with_a_global_callback():
    return on("after_pred", lambda cb: None)


@pytest.mark.parametrize("way", [by_class_weights, with_a_global_callback])
def test_it_has_the_gradient_of_one_process(way):
    def run(*kinds):
        return {name: fit(way, *kinds, n_valid=0, **options) for name, options in recipes().items()}

    expected = run()
    assert_close(run(micro_batches), expected, 1e-6)
    assert_close(on_ranks(lambda: [run(ddp), run(ddp, micro_batches)], 2), [[expected] * 2] * 2, 1e-6)


def test_on_a_slice_it_needs_a_declaration():
    def run():
        for name in ("before_batch", "inputs", "optimizer"):
            with pytest.raises(ValueError, match=r"calls backward on one rank's slice.*add LossWeightCallback\(\)"):
                fit(ddp, **recipes()[name])
        return True

    assert on_ranks(run, 2) == [True, True]


def ascend_by_autograd_grad(cb):
    weight = cb.model[0].weight
    (gradient,) = grad(cb.loss_grad, weight, retain_graph=True)
    weight.data += gradient
    backward_on(cb, cb.x)
    weight.data -= gradient


def penalise_the_gradient(cb):
    cb.learn.loss_grad = cb.loss_grad + sum(g.norm() for g in grad(cb.loss_grad, cb.parameters(), create_graph=True))


def test_on_the_global_batch_any_second_loss_and_any_gradient_is_exact():
    def run(*kinds):
        summed = nn.CrossEntropyLoss(reduction="sum")
        scripts = [
            {"cbs": [on("after_loss", attack_early)]},
            {"cbs": [on("after_pred", lambda cb: cb.training and cb.pred.std().backward(retain_graph=True))]},
            {"cbs": [on("before_step", lambda cb: summed(cb.model(cb.x), cb.y).backward())]},
            {"cbs": [on("before_step", lambda cb: cb.model[0].weight.pow(2).sum().backward())], "loss_func": summed},
            {"cbs": [on("before_backward", ascend_by_autograd_grad)]},
            {"cbs": [on("before_backward", penalise_the_gradient)]},
            with_input_gradient(lambda cb, gradient: gradient(create_graph=True)[0].pow(2).sum(1).mean()),
        ]
        return [fit(*kinds, **options) for options in scripts]

    expected = run()
    assert_close(run(micro_batches), expected, 1e-6)
    assert_close(on_ranks(lambda: [run(ddp), run(ddp, micro_batches)], 2), [[expected] * 2] * 2, 1e-6)


def test_when_declared_an_early_attack_is_exact_among_ranks_and_stops_in_micro_batches():
    same_as_one_process(lambda: fit(ddp, by_class_weights, cbs=[on("after_loss", attack_early)]), 3)
    with pytest.raises(RuntimeError, match=r"(?s)changes the weights between.*after_backward"):
        fit(micro_batches, by_class_weights, cbs=[on("after_loss", attack_early)])
    with pytest.raises(RuntimeError, match=r"(?s)zeroes or changes the gradients.*before_batch"):
        fit(micro_batches, by_class_weights, cbs=[on("after_pred", attack_inputs)])
    with pytest.raises(ValueError, match=r"(?s)torch\.autograd\.grad for the parameters.*p\.grad"):
        fit(micro_batches, by_class_weights, cbs=[on("before_backward", ascend_by_autograd_grad)])


def test_weights_moved_by_what_one_rank_has_seen_are_refused():
    def attack(cb):
        cb.model[0].weight.data += cb.x.mean()
        backward_on(cb, cb.x)

    with pytest.raises(RuntimeError, match=r"(?s)ranks hold different weights.*p\.grad"):
        launch(lambda: fit(ddp, by_class_weights, cbs=[on("before_step", attack)]), nprocs=2)


def test_torch_autograd_is_left_alone():
    stock, seen = torch.autograd.backward, set()
    fit(micro_batches, by_class_weights, cbs=[on("after_loss", lambda cb: seen.add(torch.autograd.backward))])
    assert seen == {stock}


def with_input_gradient(term, *cbs):
    """Return options for a fit that adds `term(cb, gradient of the learner's loss for the inputs)` to the loss."""

    def add(cb):
        if cb.training:
            cb.learn.loss_grad = cb.loss_grad + term(cb, partial(grad, cb.loss_grad, cb.x, retain_graph=True))

    return {"cbs": [on("before_batch", lambda cb: cb.x.requires_grad_()), on("after_loss", add), *cbs]}


def test_the_sign_of_autograd_grad_is_that_of_one_process():
    def attack(cb, gradient):
        return cb.loss_func(cb.model(cb.x + 0.3 * gradient()[0].sign()), cb.y)

    options = with_input_gradient(attack, GradientAccumulation(14))
    for declared in ([], [LossWeightCallback]):
        same_as_one_process(partial(fit, ddp, *declared, loss_func=nn.CrossEntropyLoss(), **options), 2)


def test_one_rank_may_cancel_ahead_of_it_or_backpropagate_into_something_else():
    def cancel(cb):
        if cb.iter == 1 and rank() == world() - 1:
            raise CancelStepException
        backward_on(cb, -cb.x)

    def look(cb):
        if rank() == 0:
            x = cb.x.clone().requires_grad_()
            cb.model(x).sum().backward(inputs=[x])
            nn.Linear(6, 1).double()(x).sum().backward()

    cbs = [on("before_step", cancel), on("after_backward", look)]
    for declared in ([], [by_class_weights]):
        same_as_one_process(partial(fit, ddp, *declared, cbs=cbs), 2)
