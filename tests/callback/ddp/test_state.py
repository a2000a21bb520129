"""Buffers, swapped models, metrics with state of their own, and what the ranks load."""

import warnings
from copy import deepcopy

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import ValueMetric
from torch import nn
from torch.nn import functional
from torch.utils import data
from torchmetrics.classification import MulticlassF1Score

from fastbatch import (
    DDPCallback,
    LossWeightCallback,
    MicroBatchCallback,
    ShapeLogCallback,
    dls_from_dsets,
    launch,
    local_only,
)
from tests.helpers.planted import Holds
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.recipes import Confusions
from tests.helpers.support import assert_close, learner, mlp, point_dls, points, stock_dls, weights


class Centred(nn.Module):
    """Reads and updates a buffer in forward, as a codebook does."""

    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.register_buffer("centre", torch.zeros(6, dtype=torch.float64))

    def forward(self, x):
        out = self.body(x - self.centre)
        if self.training:
            self.centre = self.centre.lerp(x.detach().mean(0), 0.5)
        return out


def warnings_of(f):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f()
    return [str(w.message) for w in caught if w.category is UserWarning]


def test_buffers_are_broadcast_as_torch_does_or_else_reported():
    def run():
        model = nn.parallel.DistributedDataParallel(Centred())
        opt = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in list(data.DataLoader(points(32), 4))[rank() :: 2]:
            functional.cross_entropy(model(x), y).backward(), opt.step(), opt.zero_grad()
        expected = torch.cat([p.detach().flatten() for p in model.parameters()])
        for name in ("broadcast_buffers", "forward_sync_buffers"):
            learn = learner(point_dls(32, bs=4, shuffle=False), Centred(), cbs=DDPCallback(**{name: True}))
            assert warnings_of(lambda: learn.fit(1)) == []  # noqa: B023
            assert_close(weights(learn), expected, 1e-6)
        quiet = (
            learner(model=Centred(), cbs=DDPCallback(broadcast_buffers=False)),
            learner(model=mlp(nn.BatchNorm1d(8)), cbs=DDPCallback()),
        )
        assert warnings_of(lambda: [learn.fit(1) for learn in quiet]) == []
        return warnings_of(lambda: learner(model=Centred(), cbs=DDPCallback()).fit(2))

    for said in on_ranks(run, 2):
        assert len(said) == 1 and "['centre']" in said[0] and "broadcast_buffers=True" in said[0]


def with_odd_buffers(value, *middle):
    model, eye = mlp(*middle), torch.eye(3) * (1 + value)
    eye[0, 1] = value  # the number of entries differs too
    odd = {
        "expanded": torch.full((1, 3), float(value)).expand(4, 3),
        "transposed": torch.arange(6.0).view(2, 3).T + value,
        "flag": torch.tensor(bool(value)),
        "int16": torch.full((3,), 300 + value, dtype=torch.int16),
        "complex": torch.full((2,), 1j * value),
        "coo": eye.to_sparse(),
        "csr": eye.to_sparse_csr(),
    }
    for name, buffer in odd.items():
        model.register_buffer(name, buffer)
    return model


@pytest.mark.filterwarnings("ignore:Sparse")
def test_buffers_of_any_layout_and_type():
    def run():
        model = with_odd_buffers(rank(), Holds(4))
        learn = learner(point_dls(24), model, cbs=[DDPCallback(split_batches=True), MicroBatchCallback()])
        learn.fit(1)
        return weights(learn), {name: buffer.to_dense() for name, buffer in model.named_buffers()}

    same_as_one_process(run, 2)


class Averaged(Callback):
    """Validates an average of the weights and buffers, which starts from this rank's own model."""

    def __init__(self, model, in_place):
        self.average, self.in_place = deepcopy(model).eval(), in_place

    def after_step(self):
        for old, new in zip(self.average.state_dict().values(), self.model.state_dict().values(), strict=True):
            old.copy_((old + new) / 2)

    def before_validate(self):
        self.live = deepcopy(self.model.state_dict()) if self.in_place else self.model
        if self.in_place:
            self.model.load_state_dict(self.average.state_dict())
        else:
            self.learn.model = self.average

    def after_validate(self):
        if self.in_place:
            self.model.load_state_dict(self.live)
        else:
            self.learn.model = self.live


def test_a_model_swapped_in_for_validation_is_rank_0s():
    def run():
        results = []
        for in_place in (False, True):
            model = mlp(nn.BatchNorm1d(8), seed=rank())
            learn = learner(point_dls(24, bs=4), model, cbs=[DDPCallback(), Averaged(model, in_place)])
            learn.fit(2)
            x, y = data.default_collate(points(21, 1))
            results.append(
                (learn.recorder.values[-1][1], functional.cross_entropy(learn.averaged.average(x), y).item())
            )
        return results

    first, second = on_ranks(run, 2)
    assert_close([logged for logged, _ in first + second], [own for _, own in first] * 2, 1e-6)


def test_a_teacher_copied_from_unseeded_weights_is_rank_0s():
    class Taught(Averaged):
        def before_validate(self): ...

        def after_validate(self): ...

        def after_loss(self):
            self.learn.loss_grad = self.loss_grad + functional.mse_loss(self.pred, self.average(self.x).detach())

    def run():
        model = mlp(seed=rank())
        learn = learner(point_dls(24), model, cbs=[DDPCallback(split_batches=True), Taught(model, False)])
        learn.fit(1)
        return weights(learn)

    same_as_one_process(run, 2)


def test_buffers_of_the_loss_are_reported_too():
    class CentredLoss(Centred):
        def forward(self, pred, y):
            return functional.cross_entropy(super().forward(pred), y)

    def run():
        cbs = [DDPCallback(), LossWeightCallback()]
        return warnings_of(lambda: learner(model=mlp(out=6), loss_func=CentredLoss(), cbs=cbs).fit(1))

    assert all(any("['loss_func.centre']" in text for text in said) for said in on_ranks(run, 2))


class OwnF1(Callback):
    """Feeds a metric this rank's batches, and leaves it to torchmetrics to add up the ranks."""

    f1 = MulticlassF1Score(3)

    def before_validate(self):
        self.f1.reset()

    def after_pred(self):
        self.f1.update(self.pred, self.y)


def test_torchmetrics_gives_the_value_of_one_process():
    def run():
        metrics = [Confusions(), MulticlassF1Score(3), lambda pred, y: pred.std()]
        learn = learner(point_dls(28, bs=7), metrics=metrics, cbs=DDPCallback(split_batches=True))
        learn.recorder.train_metrics = True
        learn.fit(2)
        own = OwnF1()
        fed = learner(metrics=ValueMetric(lambda: own.f1.compute(), "f1"), cbs=[DDPCallback(), own])
        return learn.recorder.values, learn.validate(), fed.validate()

    same_as_one_process(run, 2)


def test_the_ranks_compare_loaded_items():
    table = datasets.Dataset.from_dict({"i": range(40)})

    def fit(seed):
        split = table.train_test_split(0.25, seed=seed, keep_in_memory=True)
        collate = lambda rows: data.default_collate([points(40)[row["i"]] for row in rows])  # noqa: E731
        dls = dls_from_dsets(split["train"], split["test"], bs=8, collate_fn=collate, num_workers=0)
        learner(dls, cbs=DDPCallback()).fit(1)

    def run():
        fit(0)
        with pytest.raises(ValueError, match=r"training items \(item.*`seed` to train_test_split"):
            fit(rank())
        return True

    assert on_ranks(run, 2) == [True, True]


class OwnShare(data.IterableDataset):
    """Keeps every other item for its rank, after so many that all ranks have."""

    def __init__(self, common):
        self.common = common

    def __len__(self):
        return 32

    def __iter__(self):
        items = [(np.asarray(x), int(y)) for x, y in points(64)]
        return iter((items[: self.common] + items[self.common + rank() :: world()])[:32])


def test_a_stream_that_shards_itself_is_refused():
    def run():
        for common in (0, 12):
            dls = DataLoaders(data.DataLoader(OwnShare(common), 2), data.DataLoader(points(4), 2))
            with pytest.raises(ValueError, match=r"stream appears to shard itself.*sharding of your own"):
                learner(dls, cbs=DDPCallback()).fit(1)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_a_fit_without_the_callback_stops_if_it_has_anything_of_ours_and_launch_warns_otherwise():
    def shared_or_alone():
        learner().fit(1, cbs=DDPCallback())
        with local_only():
            learner().fit(1)
        learner().lr_find(num_it=3, suggest_funcs=None, show_plot=False)
        return learner().validate(), dist.get_world_size()

    with pytest.warns(UserWarning, match="no DDPCallback, so each rank does all the work"):
        said = launch(lambda: warnings_of(lambda: [learner(stock_dls()).fit(1) for _ in range(2)]), nprocs=2)
    assert len(said) == 1 and "each rank does all the work" in said[0]
    assert warnings_of(lambda: launch(shared_or_alone, nprocs=2)) == []
    for make in (learner, lambda: learner(stock_dls(), cbs=ShapeLogCallback())):
        with pytest.raises(ValueError, match=r"one of 2 ranks.*no DDPCallback.*local_only"):
            launch(lambda make=make: make().fit(1), nprocs=2)
