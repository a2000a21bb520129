"""Pickling a pass's data for workers that are not forked."""

import io
import pickle
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from pathlib import PurePath
from typing import Any

import pandas as pd
import torch
from fastai.data.core import FilteredBase
from fastai.data.load import DataLoader
from fastcore.foundation import L
from fasttransform import Pipeline, Transform
from PIL.Image import Image
from torch import Tensor
from torch.multiprocessing.reductions import reduce_typed_storage
from torch.utils.data import Dataset

from fastbatch import compat
from fastbatch.data.build import Builder
from fastbatch.data.shared_memory import SharedFile
from fastbatch.data.workers import transport
from fastbatch.utils import global_settings, notebook_patches, packages, pickling
from fastbatch.utils.tensors import is_plain_data, with_type

#: The classes whose patches a worker gets. That of another, such as `Learner`, may refer to what cannot be pickled.
_OF_LOADING = (
    DataLoader, Dataset, FilteredBase, Image, L, pd.DataFrame, pd.Series, Pipeline, PurePath, Tensor, torch.nn.Module,
    Transform,
)  # fmt: skip


@dataclass
class Parcel:
    """A builder that has been pickled once for all workers, with what they `share` set aside.

    Each of those objects travels as a handle that only one process can open.
    """

    pickled: bytes
    shared: list[Any]
    settings: dict[str, Any]

    @classmethod
    def of(cls, builder: Builder) -> "Parcel":
        """Return a copy of `builder` as it is now. Lambdas and what a notebook defines are included."""
        patches = notebook_patches.find(*_OF_LOADING)
        with builder.source.without_main_process_parts():
            pickler = _Pickler(file := io.BytesIO())
            pickler.dump((builder, patches))
        return cls(file.getvalue(), pickler.shared, global_settings.get_state(global_settings.OF_LOADING))

    @property
    def only_at_start(self) -> bool:
        """Whether it holds a lock, a queue or a shared value, which a process can be given only as it starts."""
        return any(map(_is_from_multiprocessing, self.shared))

    def for_one_worker(self) -> bytes:
        """Return this parcel as bytes for `pickle.loads` in a running worker."""
        return bytes(ForkingPickler.dumps(self))

    def open(self) -> Builder:
        """Return the builder, and give this process the sender's settings and patches."""
        shared = self.shared

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                found = super().find_class(module, name)
                return shared.__getitem__ if found is _set_aside else found

        contents: tuple[Builder, list[notebook_patches.Patch]] = Unpickler(io.BytesIO(self.pickled)).load()
        builder, patches = contents
        notebook_patches.apply(patches)
        global_settings.set_state(self.settings)
        return builder


def _set_aside(index: int) -> None:
    """Stands in a pickle for the function that looks up an object in `Parcel.shared`."""


def _is_from_multiprocessing(obj: Any) -> bool:
    return packages.package_of(type(obj)) in ("multiprocessing", "ctypes")


class _Pickler(pickling.Pickler):
    for_new_process = True

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.shared: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is torch.UntypedStorage and not obj.is_shared():
            if obj.nbytes() < transport.INLINE_BYTES:
                return transport.reduce_small_storage(obj)
            # torch would move the original to shared memory, where a worker's writes would outlast the pass.
            return self._share(obj.clone().share_memory_())
        if kind is torch.UntypedStorage or kind is SharedFile or _is_from_multiprocessing(obj):
            return self._share(obj)
        if kind is Tensor and obj.is_cuda:
            return self._share(obj.detach())
        if issubclass(kind, Tensor) and kind is not Tensor and is_plain_data(obj):
            return with_type, (compat.retyped(obj, Tensor), kind, vars(obj))
        return reduce_typed_storage(obj) if kind is torch.TypedStorage else super().reducer_override(obj)

    def _share(self, obj: Any) -> Any:
        self.shared.append(obj)
        return _set_aside, (len(self.shared) - 1,)
