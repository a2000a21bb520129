"""Reading a column of a `Datasets` without the overhead that, for a small image, is as much as decoding it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import Any

import torch
from fastai.data.core import TfmdLists
from fastai.data.transforms import Categorize, parent_label
from fastai.torch_core import TensorCategory
from fastcore.foundation import L
from fasttransform import Pipeline, Transform

from fastbatch import compat
from fastbatch.data.sources import stock


def column_reader(column: Any, count: int | None = None) -> Callable[[int], Any]:
    """Return a function from `key` to `column[key]`. With `count`, only `transforms[:count]` are applied."""
    if count is None and (type(column) is not TfmdLists or type(column.tfms) is not Pipeline):
        return column.__getitem__  # type: ignore[no-any-return]
    tfms = stock.transforms(column.tfms)
    return _Reader(column, [_step(tfm, column.tfms.split_idx) for tfm in tfms[:count]])


@dataclass
class _Reader:
    column: Any
    steps: list[Callable[[Any], Any]]

    def __call__(self, key: int) -> Any:
        items = self.column.items
        value = items[key] if type(items) is list else L(items, use_list=None)[key]
        for step in self.steps:
            value = step(value)
        return value


def _step(tfm: Any, split_idx: int | None) -> Callable[[Any], Any]:
    """Return the call that a `Pipeline` makes of `tfm`, or a shorter one for two of fastai's labelling steps."""
    call = partial(tfm, split_idx=split_idx)
    if not isinstance(tfm, Transform) or tfm.split_idx is not None:
        return call
    if stock.wrapped_function(tfm) is parent_label:
        return partial(_parent_label, call)
    if type(tfm) is Categorize and "encodes" not in vars(tfm):
        own = all(method.implementation.__module__.startswith("fastai.") for method in Categorize.encodes.methods)
        return partial(_category, call, tfm) if own else call
    return call


def _parent_label(call: Callable[[Any], Any], file: Any) -> Any:
    return file.parent.name if isinstance(file, PurePath) else call(file)


def _category(call: Callable[[Any], Any], tfm: Any, label: Any) -> Any:
    index = tfm.vocab.o2i.get(label) if type(label) in (str, int, bool) else None
    if type(index) is not int:
        return call(label)
    return compat.retyped(torch.scalar_tensor(index, dtype=torch.int64), TensorCategory)
