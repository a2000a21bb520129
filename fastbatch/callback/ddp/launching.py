"""`launch`: running a function on local ranks, or a method of a learner, which then gets what they have trained."""

# %% ../../../nbs/distributed.ipynb #api
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastcore.foundation import L
from torch import Tensor

from fastbatch import fastai_patches
from fastbatch.callback.ddp.callback import DDPCallback
from fastbatch.callback.ddp.replaced import Replacements, definitions_in_main
from fastbatch.callback.to_fast import FastLoaders
from fastbatch.checkpoint.identity.script import scripts_of
from fastbatch.checkpoint.state import learner, loader_options
from fastbatch.checkpoint.state.owners import is_data_path
from fastbatch.checkpoint.state.tracker import Tracker
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.launch import run_on_ranks
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.patcher import Slot
from fastbatch.loop.wrapper import Wrapper
from fastbatch.utils import checks, rng
from fastbatch.utils.parameters import device_of, load_optimizer, named_parameters

T = TypeVar("T")
_LISTS = (list, tuple, L)
_OTHER_DLS = (
    "In the ranks a callback has replaced learn.dls or one of its loaders, and this learner still has the earlier "
    "ones. Assign the last ones before you validate, predict or export."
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
    launched = _Launched(learn, method.func.__name__, method.args[1:], method.keywords)
    result: T
    try:
        result, state = run_on_ranks(launched.run, nprocs)
    except BaseException:
        for script in scripts_of(learn).values():
            script.note_failure_elsewhere()
        raise
    launched.take_over(state)
    return result


def _as_method(call: partial[Any]) -> partial[Any] | None:
    """Return `call` as a function of `Learner` with the learner as its first argument, or None if it is none."""
    if isinstance(call.func, Slot):  # as `learn.load` is, with our callbacks
        call = partial(call.func.own, *call.args, **call.keywords)
    if isinstance(owner := getattr(call.func, "__self__", None), Learner):
        call = partial(call.func.__func__, owner, *call.args, **call.keywords)  # type: ignore[attr-defined]
    learn, name = next(iter(call.args), None), getattr(call.func, "__name__", "")
    return call if isinstance(learn, Learner) and getattr(type(learn), name, None) is call.func else None


class _Launched:
    """A call of a learner's method. A spawned rank gets a copy, with what was on the caller's GPU on its own."""

    def __init__(self, learn: Learner, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.learn, self.name, self.args, self.kwargs = learn, name, args, kwargs
        self.scripts, self.in_main = scripts_of(learn), definitions_in_main()
        self.given = [x for each in (*args, *kwargs.values()) for x in (each if type(each) in _LISTS else [each])]
        self.given_cbs = [x for x in self.given if isinstance(x, Callback)]
        self.progress = self._progress()  # which the pickle of a torch loader lacks

    def __getstate__(self) -> tuple[Any, ...]:
        return vars(self), _gradients(self.learn)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, gradients = state
        vars(self).update(attributes)
        _set_gradients(self.learn, gradients)
        scripts_of(self.learn).update(self.scripts)

    def _with_given_callbacks(self) -> AbstractContextManager[Any]:
        """Attach the callbacks that the call was given, so that their state is found too."""
        attached: AbstractContextManager[Any] = self.learn.added_cbs(
            [cb for cb in self.given_cbs if not isinstance(cb, Wrapper)]
        )
        return attached

    def _loader_states(self) -> list[LoaderState]:
        """Return the states of the learner's loaders, and then those of the loaders that the call was given."""
        given, hooks = [x for x in self.given if type(x) is PlannedLoader], Hooks.of(self.learn)
        with hooks.attached(Wrapper()):  # afterwards the hooks stay only if they keep the seed of a torch loader
            dl_states = list(map(hooks.loaders.dl_state, [*self.learn.dls.loaders, *given]))
            hooks.loaders.close_stock_loaders()
        return dl_states

    def _progress(self) -> list[tuple[Any, ...]]:
        """Return how far each loader has come in its plan, and the items that it has skipped."""
        return [(x.epoch_seed.get_state(), x.epoch_seed.branches, x.bad_item_log.items) for x in self._loader_states()]

    def _set_progress(self, progress: list[tuple[Any, ...]]) -> None:
        for dl_state, (seed, branches, bad_items) in zip(self._loader_states(), progress, strict=True):
            dl_state.epoch_seed.set_state(seed)
            dl_state.epoch_seed.branches.update(branches)
            dl_state.bad_item_log.items.update(bad_items)

    def _tracker(self) -> Tracker:
        return Tracker(self.learn, lambda: [each.source for each in self._loader_states()[: len(self.learn.dls)]])

    def _call(self) -> Any:
        cbs = [*self.learn.cbs, *self.given]
        has_callback = any(cb is DDPCallback or isinstance(cb, DDPCallback) for cb in cbs)
        with nullcontext() if has_callback else self.learn.added_cbs(DDPCallback()):
            return getattr(self.learn, self.name)(*self.args, **self.kwargs)

    def run(self) -> tuple[Any, dict[str, Any]]:
        """Make the call on one rank. Return its result, and on rank 0 the learner's state after it."""
        self._set_progress(self.progress)
        if dist.get_rank():
            return self._call(), {}
        learn, loaders, opt = self.learn, list(self.learn.dls.loaders), self.learn.opt
        options = loader_options.read(self._loader_states())
        replacements = Replacements(learn, self.given_cbs)
        with self._with_given_callbacks():
            tracker = self._tracker()
            replacements.note_start(tracker)
        result = self._call()
        state = learner.weights(learn) if opt is None or learn.opt is not opt else learner.trained_state(learn)
        state |= {"gradients": _gradients(learn), "random": rng.get_state()}
        state |= {"modes": [module.training for module in learn.model.modules()], "scripts": scripts_of(learn)}
        if list(map(id, learn.dls.loaders)) == list(map(id, loaders)):
            state["plans"] = self._progress()
            state["options"] = loader_options.changes(loader_options.read(self._loader_states()), options)
        with self._with_given_callbacks():
            state["attributes"] = tracker.capture(mid_pass=False, warn=False)
            state["replaced"] = replacements.find(tracker, self.in_main)
        if not state["replaced"].has_model:
            raise _stranded(learn, state["replaced"].left_behind)
        if "losses" in vars(learn.recorder):
            state |= learner.shared_state(learn, learner.Histories(), finished=True)
        return result, state

    def take_over(self, state: dict[str, Any]) -> None:
        """Leave the learner as rank 0's was left, so that the next fit, here or on ranks, goes on from there."""
        learn, other_dls = self.learn, "plans" not in state
        Replacements(learn, self.given_cbs).apply(state["replaced"])
        learner.load_weights(learn, state)
        if "optimizer" in state:  # a new one has come whole
            load_optimizer(learn.opt, state["optimizer"], device_of(learn.model))
            learn.opt.frozen_idx = state["frozen_idx"]
        _set_gradients(learn, state["gradients"])
        for module, training in zip(learn.model.modules(), state["modes"], strict=False):
            module.training = training
        with self._with_given_callbacks():
            tracker = self._tracker()  # as for a checkpoint, what the fit has changed in callbacks, layers and data
            tracker.restore(state["attributes"], lambda key: not (other_dls and is_data_path(key[0])))
            tracker.load_state_dicts(state["attributes"])
            if "recorder" in state:
                learner.restore_records(learn, state)
        scripts_of(learn).update(state["scripts"])  # by which `ResumeCallback` counts the fits
        rng.set_state(state["random"])
        if other_dls:
            warnings.warn(_OTHER_DLS, stacklevel=3)
        else:
            loader_options.apply(learn.dls.loaders, state["options"])
            self._set_progress(state["plans"])
        if names := ", ".join(state["replaced"].left_behind):
            warnings.warn(f"launch cannot pickle {names}, so here that is as it was before the call.", stacklevel=3)


def _stranded(learn: Learner, names: list[str]) -> RuntimeError:
    """Save the weights of a model that cannot be sent to the caller, and return the error that says where they are."""
    (folder := Path(learn.path, learn.model_dir)).mkdir(parents=True, exist_ok=True)
    with NamedTemporaryFile(dir=folder, prefix="launched-", suffix=".pth", delete=False) as file:
        torch.save(learn.model.state_dict(), file.file)
    return RuntimeError(
        f"The ranks have put new layers in the model, and launch cannot pickle {', '.join(names)}, so the caller's "
        f"learner is as it was. The trained weights are in {file.name}. Build the same layers, and call "
        f"learn.load({Path(file.name).stem!r})."
    )


def _gradients(learn: Learner) -> list[tuple[bool, Tensor | None]]:
    """Return whether each parameter is trainable, and its gradient, which fastai carries into the next fit."""
    return [(p.requires_grad, p.grad) for p in named_parameters(learn).values()]


def _set_gradients(learn: Learner, gradients: list[tuple[bool, Tensor | None]]) -> None:
    for p, (trainable, grad) in zip(named_parameters(learn).values(), gradients, strict=True):
        p.requires_grad, p.grad = trainable, None if grad is None else torch.empty_like(p).copy_(grad)
