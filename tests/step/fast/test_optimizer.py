"""The multi-tensor step against fastai's own `Optimizer.step`, on the same gradients."""

import random
from copy import deepcopy
from functools import partial

import pytest
import torch
from fastai import optimizer as stock
from fastai.optimizer import SGD, Adam, Lamb, Optimizer, OptimWrapper, RAdam, RMSProp, ranger
from torch import nn

from fastbatch.step.fast import optimizer
from fastbatch.step.fast.optimizer import MultiTensorStep, NotCoveredError
from tests.helpers.support import assert_close

OPTIMIZERS = {
    "SGD": SGD,
    "SGD with momentum": partial(SGD, mom=0.9),
    "RMSProp": RMSProp,
    "RMSProp with momentum": partial(RMSProp, mom=0.8),
    "Adam": Adam,
    "RAdam": RAdam,
    "SAdam": partial(RAdam, beta=5.0),
}


def groups(dtype=torch.float32):
    torch.manual_seed(0)
    new = lambda *shape: torch.randn(shape, dtype=dtype)  # noqa: E731
    first = [new(5, 7), new(5), new(), new(0), new(4, 3, 2, 2).contiguous(memory_format=torch.channels_last)]
    return [list(map(nn.Parameter, group)) for group in (first, [new(33, 3), new(3).double()], [new(6, 4).t(), new(2)])]


def disturb(opt, params, choice):
    """Do to the optimizer one of the things that a script may do between two steps."""
    p, what = choice.choice(params), choice.randrange(24)
    if what == 0:
        p.grad = None
    elif what == 1:
        p.data = p.data * 0.5
    elif what == 2:
        opt.state[p]["do_wd"] = not opt.state[p].get("do_wd", True)
    elif what == 3:
        opt.state[p] = {}
    elif what == 4:
        opt.load_state_dict(deepcopy(opt.state_dict()))
    elif what == 5 and "grad_avg" in opt.state[p]:
        opt.state[p]["grad_avg"].data = torch.ones(p.shape, dtype=p.dtype)
    elif what == 6 and p.grad is not None:
        p.grad.data = torch.ones(p.shape, dtype=p.dtype)
    elif what == 7 and len(opt.param_lists[0]) > 1:
        opt.param_lists[1].insert(0, opt.param_lists[0].pop())
    elif what == 8:
        opt.state[p]["force_train"] = True
        opt.freeze_to(choice.randrange(3))
    elif what == 9 and "step" in opt.state[p]:
        opt.state[p]["step"] += 300


def history(make, seed, step, zero_grad, dtype):
    held = groups(dtype)
    params = [p for group in held for p in group]
    opt, choice, seen = make(held, lr=slice(1e-3, 1e-2), wd=0.1), random.Random(seed), []
    for number in range(40):
        opt.set_hyper("lr", slice(1e-3, 1e-2 / (1 + number)))
        opt.set_hyper("mom", choice.uniform(0.8, 0.95))
        for p in params:
            if p.requires_grad and choice.random() < 0.9:
                (p * torch.randn(p.shape, dtype=p.dtype)).sum().backward()
        disturb(opt, params, choice)
        step(opt)
        seen.append(deepcopy([params, [p.grad for p in params], opt.state_dict()["state"]]))
        zero_grad(opt)
    return seen


@pytest.mark.parametrize("decouple_wd", [True, False])
@pytest.mark.parametrize(("number", "name"), list(enumerate(OPTIMIZERS)))
def test_weights_gradients_and_state_are_fastais_after_every_step(number, name, decouple_wd):
    """Each case has other disturbances, and each optimizer has both dtypes."""
    make, seed = partial(OPTIMIZERS[name], decouple_wd=decouple_wd), 2 * number + decouple_wd
    dtype, tolerance = (torch.float32, 1e-5) if (number + decouple_wd) % 2 else (torch.float64, 1e-12)
    ours = history(make, seed, MultiTensorStep().step, optimizer.zero_grad, dtype)
    expected = history(make, seed, Optimizer.step, Optimizer.zero_grad, dtype)
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=tolerance)
    assert [list(state) for state in ours[-1][2]] == [list(state) for state in expected[-1][2]]


def with_gradients(opt):
    for p, *_ in opt.all_params():
        p.grad = torch.ones_like(p)
    return opt


def test_large_groups_are_cut_into_buckets(monkeypatch):
    monkeypatch.setattr(optimizer, "_MOST_VALUES", 20)
    ours = history(RAdam, 0, MultiTensorStep().step, optimizer.zero_grad, torch.float64)
    assert_close(ours[-1][0], history(RAdam, 0, Optimizer.step, Optimizer.zero_grad, torch.float64)[-1][0], 1e-12)


@pytest.mark.parametrize("make", [Adam, RAdam, RMSProp, partial(SGD, mom=0.9)])
def test_the_number_of_operations_does_not_grow_with_the_parameters(make):
    class Count(torch.utils._python_dispatch.TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    def operations(count):
        opt, fast = with_gradients(make([nn.Parameter(torch.ones(3)) for _ in range(count)], 0.1)), MultiTensorStep()
        fast.step(opt)
        with Count() as mode:
            fast.step(opt)
            optimizer.zero_grad(opt)
        return mode.calls

    assert 0 < operations(2) == operations(50)


class OwnStep(Optimizer):
    def step(self):
        super().step()


def changed(change, make=Adam):
    def made(params):
        change(opt := with_gradients(make(params, 0.1)), params[0])
        return opt

    return made


def patched_stepper(params):
    def adam_step(p, **kwargs):
        original(p, **kwargs)

    original, adam_step.__module__ = stock.adam_step, stock.__name__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stock, "adam_step", adam_step)
        return Adam(params, 0.1)


def in_dtype(dtype):
    return lambda params: with_gradients(Adam([*params, nn.Parameter(torch.ones(2, dtype=dtype))], 0.1))


NOT_COVERED = {
    "Lookahead": (lambda params: ranger(params, 0.1), "this Lookahead"),
    "OptimWrapper": (lambda params: OptimWrapper(params, torch.optim.Adam, lr=0.1), "this OptimWrapper"),
    "a subclass": (lambda params: OwnStep(params, [stock.sgd_step], lr=0.1), "this OwnStep"),
    "Lamb": (lambda params: Lamb(params, 0.1), "lamb_step"),
    "a patched stepper": (patched_stepper, "adam_step"),
    "an extra stat": (changed(lambda opt, p: opt.cbs.append(lambda p, **_: {"norm": 1})), "<lambda>"),
    "other keywords": (changed(lambda opt, p: opt.cbs.append(partial(stock.sgd_step, lr=1))), "sgd_step"),
    "step on the instance": (changed(lambda opt, p: setattr(opt, "step", opt.step)), "this Optimizer"),
    "a rate in a tensor": (changed(lambda opt, p: opt.hypers[0].update(lr=torch.tensor(0.1))), "not a number"),
    "do_wd for a group": (changed(lambda opt, p: opt.set_hyper("do_wd", False)), "unusual"),
    "extra state": (changed(lambda opt, p: opt.state[p].update(dampening=False)), "other entries"),
    "state in another dtype": (changed(lambda opt, p: opt.state[p].update(sqr_avg=p.data.double())), "dtypes"),
    "sparse": (changed(lambda opt, p: setattr(p, "grad", p.grad.to_sparse()), SGD), "dense"),
    "complex": (in_dtype(torch.complex64), "float32 or float64"),
    "half": (in_dtype(torch.bfloat16), "float32 or float64"),
    "one gradient for two": (changed(lambda opt, p: setattr(p, "grad", opt.param_lists[0][1].grad)), "shares memory"),
    "listed twice": (lambda params: with_gradients(Adam([*params, params[0]], 0.1)), "twice"),
}


@pytest.mark.parametrize("case", NOT_COVERED)
def test_any_other_optimizer_is_left_untouched_with_a_reason(case):
    (make, reason), params = NOT_COVERED[case], [nn.Parameter(torch.ones(3)) for _ in range(2)]
    opt = make(params)
    with pytest.raises(NotCoveredError, match=reason):
        MultiTensorStep().step(opt)
    assert all((p == 1).all() and "step" not in opt.state[p] for p in params)


@pytest.mark.parametrize("view", [torch.t, lambda x: x[:2]])
def test_data_that_is_replaced_by_a_view_at_the_same_address(view):
    def run(step):
        p = nn.Parameter(torch.ones(3, 3))
        opt, p.grad = SGD([p], 0.1), torch.arange(9.0).view(3, 3)
        step(opt)
        whole, p.data = p.data, view(p.data)
        p.grad.data = p.grad.data[: len(p)]
        step(opt)
        return whole

    assert_close(run(MultiTensorStep().step), run(Optimizer.step), 1e-6)


def test_an_optimizer_that_stops_being_covered_is_noticed():
    opt, fast = with_gradients(Adam(groups(), 0.1)), MultiTensorStep()
    fast.step(opt)
    opt.cbs[0] = lambda p, **_: None
    with pytest.raises(NotCoveredError):
        fast.step(opt)
