"""Handing a batch to the learner without moving or casting tensors that need neither."""

from typing import Any

from fastai.learner import CastToTensor
from fastcore.basics import defaults
from torch import Tensor

from fastbatch import compat
from fastbatch.utils.packages import keeps_fastai_methods


def _is_plain(tensors: Any) -> bool:
    return type(tensors) is tuple and all(type(t) is Tensor for t in tensors)


def cast_to_tensor(cb: Any) -> None:
    """Do what `CastToTensor.before_batch` does."""
    if not (_is_plain(cb.learn.xb) and _is_plain(cb.learn.yb)):
        CastToTensor.before_batch(cb)


class BatchSetter:
    """Sets `learn.xb` and `learn.yb` for the batches of one pass."""

    def __init__(self, learn: Any) -> None:
        self.learn = learn
        self._counted: tuple[Any, ...] = ()  # what the number of inputs depends on
        self._inputs = 0

    def set(self, batch: Any) -> None:
        """Move `batch` to the model's device, and split it."""
        learn = self.learn
        is_usual = type(batch) is tuple and keeps_fastai_methods(learn, compat.BATCH_MOVER, compat.BATCH_SPLITTER)
        if not (is_usual and self._is_in_place(batch)):
            batch = getattr(learn, compat.BATCH_MOVER)(batch)
        # `dls.n_inp` is searched for through the loader and the dataset, which takes as long as a small layer.
        counted = (id(learn.dls), vars(learn.dls).get("n_inp"), len(batch)) if is_usual else None
        if counted == self._counted:
            learn.xb, learn.yb = batch[: self._inputs], batch[self._inputs :]
        else:
            getattr(learn, compat.BATCH_SPLITTER)(batch)
            if counted is not None:
                self._counted, self._inputs = counted, len(learn.xb)

    def _is_in_place(self, batch: tuple[Any, ...]) -> bool:
        if not _is_plain(batch) or defaults.use_cuda is False:
            return False
        device = next(self.learn.model.parameters()).device
        return all(t.device == device for t in batch)
