"""One adapter for each kind of loader that fastbatch can wrap."""

from typing import Any

from fastbatch.data.sources.base import Source
from fastbatch.data.sources.opaque import OpaqueSource
from fastbatch.data.sources.sampled import PartialSource, WeightedSource
from fastbatch.data.sources.stream import StreamSource
from fastbatch.data.sources.tabular import TabularSource
from fastbatch.data.sources.text import LanguageSource, SortedSource
from fastbatch.data.sources.torch_loader import TorchSource

__all__ = ["Source", "source_for"]

_KINDS: tuple[type[Source], ...] = (
    OpaqueSource,
    StreamSource,
    TorchSource,
    LanguageSource,
    SortedSource,
    TabularSource,
    WeightedSource,
    PartialSource,
    Source,
)


def source_for(dl: Any) -> Source:
    """The adapter for a stock loader: the first in `_KINDS` that accepts it."""
    return next(kind for kind in _KINDS if kind.accepts(dl)).wrap(dl)
