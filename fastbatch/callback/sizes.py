"""Batch sizes for a fit."""

# %% ../../nbs/loaders.ipynb #api
from dataclasses import replace
from typing import Any

from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import checked, doubled_by_default, for_training, for_validation
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Position
from fastbatch.utils import checks


class BatchSizeCallback(HookedCallback):
    """Sets batch sizes while it is attached. The learner's loaders are not changed, and neither are their workers."""

    position = Position.BATCH_SIZE

    def __init__(
        self,
        bs: int | None = None,  # Training batch size per process; the loader's own unless given
        val_bs: int | None = None,  # Validation batch size per process
        val_mult: float | None = None,  # That size as a multiple of `bs`; 2 unless you had set one apart from `bs`
        **unknown: Any,
    ) -> None:
        given = {"bs": bs, "val_bs": val_bs, "val_mult": val_mult}
        checks.known_options("BatchSizeCallback", unknown, given)
        self.given = checked(given)

    def adjust_loader(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        options, loaders = dl_state.options, self.learn.dls.loaders
        if options.training:
            return replace(dl_state, options=for_training(options, self.given))
        old_bs, *val_sizes = (self.hooks.loaders.dl_state(own).options.bs for own in loaders)
        if options.bs not in val_sizes:  # a loader passed to `get_preds` with a size of its own
            return dl_state
        if not isinstance(dl, PlannedLoader) and dl_state.source.in_workers:
            options = doubled_by_default(options, old_bs)
        return replace(dl_state, options=for_validation(options, self.given, self.given.get("bs", old_bs)))
