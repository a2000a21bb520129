"""Running fits that leave no trace: they use copies of the loaders, save and log nothing, and are undone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner
from fastai.torch_core import default_device
from fastcore.foundation import L
from fastcore.imports import noop
from fastprogress.fastprogress import MasterBar, ProgressBar
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from fastbatch import compat, fastai_patches
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources import source_for
from fastbatch.data.sources.base import Source
from fastbatch.distributed.local import skip_collectives
from fastbatch.distributed.sync_bn import find_sync_bn_layers
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.order import Position
from fastbatch.loop.wrapper import Method, Wrapper
from fastbatch.tune.trial.observers import is_observer
from fastbatch.tune.trial.snapshot import Snapshot
from fastbatch.utils import rng
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

_LR = 1e-7  # the steps are real, and the weights stay clear of overflow, which would change their speed


class _NoSaving(Wrapper):
    """Drops saves, and the events in which callbacks save and report. The snapshot cleans up in their place."""

    position = Position.TRIAL_NO_SAVING

    def wrap_event(self, inner: Method, name: str) -> None:
        if name not in ("after_train", "after_validate", "after_epoch", "after_fit"):
            inner(name)

    def wrap_save(self, inner: Method, *args: Any, **kwargs: Any) -> None:
        """Write nothing."""

    wrap_export = wrap_save


class Sandbox:
    """Runs one fit after another, each from the state that the learner had when the sandbox was made."""

    def __init__(self, learn: Learner) -> None:
        if any(nn.parameter.is_lazy(p) for p in learn.model.parameters()):
            raise ValueError(
                "The model has lazy layers, which a trial would initialise for good. Run one batch through it first, "
                "as in learn.model(*learn.dls.one_batch()[:-1])."
            )
        self.learn = learn
        device = getattr(learn.dls, "device", default_device())
        self.device = torch.device(next(learn.model.parameters()).device if device is None else device)
        self.observers = [cb for cb in learn.cbs if is_observer(cb)]
        logger.debug("Trials leave out these callbacks: %s.", [type(cb).__name__ for cb in self.observers])
        with rng.fork_rng():
            self.loaders = [_copy_loader(dl) for dl in learn.dls.loaders]
            self._snapshot = Snapshot(learn, map(_source, learn.dls.loaders), self.observers)

    @property
    def cold_cache(self) -> bool:
        """Whether the training loader has a cache that is not yet filled, and that the trials therefore do without."""
        original, copied = self.learn.dls.loaders[0], self.loaders[0]
        return isinstance(original, PlannedLoader) and bool(original.cache) and not copied.cache

    def close(self) -> None:
        """End the workers of the copied loaders, and undo whatever has been done between trials."""
        self._snapshot.restore()
        for dl in self.loaders:
            if isinstance(dl, PlannedLoader):
                dl.close()

    @contextmanager
    def entered(self, *, solo: bool = False, without: tuple[type, ...] = ()) -> Iterator[Hooks]:
        """Prepare the learner for a trial, and restore it afterwards. With `solo`, it waits for no other rank."""
        learn, device = self.learn, self.device
        with ExitStack() as stack:
            stack.callback(self._snapshot.restore)
            stack.enter_context(rng.fork_rng())
            if device.type != "cpu":
                stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
            stack.enter_context(fastai_patches.without_gathers())
            if solo:
                stack.enter_context(skip_collectives())
                _drop_collectives(learn)
            hooks = Hooks.of(learn)
            stack.callback(hooks.loaders.close_stock_loaders)
            left_out = [cb for cb in learn.cbs if cb in self.observers or isinstance(cb, without)]
            for cb in left_out:
                hooks.detach(cb)
                if isinstance(cb, ProgressCallback):  # bars that show nothing, for callbacks that write to them
                    stack.enter_context(patched(cb, mbar=MasterBar([], ProgressBar), pbar=ProgressBar([])))
            hooks.attach(_NoSaving())
            learn.cbs, learn.logger = L([cb for cb in learn.cbs if cb not in left_out]), noop
            learn.lr_finder = SimpleNamespace(num_it=0)  # callbacks that do nothing in lr_find look for this
            learn.dls = copy(learn.dls)
            learn.dls.loaders = list(self.loaders)
            yield hooks

    def fit(self, wrappers: Sequence[Wrapper], cbs: Sequence[Any] = ()) -> None:
        """Start a fit with `wrappers` and `cbs` in it. Call it inside `entered`."""
        for wrapper in wrappers:
            Hooks.of(self.learn).attach(wrapper)
        self.learn.fit(1, lr=_LR, cbs=list(cbs))

    def dl_state(self, index: int) -> LoaderState:
        """Return a loader's state, with the sizes, workers and sharding that the learner's callbacks give it."""
        with self.entered() as hooks:
            dl_state = hooks.loaders.dl_state(hooks.loaders.for_pass(self.loaders[index], training=not index))
        dl_state.source.set_split()
        return replace(dl_state, options=replace(dl_state.options, training=not index))


def _source(dl: Any) -> Source:
    return dl.dl_state.source if isinstance(dl, PlannedLoader) else source_for(dl)


def _copy_loader(dl: Any) -> Any:
    """Return a copy of `dl` whose passes advance no seed and use no worker of the original."""
    source = _source(dl)
    if isinstance(dl, PlannedLoader):
        dl_state = LoaderState(source.clone(), dl.dl_state.options, deepcopy(dl.dl_state.epoch_seed), dl.dl_state.shard)
        if _has_filled_cache(dl):
            dl_state.shared = dl.dl_state.shared
        elif dl_state.options.cache:  # a cache that filled up meanwhile would make each trial faster than the last
            logger.debug("Trials run without the cache, since it is not yet filled.")
            dl_state.options = replace(dl_state.options, cache=False)
        return PlannedLoader(dl_state)
    if source.dl is dl:
        return source.clone().dl
    if isinstance(dl, data.DataLoader):
        dl = copy(dl)
        compat.forget_workers(dl)
    return dl


def _has_filled_cache(dl: PlannedLoader) -> bool:
    if not dl.dl_state.options.cache or not dl.dl_state.epoch_seed.passes:
        return False
    dataset_cache = dl.dl_state.builder().dataset_cache
    return dataset_cache is not None and dataset_cache.store.missing < dataset_cache.store.n / 2


def _drop_collectives(learn: Learner) -> None:
    """Take the model out of a `DistributedDataParallel` of the user's own, and make its SyncBatchNorm local."""
    if isinstance(learn.model, DistributedDataParallel):
        learn.model = learn.model.module
    for layer in find_sync_bn_layers(learn.model):
        vars(layer)["forward"] = partial(nn.BatchNorm2d.forward, layer)
