import random

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.collab import CollabDataLoaders
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.data.transforms import Normalize
from fastai.tabular.core import Categorify, FillMissing, ReadTabBatch, TabularPandas
from fastai.tabular.data import TabularDataLoaders
from fastai.text.data import LMDataLoader, Numericalize, TensorText
from fasttransform import ItemTransform
from torch.utils.data import DataLoader, Subset, TensorDataset

from fastbatch import dls_from_dsets, rebatch
from fastbatch.data.sources.text import LanguageSource
from fastbatch.data.sources.torch_loader import TorchSource
from fastbatch.errors import ItemError
from fastbatch.plan import Shard
from tests.data.helpers import forbidden
from tests.helpers.support import Counting, documents, table


def described(dl):
    """All there is to know about the batches. The stride of a dimension of one says nothing."""

    def strides(t):
        return [stride for stride, size in zip(t.stride(), t.shape, strict=True) if size > 1 and t.numel()]

    return [(type(b), [(type(t), t.dtype, t.shape, strides(t), t.tolist()) for t in b]) for b in dl]


def ours(dl, **options):
    return rebatch(DataLoaders(dl), **options).train


# Tables


def tabular(frame=None, cats=("kind",), conts=("row", "size"), y="label", **kwargs):
    frame, procs = table(50) if frame is None else frame, [Categorify, FillMissing, Normalize]
    rows = TabularPandas(frame, procs, list(cats), list(conts), y, reduce_memory=False)
    return rows.dataloaders(bs=8, shuffle=False, **kwargs).train


def ratings():
    frame = pd.DataFrame({"user": np.arange(50) % 7, "item": np.arange(50) % 11, "rating": np.arange(50) % 5 / 2})
    return CollabDataLoaders.from_df(frame, valid_pct=0, bs=8, shuffle=False).train


class Doubled(ItemTransform):
    order = 1

    def encodes(self, batch):
        return tuple(2 * part for part in batch)


def with_a_batch_transform():
    dl = tabular()
    dl.after_batch.add(Doubled())
    return dl


TABLES = {
    "classes": tabular,
    "doubles and gaps": lambda: tabular(table(50).assign(size=[np.nan, 0.1] * 25, price=np.arange(50) / 7), y="price"),
    "no categories": lambda: tabular(cats=()),
    "no numbers": lambda: tabular(conts=()),
    "two targets": lambda: tabular(table(50).assign(count=np.arange(50)), conts=["row"], y=["size", "count"]),
    "no targets": lambda: TabularDataLoaders(dl := tabular(), dl).test_dl(table(20).drop(columns="label")),
    "collab": ratings,
    "batch transform": with_a_batch_transform,
}


@pytest.mark.parametrize("make", TABLES.values(), ids=TABLES)
def test_rows_are_fastais_without_a_frame_for_each_batch(make, monkeypatch):
    stock = make()
    expected, dl = described(stock), ours(stock)
    monkeypatch.setattr(TabularPandas, "new", forbidden)
    assert described(dl) == expected


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_table_changed_in_place_is_seen_and_batches_are_copies(num_workers):
    stock = tabular()
    dl = ours(stock, num_workers=num_workers)
    for _, numbers, _ in dl:
        numbers.zero_()
    stock.dataset.items.loc[33, "size"] = 99
    assert described(dl) == described(stock) and max(numbers.max() for _, numbers, _ in dl) == 99


def test_a_reader_of_the_users_own_still_gets_frames():
    class Reader(ReadTabBatch):
        def encodes(self, to):
            return (torch.tensor(to.items.index.to_list()),)

    stock = tabular()
    stock.after_batch.fs[0] = Reader(stock.dataset)
    assert described(ours(stock)) == described(stock)


# Tensors


def tensors():
    images = torch.randn(22, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    return TensorDataset(images, torch.arange(22))


@pytest.mark.parametrize("kind", [DataLoader, lambda dataset, bs: TfmdDL(dataset, bs, num_workers=0)])
@pytest.mark.parametrize("part", [lambda ds: ds, lambda ds: Subset(Subset(ds, range(21, 0, -1)), [3, 9, 4, 0, 1, 7])])
def test_a_tensor_dataset_is_indexed_once_for_each_batch(kind, part, monkeypatch):
    dataset = tensors()
    stock = kind(part(dataset), 4)
    dl = ours(stock)
    for _ in range(2):
        dataset.tensors[0].add_(1)
        expected = described(map(tuple, stock))
        with monkeypatch.context() as patch:
            patch.setattr(TensorDataset, "__getitem__", forbidden)
            assert described(dl) == expected


def test_a_tensor_dataset_keeps_its_collate_function_and_its_subclass():
    class Negated(TensorDataset):
        def __getitem__(self, i):
            return tuple(-part for part in super().__getitem__(i))

    for stock in DataLoader(tensors(), 4, collate_fn=lambda items: items[0]), DataLoader(Negated(torch.ones(8)), 4):
        assert described(ours(stock)) == described(map(tuple, stock))


def test_an_index_past_the_end_is_reported_as_a_bad_item():
    with pytest.raises(ItemError, match="item 99: IndexError"):
        list(ours(DataLoader(tensors(), 2, sampler=[0, 99])))


# Datasets with `__getitems__`


class Squares(Counting):
    def make(self, i):
        return torch.tensor(float(i * i)), torch.tensor(i)

    def __getitem__(self, i):
        return self.make(i)


class Batched(Squares):
    def __getitems__(self, keys):
        return [self.make(i) for i in keys]


class Augmented:
    def make(self, i):
        return torch.tensor(i + (random.random() if i % 10 == 7 else 0.0)), torch.tensor(i)


def jitter(x: torch.Tensor):
    return x + torch.rand(())


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2}])
def test_getitems_is_used_and_later_transforms_keep_their_seeds(options, monkeypatch):
    fast, slow = (ours(TfmdDL(kind(24), 4, True, after_item=jitter), seed=0, **options) for kind in (Batched, Squares))
    monkeypatch.setattr(Batched, "__getitem__", forbidden, raising=False)
    assert described(fast) == described(slow)


@pytest.mark.parametrize(("num_workers", "world"), [(0, 1), (2, 1), (0, 2)])
def test_a_random_getitems_gives_each_item_its_own_augmentation(num_workers, world):
    def items(kind, world, num_workers):
        found = {}
        for rank in range(world):
            dataset = type("Random", (Augmented, kind), {})(32)
            dl = dls_from_dsets(dataset, bs=8 // world, seed=0, num_workers=num_workers).train
            dl.dl_state.shard = Shard(rank, world)
            found |= {i: value for x, y in dl for value, i in zip(x.tolist(), y.tolist(), strict=True)}
        return found

    assert items(Batched, world, num_workers) == items(Squares, 1, 0)


def test_a_hugging_face_dataset_is_read_a_batch_at_a_time(monkeypatch):
    """The generators of the library itself must not be taken for the dataset's, which are seeded item by item."""
    stock = DataLoader(datasets.Dataset.from_dict({"x": range(8)}), 4)
    monkeypatch.setattr(TorchSource, "item", forbidden)
    assert [batch["x"].tolist() for batch in ours(stock)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_an_overridden_getitem_is_not_bypassed():
    class Shifted(Batched):
        def __getitem__(self, i):
            return self.make(i + 1)

    stock = TfmdDL(Shifted(8), 4, num_workers=0)
    assert described(ours(stock)) == described(stock)


def test_a_failing_getitems_still_names_the_item():
    class Failing(Batched):
        def make(self, i):
            return torch.tensor(1 / (i - 5)), torch.tensor(i)

    dl = ours(DataLoader(Failing(8), 4), max_bad_items=1)
    with pytest.warns(UserWarning, match="item 5: ZeroDivisionError"):
        assert [y.tolist() for _, y in dl] == [[0, 1, 2, 3], [4, 6, 7]]


def test_a_getitems_that_gives_a_finished_batch_works_as_in_torch():
    class Finished(Squares):
        def __getitems__(self, keys):
            return torch.tensor(keys) ** 2, torch.tensor(keys)

    stock = DataLoader(Finished(6), 2, collate_fn=lambda batch: batch)
    assert described(ours(stock)) == described(stock)
    with pytest.warns(UserWarning, match="cache has no effect.*__getitems__"):
        assert described(ours(stock, cache=True)) == described(stock)


# Language models


def texts(*tfms, **kwargs):
    words = [[f"w{(i * j) % 23}" for j in range(3 + i % 9)] for i in range(90)]
    return LMDataLoader(Datasets(words, [[Numericalize(min_freq=1), *tfms]]), bs=4, seq_len=7, **kwargs)


def item_by_item(dl, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(LanguageSource, "batcher", lambda self: None)
        return described(dl)


STREAMS = {
    "words": texts,
    "a short last batch": lambda: LMDataLoader(documents(200), bs=3, seq_len=10),
    "rows across documents": lambda: LMDataLoader(documents(200, 230), bs=2, seq_len=25),
    "plain tensors": lambda: LMDataLoader(list(torch.arange(99, dtype=torch.int16).split(10)), bs=2, seq_len=7),
}


@pytest.mark.parametrize("make", STREAMS.values(), ids=STREAMS)
def test_a_token_stream_is_fastais_without_an_item_for_each_row(make, monkeypatch):
    expected, dl = described(make()), ours(make())
    monkeypatch.setattr(LanguageSource, "item", forbidden)
    assert described(dl) == described(dl) == expected


@pytest.mark.parametrize("num_workers", [0, 2])
def test_shuffled_documents_come_in_the_same_order(num_workers, monkeypatch):
    fast, slow = (ours(texts(shuffle=True), seed=0, num_workers=n) for n in (num_workers, 0))
    assert [described(fast) for _ in range(2)] == [item_by_item(slow, monkeypatch) for _ in range(2)]


def test_documents_are_read_once_a_pass_and_only_when_needed():
    def noting(text: TensorText):
        read.append(text)
        return text

    read = []
    dl = ours(texts(noting))
    read.clear(), dl.one_batch()
    assert 0 < len(read) < 30
    read.clear(), list(dl)
    assert 90 <= len(read) < 120  # the first are read twice, to see that they repeat


def test_documents_changed_in_place_are_seen():
    words, tensors = texts(), LMDataLoader([d.clone() for d in documents(400, 100)], bs=2, seq_len=10)
    for stock, document, token in ((words, words.dataset.items[80], "w1"), (tensors, tensors.dataset[80], 7)):
        dl = ours(stock)
        before = described(dl)
        document[2] = token
        assert before != described(dl) == described(stock)


def test_documents_that_are_augmented_stay_fresh(monkeypatch):
    def drop_words(text: TensorText):
        return text * (torch.rand(len(text)) > 0.3)

    fast, slow = (ours(texts(drop_words), seed=0) for _ in range(2))
    assert [described(fast) for _ in range(2)] == [item_by_item(slow, monkeypatch) for _ in range(2)]
    generator = np.random.default_rng(0)
    dl = ours(texts(lambda text: TensorText(generator.integers(9, size=len(text)))))
    assert described(dl) != described(dl)
