"""Saving a learner's state before the trials, and restoring it in place after each."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from fastai.learner import Learner
from torch import Tensor

from fastbatch.data.sources.base import Source
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.loaders import Loaders
from fastbatch.sampler import DistributedBatchSampler
from fastbatch.utils.rollback import COLLECTIONS, DATA, FEW, MAPPINGS, Rollback


class Snapshot(Rollback):
    """A copy of the state of the model, optimizer and callbacks, and of the data's settings and random generators."""

    def __init__(self, learn: Learner, sources: Iterable[Source], ignored: Iterable[Any]) -> None:
        super().__init__()
        self._seen = {id(obj): obj for obj in ignored}  # held, so that no id is reused during the walk
        self._data: list[Any] = list(sources)
        self._datasets = {id(source.dl.dataset) for source in self._data}
        # Data comes second: a transform that holds the model must not be the way by which that is first reached.
        self._walk([learn, *learn.model.parameters(), *learn.model.buffers()], self.note)
        self._walk(self._data, self._note_data)

    def opens(self, kind: type) -> bool:
        return issubclass(kind, Source | Hooks | Loaders | DistributedBatchSampler) or super().opens(kind)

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
