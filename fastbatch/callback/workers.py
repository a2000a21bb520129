"""Worker counts for a fit."""

# %% ../../nbs/loaders.ipynb #api
from dataclasses import replace
from typing import Any

from fastbatch.data.loader_state import LoaderState
from fastbatch.loop.callback import HookedCallback
from fastbatch.utils import checks


class WorkersCallback(HookedCallback):
    """Sets worker counts while it is attached. The learner's loaders are not changed, and neither are their sizes."""

    def __init__(
        self,
        num_workers: checks.Workers = "auto",  # Per process
        val_num_workers: checks.Workers | None = None,  # As `num_workers` unless given
        **unknown: Any,
    ) -> None:
        checks.known_options("WorkersCallback", unknown, ["num_workers", "val_num_workers"])
        self.num_workers = checks.worker_count("num_workers", num_workers)
        own = num_workers if val_num_workers is None else val_num_workers
        self.val_num_workers = checks.worker_count("val_num_workers", own)

    def adjust_loader(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        if dl_state.source.batches(dl_state.layout) < 2 and not dl_state.options.training:  # as in `predict`
            return dl_state
        count = self.num_workers if dl_state.options.training else self.val_num_workers
        return replace(dl_state, options=replace(dl_state.options, num_workers=count))
