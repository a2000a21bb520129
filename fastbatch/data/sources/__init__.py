"""One adapter, called a source, for each kind of loader that fastbatch can wrap.

A loader that no adapter accepts still works, through `OpaqueSource`, but then every rank loads all of the data and
fastbatch's workers are not used. To support a new kind of loader:

1. Write a subclass of `Source` in a new file here. Only `accepts` is required:

       @registry.register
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

   If the loader is not a fastai `DataLoader`, also override `wrap`, to describe it with one. `test_dl` and
   `new(dataset)` then give a plain fastai loader like that description.
   If its batches differ in size, subclass `BatchedSource`, and write `draw_batch_keys` in place of `draw_keys`.

2. Import the new module at the end of this file's imports.

Workers, ranks, seeding and resuming then work. Every speed-up is off until you override its method of `SpeedUps`.
If your loader differs from an ordinary fastai one only in its settings, subclass `IndexedSource` instead, which has
the speed-ups on: see sampled.py. tests/data/test_new_source.py has three complete adapters.
"""

from fastbatch.data.sources.base import Source
from fastbatch.data.sources.registry import source_for

__all__ = ["Source", "source_for"]
