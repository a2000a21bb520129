"""Recipes for streams without a length. Stock fastai cannot run them, so the answer is one process without workers."""

import webdataset
from datasets.distributed import split_dataset_by_node
from fastai.metrics import accuracy

from fastbatch import dls_from_dsets
from tests.helpers.processes import rank, world
from tests.helpers.recipes import BS, LOADING, NO_CACHE, N, Outcome, recipe
from tests.helpers.streams import Rows, Split, Stateful, from_hf, from_tar, hf_stream, share, tar_files
from tests.helpers.support import learner

VAL_N = 30


def script(train, valid, **options):
    dls = dls_from_dsets(train, valid, n=N, val_n=VAL_N, bs=BS, val_bs=8, drop_last=False, num_workers=0, **options)
    return learner(dls, metrics=accuracy), []


def dealt(stream):
    """Give each rank every so-manyth row of a `datasets` stream, which makes the global batches of one process."""
    return split_dataset_by_node(stream, rank(), world())


@recipe(seeded=True, cache=NO_CACHE)
def stream_without_a_length():
    return script(Stateful(range(N)), Rows(range(VAL_N)))


@recipe(LOADING, seeded=True, cache=NO_CACHE)
def shuffled_datasets_stream():
    return script(hf_stream(N, 4).shuffle(seed=0, buffer_size=8), hf_stream(VAL_N, 2), collate_fn=from_hf)


@recipe(LOADING, seeded=True, cache=NO_CACHE)
def datasets_stream_split_by_rank():
    return script(dealt(hf_stream(N, 1)), dealt(hf_stream(VAL_N, 1)), collate_fn=from_hf, sharded=True)


@recipe([*LOADING, "3 ranks"], seeded=True, cache=NO_CACHE)
def stream_split_by_rank_and_not_by_worker():
    return script(Rows(range(rank(), N, world())), Split(share(23, 7, 0)), sharded=True)


@recipe(LOADING, seeded=True, cache=NO_CACHE)
def webdataset_whose_one_shard_leaves_ranks_and_workers_empty():
    def tars(name, size):
        files = tar_files([size], f"{name}-{rank()}")
        return webdataset.WebDataset(
            files, shardshuffle=False, nodesplitter=webdataset.split_by_node, empty_check=not rank()
        ).map(from_tar)

    return script(tars("train", N), tars("valid", VAL_N), sharded=True)


@recipe(LOADING, seeded=True, cache=NO_CACHE, ranks=Outcome(raises="the same items"))
def whole_stream_said_to_be_sharded():
    return script(Rows(range(N)), Rows(range(VAL_N)), sharded=True)


OTHER_ORDER = Outcome(exception="Sharded streams")


@recipe(seeded=True, cache=NO_CACHE, workers=OTHER_ORDER, ranks=OTHER_ORDER)
def stream_with_unequal_shards():
    return script(Split(share(35, 15, 0)), Split(share(23, 7, 0)), sharded=True)
