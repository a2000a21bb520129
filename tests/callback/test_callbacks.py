"""`BatchSizeCallback`, `WorkersCallback` and what all callbacks share."""

import copy
import multiprocessing
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.data.core import DataLoaders
from torch.utils.data import DataLoader

import fastbatch
from fastbatch import BatchSizeCallback, DDPCallback, ShapeLogCallback, WorkersCallback, rebatch
from fastbatch.compat import LOOP_METHODS
from fastbatch.loop.hooks import Hooks
from tests.helpers.support import CpuPrecision, Seen, float_dls, learner, mlp, point_dls, points, stock_dls, weights


def sizes(learn):
    return [len(x) for x in learn.seen.train_batches], [len(x) for x in learn.seen.valid_batches]


def torch_dls():
    return DataLoaders(DataLoader(points(50), 12, shuffle=True), DataLoader(points(21, 1), 12))


@pytest.mark.parametrize("make", [lambda: stock_dls(val_bs=12), lambda: rebatch(stock_dls(val_bs=12)), torch_dls])
def test_sizes_for_one_fit(make):
    learn = learner(make(), cbs=Seen())
    attributes = set(vars(learn))
    learn.fit(1, cbs=[WorkersCallback(1), BatchSizeCallback(8)])
    assert sizes(learn) == ([8] * 6 + [2], [16, 5])
    learn.fit(1, cbs=BatchSizeCallback(25, val_bs=20))
    assert sizes(learn) == ([25, 25], [20, 1])
    learn.fit(1)
    assert sizes(learn)[0] == [12] * 4 + [2]
    added = set(vars(learn)) - attributes
    if make is torch_dls:  # the hooks stay, since nothing else holds the seed of a torch loader's next pass
        assert (
            Hooks.of(learn).wrappers == []
            and Hooks.of(learn).loaders.for_pass(learn.dls.train, True) is learn.dls.train
        )
    else:
        assert not added & {Hooks.ATTRIBUTE, "one_batch", "export", *LOOP_METHODS.values()}


def test_a_torch_loader_is_shuffled_anew_in_each_fit_and_the_export_stays_free_of_fastbatch():
    learn, orders = learner(torch_dls(), cbs=Seen()), []
    for _ in range(2):
        learn.fit(1, cbs=BatchSizeCallback(8))
        orders.append(torch.cat(learn.seen.train_batches))
    assert not torch.equal(*orders) and torch.equal(orders[0].sort(0).values, orders[1].sort(0).values)
    learn.dls.new_empty = DataLoaders  # fastai cannot empty torch's loaders
    learn.remove_cb(Seen).export("model.pkl")
    assert b"fastbatch." not in Path("model.pkl").read_bytes()


def test_workers_callback_leaves_sizes_alone_and_keeps_fastais_order():
    ours, stock = learner(stock_dls(), cbs=[WorkersCallback(2), Seen()]), learner(stock_dls())
    for learn in (ours, stock):
        learn.fit(2), learn.fit(1)
    assert sizes(ours) == ([12] * 4 + [2], [8, 8, 5]) and torch.equal(weights(ours), weights(stock))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_loaders_are_as_they_were_after_an_error(error):
    class Fail(Callback):
        def after_pred(self):
            raise error("planted")

    learn = learner(stock_dls())
    loaders, children = list(learn.dls.loaders), set(multiprocessing.active_children())
    with pytest.raises(error) as caught:  # holds the traceback, as a notebook does
        learn.fit(1, cbs=[BatchSizeCallback(5), WorkersCallback(2), Fail()])
    assert learn.dls.loaders == loaders and learn.dl is loaders[0] and caught
    assert [(dl.bs, dl.fake_l.num_workers) for dl in loaders] == [(12, 0), (8, 0)]
    assert set(multiprocessing.active_children()) <= children


def test_predictions_use_the_validation_size_unless_the_loader_has_its_own():
    learn = learner(stock_dls(val_bs=12), cbs=[BatchSizeCallback(5), Seen()])
    learn.get_preds()
    assert sizes(learn)[1] == [10, 10, 1]
    learn.get_preds(dl=learn.dls.valid.new(bs=7))
    assert sizes(learn)[1] == [7, 7, 7]


def test_a_second_callback_of_a_class_is_refused_and_nothing_sticks():
    learn = learner(cbs=BatchSizeCallback(4))
    before = list(learn.cbs)
    with pytest.raises(ValueError, match="already has a BatchSizeCallback"):
        learn.fit_one_cycle(1, cbs=BatchSizeCallback(8))
    assert list(learn.cbs) == before
    with pytest.raises(ValueError, match="already has a DDPCallback"):
        learner(cbs=[DDPCallback(), DDPCallback()])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BatchSizeCallback(0), "bs=0"),
        (lambda: BatchSizeCallback(valid_bs=3), "Did you mean 'val_bs'"),
        (lambda: WorkersCallback(-2), "num_workers=-2"),
        (lambda: WorkersCallback(n_workers=2), "Did you mean 'num_workers'"),
        (lambda: ShapeLogCallback(every_bach=True), "Did you mean 'every_batch'"),
        (lambda: DDPCallback(split_batch=True), "Did you mean 'split_batches'"),
        (lambda: DDPCallback(scale_lr="cubic"), "linear"),
        (lambda: DDPCallback(timeout=0), "timeout=0"),
        (lambda: DDPCallback(gradient_as_bucket_view=True), "views"),
        (lambda: learner(point_dls(drop_last=True)).fit(1, cbs=BatchSizeCallback(51)), "bs=51.*50 items"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_ddp_changes_nothing_in_a_single_process():
    ours, stock = learner(stock_dls(), cbs=DDPCallback(scale_lr="linear")), learner(stock_dls())
    ours.fit(2), stock.fit(2)
    assert torch.equal(weights(ours), weights(stock)) and not torch.distributed.is_initialized()


def test_a_deep_copy_trains_by_itself():
    learn = learner(cbs=[BatchSizeCallback(25), Seen()])
    before, twin = weights(learn), copy.deepcopy(learn)
    twin.fit(1)
    assert sizes(twin)[0] == [25, 25] and torch.equal(weights(learn), before) and not torch.equal(weights(twin), before)


def test_the_public_names_shadow_nothing_of_fastais():
    modules = [import_module(f"fastai.{name}") for name in ("vision.all", "text.all", "tabular.all", "collab")]
    assert [name for name in fastbatch.__all__ if any(hasattr(module, name) for module in modules)] == []
    assert all(hasattr(fastbatch, name) for name in fastbatch.__all__)


@pytest.mark.parametrize("error", [CancelBatchException, KeyboardInterrupt])
def test_a_batch_that_ends_early_leaves_autocast_off(error):
    class OnCpu(CpuPrecision):
        def after_pred(self):
            super().after_pred()
            if self.training and self.train_iter == 1:
                raise error

    learn = learner(float_dls(), mlp().float(), cbs=[OnCpu(), BatchSizeCallback()])
    with suppress(KeyboardInterrupt):
        learn.fit(1)
    assert not torch.is_autocast_enabled("cpu")
