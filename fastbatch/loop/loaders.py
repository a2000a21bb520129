"""The loaders that a learner's passes iterate in place of its own, which are never changed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from operator import is_
from typing import Any

from fastai.learner import Learner
from torch.utils import data

from fastbatch.data.epoch_seed import EpochSeed, StockEpochSeed, TorchGenerator
from fastbatch.data.fingerprint import fingerprint
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources import source_for, stock
from fastbatch.loop.wrapper import Wrapper
from fastbatch.plan import derive_seed
from fastbatch.utils import rng


@dataclass
class OpenPass:
    """A pass that is under way."""

    given: Any  # the loader that fastai or a callback put in `learn.dl`
    dl: Any  # the loader that the pass iterates
    first_step: int = 0  # of the plan; a later one if the pass is being resumed


class Loaders:
    """Makes the loader for each pass of one learner, and keeps a `LoaderState` for each stock loader that it meets."""

    def __init__(self, learn: Learner, adjusting: Callable[[], Sequence[Wrapper]]) -> None:
        self.learn = learn
        self.adjusting = adjusting  # returns the wrappers that adjust loaders, in the order in which they do
        self.open_passes: list[OpenPass] = []  # more than one if a callback validates in mid-pass
        # These three go by `id`. An entry also holds its object, so that the id cannot be reused.
        self.stock_states: dict[int, tuple[Any, LoaderState]] = {}
        self._torch_settings: dict[int, list[Any]] = {}  # of each torch loader, when it was last wrapped
        self._fingerprints: dict[int, tuple[Any, int, dict[str, Any]]] = {}

    def for_pass(self, dl: Any, training: bool) -> Any:
        """Return the loader that a pass over `dl` iterates: `dl` itself, or one with the wrappers' adjustments."""
        wrappers = self.adjusting()
        if not wrappers or (isinstance(dl, list) and not self._is_learners(dl)):
            return dl
        dl_state = self.dl_state(dl)
        dl_state = replace(dl_state, options=replace(dl_state.options, training=training))
        for wrapper in wrappers:
            dl_state = wrapper.adjust_loader(dl_state, dl)
        dl_state.check()
        return PlannedLoader(dl_state, dl)

    def _is_learners(self, dl: Any) -> bool:
        return any(dl is own for own in self.learn.dls.loaders)

    def dl_state(self, dl: Any) -> LoaderState:
        """Return the state of one of our loaders, or the one kept for a stock loader, with its present settings."""
        if isinstance(dl, PlannedLoader):
            dl.follow_generator()
            return dl.dl_state
        if id(dl) not in self.stock_states:
            self.stock_states[id(dl)] = dl, self._new_state(dl)
        _, dl_state = self.stock_states[id(dl)]
        if isinstance(dl, data.DataLoader):
            settings = stock.torch_settings(dl)
            if not all(map(is_, settings, self._torch_settings.get(id(dl), settings))):
                dl_state.source = dl_state.source.rewrapped(dl)
                dl_state.source.fastai_order = True
            self._torch_settings[id(dl)] = settings
        dl_state.options = dl_state.source.options()
        if dl_state.generator is not None:
            PlannedLoader(dl_state).follow_generator()
        return dl_state

    def _new_state(self, dl: Any) -> LoaderState:
        source = source_for(dl)
        source.fastai_order = True
        if source.dl is dl:
            return LoaderState(source, source.options(), StockEpochSeed(dl))
        # A loader that is passed to `get_preds` comes here at each call, and must get a new seed, as torch gives it.
        with rng.fork_rng() if self._is_learners(dl) else nullcontext():
            seed = derive_seed(rng.draw_seed(), source.dl.n)
        dl_state = LoaderState(source, source.options(), EpochSeed(seed))
        dl_state.epoch_seed.root = StockEpochSeed.root
        if dl is self.learn.dls.loaders[0]:
            dl_state.generator = TorchGenerator.of(dl, seed)
        return dl_state

    def close_stock_loaders(self) -> None:
        """End the workers that we started for stock loaders. Keep only the states whose seed exists nowhere else."""
        for key, (dl, dl_state) in list(self.stock_states.items()):
            dl_state.close()
            if not (self._is_learners(dl) and type(dl_state.epoch_seed) is EpochSeed):
                del self.stock_states[key]
                self._torch_settings.pop(key, None)

    def fingerprint(self, dl: Any) -> dict[str, Any]:
        """Return the fingerprint of the data in `dl`. For a learner's own dataset it is taken once for each size."""
        dl_state = self.dl_state(dl)
        dataset, n = dl_state.source.dl.dataset, dl_state.source.dl.n
        if id(dataset) not in self._fingerprints or self._fingerprints[id(dataset)][1] != n:
            if not any(getattr(own, "dataset", own) is dataset for own in self.learn.dls.loaders):
                return fingerprint(dl_state)
            self._fingerprints[id(dataset)] = dataset, n, fingerprint(dl_state)
        return self._fingerprints[id(dataset)][2]
