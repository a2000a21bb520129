"""The names under which released versions stored things that have since moved.

A pickle holds the module, the class name and the attribute names of each object. Importing this module makes the old
names resolve, so that old pickles load. When you rename a class that a pickled loader holds, add a row to `MOVED`.
A new attribute of such a class needs a default in the class. tests/integration/test_stored.py loads the old pickles.
"""

import sys
from types import ModuleType
from typing import Any

from fastbatch.data.bad_items import BadItemLog
from fastbatch.data.epoch_seed import EpochSeed, StockEpochSeed
from fastbatch.data.loader_state import LoaderState, ProbeResults, SharedLoaderState
from fastbatch.data.sources.base import Source
from fastbatch.data.steps import Layout
from fastbatch.data.workers.pool import WorkerPool


class _Feed(LoaderState):
    """Unpickles a state that has the attribute names of release 3d041eb, and then becomes a `LoaderState`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        new_names = {"clock": "epoch_seed", "ledger": "bad_item_log", "family": "shared", "learned": "probed"}
        vars(self).update({new_names.get(name, name): value for name, value in state.items()})
        self.__class__ = LoaderState  # type: ignore[assignment]


#: By old module, each old name and what it is today.
MOVED: dict[str, dict[str, Any]] = {
    "fastbatch.data.bad_items": {"Ledger": BadItemLog},
    "fastbatch.data.clock": {"Clock": EpochSeed, "StockClock": StockEpochSeed},
    "fastbatch.data.feed": {"Feed": _Feed, "Family": SharedLoaderState, "Learned": ProbeResults},
    "fastbatch.data.sources.indexed": {"IndexedSource": Source},
    "fastbatch.data.tasks": {"Layout": Layout},
    "fastbatch.data.workers.pool": {"Pool": WorkerPool},
}

for _name, _contents in MOVED.items():
    _module = sys.modules.setdefault(_name, ModuleType(_name))
    vars(_module).update(_contents)
    _package, _, _last = _name.rpartition(".")
    setattr(sys.modules[_package], _last, _module)
