"""Streams on several ranks, against plain torch on the rows that the ranks really had."""

import random
import warnings

import pytest
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from fastai.callback.core import Callback, CancelFitException, CancelTrainException, CancelValidException
from fastai.metrics import F1Score, accuracy
from torch.nn import functional
from torch.utils.data import IterableDataset, default_collate

from fastbatch import DDPCallback, MicroBatchCallback, dls_from_dsets, local_only
from tests.helpers.processes import on_ranks, rank, ranks, world
from tests.helpers.streams import (
    ROWS,
    Rows,
    ShufflesFiles,
    Split,
    from_hf,
    from_tar,
    hf_stream,
    numbers,
    share,
    tar_files,
)
from tests.helpers.support import assert_close, learner, mlp, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastbatch")


class Steps(Callback):
    """Notes the rows of each training step, by epoch. An idle rank's placeholder is left out."""

    def before_fit(self):
        self.rows = {}

    def before_batch(self):
        if self.training:
            self.rows[self.epoch, self.iter] = [] if self.dl.current.step_info.idle else numbers(self.x)


def fit(train, valid=None, cbs=(), split_batches=False, **options):
    dls = dls_from_dsets(train, valid, **{"bs": 4, "sharded": True, "drop_last": False, "num_workers": 0, **options})
    ours, steps = DDPCallback(split_batches=split_batches, timeout=60), Steps()
    learn = learner(dls, metrics=[accuracy, F1Score(average="macro")], cbs=[ours, *cbs])
    learn.fit(2, cbs=steps)
    return learn, steps.rows


def global_batches(by_rank):
    return {step: [i for own in by_rank for i in own[step]] for step in by_rank[0]}


def epoch_rows(batches, epoch):
    return [i for (own, _), rows in batches.items() if own == epoch for i in rows]


def plain_torch(batches):
    model = mlp()
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for rows in batches.values():
        x, y = default_collate([ROWS[i] for i in rows])
        functional.cross_entropy(model(x), y).backward()
        opt.step(), opt.zero_grad()
    return model


@pytest.mark.parametrize(
    ("sizes", "val_sizes", "options"),
    [
        ((45, 13), (3, 20), {}),
        ((0, 50, 12), (22, 0, 1), {"num_workers": 2}),
        ((9, 14, 50), (1, 1, 0), {"bs": 7, "split_batches": True, "cbs": [MicroBatchCallback(2)]}),
        ((3, 0, 0), (0, 0, 9), {}),
    ],
)
def test_unequal_shards_give_full_batches_their_gradient_and_exact_metrics(sizes, val_sizes, options):
    n, val_n, bs = sum(sizes), sum(val_sizes), options.get("bs", 4 * len(sizes))

    def run():
        learn, rows = fit(Split(share(*sizes)), Split(share(*val_sizes)), n=n, val_n=val_n, **options)
        return rows, weights(learn), list(learn.recorder.values[-1][1:]), learn.get_preds(with_input=True)

    results = on_ranks(run, len(sizes))
    batches = global_batches([rows for rows, *_ in results])
    assert sorted(epoch_rows(batches, 0)) == sorted(epoch_rows(batches, 1)) == [*range(n)]
    assert all(len(rows) == bs for (_, step), rows in batches.items() if step < n // bs - 1)
    assert max(len(own) for rows, *_ in results for own in rows.values()) <= -(-bs // len(sizes))
    reference = learner(
        dls_from_dsets(ROWS, ROWS[:val_n], num_workers=0),
        plain_torch(batches),
        metrics=[accuracy, F1Score(average="macro")],
    )
    for _, trained, values, (x, predictions, _) in results:
        assert_close([trained, values], [weights(reference), list(reference.validate())], 1e-6)
        assert sorted(numbers(x)) == [*range(val_n)]
        assert_close(predictions, reference.get_preds()[0][numbers(x)], 1e-6)


@ranks
def test_datasets_and_webdataset_give_each_row_once(nprocs):
    files = tar_files([30, 5, 17, 21, 23])

    def run():
        hf = split_dataset_by_node(hf_stream(96, 4).shuffle(seed=0, buffer_size=8), rank(), world())
        tars = wds.WebDataset(files, shardshuffle=4, nodesplitter=wds.split_by_node).shuffle(10).map(from_tar)
        return fit(hf, n=96, collate_fn=from_hf, num_workers=2)[1], fit(tars, n=96, num_workers=3)[1]

    for by_rank in zip(*on_ranks(run, nprocs), strict=True):
        first, second = (epoch_rows(global_batches(by_rank), epoch) for epoch in range(2))
        assert sorted(first) == sorted(second) == [*range(96)] and first != second


def test_ranks_agree_on_the_workers_by_which_a_stream_splits_itself():
    def run():
        hf = split_dataset_by_node(hf_stream(30, 3), rank(), world())  # by worker first, as 2 does not divide 3
        one_worker_without_a_file = fit(ShufflesFiles(range(30)), n=30, num_workers=2)[1]
        return one_worker_without_a_file, fit(hf, n=30, collate_fn=from_hf, num_workers=1 + rank())[1]

    for by_rank in zip(*on_ranks(run, 2), strict=True):
        assert [sorted(epoch_rows(global_batches(by_rank), epoch)) for epoch in range(2)] == [[*range(30)]] * 2


def test_tools_that_need_items_name_a_rank_s_empty_share():
    def run():
        learn, _ = fit(Rows(share(16, 0)), Rows(share(4, 4)), n=16, val_n=8)
        with pytest.raises(ValueError, match="share of the training stream is empty"):
            learn.diagnose(time_limit=3)
        if rank():
            with pytest.warns(match="one rank's share"), pytest.raises(ValueError, match="of the stream is empty"):
                learn.dls.one_batch()
        return True

    assert on_ranks(run, 2) == [True, True]


def test_a_whole_stream_with_n_gives_the_weights_of_one_process():
    stream = hf_stream(50, 4).shuffle(seed=0, buffer_size=8)  # before the fork, so the ranks share its epoch

    def run():
        return weights(fit(stream, n=50, sharded=False, collate_fn=from_hf, bs=12, split_batches=True)[0])

    results = on_ranks(run, 3)
    assert stream.epoch == 0
    assert_close(results, [run()] * 3, 1e-6)


def test_one_rank_may_cancel_while_the_others_read():
    def run():
        counts = []
        for cancel, training in (
            (CancelTrainException, True),
            (CancelValidException, False),
            (CancelFitException, True),
        ):

            def stop(cb, cancel=cancel, training=training):
                if rank() == 1 and cb.training == training and cb.iter == 3:
                    raise cancel

            streams = Split(share(60, 4)), Split(share(4, 60))
            counts.append(len(fit(*streams, n=64, val_n=64, num_workers=1, cbs=[Callback(after_batch=stop)])[1]))
        return counts

    assert on_ranks(run, 2) == [[8, 16, 4]] * 2


class Shuffled(Rows):
    def own_numbers(self):
        return random.Random(rank()).sample(self.numbers, len(self.numbers))


class Fails(IterableDataset):
    def __iter__(self):
        if rank():
            raise FileNotFoundError("planted")
        return iter(ROWS)


def test_bad_input_stops_every_rank():
    def run():
        for workers in (0, 2):
            cases = {
                "training stream gives ranks 0 and 1 the same items. Split it": (Split(range(64)), None, {}),
                "validation stream gives ranks 0 and 1 the same": (Rows(share(32, 32)), Rows(range(9)), {"val_n": 9}),
                "after 50 items on all 2 ranks together, but n=64. Use n=50": (Split(share(45, 5)), None, {}),
                "after 66 items on all 2 ranks together, but n=70": (
                    Split(share(6, 60)),
                    None,
                    {"n": 70, "drop_last": True},
                ),
                "after 7 items .* but val_n=9": (Rows(share(32, 32)), Rows(share(7, 0)), {"val_n": 9}),
                "after 50 items, but n=64": (
                    Rows(range(50)),
                    None,
                    {"sharded": False, "num_workers": workers * rank()},
                ),
                "appears to shard itself.*sharded=True": (Rows(share(32, 32)), None, {"sharded": False}),
                "training sharded setting": (
                    Rows(range(64)),
                    None,
                    {"sharded": not rank()},
                ),
                "planted": (Fails(), None, {}),
            }
            for message, (train, valid, options) in cases.items():
                with pytest.raises((ValueError, FileNotFoundError), match=message):
                    fit(train, valid, **{"n": 64, "num_workers": workers, **options})
        with pytest.warns(UserWarning, match="ranks 0 and 1 many of the same items"):
            fit(Shuffled(range(64)), n=64)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_data_that_repeats_itself_is_not_taken_for_the_same_stream():
    def run():
        draw = random.Random(rank())
        for rows in ([0] * 64, draw.choices(range(3), k=64), draw.choices(range(100), k=64)):
            fit(Rows(rows), n=128)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_a_rank_that_works_alone_is_told_that_it_has_only_its_share():
    def run():
        learn, _ = fit(Rows(share(8, 8)), Rows(share(5, 7)), n=16, val_n=12)
        with local_only(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            rows = numbers(learn.get_preds(with_input=True)[0])
        return rows, any("only one rank's share" in str(warning.message) for warning in caught)

    assert on_ranks(run, 2) == [([*range(5)], True), ([*range(5, 12)], True)]
