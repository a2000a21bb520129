"""Items that fail to load: naming them in an error, or listing them if `max_bad_items` lets them be skipped."""

import reprlib
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

from fastbatch.errors import ItemError

_NAMED = 100  # the most items that the error for missing rows names


@dataclass(frozen=True)
class BadItem:
    """An item that raised while it was loaded."""

    name: str  # its index, and its path or row
    error: str
    traceback: str
    cause: BaseException | None = None
    listed: bool = False  # a `BadItemLog` has put the loader's role in front of the name


class BadItemLog:
    """Records the distinct bad items of a loader. The loaders of a `DataLoaders` share `items`, and so one limit."""

    of_test_set = False  # the loader is from `test_dl`, so its rows are matched to its items by position

    def __init__(self, role: str = "", items: dict[str, BadItem] | None = None) -> None:
        self.role = role  # tells apart the loaders that share `items`
        self.items = {} if items is None else items

    @property
    def is_held_out(self) -> bool:
        """Whether the loader is known not to be for training: a later one of a `DataLoaders`, or made from one."""
        return self.role not in ("", "training")

    @classmethod
    def for_test_set(cls) -> "BadItemLog":
        """Return the log for a loader that `test_dl` has made."""
        log = cls("test")
        log.of_test_set = True
        return log

    def add(self, found: Iterable[BadItem], most: int) -> None:
        """Record the items `found` here or on another rank, and raise an `ItemError` if that makes more than `most`."""
        for bad in found:
            name = bad.name if bad.listed else f"{self.role} {bad.name}".strip()
            if name in self.items:
                continue
            if len(self.items) >= most:
                raise ItemError(self._too_many(name, bad, most)) from _cause(bad)
            self.items[name] = replace(bad, name=name, cause=None, listed=True)
            warnings.warn(f"Skipping {name}: {bad.error} ({len(self.items)} of max_bad_items={most})", stacklevel=2)

    def _too_many(self, name: str, bad: BadItem, most: int) -> str:
        message = f"Could not load {name}: {bad.error}"
        if not most and self.of_test_set:
            return f"{message}\nRepair or remove the item. To find up to N such items in one pass, set max_bad_items=N."
        if not most:
            return f"{message}\nRepair or remove the item, or let some be skipped with max_bad_items=N."
        earlier = "".join(f"\n  {item.name}: {item.error}" for item in self.items.values())
        return (
            f"{message}\nThat is more than max_bad_items={most}. Repair them or raise the limit. The others:{earlier}"
        )


def name_item(dataset: Any, key: Any) -> str:
    """Return the item's index, with its path or its row if the dataset has a list of those."""
    index = key
    while hasattr(dataset, "indices") and hasattr(dataset, "dataset"):  # torch's Subset
        dataset, index = dataset.dataset, dataset.indices[index]
    for name in ("items", "samples", "files", "paths"):
        try:
            items = getattr(dataset, name)
            raw = items.iloc[index] if hasattr(items, "iloc") else items[index]
        except (AttributeError, LookupError, TypeError):
            continue
        if hasattr(items, "iloc") and hasattr(raw, "to_dict"):
            return f"item {key} (row {raw.name}: {_brief(raw.to_dict())})"
        return f"item {key} ({_brief(raw)})"
    return f"item {key}"


def _brief(raw: Any) -> str:
    if isinstance(raw, dict):
        return ", ".join(f"{name}={_brief(value)}" for name, value in list(raw.items())[:6])
    if isinstance(raw, tuple) and raw:
        return _brief(raw[0])
    return str(raw)[:400] if isinstance(raw, str | PathLike) else reprlib.repr(raw)


def missing_rows_error(names: Sequence[str]) -> ItemError:
    """Return the error for predictions from which the items with these `names` were skipped."""
    listed = ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if names[_NAMED:] else "")
    return ItemError(
        f"There is no row for {listed}, so later predictions would not line up with their items. Each has failed to "
        "load, is None or has raised SkipItemException. Repair them, or leave them out of the dataset."
    )


def _cause(bad: BadItem) -> BaseException:
    """Return the original error. One from a worker has lost its traceback, so that is attached as text."""
    if bad.cause is not None and bad.cause.__traceback__ is not None:
        return bad.cause
    trace = RuntimeError(f"in the process that loaded it:\n{bad.traceback}")
    if bad.cause is None:
        return trace
    bad.cause.__cause__ = trace
    return bad.cause
