"""Collating items that are mappings, as those for a Hugging Face model are."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fastbatch.utils.log import logger


def collate_copies(collate: Callable[[list[Any]], Any], items: list[Any]) -> Any:
    """Collate copies of the dicts in `items`, so that it can be done twice. If text is what fails, say so."""
    try:
        return collate([dict(item) if type(item) is dict else item for item in items])
    except (ValueError, TypeError) as error:
        texts = [key for key, value in items[0].items() if _is_text(value)]
        if not (texts and _collates_without(texts, collate, items)):
            raise
        raise ValueError(
            f"The collate function fails on the text in the columns {texts}, and works without them. Remove them once "
            f"the texts are tokenized, as in dataset.remove_columns({texts})."
        ) from error


def _is_text(value: Any) -> bool:
    """Whether `value` is a string, a list of words, or a dict such as a text and its translation."""
    if isinstance(value, Mapping):
        value = list(value.values())
    return any(map(_is_text, value)) if isinstance(value, list | tuple) else isinstance(value, str)


def _collates_without(keys: list[Any], collate: Callable[[list[Any]], Any], items: list[Any]) -> bool:
    try:
        collate([{key: value for key, value in item.items() if key not in keys} for item in items])
    except Exception:  # the caller raises the first error
        logger.debug("Collating without the columns %s has failed too", keys, exc_info=True)
        return False
    return True


def padding_may_matter(batch: Mapping[Any, Any]) -> bool:
    """Whether the loss of a batch of tokens could change if a longer row on another rank added to its padding.

    Padding on the left moves the tokens to other positions, and question answering takes a softmax over all positions.
    Only a mask that shows padding on the right rules out the first: rows of equal length show nothing.
    """
    mask = batch.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim < 2 or not mask.numel():
        return "input_ids" in batch
    return "start_positions" in batch or not mask[..., 0].all() or bool(mask[..., -1].all())
