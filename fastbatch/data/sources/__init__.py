"""One adapter, called a source, for each kind of loader that fastbatch can wrap.

A loader that no adapter accepts still works, through `OpaqueSource`, but then every rank loads all of the data and
fastbatch's workers are not used. To support a new kind of loader:

1. Write a subclass of `Source` in a new file here. Only `accepts` is required:

       class MySource(Source):
           @classmethod
           def accepts(cls, dl: Any) -> bool:
               return isinstance(dl, MyLoader)

           def draw_keys(self, layout: Layout) -> Iterable[Any]:  # the order of a pass; default: `dl.get_idxs()`
               return self.dl.my_order(layout.shuffle)

           def item(self, key: Any) -> Any:  # one item; default: `dl.do_item(key)`
               return self.dl.my_item(key)

           def collate(self, items: list[Any]) -> Any:  # one batch; default: `dl.do_batch(items)`
               return self.dl.my_batch(items)

   If the loader is not a fastai `DataLoader`, also override `wrap`, to describe it with one.

2. Import the class here and put it first in `ADAPTERS`.

Workers, ranks, seeding and resuming then work. Every speed-up is off until you override its method of `SpeedUps`.
If your loader differs from an ordinary fastai one only in its settings, subclass `IndexedSource` instead, which has
the speed-ups on: see sampled.py. tests/data/test_new_source.py has two complete adapters.
"""

from typing import Any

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
    IndexedSource,
]


def source_for(dl: Any) -> Source:
    """Return a source for the stock loader `dl`: the first of `ADAPTERS` that accepts it, or else an opaque one."""
    adapter = next((adapter for adapter in ADAPTERS if adapter.accepts(dl)), OpaqueSource)
    logger.debug("Adapter for a %s: %s", type(dl).__name__, adapter.__name__)
    with rng.fork_rng():  # constructing a fastai loader draws from `random`
        return adapter.wrap(dl)
