"""Callbacks, losses and batches that are unusual, against stock fastai: among ranks and in micro-batches."""

import pytest
import torch
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.learner import AvgLoss
from fastai.metrics import LossMetrics, accuracy
from torch import nn
from torch.utils import data

from fastbatch import BatchSizeCallback, MicroBatchCallback, dls_from_dsets, launch, rebatch
from tests.helpers.dividing import ddp
from tests.helpers.planted import Tempered
from tests.helpers.processes import on_ranks, rank, same_as_one_process
from tests.helpers.support import assert_close, first_and_rest, learner, mlp, point_dls, points, weights


class SelfSupervised(Callback):
    def after_pred(self):
        self.learn.yb = (self.x[:, :3],)


class HideTargets(Callback):
    def after_pred(self):
        self.learn.yb = (torch.where(self.x[:, 4] > 0.5, -100, self.y),)


class AddTerm(Callback):
    def after_loss(self):
        term = self.pred.pow(2).mean()
        self.learn.loss_grad, self.learn.loss = self.loss_grad + term, self.loss + term


class ReadsTheLoss(AvgLoss):
    def accumulate(self, learn):
        self.total, self.count = self.total + float(learn.loss_func.ce) * len(learn.y), self.count + len(learn.y)


def with_boxes(items):
    return torch.stack([x for x, _ in items]), [x[: 1 + int(y)] for x, y in items]


def box_loss(pred, boxes):
    return torch.stack([(p[0] - own).pow(2).mean() for p, own in zip(pred, boxes, strict=True)]).mean()


def cases():
    """Return the learner's arguments and the collate function of each case, by name."""
    loss = Tempered()
    tempered = {"loss_func": loss, "splitter": lambda model: [*model.parameters(), loss.temperature]}
    return {
        "no targets": ({"cbs": [SelfSupervised()], "loss_func": nn.MSELoss()}, lambda b: data.default_collate(b)[:1]),
        "changed targets": ({"cbs": [HideTargets()], "loss_func": nn.CrossEntropyLoss(), "metrics": accuracy}, None),
        "added term": ({"cbs": [AddTerm()], "loss_func": nn.CrossEntropyLoss()}, None),
        "parameter in the loss": ({**tempered, "metrics": [*LossMetrics("ce"), ReadsTheLoss()]}, None),
        "list of targets": ({"loss_func": box_loss}, with_boxes),
    }


def run_cases(wrap, *kinds):
    results = {}
    for name, (arguments, collate) in cases().items():
        loaders = [data.DataLoader(points(n, n), bs, collate_fn=collate) for n, bs in ((26, 13), (21, 26))]
        learn = learner(wrap(DataLoaders(*loaders)), **arguments)
        learn.add_cbs([kind() for kind in kinds]).fit(2)
        trained = [p.detach() for p in learn.opt.param_lists[0]]
        results[name] = trained, learn.recorder.values
    return results


def test_on_our_loaders_and_in_micro_batches():
    expected = run_cases(lambda dls: dls)
    assert_close(run_cases(lambda dls: rebatch(dls, val_mult=2)), expected, 1e-6)
    assert_close(run_cases(rebatch, MicroBatchCallback), expected, 1e-6)
    assert_close(run_cases(rebatch, lambda: MicroBatchCallback(5)), expected, 1e-6)


def test_among_ranks():
    both = on_ranks(lambda: [run_cases(rebatch, ddp, *more) for more in ([], [lambda: MicroBatchCallback(5)])], 2)
    assert_close(both, [[run_cases(lambda dls: dls)] * 2] * 2, 1e-6)


def test_targets_with_no_row_for_each_item_are_not_cut():
    dls = dls_from_dsets(points(24), bs=12, collate_fn=lambda items: (with_boxes(items)[0], torch.zeros(31, 5)))
    with pytest.raises(ValueError, match="no row for each item"):
        learner(dls, loss_func=lambda pred, boxes: pred.mean(), cbs=MicroBatchCallback(4)).fit(1)


def test_lr_find_takes_all_its_steps_at_another_batch_size():
    learn = learner(point_dls(480), cbs=BatchSizeCallback(48))
    learn.lr_find(num_it=50, stop_div=False, suggest_funcs=None, show_plot=False)
    assert len(learn.recorder.lrs) == 50


def test_accumulated_gradients_on_layers_that_are_then_frozen():
    class FreezeAfterOneStep(Callback):
        def before_batch(self):
            if self.train_iter == 1:
                self.learn.freeze()

    def run():
        learn = learner(splitter=first_and_rest, cbs=[ddp(), GradientAccumulation(36)])
        learn.fine_tune(1), learn.fine_tune(1), learn.fit(1, cbs=FreezeAfterOneStep())
        return weights(learn)

    same_as_one_process(run, 2)


def test_loaders_that_draw_their_seed_after_a_fit():
    def run():
        learn = learner(cbs=ddp())
        learn.fit(1)
        learn.dls = dls_from_dsets(points(40), bs=8)
        learn.fit(1)
        return weights(learn)

    same_as_one_process(run, 2)


def test_a_logger_that_fetches_predictions_on_rank_0_only():
    def run():
        learn = learner(cbs=[ddp(), *[FetchPredsCallback()] * (rank() == 0)])
        learn.fit(2)
        return weights(learn), learn.recorder.values, len(learn.fetch_preds.preds[0]) if rank() == 0 else 21

    same_as_one_process(run, 2)


def test_with_sync_batch_norm_all_ranks_run_as_many_micro_batches():
    def run():
        model, calls = mlp(), []
        model[0].unused = nn.SyncBatchNorm(1)
        model.register_forward_hook(lambda *_: calls.append(1))
        learn = learner(point_dls(52, 0, bs=25), model, cbs=[ddp(), MicroBatchCallback(1)])
        learn.fit(1)
        return len(calls), weights(learn)

    first, second = on_ranks(run, 2)
    assert first[0] == second[0] == 13 + 13 + 2
    assert_close(first[1], run()[1], 1e-6)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: learner(point_dls(bs=3), cbs=[ddp(), MixUp()]), "MixUp needs two items"),
        (lambda: learner(point_dls(bs=3), cbs=[ddp(), CutMix()]), "CutMix needs two items"),
        (lambda: learner(model=nn.Embedding(3, 3, sparse=True), cbs=ddp()), "sparse=False"),
    ],
)
def test_what_ranks_cannot_share_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        launch(lambda: make().fit(1), nprocs=2)
