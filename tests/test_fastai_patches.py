"""When each patch of fastai applies. tests/callback/ddp has their effect on real ranks."""

import inspect

import fastai.torch_core
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.schedule import LRFinder
from fastai.torch_core import distrib_barrier, to_detach
from torch.utils.data import DataLoader

from fastbatch import DistributedBatchSampler, ShapeLogCallback, fastai_patches, launch, local_only
from fastbatch.distributed.local import is_local
from tests.helpers.processes import with_variables
from tests.helpers.support import learner, point_dls, points, stock_dls, weights


@pytest.fixture
def stock_lr_finder(monkeypatch):
    """Undo the patch for this test, since an earlier one may have applied it."""
    for event in ("before_fit", "after_fit"):
        monkeypatch.setattr(LRFinder, event, inspect.unwrap(getattr(LRFinder, event)))
    fastai_patches._patch_lr_finder.cache_clear()
    yield
    fastai_patches._patch_lr_finder.cache_clear()


def become_rank_1(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")


def lr_find_restores(learn):
    before = weights(learn)
    with fastai_patches.without_gathers():  # there is no process group to gather the loss from
        learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
    return torch.equal(weights(learn), before)


def with_our_sampler():
    dls = stock_dls()
    dls.loaders[0] = DataLoader(points(48), batch_sampler=DistributedBatchSampler(48, 6))
    return learner(dls)


WAYS_IN = {
    "loader": lambda: learner(point_dls()),
    "callback": lambda: learner(stock_dls(), cbs=ShapeLogCallback()),
    "sampler": with_our_sampler,
    "launch": lambda: launch(lambda: learner(stock_dls()), nprocs=1),
}


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_lr_find_restores_a_rank_that_uses_fastbatch_without_ddp_callback(way_in, stock_lr_finder, monkeypatch):
    become_rank_1(monkeypatch)
    assert not lr_find_restores(learner(stock_dls()))
    assert lr_find_restores(WAYS_IN[way_in]())


def test_lr_find_is_patched_only_once_the_process_is_a_rank(stock_lr_finder, monkeypatch):
    stock, learn = LRFinder.before_fit, learner(point_dls())
    learn.fit(1, cbs=ShapeLogCallback())
    assert LRFinder.before_fit is stock
    become_rank_1(monkeypatch)  # as in a process that was forked after the loaders were made
    assert lr_find_restores(learn)


def test_local_only_can_be_nested_and_ends_at_an_exception(monkeypatch):
    become_rank_1(monkeypatch)
    with pytest.raises(KeyError), local_only():
        with local_only():
            pass
        assert is_local() and fastai.torch_core.num_distrib() == 1
        raise KeyError
    assert not is_local() and fastai.torch_core.num_distrib() == 2


def test_the_barrier_is_replaced_wherever_it_was_imported(monkeypatch):
    def run():
        waits = []
        fastai_patches.replace_barrier(lambda: waits.append(True))
        distrib_barrier()
        assert not waits
        become_rank_1(monkeypatch)
        distrib_barrier(), fastai.learner.distrib_barrier()
        with local_only():
            distrib_barrier()
        return len(waits)

    assert with_variables(run, {}) == [2]


@pytest.mark.parametrize("call", ["fit", "validate", "get_preds"])
def test_only_a_learner_in_distrib_ctx_still_gathers(call, monkeypatch):
    class DistributedTrainer(Callback):  # the real one needs a GPU
        pass

    monkeypatch.setattr("fastai.distributed.DistributedTrainer", DistributedTrainer)

    def gathers(*cbs):
        gathered = []
        monkeypatch.setattr(fastai_patches, "maybe_gather", lambda x, axis: gathered.append(x) or x)
        learn = learner(stock_dls(), cbs=list(cbs))
        with fastai_patches.without_gathers():
            to_detach(torch.zeros(2))  # outside any learner
            assert not gathered
            getattr(learn, call)(1)
        return bool(gathered)

    assert gathers(DistributedTrainer()) and not gathers()
