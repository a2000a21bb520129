"""Resuming in the middle of a stream gives the weights of an unbroken run, by its `state_dict` where that is exact."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from fastai.callback.core import Callback
from torch.utils.data import IterableDataset

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets
from tests.helpers.processes import on_ranks, rank, world
from tests.helpers.streams import Rows, ShufflesFiles, Split, Stateful, from_hf, from_tar, hf_stream, share, tar_files
from tests.helpers.support import assert_close, learner, weights

pytestmark = pytest.mark.filterwarnings("error::UserWarning:fastbatch")
N, BS = 400, 20
ways = pytest.mark.parametrize(("sharded", "workers"), [(False, 0), (False, 2), (True, 0), (True, 2)])


power = SimpleNamespace(cut=None)


class PowerCut(BaseException):
    pass


class Cut(Callback):
    """It comes from outside, so its step is no argument: that would be a setting of the run."""

    def before_batch(self):
        if self.training and self.train_iter == power.cut:
            raise PowerCut


def job(stream, path, cut=None, epochs=2, every=6, **options):
    dls = dls_from_dsets(stream, **{"n": N, "bs": BS, "seed": 0, "sharded": True, "num_workers": 0, **options})
    learn = learner(dls, cbs=[ResumeCallback(path, every), DDPCallback(split_batches=True, timeout=60), Cut()])
    power.cut = cut
    with learn.no_bar():
        learn.fit(epochs)
    return weights(learn)


def stopped(stream, cut, path="run", **options):
    with pytest.raises(PowerCut):
        job(stream, path, cut, **options)


def resumed_and_unbroken(make, *cuts, **options):
    for cut in cuts:
        stopped(make(), cut, **options)
    return job(make(), "run", **options), job(make(), "unbroken", **options)


class NotingStarts(Stateful):
    """Adds a byte to the file "continued" each time that it is read to its end from a loaded position."""

    def __iter__(self):
        start = self.position
        yield from super().__iter__()
        with open("continued", "ab") as file:
            file.write(b"." * (start > 0))


@ways
def test_a_state_dict_spares_reading_the_epoch_again(sharded, workers):
    options = {"sharded": sharded, "num_workers": workers, "epochs": 1}
    stopped(NotingStarts(range(N)), 19, **options)
    Path("reads").unlink()
    result = job(NotingStarts(range(N)), "run", **options)
    assert Path("continued").stat().st_size == (workers if sharded and workers else 1)
    assert workers or Path("reads").stat().st_size < N / 2  # workers also read the start, to compare it
    assert torch.equal(result, job(Stateful(range(N)), "unbroken", **options))


class Wraps(IterableDataset):
    """Passes on the `state_dict` and not `set_epoch`, so a loaded state would hold for every later epoch too."""

    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        return iter(self.inner)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class OddState(Stateful):
    def state_dict(self):
        return {**super().state_dict(), "folder": Path()}


class NoState(Stateful):
    def state_dict(self):
        raise NotImplementedError


STREAMS = {
    "no state_dict": lambda: Split(range(N)),
    "shuffled with a global generator": lambda: ShufflesFiles(range(N)),
    "state_dict": lambda: Stateful(range(N)),
    "state_dict that no checkpoint holds": lambda: OddState(range(N)),
    "state_dict that raises": lambda: NoState(range(N)),
    "datasets": lambda: hf_stream(N, 4),
    "datasets, whose state_dict drops its shuffle buffer": lambda: hf_stream(N, 20).shuffle(seed=0, buffer_size=20),
    "datasets in a wrapper": lambda: Wraps(hf_stream(N, 4)),
}


@pytest.mark.parametrize(("sharded", "workers"), [(False, 0), (True, 2)])
@pytest.mark.parametrize("name", STREAMS)
def test_a_resumed_stream_gives_the_weights_of_an_unbroken_run(name, sharded, workers):
    collate_fn = from_hf if "datasets" in name else None
    options = {"sharded": sharded, "num_workers": workers, "collate_fn": collate_fn}
    assert torch.equal(*resumed_and_unbroken(STREAMS[name], 13, 19, 31, **options))


@pytest.mark.parametrize(("sharded", "workers"), [(False, 2), (True, 0), (True, 2)])
def test_a_checkpoint_after_the_last_step_of_an_epoch(sharded, workers):
    options = {"sharded": sharded, "num_workers": workers, "every": 20}
    assert torch.equal(*resumed_and_unbroken(STREAMS["state_dict"], 23, **options))


def test_the_interrupted_epoch_keeps_its_number_of_workers():
    stopped(Split(range(N)), 13, epochs=1, num_workers=2)
    result = job(Split(range(N)), "run", epochs=1, num_workers=0)
    assert torch.equal(result, job(Split(range(N)), "unbroken", epochs=1, num_workers=2))


def test_ranks_with_unequal_shards_resume():
    files = tar_files([100, 20, 130, 30, 120])

    def run():
        streams = {
            "own": (lambda: Stateful(share(330, 70)), None),
            "empty": (lambda: Stateful(share(0, 400)), None),
            "hf": (lambda: split_dataset_by_node(hf_stream(N, 4), rank(), world()), from_hf),
            "tar": (
                lambda: wds.WebDataset(files, shardshuffle=False, nodesplitter=wds.split_by_node).map(from_tar),
                None,
            ),
        }
        for name, (make, collate_fn) in streams.items():
            options = {"num_workers": 2, "collate_fn": collate_fn}
            stopped(make(), 37, name, **options)
            assert torch.equal(job(make(), name, **options), job(make(), f"{name}-unbroken", **options)), name
        return True

    assert on_ranks(run, 2) == [True, True]


def test_on_another_number_of_ranks_only_a_whole_stream_keeps_its_place():
    def run():
        stopped(Stateful(range(N)), 31, "whole", sharded=False)
        stopped(Split(share(200, 200)), 31, "shares")

    on_ranks(run, 2)
    assert_close(*(job(Stateful(range(N)), path, sharded=False) for path in ("whole", "unbroken")), 1e-6)
    with pytest.warns(UserWarning, match="had 2 ranks.*some items twice"):
        job(Split(share(200, 200)), "shares")


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_does_not_repeat_itself_is_mentioned(workers):
    class Unseeded(Rows):
        def own_numbers(self):
            return self.numbers[:20] + random.SystemRandom().sample(self.numbers[20:], N - 20)

    stopped(Unseeded(range(N)), 13, num_workers=workers)
    with pytest.warns(UserWarning, match="does not repeat the order.*fixed seed"):
        job(Unseeded(range(N)), "run", num_workers=workers)


def test_another_sharded_stream_is_refused():
    stopped(Split(range(N)), 7, num_workers=2)
    with pytest.raises(ValueError, match="differs in: training items"):
        job(Split(reversed(range(N))), "run", num_workers=2)
