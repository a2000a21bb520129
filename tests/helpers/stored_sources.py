"""A `DataLoaders` of every kind of source, for the pickles in tests/fixtures/RELEASE-sources.

`python -m tests.helpers.stored_sources FOLDER`, with that release installed, writes the pickles and the batches that
they lead to. They are never written again, so the classes and functions that they name must stay where they are.
"""

import pickle
import sys
import warnings
from pathlib import Path

import pandas as pd
import torch
from fastai.collab import CollabDataLoaders
from fastai.data.core import DataLoaders, TfmdDL
from fastai.tabular.core import Categorify, Normalize
from fastai.tabular.data import TabularDataLoaders
from fastai.text.data import SortedDL, pad_input
from torch.utils.data import DataLoader

from fastbatch import DistributedBatchSampler, WorkersCallback, dls_from_dsets, rebatch
from tests.helpers.support import Counting, Stream, documents, learner, number_sets, table


class Rows(Counting):
    """Item `i` is six times `i`, and a label. The items in `bad` fail to load."""

    def __init__(self, n, bad=()):
        self.n, self.bad = n, bad

    def __getitem__(self, i):
        if i in self.bad:
            raise KeyError(f"planted {i}")
        return torch.full((6,), i / 10, dtype=torch.float64), torch.tensor(i % 3)


class EverySecondBatch(TfmdDL):
    def __iter__(self):
        return (batch for i, batch in enumerate(super().__iter__()) if i % 2)


class Negating(DataLoader):
    def __iter__(self):
        return ((-x, y) for x, y in super().__iter__())


def two_more_epochs(dls):
    return [[[part.tolist() for part in batch] for batch in dl] for _ in range(2) for dl in dls.loaders]


def _tabular(**kwargs):
    columns = {"cat_names": ["kind"], "cont_names": ["row", "size"], "y_names": "label"}
    procs = [Categorify, Normalize]
    return TabularDataLoaders.from_df(table(16), procs=procs, valid_idx=range(12, 16), bs=4, **columns, **kwargs)


def _collab():
    ratings = pd.DataFrame([(i % 3, i % 5, i / 4) for i in range(15)], columns=["user", "item", "rating"])
    return CollabDataLoaders.from_df(ratings, bs=4, seed=0)


def _sorted_text():
    texts = [(document[: 1 + i % 4].clone(), i % 2) for i, document in enumerate(documents(40, 8))]
    return DataLoaders(SortedDL(texts, bs=2, shuffle=True, before_batch=pad_input, num_workers=0))


def _after_a_fit():
    dls = dls_from_dsets(Rows(12), Rows(5), bs=4, seed=0, cache=True)
    learn = learner(dls, cbs=WorkersCallback(1))
    learn.fit(1)
    learn.get_preds()
    assert dls.train.num_workers >= 0  # makes the loader note what "auto" came to
    return dls


def _ours(*loaders):
    return rebatch(DataLoaders(*loaders), seed=0)


def _items(n):
    return [Rows(n)[i] for i in range(n)]


MAKERS = {
    "tabular": lambda: rebatch(_tabular(), seed=0),
    "weighted tabular": lambda: rebatch(_tabular(dl_kwargs=[{"wgts": range(12)}, {}]), seed=0),
    "collab": lambda: rebatch(_collab(), seed=0),
    "sorted text": lambda: rebatch(_sorted_text(), seed=0),
    "weighted": lambda: rebatch(number_sets(8, 4).weighted_dataloaders(range(8), bs=4, num_workers=0), seed=0),
    "partial": lambda: rebatch(number_sets(8, 4).partial_dataloaders(4, bs=2, num_workers=0), seed=0),
    "batch sampler": lambda: _ours(DataLoader(Rows(8), batch_sampler=[[3], [1, 2, 7], [0, 5]])),
    "opaque fastai": lambda: _ours(EverySecondBatch(Rows(8), bs=2, shuffle=True, num_workers=0)),
    "opaque torch": lambda: _ours(Negating(Rows(8), batch_sampler=DistributedBatchSampler(Rows(8), 4, seed=0))),
    "list of batches": lambda: _ours(list(map(tuple, DataLoader(Rows(8), 4)))),
    "stream": lambda: dls_from_dsets(Stream(_items(8)), Stream(_items(3)), bs=4, seed=0, num_workers=0),
    "bad items": lambda: dls_from_dsets(Rows(8, {2}), Rows(4, {1}), bs=4, seed=0, num_workers=0, max_bad_items=2),
    "after a fit": _after_a_fit,
}


def path_of(folder, name):
    return Path(folder, f"{name.replace(' ', '-')}.pickle")


def write(folder):
    results = {}
    for name, make in MAKERS.items():
        two_more_epochs(dls := make())
        path_of(folder, name).write_bytes(pickle.dumps(dls))
        results[name] = two_more_epochs(pickle.loads(path_of(folder, name).read_bytes()))
    torch.save(results, Path(folder, "results.pt"))


if __name__ == "__main__":
    from tests.helpers import stored_sources  # so that the pickles name this module, and not `__main__`

    warnings.simplefilter("ignore")
    Path(sys.argv[1]).mkdir()
    stored_sources.write(sys.argv[1])
