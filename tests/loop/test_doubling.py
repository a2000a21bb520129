"""The default validation size changes only the speed of a script that works at the training size."""

import shutil
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.rnn import ModelResetter
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner, Metric, ValueMetric
from fastai.metrics import F1Score, LossMetrics, Perplexity, accuracy
from fastai.text.data import TensorText, pad_input
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate
from transformers import GPT2Config, GPT2LMHeadModel, default_data_collator

from fastbatch import (
    BatchSizeCallback,
    DDPCallback,
    FastStepCallback,
    MicroBatchCallback,
    ShapeLogCallback,
    TransformersCallback,
    dls_from_dsets,
    gather_batches,
    rebatch,
)
from tests.helpers.planted import Holds
from tests.helpers.processes import on_ranks
from tests.helpers.support import assert_close, learner, mlp, points


def loaders(valid, bs=4, **kwargs):
    return DataLoaders(*(TfmdDL(items, bs=bs, **{"num_workers": 0, **kwargs}) for items in (points(8), valid)))


def ragged(i, item):
    return item[0].repeat(1 + i), item[1]


class FirstSix(nn.Module):
    def forward(self, x):
        return x[:, :6]


class FixedSize(nn.Module):
    def forward(self, x):
        return x.view(4, 8)


class Carrying(nn.Module):
    """Each row goes on from the same row of the last batch."""

    state = 0

    def forward(self, x):
        result = x + self.state
        self.state = result.detach()
        return result

    def reset(self):
        self.state = 0


def one_of_each_size():
    return learner(loaders([ragged(i, item) for i, item in enumerate(points(6))], 1), nn.Sequential(FirstSix(), mlp()))


def only_the_first_item():
    return learner(loaders(points(6), 1, create_batch=lambda items: tuple(part[None] for part in items[0])))


def grouped_by_size(num_workers=0):
    items = [ragged(max(0, i // 4 - 2), item) for i, item in enumerate(points(22))]
    return learner(loaders(items, num_workers=num_workers), nn.Sequential(FirstSix(), mlp()))


def grouped_by_size_in_workers():
    return grouped_by_size(2)


def dropping_the_last_batch():
    return learner(loaders(points(14), drop_last=True))


def size_in_a_batch_transform():
    return learner(loaders(points(16), after_batch=lambda x: x - torch.ones(4, 6) if x.ndim == 2 else x))


def size_in_the_model():
    return learner(loaders(points(20)), mlp(FixedSize()))


def state_in_the_model():
    model = mlp(carrying := Carrying())
    model.reset = carrying.reset
    return learner(loaders(points(16)), model, cbs=ModelResetter())


def summed_loss():
    return learner(loaders(points(22)), loss_func=nn.CrossEntropyLoss(reduction="sum"))


def class_weights():
    return learner(
        loaders(points(22)), loss_func=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double()), metrics=accuracy
    )


def ignored_labels():
    items = [(x, y if i % 3 else torch.tensor(-100)) for i, (x, y) in enumerate(points(22))]
    return learner(loaders(items), metrics=accuracy)


def pooled(pred, y):
    return pred.softmax(1)[y == 0, 0].sum() / (1 + (y == 0).sum())


class WorstBatch(Metric):
    def reset(self):
        self.worst = 0

    def accumulate(self, learn):
        self.worst = max(self.worst, learn.loss.item() * learn.x.std().item())

    @property
    def value(self):
        return self.worst


def pooled_loss_and_metrics():
    return learner(loaders(points(22)), loss_func=pooled, metrics=[pooled, accuracy, F1Score(average="macro")])


class Combined:
    def __init__(self):
        self.alpha, self.summed = 0.5, nn.CrossEntropyLoss(reduction="sum")

    def __call__(self, pred, y):
        return self.summed(pred, y) + self.alpha * pooled(pred, y)


def combined_loss():
    return learner(loaders(points(22)), loss_func=Combined())


def metric_of_the_users_class():
    return learner(loaders(points(22)), metrics=WorstBatch())


class Keeping(nn.Module):
    def forward(self, x):
        self.mu = x
        return x


def loss_that_reads_the_model():
    model = mlp(Keeping())
    return learner(loaders(points(22)), model, loss_func=lambda pred, y: pooled(pred, y) + model[2].mu.square().sum())


def metric_that_reads_a_hook():
    model, kept = mlp(), {}
    model[0].register_forward_hook(lambda layer, args, out: kept.update(out=out))
    return learner(loaders(points(22)), model, metrics=lambda pred, y: (kept["out"][:, 0] * y).sum())


def callback_that_adds_up_the_loss():
    add = Callback(after_batch=lambda cb: totals.append(cb.loss.item() * (not cb.training)))
    totals, learn = [], summed_loss().add_cb(add)
    learn.metrics = ValueMetric(lambda: sum(totals), "total")
    return learn


def padding_by_fastai():
    class Averaged(nn.Module):
        def forward(self, tokens):
            return tokens.double().mean(1, keepdim=True).expand(-1, 6) / 9

    texts = [(TensorText(torch.arange(2, 4 + i)), torch.tensor(i % 3)) for i in range(22)]
    stock = DataLoaders(*(TfmdDL(texts, bs=4, before_batch=pad_input, num_workers=0) for _ in range(2)))
    return learner(stock, nn.Sequential(Averaged(), mlp()))


class WithTerms(nn.Module):
    def forward(self, pred, y):
        self.largest = pred.max()
        return pooled(pred, y) + self.largest


def terms_of_a_loss():
    added = Callback(after_loss=lambda cb: setattr(cb.learn, "loss", cb.loss + cb.pred.square().sum()))
    return learner(loaders(points(22)), loss_func=WithTerms(), metrics=LossMetrics("largest"), cbs=added)


def targets_from_collation():
    def centred(items):
        x = torch.stack([x for x, _ in items])
        return x - x.mean(0), torch.arange(len(x)) % 3

    return learner(loaders(points(22), create_batch=centred))


class LastStep(nn.Module):
    def forward(self, x):
        return x[:, -1]


def padding_that_the_model_sees():
    def padded(items):
        return pad_sequence([x.view(-1, 6) for x, _ in items], batch_first=True), torch.stack([y for _, y in items])

    items = [ragged(i, item) for i, item in enumerate(points(22))]
    return learner(loaders(items, create_batch=padded), nn.Sequential(LastStep(), mlp()))


class Similarities(nn.Module):
    def forward(self, x):
        return x @ x.T


def pairs_in_the_model():
    in_batch = lambda pred, y: functional.cross_entropy(pred, torch.arange(len(pred)))  # noqa: E731
    return learner(loaders(points(24)), nn.Sequential(mlp(), Similarities()), loss_func=in_batch)


def test_a_model_that_compares_the_items_of_a_batch_has_stocks_loss():
    learn = pairs_in_the_model()
    learn.dls = rebatch(learn.dls)
    assert_close(learn.validate(), pairs_in_the_model().validate(), 1e-6)


def weights_from_a_callback():
    def weighted(pred, y):
        return (functional.cross_entropy(pred, y, reduction="none") * keeper.weights).sum()

    keeper = Callback(before_batch=lambda cb: setattr(cb, "weights", cb.x[:, 0].abs()))
    return learner(loaders(points(22)), loss_func=weighted, cbs=keeper)


class WithPenalty(nn.Module):
    def forward(self, pred):
        return pred, pred.square().sum()


def a_term_from_the_model():
    loss_func = lambda pred, y: functional.cross_entropy(pred[0], y) + pred[1]  # noqa: E731
    return learner(loaders(points(22)), nn.Sequential(mlp(), WithPenalty()), loss_func=loss_func)


@pytest.mark.filterwarnings("error:.*twice the training size")
def test_a_loss_that_the_model_has_reduced_needs_no_warning_and_a_hook_sees_each_prediction_once():
    learn, rows = a_term_from_the_model(), []
    learn.dls = rebatch(learn.dls)
    with learn.model[0].register_forward_hook(lambda model, args, pred: rows.append(len(pred))):
        learn.get_preds(with_preds=False)
    assert rows == [8, 8, 6]
    assert_close(learn.validate(), a_term_from_the_model().validate(), 1e-6)


def size_in_a_callback():
    return learner(loaders(points(16)), cbs=Callback(before_batch=lambda cb: cb.x.view(4, 6)))


RAGGED = (padding_by_fastai, one_of_each_size, grouped_by_size, grouped_by_size_in_workers, padding_that_the_model_sees)
#: Ranks share no state between batches or outside the learner. If items cannot be stacked, they stop and name `val_bs`.
NOT_ON_RANKS = (
    callback_that_adds_up_the_loss,
    metric_that_reads_a_hook,
    state_in_the_model,
    grouped_by_size,
    grouped_by_size_in_workers,
)
SCRIPTS = [
    *(summed_loss, pooled_loss_and_metrics, terms_of_a_loss, targets_from_collation, padding_that_the_model_sees),
    *(
        class_weights,
        ignored_labels,
        weights_from_a_callback,
        size_in_a_callback,
        combined_loss,
        metric_of_the_users_class,
    ),
    *(loss_that_reads_the_model, metric_that_reads_a_hook, callback_that_adds_up_the_loss, padding_by_fastai),
    *(one_of_each_size, only_the_first_item, grouped_by_size, grouped_by_size_in_workers, dropping_the_last_batch),
    *(size_in_a_batch_transform, size_in_the_model, state_in_the_model),
]


@pytest.mark.filterwarnings("ignore:.*twice the training size")
@pytest.mark.parametrize("by_callback", [False, True])
@pytest.mark.parametrize("script", SCRIPTS)
def test_results_are_those_of_stock_fastai(script, by_callback):
    def results(learn):
        learn.fit(2)
        return [learn.recorder.values, learn.get_preds()]

    ours = script()
    if by_callback:
        ours.add_cb(BatchSizeCallback())
    else:
        ours.dls = rebatch(ours.dls)
    assert_close(results(ours), results(script()), 1e-6)


def test_the_user_is_told_once_and_bs_reads_back_the_truth():
    dl = rebatch(grouped_by_size().dls).valid
    with pytest.warns(UserWarning, match="Set val_bs=4") as said:
        assert [len(x) for x, _ in dl] == [8, 4, 4, 4, 2] and [len(x) for x, _ in dl] == [4] * 5 + [2]
    assert len(said) == 1 and (dl.bs, len(dl)) == (4, 6)


def test_a_callback_that_fails_after_a_doubled_batch_gets_the_cure():
    learn = learner(rebatch(loaders(points(8))), cbs=Callback(after_batch=lambda cb: cb.x.view(4, 6)))
    with pytest.warns(UserWarning, match="set val_bs=4"), pytest.raises(RuntimeError, match="invalid for input"):
        learn.validate()


def test_a_learner_with_a_loop_of_its_own_gets_ordinary_batches():
    class Looping(Learner):
        def all_batches(self):
            for i, (x, y) in enumerate(self.dl):
                self.one_batch(i, (x.clone(), y))

    stock = loaders(points(22), create_batch=lambda items: default_collate(items))
    found = [Looping(dls, mlp(), lambda pred, y: pooled(pred, y).float()).validate() for dls in (stock, rebatch(stock))]
    assert_close(*found, 1e-6)


@pytest.mark.filterwarnings("ignore:.*twice the training size")
@pytest.mark.parametrize("script", [script for script in SCRIPTS if script not in NOT_ON_RANKS])
@pytest.mark.parametrize(("nprocs", "split"), [(2, False), (3, True)])
def test_results_on_ranks_are_those_of_stock_fastai(script, nprocs, split):
    def results(learn):
        return [learn.validate(), learn.get_preds(with_input=script not in RAGGED)]

    def run():
        learn = script()
        learn.dls = rebatch(learn.dls)
        return results(learn.add_cb(DDPCallback(split_batches=split)))

    for found in on_ranks(run, nprocs):
        assert_close(found, results(script()), 1e-6)


@pytest.mark.filterwarnings("error:.*twice the training size")
@pytest.mark.parametrize("cbs", [[], [FastStepCallback], [MicroBatchCallback]], ids=["bare", "fast", "micro"])
@pytest.mark.parametrize("script", [summed_loss, pooled_loss_and_metrics, combined_loss, targets_from_collation])
def test_the_model_and_the_shape_log_still_get_the_doubled_batch(script, cbs):
    learn, sizes = script(), []
    learn.dls = rebatch(learn.dls)
    learn.model.register_forward_hook(lambda model, args, pred: sizes.extend([len(pred)] * (not model.training)))
    learn.fit(1, 0, cbs=[log := ShapeLogCallback(), *(kind() for kind in cbs)])
    assert sizes == [8, 8, 6] and log.to_df().query("phase == 'valid'").bs.tolist() == [8, 6]
    assert_close(learn.final_record[1:], script().validate(), 1e-6)


@pytest.mark.filterwarnings("ignore:.*twice the training size")
@pytest.mark.parametrize("most", [4, 3])
@pytest.mark.parametrize("cbs", [[], [MicroBatchCallback]], ids=["bare", "micro"])
def test_a_batch_that_does_not_fit_leaves_stocks_results_and_each_row_once(cbs, most):
    def run(wrap, model, cbs):
        kept = Callback(before_validate=lambda cb: setattr(cb, "xs", []), before_batch=lambda cb: cb.xs.append(cb.x))
        learn = learner(
            wrap(loaders(points(22))), model, loss_func=nn.CrossEntropyLoss(reduction="sum"), cbs=[kept, *cbs]
        )
        Path("preds").mkdir(exist_ok=True)
        found = learn.get_preds(with_input=True, with_loss=True), learn.get_preds(save_preds=Path("preds"))
        saved = [torch.load(f"preds/{i}") for i in range(6)]
        shutil.rmtree("preds")
        return found, torch.cat(saved), learn.validate(), torch.cat(gather_batches(learn, kept.xs))

    expected = run(lambda dls: dls, mlp(), [])
    assert_close(run(rebatch, mlp(Holds(valid=most)), [kind() for kind in cbs]), expected, 1e-6)


def test_a_models_own_loss_over_tokens_is_that_of_the_training_size():
    def validated(**options):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
        tokens = torch.randint(16, (14, 8))
        items = [{"input_ids": row, "labels": row.where(torch.arange(8) > i % 7, -100)} for i, row in enumerate(tokens)]
        dls = dls_from_dsets(items, items, bs=4, collate_fn=default_data_collator, num_workers=0, **options)
        return Learner(dls, model, metrics=[accuracy, Perplexity()], cbs=TransformersCallback()).validate()

    assert_close(validated(), validated(val_bs=4), 1e-5)
    assert abs(validated()[0] - validated(val_bs=8)[0]) > 1e-4


def test_a_size_that_the_user_asked_for_stands():
    assert rebatch(one_of_each_size().dls, val_mult=2).valid.bs == 2
    assert rebatch(rebatch(one_of_each_size().dls), bs=4).valid.bs == 8
    with pytest.raises(RuntimeError, match="same size"):
        list(rebatch(grouped_by_size().dls, val_bs=8).valid)


def test_an_error_that_the_size_did_not_cause_is_raised():
    dls = rebatch(loaders([*points(9), (torch.zeros(2), torch.tensor(0))]))
    with pytest.raises(RuntimeError, match="same size"):
        list(dls.valid)
    assert dls.valid.bs == 8
    with pytest.raises(RuntimeError, match="invalid for input of size 16"):
        learner(rebatch(loaders(points(10))), mlp(FixedSize())).validate()
