"""Describing a loader's data so that another process, on any mount point, can tell whether it has the same."""

import hashlib
import os
import zlib
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from fastai.data.transforms import CategoryMap
from fastcore.foundation import L
from torch import Tensor
from torch.utils.data import Dataset

from fastbatch.data.batch_transforms import overwriting_statistics
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.sources import stock

_SAMPLED = 2000  # evenly spaced items of a large dataset
_VALUES = 64  # evenly spaced values of an item that is held in memory
_DEPTH = 4

#: How to make each part of a fingerprint agree.
ADVICE = {
    "items": "For a random split, give it a `seed`, as in RandomSplitter(seed=42), or pass `valid_idx`. "
    "For files listed on several machines, sort them.",
    "size": "Use the same data and the same split in every process.",
    "vocabulary": "Pass the same `vocab`, or give a random split a `seed`.",
    "column order": "Pass `cat_names` and `cont_names` as lists: fastai infers them from a set, in any order.",
    **dict.fromkeys(
        ("statistics", "fixed statistics"), "Use Normalize.from_stats, or call set_seed before the loaders are built."
    ),
}


def fingerprint(dl_state: LoaderState) -> dict[str, Any]:
    """Return small values, under keys of `ADVICE`. They come from what the dataset and the batch transforms hold."""
    dl, dataset = dl_state.source.dl, dl_state.source.dl.dataset
    columns = [list(getattr(dataset, name, None) or ()) for name in ("cat_names", "cont_names", "y_names")]
    vocabularies = [getattr(dataset, name, None) for name in ("vocab", "classes")]
    tfms = [t for t in stock.transforms(dl.after_batch) if isinstance(getattr(t, "__dict__", {}).get("mean"), Tensor)]
    overwriting = overwriting_statistics(dl_state, tfms)
    fixed = [vars(tfm) for tfm in tfms if not any(tfm is other for other in overwriting)]
    tensors = [[own[name] for name in ("mean", "std") if isinstance(own.get(name), Tensor)] for own in fixed]
    statistics = [[f"{v:.4g}" for t in pair for v in t.flatten().tolist()] for pair in tensors]
    return {
        "column order": [str(name) for names in columns for name in names],
        "size": dl.n,
        "items": _digest(_items(dataset, _DEPTH)),
        "vocabulary": _digest(_vocabulary(vocabularies)),
        # Under another name if some are left out, since the "statistics" of a stored checkpoint include them all.
        "fixed statistics" if overwriting else "statistics": _digest(statistics),
        **({} if dl_state.options.presize is None else {"presize": dl_state.options.presize}),
    }


def _digest(summary: Any) -> str:
    return hashlib.sha1(repr(summary).encode(errors="replace"), usedforsecurity=False).hexdigest()[:12]


def _vocabulary(x: Any) -> Any:
    if isinstance(x, Mapping):
        return sorted((str(name), _vocabulary(value)) for name, value in x.items())
    if isinstance(x, str | Number):
        return str(x)
    if isinstance(x, list | tuple | L | np.ndarray | pd.Index | CategoryMap):
        return [_vocabulary(o) for o in x]
    # Any other is not iterated: one that answers every key with "unknown" would never end.
    return [_vocabulary(o) for _, o in sorted(getattr(x, "__dict__", {}).items()) if isinstance(o, list | dict)] or None


def _items(x: Any, depth: int) -> Any:
    """Summarize the collections from which a dataset makes its items."""
    if hasattr(x, "tls"):  # fastai's Datasets
        return [_items(column.items, depth) for column in x.tls]
    if hasattr(x, "tfms") or hasattr(x, "procs"):  # fastai's TfmdLists and Tabular
        return _items(getattr(x, "items", None), depth) if "items" in vars(x) else _attributes(x, depth)
    if isinstance(x, pd.DataFrame | pd.Series):
        rows = pd.DataFrame(x.iloc[:: 1 + len(x) // _SAMPLED])
        return _column(list(rows.index)), sorted((str(name), _column(list(values))) for name, values in rows.items())
    if _has_rows(x):
        # A subclass's own `__getitem__` may load, augment or raise, so the stored entries are read past it.
        kind: Any = next((base for base in (list, tuple) if isinstance(x, base)), type(x))
        size = kind.__len__(x)
        return _column([kind.__getitem__(x, i) for i in range(0, size, 1 + size // _SAMPLED)])
    return _attributes(x, depth)


def _attributes(dataset: Any, depth: int) -> Any:
    """Summarize the datasets inside a torch-style dataset, and its attributes that have one entry for each item."""
    if not depth or not hasattr(dataset, "__len__"):
        return None
    found = []
    for name, value in sorted(getattr(dataset, "__dict__", {}).items()):
        if name in ("tensors", "datasets"):
            found.append([_items(part, depth - 1) for part in value])
        elif "cache" in name.lower() or (isinstance(value, list) and any(o is None for o in value)):
            continue  # filled as items are read, and so differently on each rank
        elif name == "dataset" or isinstance(value, Dataset) or (_has_rows(value) and len(value) == len(dataset)):
            found.append(_items(value, depth - 1))
    return found


def _has_rows(x: Any) -> bool:
    is_collection = isinstance(x, Tensor | np.ndarray | list | tuple | range | L | pd.DataFrame | pd.Series)
    return is_collection and getattr(x, "ndim", 1) > 0


def _column(values: Sequence[Any]) -> list[Any]:
    """Summarize `values`. Paths lose the folder that they all share, since that is where mount points differ."""
    if values and all(isinstance(v, str | os.PathLike) for v in values):
        texts = [str(v).replace(os.sep, "/") for v in values]
        shared = os.path.commonprefix(texts).rfind("/") + 1  # noqa: RUF071  (cut back to a whole folder)
        return [text[shared:] for text in texts]
    if values and all(isinstance(v, tuple | list) and len(v) == len(values[0]) <= 8 for v in values):
        return [_column(part) for part in zip(*values, strict=True)]
    return [_value(v) for v in values]


def _value(v: Any) -> Any:
    if isinstance(v, Tensor | np.ndarray):
        flat = (v.as_subclass(Tensor) if isinstance(v, Tensor) else v).reshape(-1)
        values = flat[:: 1 + len(flat) // _VALUES].tolist()
        if isinstance(v, np.ndarray) and v.dtype.kind not in "biuf":
            return [_value(o) for o in values]
        exact = np.array(values)  # floats count in single precision, since machines differ in the last bits
        return zlib.crc32((exact.astype(np.float32) if exact.dtype.kind == "f" else exact).tobytes())
    if isinstance(v, Mapping):
        return [_value(o) for o in v.values()]
    if isinstance(v, list | tuple | L):
        return [_value(o) for o in list(v)[:_VALUES]]
    if isinstance(v, str | os.PathLike):
        return os.path.basename(v)
    return str(v) if isinstance(v, Number) else type(v).__name__
