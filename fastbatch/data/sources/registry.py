"""Choosing the adapter for a loader."""

from typing import Any, TypeVar

from fastbatch.data.sources.base import Source
from fastbatch.data.sources.indexed import IndexedSource
from fastbatch.data.sources.opaque import OpaqueSource
from fastbatch.data.sources.sampled import PartialSource, WeightedSource
from fastbatch.data.sources.stream import StreamSource
from fastbatch.data.sources.tabular import TabularSource
from fastbatch.data.sources.text import LanguageSource, SortedSource
from fastbatch.data.sources.torch_loader import TorchSource
from fastbatch.utils import rng
from fastbatch.utils.log import logger

S = TypeVar("S", bound=Source)
#: The first adapter that accepts a loader gets it, so the more specific ones come first.
ADAPTERS: list[type[Source]] = [
    StreamSource,
    TorchSource,
    LanguageSource,
    SortedSource,
    TabularSource,
    WeightedSource,
    PartialSource,
    IndexedSource,
]


def register(adapter: type[S]) -> type[S]:
    """A class decorator that puts a new adapter ahead of all the others."""
    ADAPTERS.insert(0, adapter)
    return adapter


def source_for(dl: Any) -> Source:
    """Return a source for the stock loader `dl`: the first of `ADAPTERS` that accepts it, or else an opaque one."""
    adapter = next((adapter for adapter in ADAPTERS if adapter.accepts(dl)), OpaqueSource)
    logger.debug("Adapter for a %s: %s", type(dl).__name__, adapter.__name__)
    with rng.fork_rng():  # constructing a fastai loader draws from `random`
        return adapter.wrap(dl)
