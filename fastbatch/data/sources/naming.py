"""Naming an item in a message, so that the user can find it."""

import reprlib
from os import PathLike
from typing import Any


def _brief(raw: Any) -> str:
    if isinstance(raw, dict):
        return ", ".join(f"{name}={_brief(value)}" for name, value in list(raw.items())[:6])
    if isinstance(raw, tuple) and raw:
        return _brief(raw[0])
    return str(raw)[:400] if isinstance(raw, str | PathLike) else reprlib.repr(raw)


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
