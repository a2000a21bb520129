"""Every change that fastbatch makes to fastai's modules and classes. Importing fastbatch applies none of them.

Most are needed because fastai behaves differently as soon as `WORLD_SIZE` is set, in ways that suit only its own
`distrib_ctx`. The methods that tune/ and callback/to_fast.py add to `Learner` are defined there.

| Function                 | Changes                            | When                                         |
|--------------------------|------------------------------------|----------------------------------------------|
| `patch_lr_find_on_ranks` | `LRFinder.before_fit`, `after_fit` | for good, once a rank uses fastbatch         |
| `disable_gathers`        | `maybe_gather`                     | for good, once a rank is set up to train     |
| `replace_barrier`        | `distrib_barrier`                  | for good, once the ranks have a communicator |
| `load_files_with`        | `load_learner`, `load_encoder`     | for good, once the ranks have a communicator |
| `call_before_every_fit`  | `Learner.fit`                      | for good, in a process that `launch` started |
| `allow_no_loss_func`     | `Learner.__init__`                 | for good, with a `TransformersCallback`, or  |
|                          |                                    | our loaders once transformers is imported    |
| `call_before_access`     | where the smoothed loss is kept    | for good, with `FastStepCallback` on a GPU   |
| `hiding_other_ranks`     | `num_distrib`                      | while a rank works on its own                |
| `saving_on_every_rank`   | `rank_distrib`                     | inside `local_only`                          |
| `without_gathers`        | `maybe_gather`                     | during a tuning trial                        |
| `silencing_trackers`     | `print` in the tracker callbacks   | during a fit, on every rank but 0            |
| `without_bars`           | fastprogress's `NO_BAR`, `print`   | with `DDPCallback`, if the output is a file  |
| `reading_metrics_with`   | how `Recorder` reads a metric      | during a pass that the ranks share           |
| `wrapping_compose_tfms`  | `compose_tfms`                     | while tuning times a loader                  |
| `wrapping_to_device`     | `to_device`                        | during a tuning trial                        |
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import fastai.callback.tracker
import fastai.data.load
import fastai.learner
import fastai.text.learner
import fastai.torch_core
import fastprogress.fastprogress
import fasttransform.transform
from fastai.callback.schedule import LRFinder
from fastai.learner import Learner
from fastai.torch_core import maybe_gather
from fastcore.foundation import L
from fastcore.imports import noop
from fastcore.xtras import join_path_file

from fastbatch import compat
from fastbatch.environment import find_rank_info
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

#: Takes a function of fastai's, and returns the one to use in its place.
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


def in_distrib_ctx(learn: Learner) -> bool:
    """Whether fastai's own distributed training is on. Its module loads Accelerate, so we do not import it."""
    module = sys.modules.get("fastai.distributed")
    return module is not None and any(isinstance(cb, module.DistributedTrainer) for cb in learn.cbs)


# One rank working on its own


def _one_process() -> int:
    return 1


def hiding_other_ranks() -> AbstractContextManager[None]:
    """Make fastai count one process inside the block, so that it neither gathers nor waits at a barrier."""
    return patched(fastai.torch_core, num_distrib=_one_process)


def other_ranks_are_hidden() -> bool:
    """Whether the caller is inside `hiding_other_ranks`."""
    return fastai.torch_core.num_distrib is _one_process


@contextmanager
def saving_on_every_rank() -> Iterator[None]:
    """Make `save`, `save_encoder` and `export` write their file inside the block. fastai writes only on rank 0."""
    with patched(fastai.learner, rank_distrib=lambda: 0), patched(fastai.text.learner, rank_distrib=lambda: 0):
        yield


def patch_lr_find_on_ranks() -> None:
    """If this process is one of several ranks, make `lr_find` restore the model on each of them.

    `lr_find` saves the model and loads it again at the end. fastai saves on rank 0 only, so the other ranks would keep
    their diverged weights. That can happen before any `DDPCallback` exists, so every way into fastbatch calls this.
    """
    if find_rank_info().world > 1:
        _patch_lr_finder()


@cache
def _patch_lr_finder() -> None:
    logger.debug("Patching LRFinder to save and restore the model on every rank")
    LRFinder.before_fit = _run_locally(LRFinder.before_fit)
    LRFinder.after_fit = _run_locally(LRFinder.after_fit)


def _run_locally(event: Callable[[LRFinder], Any]) -> Callable[[LRFinder], Any]:
    @wraps(event)
    def local_event(finder: LRFinder) -> Any:
        if in_distrib_ctx(finder.learn):
            return event(finder)
        with hiding_other_ranks(), saving_on_every_rank():
            return event(finder)

    return local_event


# fastai's own collectives


def disable_gathers() -> None:
    """Stop `to_detach` from gathering the tensors of all ranks, except for a learner in `distrib_ctx`.

    A learner that is not sharded would get every row once for each rank, and `DDPCallback` does its own gathering.
    """
    fastai.torch_core.maybe_gather = _gather_only_in_distrib_ctx


def without_gathers() -> AbstractContextManager[None]:
    """Apply `disable_gathers` only inside the block."""
    return patched(fastai.torch_core, maybe_gather=_gather_only_in_distrib_ctx)


def _gather_only_in_distrib_ctx(x: Any, axis: int = 0) -> Any:
    learn = _calling_learner() if "fastai.distributed" in sys.modules else None
    return maybe_gather(x, axis) if learn is not None and in_distrib_ctx(learn) else x


def _calling_learner() -> Learner | None:
    """Return the innermost `Learner` with a method on the call stack. fastai passes `to_detach` only the tensor."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_globals is vars(fastai.learner) else None
        if isinstance(owner, Learner):
            return owner
        frame = frame.f_back
    return None


@cache
def replace_barrier(wait: Callable[[], Any]) -> None:
    """Make `distrib_barrier`, with which `load_learner` starts, call `wait` in place of torch's barrier."""

    def distrib_barrier() -> None:
        if fastai.torch_core.num_distrib() > 1:
            wait()

    _replace_in_every_module(fastai.torch_core.distrib_barrier, distrib_barrier)


@cache
def load_files_with(fetch: Callable[[Any], Any]) -> None:
    """Make `load_learner` and `load_encoder` read `fetch(path)` among ranks. `fetch` takes the place of their barrier.

    fastai writes these files on rank 0 only, and reads them on every rank, so nodes would need a shared folder.
    """
    text_learner = fastai.text.learner.TextLearner
    stock_load_learner, stock_load_encoder = fastai.learner.load_learner, text_learner.load_encoder

    def load(stock: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if fastai.torch_core.num_distrib() <= 1:
            return stock(path, *args, **kwargs)
        file = fetch(path)
        with hiding_other_ranks():
            return stock(file, *args, **kwargs)

    def load_learner(fname: Any, *args: Any, **kwargs: Any) -> Any:
        return load(stock_load_learner, fname, *args, **kwargs)

    @wraps(stock_load_encoder)
    def load_encoder(learn: Learner, file: Any, *args: Any, **kwargs: Any) -> Any:
        path = join_path_file(file, learn.path / learn.model_dir, ext=".pth")
        own = partial(stock_load_encoder, learn)
        return load(lambda found: own(file if found is path else found, *args, **kwargs), path)

    _replace_in_every_module(stock_load_learner, load_learner)
    text_learner.load_encoder = load_encoder


def _replace_in_every_module(stock: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Replace a function of fastai's, which star imports have put into many modules, the user's among them."""
    replacement = wraps(stock)(replacement)
    for module in [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]:
        names = object.__getattribute__(module, "__dict__")  # `vars` would wake lazy modules
        if names.get(stock.__name__) is stock:
            names[stock.__name__] = replacement


# Fits and their output


@cache
def allow_no_loss_func() -> None:
    """Let a `Learner` be made without a `loss_func` if one of its `cbs`, a class or an instance, has `brings_loss`."""
    init = Learner.__init__
    signature = inspect.signature(init)

    @wraps(init)
    def init_without_loss(*args: Any, **kwargs: Any) -> None:
        call = signature.bind_partial(*args, **kwargs)
        cbs = call.arguments.get("cbs")
        given = cbs if isinstance(cbs, list | tuple | L) else [cbs]
        kinds = (cb if isinstance(cb, type) else type(cb) for cb in given)
        if call.arguments.get("loss_func") is None and any(hasattr(kind, "brings_loss") for kind in kinds):
            call.arguments["loss_func"] = noop
        init(*call.args, **call.kwargs)

    Learner.__init__ = init_without_loss


def call_before_every_fit(check: Callable[[Learner, list[Any]], None]) -> None:
    """Make `Learner.fit` first call `check(learn, cbs)`, with the learner's callbacks and those passed to `fit`.

    This is how `launch` notices a fit that has no `DDPCallback`, and so nothing else of ours in it.
    """
    fit = Learner.fit

    @wraps(fit)
    def checked_fit(learn: Learner, *args: Any, **kwargs: Any) -> Any:
        passed = kwargs.get("cbs", args[3] if len(args) > 3 else None)  # fit(n_epoch, lr, wd, cbs)
        check(learn, [*learn.cbs, *L(passed)])
        return fit(learn, *args, **kwargs)

    Learner.fit = checked_fit


@cache
def call_before_access(attributes: tuple[tuple[type, str], ...], update: Callable[[Any], None]) -> None:
    """Make reading, setting or deleting these attributes of an instance first call `update(instance)`.

    The values stay in the instance's `__dict__`, so pickles are as before. This is how a loss can be recorded late.
    """

    def attribute(name: str) -> property:
        def values_of(obj: Any, must_exist: bool = True) -> Any:
            update(obj)
            if must_exist and name not in vars(obj):
                raise AttributeError(name)
            return vars(obj)

        return property(
            lambda obj: values_of(obj)[name],
            lambda obj, value: values_of(obj, must_exist=False).update({name: value}),
            lambda obj: values_of(obj).pop(name),
        )

    for kind, name in attributes:
        setattr(kind, name, attribute(name))


def silencing_trackers() -> AbstractContextManager[None]:
    """Drop "Better model found" and the like inside the block. Those callbacks print, and do not use the logger."""
    return patched(fastai.callback.tracker, print=noop)


def without_bars() -> AbstractContextManager[None]:
    """Have fastprogress draw no bars inside the block. It still prints the table's rows."""
    return patched(fastprogress.fastprogress, NO_BAR=True, print=noop)  # each new bar tries a character with `print`


def reading_metrics_with(read: Callable[[Callable[[Any], Any], Any], Any]) -> AbstractContextManager[None]:
    """Make `Recorder` log `read(value_of, metric)` inside the block, in place of `value_of(metric)`.

    A metric's `value` is a property, so it cannot be wrapped on the instance.
    """
    value_of = getattr(fastai.learner, compat.METRIC_READER)
    return patched(fastai.learner, **{compat.METRIC_READER: partial(read, value_of)})


# Timing a loader. These patch modules because the loader and its pipelines may be pickled for workers.


def wrapping_compose_tfms(wrap: Decorator) -> AbstractContextManager[None]:
    """Make every `Pipeline` apply its transforms through `wrap(compose_tfms)` inside the block."""
    return patched(fasttransform.transform, compose_tfms=wrap(fasttransform.transform.compose_tfms))


def wrapping_to_device(wrap: Decorator, of_learner: bool = False) -> AbstractContextManager[None]:
    """Make stock loaders, or else the learner, move batches with `wrap(to_device)` inside the block."""
    module = fastai.learner if of_learner else fastai.data.load
    return patched(module, to_device=wrap(module.to_device))
