"""Streams with `n`, `val_n` and `sharded`, in one process."""

import itertools
import multiprocessing
import os
import pickle
import random
import time

import psutil
import pytest
import torch
import webdataset as wds
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.learner import load_learner
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from fastbatch import ItemError, MicroBatchCallback, ShapeLogCallback, dls_from_dsets, rebatch
from tests.helpers.streams import (
    ROWS,
    Rows,
    ShufflesFiles,
    Split,
    Stateful,
    WithPid,
    from_hf,
    from_tar,
    hf_stream,
    numbers,
    rows_of,
    tar_files,
)
from tests.helpers.support import Stream, assert_close, learner, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastbatch")
both_ways = pytest.mark.parametrize("sharded", [False, True])


def train(stream, n, workers=0, **options):
    return dls_from_dsets(
        stream, n=n, num_workers=workers, **{"bs": 8, "sharded": True, "drop_last": False, **options}
    ).train


def read(dl):
    """Return the sorted rows of a pass over a `WithPid`, and the number of workers that have read some."""
    batches = list(dl)
    return sorted(rows_of(batches)), len({pid for _, pids in batches for pid in pids.tolist()} - {os.getpid()})


@both_ways
def test_a_stream_without_a_length_trains_as_a_list_does(sharded):
    options = {"bs": 12, "drop_last": False, "num_workers": 0}
    dls = dls_from_dsets(Rows(range(50)), Rows(range(50, 71)), n=50, val_n=21, sharded=sharded, **options)
    learn = learner(dls, cbs=[ShapeLogCallback(), MicroBatchCallback(5)])
    reference = learner(dls_from_dsets(ROWS[:50], ROWS[50:71], shuffle=False, **options))
    for each in (learn, reference):
        each.fit_one_cycle(2)
    assert_close([weights(learn), learn.recorder.values], [weights(reference), reference.recorder.values], 1e-6)
    assert_close(learn.get_preds(), reference.get_preds(), 1e-6)
    assert_close(learn.get_preds(0), reference.get_preds(0), 1e-6)
    assert_close(learn.get_preds(dl=dls.test_dl(ROWS[:5])), reference.get_preds(dl=dls.test_dl(ROWS[:5])), 1e-6)
    learn.export()
    assert b"fastbatch" not in (learn.path / "export.pkl").read_bytes() and load_learner("export.pkl").dls.train.n == 0


@both_ways
def test_the_options_apply_to_stock_loaders_and_are_kept(sharded):
    for kind in (DataLoader, lambda rows, bs: TfmdDL(rows, bs=bs, num_workers=0)):
        stock = DataLoaders(kind(Rows(range(40)), 8), kind(Rows(range(9)), 8))
        dls = rebatch(rebatch(stock, n=24, val_n=9, sharded=sharded), bs=4)
        for each in (dls, pickle.loads(pickle.dumps(dls))):
            assert (len(each.train), rows_of(each.train), rows_of(each.valid)) == (6, [*range(24)], [*range(9)])
        assert rows_of(rebatch(dls, n=40).train) == [*range(40)] and len(dls.train) == 6
        with pytest.raises(TypeError):  # the user's loader still has no length
            len(stock.train)


@both_ways
def test_a_test_set_may_be_a_stream_before_any_batch_was_read(sharded):
    dls = dls_from_dsets(Rows(range(16)), Rows(range(9)), n=16, val_n=9, bs=4, sharded=sharded, num_workers=0)
    with pytest.raises(TypeError, match=r"no length.*n=.*test_dl"):
        dls.test_dl(Rows(range(7)))
    assert dls.test_dl([(1, 2, 3)] * 2).n_inp == 2
    for dl in (dls.test_dl(Rows(range(7)), n=7), dls.test_dl(ROWS[:7])):
        assert numbers(learner(dls).get_preds(dl=dl, with_input=True)[0]) == [*range(7)]


@both_ways
def test_n_cuts_an_endless_stream_and_may_be_huge(sharded):
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(ROWS)

    assert rows_of(train(Endless(), 20, sharded=sharded)) == [*range(20)]
    huge = train(Endless(), 10**10, bs=10**4, sharded=sharded)
    assert len(huge) == 10**6 and len(next(iter(huge))[0]) == 10**4


@both_ways
def test_set_epoch_is_called_for_training_unless_the_script_does(sharded):
    dls = dls_from_dsets(Split(range(40)), Split(range(16)), n=40, val_n=16, bs=8, sharded=sharded, num_workers=0)
    expected = Split(range(40))
    for epoch in range(3):
        expected.set_epoch(epoch)
        assert rows_of(dls.train) == expected.own_numbers() and rows_of(dls.valid) == Split(range(16)).own_numbers()
        dls.one_batch()
    for epoch in (70, 71):
        dls.train.dataset.set_epoch(epoch), expected.set_epoch(epoch)
        assert rows_of(dls.train) == expected.own_numbers()


@both_ways
def test_a_stream_that_rewinds_at_its_end_gets_there(sharded):
    dl = train(Stateful(range(44)), 44, sharded=sharded, drop_last=True)
    assert [len(set(rows_of(dl))) for _ in range(3)] == [40] * 3


class SeededByWorker(Rows):
    def own_numbers(self):
        return random.Random(get_worker_info().id).sample(self.numbers, len(self.numbers))


class AsksAndDoesNotSplit(Rows):
    def __iter__(self):
        assert get_worker_info().id < get_worker_info().num_workers
        unseeded = random.SystemRandom()
        return ((ROWS[i][0] + 1e-5 * unseeded.random(), i) for i in unseeded.sample(self.numbers, len(self.numbers)))


class KeepsItsNumber(IterableDataset):
    def __iter__(self):
        return ((x, os.getpid(), i) for x, i in AsksAndDoesNotSplit(range(100)))


@pytest.mark.parametrize(
    ("stream", "readers"),
    [
        (WithPid(Split(range(100))), 3),
        (WithPid(Split(range(100), shards=2)), 2),
        (WithPid(Split(range(100), shards=1)), 1),
        (WithPid(Rows(range(100))), 1),
        (WithPid(SeededByWorker(range(100))), 1),
        (KeepsItsNumber(), 1),
    ],
)
def test_each_row_comes_once_whatever_the_stream_knows_of_workers(stream, readers):
    dl = train(stream, 100, workers=3)
    for _ in range(2):
        assert read([batch[:2] for batch in dl]) == ([*range(100)], readers)


def test_a_stream_that_can_be_read_only_once_loses_nothing_to_the_workers():
    class Queued(IterableDataset):
        def __iter__(self):
            return (ROWS[i] for i in iter(queue.get, None))

    queue = multiprocessing.SimpleQueue()
    for i in [*range(100), None]:
        queue.put(i)
    assert rows_of(train(Queued(), 100, workers=3)) == [*range(100)]


def test_the_order_follows_the_number_of_workers_and_not_their_speed_or_the_batch_size():
    class Slow(Split):
        def own_numbers(self):
            time.sleep(0.2 * (get_worker_info().id == 0))
            return super().own_numbers()

    assert rows_of(train(Slow(range(300)), 300, 2, bs=7)) == rows_of(train(Split(range(300)), 300, 2, bs=50))


def test_a_worker_hook_may_do_the_splitting():
    def split(worker):
        info = get_worker_info()
        info.dataset.stream.numbers = (
            info.dataset.stream.numbers[worker :: info.num_workers] if info.id == worker else []
        )

    def split_by_argument(worker):
        info = get_worker_info()
        info.dataset.stream.numbers = info.dataset.stream.numbers[worker :: info.num_workers]

    for hook in (split, split_by_argument):
        stock = DataLoaders(DataLoader(WithPid(Rows(range(90))), 9, num_workers=2, worker_init_fn=hook))
        assert read(rebatch(stock, n=90, sharded=True, num_workers=3).train) == ([*range(90)], 3)
    with pytest.raises(ValueError, match=r"hook in its workers.*sharded=True"):
        rebatch(stock, n=90)


def test_workers_draw_their_own_numbers_anew_in_each_epoch_and_repeatably():
    class Draws(Split):
        def __iter__(self):
            own = random.Random(get_worker_info().seed)
            return ((x, torch.tensor([torch.rand(()).item(), own.random()])) for x, _ in super().__iter__())

    def draws(dl):
        return [torch.cat([y for _, y in dl]) for _ in range(2)]

    first, again = (draws(train(Draws(range(80)), 80, 2, seed=1)) for _ in range(2))
    assert_close(first, again, 0)
    assert len(torch.cat(first).unique()) == 320 - 2  # the global generators are alike up to each worker's first item


def test_workers_agree_on_files_that_they_shuffle_with_a_global_generator():
    dl = train(ShufflesFiles(range(80)), 80, 2, seed=0)
    first, second = rows_of(dl), rows_of(dl)
    assert sorted(first) == sorted(second) == [*range(80)] and first != second


@pytest.mark.parametrize("workers", [0, 2])
def test_item_transforms_run_once_where_the_stream_is_read(workers):
    def transform(row):
        (i,) = numbers(row[0][None])
        if i == 5:
            raise SkipItemException
        if i == 7:
            raise OSError("planted")
        return row[0] + torch.tensor([0] * 5 + [1 / 1024]), os.getpid()

    stock = DataLoaders(TfmdDL(Split(range(40)), bs=8, num_workers=0))
    stock.train.after_item = transform
    with pytest.warns(UserWarning, match="Skipping .* of the stream: OSError: planted"):
        found = read(rebatch(stock, n=40, sharded=True, num_workers=workers, max_bad_items=1).train)
    assert found == ([i + 1 for i in range(40) if i not in (5, 7)], workers)
    with pytest.raises(ItemError, match="planted"):
        list(rebatch(stock, n=40, sharded=True, num_workers=workers).train)


def test_large_items_and_views_arrive_whole():
    images = torch.rand(40, 3, 40, 40)  # a block of them is too large for the pipe
    items = [(image.transpose(1, 2), image[0, 0, 0].half(), image[:, 0, 0], image[:0]) for image in images]
    assert_close(next(iter(train(Stream(items), 40, 1, bs=40))), default_collate(items), 0)


def test_workers_end_with_their_pass_and_pass_on_their_errors():
    class Breaks(Split):
        def __iter__(self):
            yield from itertools.islice(super().__iter__(), 40)
            raise FileNotFoundError("planted")

    before = set(psutil.Process().children())
    dl = train(Breaks(range(200)), 200, 2)
    next(iter(dl)), dl.one_batch()
    with pytest.raises(FileNotFoundError, match="planted") as raised:
        list(dl)
    assert "in __iter__" in str(raised.value.__cause__) and set(psutil.Process().children()) <= before


@pytest.mark.parametrize(("shards", "workers", "readers"), [(4, 0, 0), (2, 3, 2), (1, 2, 1)])
def test_datasets_and_webdataset(shards, workers, readers):
    def with_pid(row):
        return row[0], os.getpid()

    hf = (
        hf_stream(100, shards)
        .shuffle(seed=0, buffer_size=8, max_buffer_input_shards=1)
        .map(lambda _: {"y": os.getpid()})
    )
    dl = train(hf, 100, workers, collate_fn=from_hf)
    first, second = list(dl), list(dl)
    assert read(first) == read(second) == ([*range(100)], readers) and rows_of(first) != rows_of(second)
    files = tar_files([100 // shards] * shards)
    for splitter, count in ((wds.split_by_worker, readers), (None, min(readers, 1))):
        tars = wds.WebDataset(files, shardshuffle=4, workersplitter=splitter).shuffle(10).map(from_tar).map(with_pid)
        assert read(train(tars, 100, workers)) == ([*range(100)], count)


@pytest.mark.parametrize(("sharded", "workers"), [(False, 0), (False, 1), (True, 0), (True, 2)])
def test_a_stream_shorter_than_n(sharded, workers):
    for n, drop_last in ((64, False), (45, True)):
        with pytest.raises(ValueError, match=rf"training stream ended after 42 items, but n={n}\. Use n=42"):
            list(train(Split(range(42)), n, workers, sharded=sharded, drop_last=drop_last))
    dls = dls_from_dsets(ROWS, Split(range(20)), val_n=21, bs=4, sharded=sharded, num_workers=workers)
    with pytest.raises(ValueError, match=r"validation stream ended after 20 items, but val_n=21\. Use val_n=20"):
        list(dls.valid)


def test_a_generator_is_used_up_after_one_epoch():
    dl = train(iter(ROWS[:16]), 16, sharded=False)
    assert rows_of(dl) == [*range(16)]
    with pytest.raises(ValueError, match="generator can be read only once"):
        list(dl)


def test_a_sharded_validation_stream_longer_than_val_n_is_mentioned():
    with pytest.warns(UserWarning, match="more than the 16 items.*Set val_n"):
        list(dls_from_dsets(ROWS, Rows(range(17)), val_n=16, sharded=True, num_workers=0).valid)


@pytest.mark.parametrize(
    ("sets", "options", "error", "message"),
    [
        ((ROWS,), {"sharded": True}, ValueError, "this one is indexed. Leave it out"),
        ((ROWS,), {"n": 8}, ValueError, "n=8 .* training set is not one.*Subset"),
        ((Rows([]), ROWS), {"n": 8, "val_n": 8}, ValueError, "val_n=8 .* validation set is not one"),
        ((Rows([]),), {}, TypeError, "no length.*Pass n="),
        ((Rows([]), Rows([])), {"n": 8}, TypeError, "no length.*Pass val_n="),
        ((Stream(ROWS),), {"sharded": True}, TypeError, "needs n=.*all ranks together"),
        ((Rows([]), Stream(ROWS)), {"n": 8, "sharded": True}, TypeError, "needs val_n="),
        ((Rows([]),), {"n": 0}, ValueError, "n=0 is too small"),
        ((Rows([]),), {"n": 1e6}, TypeError, "not a whole number"),
        ((Rows([]),), {"n": 3}, ValueError, "has 3 items and drop_last=True"),
        ((Rows([]),), {"n": 8, "sharded": "yes"}, TypeError, "not a yes or a no"),
    ],
)
def test_bad_options(sets, options, error, message):
    with pytest.raises(error, match=message):
        dls_from_dsets(*sets, bs=4, **options)


def test_a_loader_of_ready_made_batches_takes_no_n():
    with pytest.raises(ValueError, match=r"makes its own batches.*single items"):
        rebatch(DataLoaders(DataLoader(Rows(range(8)), batch_size=None)), n=8)
