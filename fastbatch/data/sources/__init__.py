"""One adapter, called a source, for each kind of loader that fastbatch can wrap.

A loader that no adapter accepts still works, through `OpaqueSource`, but then every rank loads all of the data and
fastbatch's workers are not used. To support it, add to `ADAPTERS` a class that describes it with a fastai loader:

    class MySource(Source):
        @classmethod
        def accepts(cls, dl: Any) -> bool:
            return isinstance(dl, MyLoader)

        @classmethod
        def wrap(cls, dl: Any) -> Source:
            return cls(MyTfmdDL(dl.rows, bs=dl.size, shuffle=dl.shuffled))

The order, the items and the collation belong in that loader's `get_idxs`, `create_item` and `create_batch`, and not in
the adapter: a faster way is taken where the loader has left fastai's methods in place. For batches of different sizes,
have `wrap` return `source_for` of a torch loader with a `batch_sampler`. tests/data/test_new_source.py has both kinds.
"""

from typing import Any

from fastbatch.data.sources.base import Source
from fastbatch.data.sources.opaque import OpaqueSource
from fastbatch.data.sources.sampled import PartialSource, WeightedSource
from fastbatch.data.sources.stream import StreamSource
from fastbatch.data.sources.tabular import TabularSource
from fastbatch.data.sources.text import LanguageSource, SortedSource
from fastbatch.data.sources.torch_loader import TorchSource
from fastbatch.utils import rng
from fastbatch.utils.log import logger

__all__ = ["ADAPTERS", "Source", "source_for"]

#: The first adapter that accepts a loader gets it, so the more specific ones come first.
ADAPTERS: list[type[Source]] = [
    StreamSource,
    TorchSource,
    LanguageSource,
    SortedSource,
    TabularSource,
    WeightedSource,
    PartialSource,
    Source,
]


def source_for(dl: Any) -> Source:
    """Return a source for the stock loader `dl`: the first of `ADAPTERS` that accepts it, or else an opaque one."""
    adapter = next((adapter for adapter in ADAPTERS if adapter.accepts(dl)), OpaqueSource)
    logger.debug("Adapter for a %s: %s", type(dl).__name__, adapter.__name__)
    with rng.fork_rng():  # constructing a fastai loader draws from `random`
        return adapter.wrap(dl)
