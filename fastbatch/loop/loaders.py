"""What a learner's passes iterate in place of its own loaders, which are never changed."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from operator import is_
from typing import Any

from fastai.learner import Learner
from torch.utils import data

from fastbatch.data.epoch_seed import EpochSeed, StockEpochSeed
from fastbatch.data.fingerprint import fingerprint
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources import source_for, stock
from fastbatch.plan import derive_seed
from fastbatch.utils import rng

#: Given the feed of a loader, and the loader, returns the feed for a pass over it.
Adjustment = Callable[[LoaderState, Any], LoaderState]


class Loaders:
    """Those of one learner. A stock loader is *adopted*: given a feed that keeps its clock and workers."""

    def __init__(self, learn: Learner, adjustments: Callable[[], Sequence[Adjustment]]) -> None:
        self.learn, self.adjustments = learn, adjustments
        self.adopted: dict[int, tuple[Any, LoaderState]] = {}
        self._settings: dict[int, list[Any]] = {}  # of adopted torch loaders, as they were when last wrapped
        self._fingerprints: dict[int, tuple[Any, int, dict[str, Any]]] = {}

    def for_pass(self, dl: Any, training: bool) -> Any:
        """What a pass over `dl` iterates."""
        adjustments = self.adjustments()
        if not adjustments or (isinstance(dl, list) and not any(dl is own for own in self.learn.dls.loaders)):
            return dl
        dl_state = self.dl_state(dl)
        dl_state = replace(dl_state, options=replace(dl_state.options, training=training))
        for adjust in adjustments:
            dl_state = adjust(dl_state, dl)
        dl_state.check()
        view = PlannedLoader(dl_state, dl)
        if training and dl is self.learn.dls.loaders[0] and len(self.learn.dls.loaders) > 1:
            view.next_up = self.for_pass(self.learn.dls.loaders[1], False)
        return view

    def dl_state(self, dl: Any) -> LoaderState:
        """The feed of our loader, or of an adopted one."""
        if isinstance(dl, PlannedLoader):
            return dl.dl_state
        if id(dl) not in self.adopted:
            source = source_for(dl)
            source.fastai_order = True
            # A loader passed to `get_preds` is adopted anew at each call, and must get a new seed, as torch gives it.
            with rng.fork_rng() if any(dl is own for own in self.learn.dls.loaders) else nullcontext():
                epoch_seed = (
                    StockEpochSeed(dl) if source.dl is dl else EpochSeed(derive_seed(rng.draw_seed(), source.dl.n))
                )
            self.adopted[id(dl)] = dl, LoaderState(source, source.options(), epoch_seed)
        dl_state = self.adopted[id(dl)][1]
        if isinstance(dl, data.DataLoader):
            settings = stock.torch_settings(dl)
            if not all(map(is_, settings, self._settings.get(id(dl), settings))):
                dl_state.source = dl_state.source.rewrapped(dl)
                dl_state.source.fastai_order = True
            self._settings[id(dl)] = settings
        dl_state.options = dl_state.source.options()
        return dl_state

    def close_adopted(self) -> None:
        """End the workers that we started for stock loaders, and forget all but the clocks that are our own."""
        for _, dl_state in self.adopted.values():
            dl_state.pool.close()
        current = {id(dl) for dl in self.learn.dls.loaders} if self.adopted else set()
        self.adopted = {
            key: entry
            for key, entry in self.adopted.items()
            if key in current and type(entry[1].epoch_seed) is EpochSeed
        }
        self._settings = {key: settings for key, settings in self._settings.items() if key in self.adopted}

    def fingerprint(self, dl: Any) -> dict[str, Any]:
        """That of the data in `dl`, as it was when first seen at its present size."""
        source = self.dl_state(dl).source
        dataset, n = source.dl.dataset, source.dl.n
        if id(dataset) not in self._fingerprints or self._fingerprints[id(dataset)][1] != n:
            if not any(getattr(own, "dataset", own) is dataset for own in self.learn.dls.loaders):
                return fingerprint(source)
            self._fingerprints[id(dataset)] = dataset, n, fingerprint(source)
        return self._fingerprints[id(dataset)][2]
