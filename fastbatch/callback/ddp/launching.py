"""`launch`: running a function on local ranks, or a method of a learner, which then gets what they have trained."""

# %% ../../../nbs/distributed.ipynb #api
import io
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L

from fastbatch import fastai_patches
from fastbatch.callback.ddp.callback import DDPCallback
from fastbatch.callback.to_fast import FastLoaders
from fastbatch.checkpoint.identity.script import scripts_of
from fastbatch.checkpoint.state import learner
from fastbatch.checkpoint.state.owners import is_data_path
from fastbatch.checkpoint.state.tracker import Tracker
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.launch import run_on_ranks
from fastbatch.loop.loaders import Loaders
from fastbatch.loop.patcher import Slot
from fastbatch.loop.wrapper import Wrapper
from fastbatch.utils import checks, pickling, rng
from fastbatch.utils.parameters import device_of, load_optimizer, named_parameters

T = TypeVar("T")
_OTHER_DLS = (
    "A callback has replaced learn.dls in the ranks, and this learner still has the earlier loaders. Assign the last "
    "ones before you validate, predict or export."
)


def launch(
    fn: Callable[..., T],  # A method of a learner, or a function that builds one and trains it
    *args: Any,
    nprocs: int | None = None,  # One for each GPU unless given; 1 without any
    **kwargs: Any,
) -> T:
    """Run `fn(*args, **kwargs)` on `nprocs` local ranks. Return rank 0's result, on the CPU, or raise their error."""
    if not callable(fn):
        raise TypeError(f"launch takes a function, not {type(fn).__name__}. Write launch(train), not launch(train()).")
    nprocs = max(1, torch.cuda.device_count()) if nprocs is None else checks.whole_number("nprocs", nprocs)
    call = partial(fn, *args, **kwargs)
    if nprocs == 1:
        fastai_patches.patch_lr_find_on_ranks()  # another launcher may have started this process
        return call()
    if (method := _as_method(call)) is None:
        return run_on_ranks(call, nprocs)
    learn = method.args[0]
    for cb in learn.cbs.filter(lambda cb: isinstance(cb, FastLoaders)):
        cb.convert()
    if learn.opt is None:
        learn.create_opt()
    on_rank = partial(_call_method, _ForEachGpu(learn), method.func.__name__, method.args[1:], method.keywords)
    result: T
    result, state = run_on_ranks(on_rank, nprocs)
    with _with_given_callbacks(learn, method.keywords):
        _take_over(learn, state)
    return result


def _as_method(call: partial[Any]) -> partial[Any] | None:
    """Return `call` as a function of `Learner` with the learner as its first argument, or None if it is none."""
    if isinstance(call.func, Slot):  # as `learn.load` is, with our callbacks
        call = partial(call.func.own, *call.args, **call.keywords)
    if isinstance(owner := getattr(call.func, "__self__", None), Learner):
        call = partial(call.func.__func__, owner, *call.args, **call.keywords)  # type: ignore[attr-defined]
    learn, name = next(iter(call.args), None), getattr(call.func, "__name__", "")
    return call if isinstance(learn, Learner) and getattr(type(learn), name, None) is call.func else None


class _ForEachGpu:
    """Holds a learner. A spawned rank gets a copy, with what was on the caller's GPU on its own."""

    def __init__(self, learn: Learner) -> None:
        self.learn, self.scripts = learn, scripts_of(learn)

    def __getstate__(self) -> bytes:
        return pickling.pack(vars(self))

    def __setstate__(self, packed: bytes) -> None:
        def place(storage: Any, location: str) -> Any:
            return storage.cuda() if location.startswith("cuda") else storage

        vars(self).update(torch.load(io.BytesIO(packed), map_location=place, weights_only=False))
        scripts_of(self.learn).update(self.scripts)


def _call_method(held: _ForEachGpu, name: str, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
    """Call a method of the learner on one rank. Return its result, and the learner's state after it."""
    learn = held.learn
    cbs = [*learn.cbs, *L(kwargs.get("cbs"))]
    has_callback = any(cb is DDPCallback or isinstance(cb, DDPCallback) for cb in cbs)
    with _with_given_callbacks(learn, kwargs):
        tracker, dls = _tracker(learn), learn.dls
    with nullcontext() if has_callback else learn.added_cbs(DDPCallback()):
        result = getattr(learn, name)(*args, **kwargs)
        seeds = [dl_state.epoch_seed.get_state() for dl_state in _loader_states(learn)]
    state: dict[str, Any] = {"seeds": seeds, "scripts": scripts_of(learn)}
    with _with_given_callbacks(learn, kwargs):
        state |= {"attributes": tracker.capture(mid_pass=False, warn=False), "other_dls": learn.dls is not dls}
    state |= learner.trained_state(learn)
    if "losses" in vars(learn.recorder):
        state |= learner.shared_state(learn, learner.Histories())
    return result, state


def _with_given_callbacks(learn: Learner, kwargs: Any) -> AbstractContextManager[Any]:
    """Attach the callbacks that the call was given, so that their state is found too."""
    given = L(kwargs.get("cbs")).filter(lambda cb: isinstance(cb, Callback) and not isinstance(cb, Wrapper))
    attached: AbstractContextManager[Any] = learn.added_cbs(given)
    return attached


def _loader_states(learn: Learner) -> list[LoaderState]:
    return list(map(Loaders(learn, list).dl_state, learn.dls.loaders))


def _tracker(learn: Learner) -> Tracker:
    return Tracker(learn, lambda: [dl_state.source for dl_state in _loader_states(learn)])


def _take_over(learn: Learner, state: dict[str, Any]) -> None:
    """Leave `learn` as rank 0's was left, so that the next fit, here or on ranks, goes on from there."""
    learner.load_weights(learn, state)
    load_optimizer(learn.opt, state["optimizer"], device_of(learn.model))
    learn.opt.frozen_idx = state["frozen_idx"]
    tracker = _tracker(learn)  # as for a checkpoint, what the fit has changed in callbacks, layers and transforms
    tracker.restore(state["attributes"], lambda key: not (state["other_dls"] and is_data_path(key[0])))
    tracker.load_state_dicts(state["attributes"])
    if "recorder" in state:
        learner.restore_records(learn, state)
        for p, trainable, has_gradient in zip(
            named_parameters(learn).values(), state["trainable"], state["has_gradient"], strict=True
        ):
            p.requires_grad_(trainable)
            p.grad = torch.zeros_like(p) if has_gradient else None
    if state["other_dls"]:
        warnings.warn(_OTHER_DLS, stacklevel=3)
    else:
        for dl_state, seed in zip(_loader_states(learn), state["seeds"], strict=True):
            dl_state.epoch_seed.set_state(seed)
    scripts_of(learn).update(state["scripts"])  # by which `ResumeCallback` counts the fits
    rng.draw_seed()  # from which the next ranks, and a torch loader's order, would otherwise start again
