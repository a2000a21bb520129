"""Fits that leave no trace: on copies of the loaders, with nothing saved or logged, and undone afterwards."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from fastai.callback.hook import ActivationStats
from fastai.callback.progress import ProgressCallback, ShowGraphCallback
from fastai.callback.tracker import TerminateOnNaNCallback, TrackerCallback
from fastai.callback.training import ShortEpochCallback
from fastai.learner import Learner, Recorder, SkipToEpoch
from fastai.torch_core import default_device
from fastcore.foundation import L
from fastcore.imports import noop
from fastprogress.fastprogress import MasterBar, ProgressBar
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from fastbatch import _private, rng
from fastbatch.callback._hooks import Hooks, Wrapper
from fastbatch.data.bad_items import Ledger
from fastbatch.data.feed import Family, Feed
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.sources import source_for
from fastbatch.data.sources.base import Source
from fastbatch.data.workers import Pool
from fastbatch.distributed.local import alone, no_hidden_gathers
from fastbatch.patches import patched
from fastbatch.tune.snapshot import Snapshot

STEP_EVENTS = (
    "before_batch", "after_pred", "after_loss", "before_backward", "after_backward", "before_step", "after_step",
    "after_batch",
)  # fmt: skip
_ONLOOKERS = (
    ProgressCallback, ShowGraphCallback, TrackerCallback, TerminateOnNaNCallback, ActivationStats, ShortEpochCallback,
    SkipToEpoch,
)  # fmt: skip
_ONLOOKER_NAME = re.compile(
    r"(Log|Logger|Logging|Save|Saver|(?<!Gradient)(?<!Activation)Checkpoint(er)?|Resume|Tracker|CollectData"
    r"|TensorBoard|Wandb|Comet|AzureML|Neptune|ML[Ff]low)(?![a-z])"
)
_LR = 1e-7  # the steps are real, and the weights stay clear of overflow, which would change their speed


def is_onlooker(cb: Any) -> bool:
    """Whether a callback checkpoints, logs, tracks or cuts a fit short, as opposed to shaping its steps."""
    if isinstance(cb, Recorder):  # its work is part of every step, and other callbacks read it
        return False
    own = vars(cb).keys() | set(dir(type(cb)))
    return (
        isinstance(cb, _ONLOOKERS)
        or ("remove_on_fetch" in own and bool(cb.remove_on_fetch))
        or any(_ONLOOKER_NAME.search(kind.__name__) for kind in type(cb).__mro__)
        or ("after_epoch" in own and own.isdisjoint(STEP_EVENTS) and not isinstance(cb, Wrapper))
    )  # fmt: skip


def is_users(cb: Any) -> bool:
    """Whether a callback is neither fastai's nor ours."""
    return type(cb).__module__.partition(".")[0] not in ("fastai", "fastbatch")


class _Unfinished(Wrapper):
    """Callbacks save and report when something ends, so here nothing ends. The snapshot clears up in their place."""

    depth = -300

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        if name not in ("after_train", "after_validate", "after_epoch", "after_fit"):
            inner(name)

    def wrap_save(self, inner: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """Nothing is written."""

    wrap_export = wrap_save


class Sandbox:
    """Runs one fit after another, each from the state that the learner has now."""

    def __init__(self, learn: Learner) -> None:
        if any(nn.parameter.is_lazy(p) for p in learn.model.parameters()):
            raise ValueError(
                "The model has lazy layers, which a trial would initialise for good. Run one batch through it first, "
                "as in learn.model(*learn.dls.one_batch()[:-1])."
            )
        self.learn = learn
        device = getattr(learn.dls, "device", default_device())
        self.device = torch.device(next(learn.model.parameters()).device if device is None else device)
        self.onlookers = [cb for cb in learn.cbs if is_onlooker(cb)]
        with rng.aside():
            self.loaders = [_twin(dl) for dl in learn.dls.loaders]
            self._snapshot = Snapshot(learn, map(_source, learn.dls.loaders), self.onlookers)

    @property
    def cold_cache(self) -> bool:
        """Whether the training loader has a cache that the trials do without."""
        own, twin = self.learn.dls.loaders[0], self.loaders[0]
        return isinstance(own, PlannedLoader) and bool(own.feed.options.cache) and not twin.feed.options.cache

    def close(self) -> None:
        """End the workers of the copied loaders, and undo whatever has been done between trials."""
        self._snapshot.restore()
        for dl in self.loaders:
            if isinstance(dl, PlannedLoader):
                dl.close()

    @contextmanager
    def entered(self, *, solo: bool = False, without: tuple[type, ...] = ()) -> Iterator[Hooks]:
        """The learner, made ready for a trial. With `solo`, it waits for no other rank."""
        learn, device = self.learn, self.device
        with ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.enter_context(rng.aside())
            if device.type != "cpu":
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            stack.enter_context(_autocast_unwound())
            stack.enter_context(no_hidden_gathers())
            if solo:
                stack.enter_context(alone())
                _drop_collectives(learn)
            hooks = Hooks.of(learn)
            stack.callback(hooks.close_adopted)
            left_out = [cb for cb in learn.cbs if cb in self.onlookers or isinstance(cb, without)]
            for cb in left_out:
                hooks.detach(cb)
                if isinstance(cb, ProgressCallback):  # bars that show nothing, for callbacks that write to them
                    stack.enter_context(patched(cb, mbar=MasterBar([], ProgressBar), pbar=ProgressBar([])))
            hooks.attach(_Unfinished())
            learn.cbs, learn.logger = L([cb for cb in learn.cbs if cb not in left_out]), noop
            learn.lr_finder = SimpleNamespace(num_it=0)  # the sign by which callbacks know to stand down
            learn.dls = copy(learn.dls)
            learn.dls.loaders = list(self.loaders)
            yield hooks

    def fit(self, wrappers: Sequence[Wrapper]) -> None:
        """Start a fit with `wrappers` in it. Call it inside `entered`."""
        for wrapper in wrappers:
            Hooks.of(self.learn).attach(wrapper)
        self.learn.fit(1, lr=_LR)

    def feed(self, index: int) -> Feed:
        """The feed of a loader, with the sizes, workers and sharding that the learner's callbacks give it."""
        with self.entered() as hooks:
            feed = hooks.feed(hooks.loader(self.loaders[index], training=not index))
        feed.source.set_split()
        return replace(feed, options=replace(feed.options, training=not index))


def _source(dl: Any) -> Source:
    return dl.feed.source if isinstance(dl, PlannedLoader) else source_for(dl)


def _twin(dl: Any) -> Any:
    """A loader of the same kind, with a plan and workers of its own."""
    source = _source(dl)
    if isinstance(dl, PlannedLoader):
        own: dict[str, Any] = {"clock": deepcopy(dl.feed.clock), "pool": Pool(), "ledger": Ledger(), "learned": {}}
        own["family"] = Family()
        feed = replace(dl.feed, source=source.clone(), **own)
        if _has_filled_cache(dl):
            feed.family = dl.feed.family
        else:  # one that filled up meanwhile would make each trial faster than the last
            feed.options = replace(feed.options, cache=False)
        return PlannedLoader(feed)
    if source.dl is dl:
        return source.clone().dl
    if isinstance(dl, data.DataLoader):
        dl = copy(dl)
        _private.forget_workers(dl)
    return dl


def _has_filled_cache(dl: PlannedLoader) -> bool:
    if not dl.feed.options.cache or not dl.feed.clock.passes:
        return False
    shelf = dl.feed.builder().shelf
    return shelf is not None and shelf.store.missing < shelf.store.n / 2


def _drop_collectives(learn: Learner) -> None:
    """Take the model out of a `DistributedDataParallel` of the user's own, and make its SyncBatchNorm local."""
    if isinstance(learn.model, DistributedDataParallel):
        learn.model = learn.model.module
    for module in learn.model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            vars(module)["forward"] = partial(nn.BatchNorm2d.forward, module)


@contextmanager
def _autocast_unwound() -> Iterator[None]:
    """fastai enters autocast in one event and leaves it in another, so an error in between leaves it on for good."""

    def depth() -> int:
        torch.autocast_increment_nesting()
        return torch.autocast_decrement_nesting()

    before = depth()
    modes = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")}
    try:
        yield
    finally:
        for _ in range(depth() - before):
            torch.autocast_decrement_nesting()
        for kind, (enabled, dtype) in modes.items():
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.clear_autocast_cache()
