"""Metrics and predictions on 2 and 3 real ranks against one process."""

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.callback.training import ShortEpochCallback
from fastai.data.core import DataLoaders
from fastai.interpret import ClassificationInterpretation
from fastai.learner import Metric, ValueMetric, load_learner
from fastai.metrics import (
    CorpusBLEUMetric,
    Dice,
    DiceMulti,
    F1Score,
    JaccardCoeff,
    Perplexity,
    RocAuc,
    accuracy,
    foreground_acc,
)
from fastai.optimizer import ranger
from fastai.torch_core import to_detach
from torch import nn

from fastbatch import DDPCallback, dls_from_dblock, local_only, rebatch
from tests.helpers.applications import classifier, mask_learner
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.support import (
    Seen,
    assert_close,
    convnet,
    image_block,
    language_dls,
    learner,
    mlp,
    point_dls,
    stock_dls,
    weights,
)


class InOrder(Metric):
    """Depends on the order of batches, on the inputs and on the loss, and calls fastai's gathering `to_detach`."""

    def reset(self):
        self.state = 0.0

    def accumulate(self, learn):
        self.state = self.state / 2 + float(to_detach(learn.pred).max() + learn.x.sum() + learn.loss.detach())

    @property
    def value(self):
        return self.state


def test_every_metric_at_any_validation_size():
    def run():
        results = []
        for n_valid in (101, 17, 2, 1):
            metrics = [accuracy, F1Score(average="macro"), InOrder(), Perplexity(), *[RocAuc()] * (n_valid > 2)]
            learn = learner(point_dls(n_valid=n_valid), metrics=metrics, cbs=DDPCallback(split_batches=True))
            learn.fit(1)
            results.append((learn.recorder.values, learn.validate()))
        empty = learner(point_dls(n_valid=0), metrics=accuracy, cbs=DDPCallback(split_batches=True))
        empty.fit(1)
        return results, empty.recorder.values

    assert same_as_one_process(run, 3)[1][0][1:] == [None, None]


def test_training_metrics():
    def run():
        results = []
        for metrics in ([accuracy], [accuracy, F1Score(average="macro"), InOrder()]):
            learn = learner(point_dls(51, bs=7), metrics=metrics, cbs=DDPCallback(split_batches=True))
            learn.recorder.train_metrics = True
            learn.fit(2)
            results.append(learn.recorder.values)
        return results

    same_as_one_process(run, 3)


def test_segmentation_and_text_metrics():
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(200, 4), nn.Linear(4, 200)).double()
        metrics = [accuracy, Perplexity(), CorpusBLEUMetric(200), InOrder()]
        text = learner(language_dls(200, bs=2), model, metrics=metrics, cbs=DDPCallback())
        return mask_learner([Dice(), DiceMulti(), JaccardCoeff(), foreground_acc]).validate(), text.validate()

    same_as_one_process(run, 2, 1e-5)


def test_traffic_for_averaged_metrics_does_not_grow_with_the_predictions():
    def traffic(size):
        sent, all_gather = [], dist.all_gather
        dist.all_gather = lambda parts, mine, **kw: (sent.append(mine.nbytes), all_gather(parts, mine, **kw))[1]
        mask_learner([foreground_acc, Dice()], size).fit(1)
        dist.all_gather = all_gather
        return sum(sent)

    for small, large in on_ranks(lambda: (traffic(6), traffic(60)), 2):
        assert 0 < large < 1.05 * small


def test_a_metric_that_differs_by_rank_is_reported_and_made_equal():
    def run():
        with pytest.warns(UserWarning, match="different values on different ranks"):
            return learner(metrics=ValueMetric(lambda: rank() + 5, "own"), cbs=DDPCallback()).validate()[1]

    assert on_ranks(run, 2) == [5, 5]


def test_a_validation_that_is_cut_short_counts_the_same_batches():
    def run():
        learn = learner(point_dls(n_valid=80), metrics=accuracy, cbs=DDPCallback(split_batches=True))
        learn.fit(1, cbs=ShortEpochCallback(0.35))
        return weights(learn), learn.recorder.loss.count, learn.recorder.loss.value

    same_as_one_process(run, 3)


@pytest.mark.parametrize("make", [point_dls, stock_dls])
def test_get_preds_is_shared_and_in_dataset_order(make):
    def run():
        learn = learner(make(n_valid=101), mlp(seed=rank()), cbs=[DDPCallback(split_batches=True), Seen()])
        before = learn.get_preds(with_input=True, with_loss=True, with_decoded=True)
        assert len(learn.seen.valid_batches) <= -(-13 // world())
        learn.fit(1)
        for _ in range(rank()):  # the ranks' generators need not be in step
            learn.dls.train.one_batch()
        return before, learn.get_preds(), learn.get_preds(0), learn.get_preds(dl=learn.dls.train)

    same_as_one_process(run, 3)


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x):
        return self.body(x), {"sum": x.sum(1), "parts": (x[:, :2], x[:, 2:])}


def test_any_structure_of_output_and_ragged_widths(images):
    def run():
        loss = lambda pred, y: nn.functional.cross_entropy(pred[0], y)  # noqa: E731
        structured = learner(model=Structured(), loss_func=loss, cbs=DDPCallback()).get_preds(reorder=False)
        text, _ = classifier(images, lambda dls: rebatch(dls, val_bs=4), cbs=DDPCallback())
        return structured, text.get_preds(with_input=True)

    assert len({len(row) for row in same_as_one_process(run, 3)[1][0]}) > 1


def test_tta_test_sets_and_interpretation(images):
    def run():
        dls = dls_from_dblock(image_block(), images, bs=6, val_bs=2, seed=0, num_workers=0)
        learn = learner(dls, convnet(), cbs=DDPCallback())
        interpretation = ClassificationInterpretation.from_learner(learn)
        unlabelled = learn.get_preds(dl=dls.test_dl(dls.train.items[:7]))
        return learn.tta(n=2), unlabelled, interpretation.top_losses(), interpretation.confusion_matrix()

    same_as_one_process(run, 2)


def test_predictions_after_the_callback_has_gone():
    def run():
        learn = learner(stock_dls(n_valid=10), metrics=accuracy)
        learn.fit(1, cbs=DDPCallback(split_batches=True))
        return learn.get_preds(), learn.validate()

    same_as_one_process(run, 2)


def test_a_learner_without_the_callback_works_alone_on_each_rank():
    def run():
        trained = learner(metrics=accuracy, cbs=DDPCallback(split_batches=True))
        trained.fit(1)
        trained.export("model.pkl")
        loaded = load_learner("model.pkl")
        other = learner(stock_dls(n_valid=30), trained.model, metrics=InOrder())
        return loaded.get_preds(dl=stock_dls(n_valid=30).valid), other.validate(), to_detach(torch.arange(3))

    same_as_one_process(run, 2)


def test_lr_find_before_the_callback_is_added_restores_every_rank():
    def run():
        learn = learner(stock_dls(), opt_func=ranger)
        before = weights(learn)
        learn.lr_find(num_it=10, suggest_funcs=None, show_plot=False)
        assert torch.equal(weights(learn), before)
        if rank() == 0:
            with local_only():
                learn.fit(2)
        learn.fit(2, cbs=DDPCallback(timeout=30))
        return weights(learn)

    assert_close(*on_ranks(run, 2), 0)


def test_fastais_own_distributed_training_still_gathers():
    import fastai.distributed

    class DistributedTrainer(Callback):  # the real one needs a GPU
        def after_validate(self):
            self.learn.gathered = to_detach(torch.tensor([rank()])).tolist()

    def run():
        fastai.distributed.DistributedTrainer = DistributedTrainer
        learner(cbs=DDPCallback()).fit(1)
        learn = learner(stock_dls(), cbs=DistributedTrainer())
        learn.validate()
        return learn.gathered

    assert on_ranks(run, 2) == [[0, 1]] * 2


def test_one_rank_may_predict_show_summarise_and_export_alone(images):
    def run():
        learn = learner(image_block().dataloaders(images, bs=4, num_workers=0), convnet(), cbs=DDPCallback())
        learn.fit(1)
        expected = learn.get_preds()[0]
        assert_close(learn.predict(learn.dls.valid.items[rank()])[2], expected[rank()], 1e-6)
        if rank() == 0:
            learn.show_results(max_n=1), learn.summary(), learn.export("model.pkl")
        if rank() == 1:
            with local_only():
                assert_close(learn.get_preds()[0], expected, 1e-6)
                learn.lr_find(num_it=10, suggest_funcs=None, show_plot=False)
                assert_close(learn.get_preds()[0], expected, 1e-6)
                learn.fit(1)
        exported = load_learner("model.pkl")
        with local_only():
            assert_close(exported.predict(learn.dls.valid.items[0])[2], expected[0], 1e-6)
        learn.fit(1)  # from rank 0's weights and optimizer state again
        return weights(learn)

    first, *others = on_ranks(run, 2)
    assert all(torch.equal(first, other) for other in others)


def test_export_and_fetching_predictions_in_mid_fit():
    class Exporter(Callback):
        def after_batch(self):
            if self.training and self.train_iter == 2:
                self.learn.export("during.pkl")

    def run():
        learn = learner(cbs=[DDPCallback(split_batches=True), FetchPredsCallback()], metrics=accuracy)
        learn.fit(2, cbs=Exporter())
        with open("during.pkl", "rb") as file:
            assert b"fastbatch." not in file.read()
        return weights(learn), learn.recorder.values, learn.fetch_preds.preds

    same_as_one_process(run, 2)


def test_lists_of_batches_are_shared_too():
    def run():
        dls = point_dls(shuffle=False, bs=10)
        learn = learner(DataLoaders(list(dls.train), list(dls.valid)), cbs=DDPCallback(split_batches=True))
        learn.fit(1)
        return weights(learn), learn.recorder.values

    same_as_one_process(run, 2)
