"""Collecting values that the user has taken from each batch, from all ranks and in dataset order."""

# %% ../../nbs/recipes.ipynb #api
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any

import numpy as np
from fastai.learner import Learner
from numpy.typing import NDArray
from torch import Tensor

from fastbatch.data.steps import as_order
from fastbatch.distributed import communicator
from fastbatch.distributed.local import is_local
from fastbatch.loop.last_pass import BatchInfo, PassLog, last_pass
from fastbatch.utils import nested

_Entry = tuple[BatchInfo, Any]


def gather_batches(
    learn: Learner,  # After `get_preds`, `validate` or a fit, or in `after_train` or `after_validate`
    values: Iterable[Any],  # One for each batch that this rank has run in that pass, such as the outputs of a layer
) -> list[Any]:
    """Return the values of all ranks' batches, on the CPU and in dataset order. Every rank must make the call."""
    if not isinstance(learn, Learner):
        raise TypeError(f"gather_batches takes the learner and then the values, not a {type(learn).__name__} first.")
    log = last_pass(learn)
    if log is None:
        raise ValueError("This learner has run no batch yet. Call gather_batches after get_preds, validate or fit.")
    comm = communicator.last_joined() if log.shared else communicator.SingleProcessCommunicator()
    if comm is None or (log.shared and is_local()):
        raise ValueError(
            "The ranks have shared the last pass, so each holds only some of its values. Call gather_batches on every "
            "rank, or run the pass inside local_only() too."
        )
    everyone = comm.all_gather_result("gather_batches", lambda: _own_entries(log, values))
    entries = sorted((entry for own in everyone for entry in own), key=lambda entry: entry[0].number)
    keys = _keys(log, entries)
    batches = _whole_batches(entries) if log.sliced else [value for _, value in entries]
    if all(nested.count_rows(value) is None for value in batches):  # such as a loss: it belongs to no single row
        return batches
    if keys is None:
        raise ValueError(
            "The loader of the last pass draws its own order and does not keep it, so its rows cannot be put in "
            "dataset order. Take the values from a loader that does not shuffle, or pass the loaders through rebatch."
        )
    return batches if (np.diff(keys) >= 0).all() else _sorted_by(keys, batches)


def _own_entries(log: PassLog, values: Iterable[Any]) -> list[_Entry]:
    """Pair this rank's batches with their values."""
    if isinstance(values, Tensor | np.ndarray | Mapping | str) or not isinstance(values, Iterable):
        raise TypeError(
            f"gather_batches takes a list with one value for each batch, not a {type(values).__name__}. Append each "
            "batch's value to a list, and join them after the call."
        )
    own = [nested.detached(value) for value in values]
    if len(own) > len(log.batches):
        own = _join_micro_batches(log.batches, own)
    if len(own) != len(log.batches):
        raise ValueError(
            f"gather_batches got {len(own)} values, but this process has run {len(log.batches)} batches in its last "
            "pass. Empty the list before that pass, and add one value for each batch. A hook also fires in training, "
            "in predict, in each pass of tta and at every call of its layer; a callback's `after_batch` fires once for "
            "each batch."
        )
    return [(batch, value) for batch, value in zip(log.batches, own, strict=True) if batch.counts]


def _join_micro_batches(batches: Sequence[BatchInfo], values: list[Any]) -> list[Any]:
    """Return a value for each batch if the rows of `values` add up to exactly those batches, and else `values`."""
    joined, rest = [], iter(values)
    for batch in batches:
        parts, missing = [], batch.rows or 0
        while missing > 0 and (rows := _rows(part := next(rest, None))):
            parts.append(part)
            missing -= rows
        if missing or not parts or len(whole := _join(parts)) > 1:
            return values
        joined += whole
    return values if list(rest) else joined


def _keys(log: PassLog, entries: list[_Entry]) -> NDArray[Any] | None:
    """Return the dataset index of each row of the pass. It is empty if they are in order, and None if unknown."""
    known = [batch.keys for batch, _ in entries if batch.keys is not None]
    if known and len(known) == len(entries):
        return np.concatenate(known)
    if log.order is None:
        return None
    keys = as_order(log.order)
    return keys[:0] if keys.dtype == object else keys


def _whole_batches(entries: list[_Entry]) -> list[Any]:
    """Join the ranks' slices of each batch."""
    for batch, value in entries:
        if (rows := _rows(value)) is None or batch.rows not in (None, rows):
            raise _no_rows_error("The ranks have run slices of each batch, which must be joined")
    slices = groupby(entries, key=lambda entry: entry[0].number)
    return [whole for _, group in slices for whole in _join([value for _, value in group])]


def _sorted_by(keys: NDArray[Any], batches: list[Any]) -> list[Any]:
    """Return the rows of `batches` in the order of their `keys`, in batches of the same sizes."""
    sizes = [_rows(value) or 0 for value in batches]
    if not all(sizes) or sum(sizes) != len(keys):
        raise _no_rows_error(f"The loader has sorted or shuffled its {len(keys)} items, which must be put back")
    places = [(value, row, size) for value, size in zip(batches, sizes, strict=True) for row in range(size)]
    in_order = (places[position] for position in np.argsort(keys, kind="stable"))
    rows = [nested.take_rows((value,), slice(row, row + 1), size)[0] for value, row, size in in_order]
    return [value for start, stop in pairwise(accumulate(sizes, initial=0)) for value in _join(rows[start:stop])]


def _rows(value: Any) -> int | None:
    """Return the number of rows in `value`, or None unless all of its tensors have as many."""
    rows = nested.count_rows(value)
    return rows if all(tensor.shape[:1] == (rows,) for tensor in nested.tensors(value)) else None


def _join(parts: list[Any]) -> list[Any]:
    """Return a list that holds `parts` joined, or the parts themselves if each was padded to a width of its own."""
    try:
        return [nested.join_rows(parts)]
    except ValueError:
        return parts


def _no_rows_error(why: str) -> ValueError:
    return ValueError(
        f"{why} row by row, but the values given to gather_batches do not have one row for each item. Give every "
        "tensor in them the items as its first dimension, and reduce them after the call."
    )
