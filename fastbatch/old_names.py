"""The names under which released versions stored or exported things that have since moved.

A pickle holds the module, the class name and the attribute names of each object. Importing this module makes the old
names resolve, so that old pickles load. When you rename a class that a pickled loader holds, add a row to `MOVED`.
"""

import sys
from types import ModuleType
from typing import Any

from fastbatch.data.bad_items import BadItemLog
from fastbatch.data.epoch_seed import EpochSeed, StockEpochSeed
from fastbatch.data.loader_state import LoaderState, ProbeResults, SharedLoaderState
from fastbatch.data.steps import Layout
from fastbatch.errors import RankError
from fastbatch.tune.diagnose.report import Advice, Diagnosis


def _with_old_attributes(cls: type, **new_names: str) -> type:
    """Return a class whose unpickled instances rename their attributes and then become instances of `cls`."""

    def set_state(self: Any, state: dict[str, Any]) -> None:
        vars(self).update({new_names.get(name, name): value for name, value in state.items()})
        self.__class__ = cls

    return type(cls.__name__, (cls,), {"__setstate__": set_state})


#: By old module, each old name and what it is today.
MOVED: dict[str, dict[str, Any]] = {
    "fastbatch.data.bad_items": {"Ledger": BadItemLog},
    "fastbatch.data.clock": {"Clock": EpochSeed, "StockClock": StockEpochSeed},
    "fastbatch.data.feed": {
        "Feed": _with_old_attributes(
            LoaderState, clock="epoch_seed", ledger="bad_item_log", family="shared", learned="probed"
        ),
        "Family": SharedLoaderState,
        "Learned": ProbeResults,
    },
    "fastbatch.data.tasks": {"Layout": Layout},
    "fastbatch.distributed.team": {"RankError": RankError},
    "fastbatch.tune.report": {"Advice": Advice, "Diagnosis": Diagnosis},
}

for _name, _contents in MOVED.items():
    _module = sys.modules.setdefault(_name, ModuleType(_name))
    vars(_module).update(_contents)
    _package, _, _last = _name.rpartition(".")
    setattr(sys.modules[_package], _last, _module)
