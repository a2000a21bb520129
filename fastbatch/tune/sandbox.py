"""Running fits that leave no trace: they use copies of the loaders, save and log nothing, and are undone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner
from fastai.torch_core import default_device
from fastcore.foundation import L
from fastcore.imports import noop
from fastprogress.fastprogress import MasterBar, ProgressBar
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from fastbatch import compat, fastai_patches
from fastbatch.callback.to_fast import FastLoaders
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources import Source, source_for
from fastbatch.distributed.local import skip_collectives
from fastbatch.distributed.sync_bn import find_sync_bn_layers
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.loaders import Loaders
from fastbatch.loop.patcher import Patcher, Slot
from fastbatch.loop.wrapper import Wrapper
from fastbatch.sampler import DistributedBatchSampler
from fastbatch.tune.left_out import END_EVENTS, is_left_out, is_users
from fastbatch.utils import rng
from fastbatch.utils.log import logger
from fastbatch.utils.parameters import refuse_lazy
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import COLLECTIONS, DATA, FEW, MAPPINGS, Rollback

_OURS = (Source, Hooks, Loaders, Patcher, Slot, DistributedBatchSampler)  # whose attributes a trial changes


class Sandbox:
    """Runs one fit after another, each from the state that the learner had when the sandbox was made."""

    def __init__(self, learn: Learner) -> None:
        refuse_lazy(learn.model.parameters(), "The model has lazy layers, which a trial would initialise for good.")
        self.learn = learn
        device = getattr(learn.dls, "device", default_device())
        self.device = torch.device(next(learn.model.parameters()).device if device is None else device)
        self.left_out = [cb for cb in learn.cbs if is_left_out(cb)]
        logger.debug("Trials leave out these callbacks: %s.", [type(cb).__name__ for cb in self.left_out])
        self._states: list[LoaderState] = []  # which may hold workers
        with rng.fork_rng(), ExitStack() as stack:
            untouched = [cb for cb in self.left_out if not isinstance(cb, Wrapper)]
            self._snapshot = _Snapshot(learn, map(_source, learn.dls.loaders), untouched)
            stack.callback(self._snapshot.restore)
            for cb in learn.cbs:
                if isinstance(cb, FastLoaders):  # as the next fit would
                    cb.convert()
            self._dls, self.loaders = copy(learn.dls), [_copy_loader(dl) for dl in learn.dls.loaders]
        with self.entered():
            #: Whether a fit iterates the stock training loader itself, as it does unless a callback of ours adjusts it.
            self.uses_stock_loader = not isinstance(self._for_pass(0), PlannedLoader)

    @property
    def cold_cache(self) -> bool:
        """Whether the training loader has a cache that is not yet filled, and that the trials therefore do without."""
        original, copied = self._dls.loaders[0], self.loaders[0]
        return isinstance(original, PlannedLoader) and bool(original.cache) and not copied.cache

    def close(self) -> None:
        """End the trials' workers, and undo whatever has been done between trials."""
        self._snapshot.restore()
        for dl_state in (*self._states, *(dl.dl_state for dl in self.loaders if isinstance(dl, PlannedLoader))):
            dl_state.close()

    @contextmanager
    def entered(self, *, solo: bool = False, without: tuple[type, ...] = (), cbs: Sequence[Any] = ()) -> Iterator[None]:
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
            left_out = [cb for cb in learn.cbs if cb in self.left_out or isinstance(cb, (FastLoaders, *without))]
            learn.remove_cbs([cb for cb in left_out if isinstance(cb, Wrapper)])
            learn.cbs = L([cb for cb in learn.cbs if cb not in left_out])  # others can still read `learn.progress`
            learn.add_cbs(cbs)
            stack.callback(Hooks.of(learn).loaders.close_stock_loaders)
            for cb in left_out:
                if isinstance(cb, ProgressCallback):  # bars that show nothing, for callbacks that write to them
                    stack.enter_context(patched(cb, mbar=MasterBar([], ProgressBar), pbar=ProgressBar([])))
            for cb in filter(is_users, learn.cbs):  # a trial never gets to these, but a callback may call `validate`
                stack.enter_context(patched(cb, **dict.fromkeys(END_EVENTS, noop)))
            learn.logger = learn.save = learn.export = noop
            learn.lr_finder = SimpleNamespace(num_it=0)  # callbacks that do nothing in lr_find look for this
            learn.dls = copy(self._dls)
            learn.dls.loaders = list(self.loaders)
            yield

    def _for_pass(self, index: int) -> Any:
        return Hooks.of(self.learn).loaders.for_pass(self.loaders[index], training=not index)

    def dl_state(self, index: int) -> LoaderState:
        """Return a loader's state, with the sizes, workers and sharding that the learner's callbacks give it."""
        with self.entered():
            dl_state = Hooks.of(self.learn).loaders.dl_state(self._for_pass(index))
        self._states.append(dl_state)
        return replace(dl_state, options=replace(dl_state.options, training=not index))

    @cached_property
    def train_state(self) -> LoaderState:
        """That state for the training loader."""
        return self.dl_state(0)


class _Snapshot(Rollback):
    """A copy of the state of the model, optimizer and callbacks, and of the data's settings and random generators.

    State dicts would not do: they lack gradients, hooks, an RNN's hidden state, and all that most callbacks keep.
    """

    def __init__(self, learn: Learner, sources: Iterable[Source], ignored: Iterable[Any]) -> None:
        self._seen = {id(obj): obj for obj in ignored}  # held, so that no id is reused during the walk
        self._data: list[Any] = list(sources)
        self._datasets = {id(source.dl.dataset) for source in self._data}
        super().__init__([*learn.cbs, learn.model, learn.loss_func, *(source.dl.dataset for source in self._data)])
        # Data comes second: a transform that holds the model must not be the way by which that is first reached.
        self._walk([learn, *learn.model.parameters(), *learn.model.buffers()], self.note)
        self._walk(self._data, self._note_data)

    def opens(self, kind: type) -> bool:
        return issubclass(kind, _OURS) or super().opens(kind)

    def _walk(self, pending: list[Any], note: Callable[[Any], Iterable[Any]]) -> None:
        while pending:
            obj = pending.pop()
            if id(obj) in self._seen:
                continue
            if pending is not self._data and (issubclass(type(obj), (*DATA, Source)) or id(obj) in self._datasets):
                self._data.append(obj)
            else:
                self._seen[id(obj)] = obj
                pending.extend(note(obj))

    def _note_data(self, obj: Any) -> Iterable[Any]:
        kind = type(obj)
        if issubclass(kind, Tensor | np.ndarray) or (kind in (*MAPPINGS, *COLLECTIONS, tuple) and len(obj) > FEW):
            return ()
        return self.note(obj)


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
