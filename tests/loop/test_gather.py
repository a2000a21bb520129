"""`gather_batches`, against the rows that the model gives for each item of the dataset in turn."""

from collections import UserList

import pytest
import torch
from fastai.callback.core import Callback, CancelValidException
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.text.data import SortedDL
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fastbatch import (
    BatchSizeCallback,
    DDPCallback,
    MicroBatchCallback,
    dls_from_dsets,
    gather_batches,
    local_only,
    rebatch,
)
from tests.helpers.processes import on_ranks, rank
from tests.helpers.support import Stream, assert_close, language_dls, learner, mlp, point_dls, points, stock_dls

TRAIN, VALID = points(50), points(21, 1)
any_ranks = pytest.mark.parametrize("nprocs", [1, 3])


def embeddings(items):
    return mlp()[0](torch.stack([x for x, _ in items])).detach()


def hooked(learn, run, take=lambda inputs, output: output):
    """What a hook on the first layer takes during `run()`, from all ranks."""
    values = []
    with learn.model[0].register_forward_hook(lambda _, inputs, output: values.append(take(inputs[0], output))):
        run()
    return gather_batches(learn, values)


class Reversed(TfmdDL):
    def get_idxs(self):
        return super().get_idxs()[::-1]


class OwnBatches(Reversed):
    def __iter__(self):
        yield from super().__iter__()


def reversed_dls(kind=Reversed):
    return DataLoaders(*(kind(items, bs=8, num_workers=0) for items in (TRAIN, VALID)), device="cpu")


LOADERS = {
    "ours": point_dls,
    "workers": lambda: point_dls(num_workers=1),
    "stock": stock_dls,
    "stock, in another order": reversed_dls,
    "ours, in another order": lambda: rebatch(reversed_dls(), val_bs=8),
    "torch": lambda: DataLoaders(DataLoader(TRAIN, 8), DataLoader(VALID, 8), device="cpu"),
    "stream": lambda: dls_from_dsets(Stream(TRAIN), Stream(VALID), bs=4, num_workers=0),
    "fewer batches than ranks": lambda: point_dls(val_bs=16),
}


@any_ranks
def test_rows_come_in_dataset_order_from_any_loader(nprocs):
    def job():
        found = {}
        for name, make in LOADERS.items():
            learn = learner(make(), cbs=DDPCallback())
            found[name, "validate"] = hooked(learn, learn.validate)
            if name != "torch":  # fastai's `get_preds` needs a fastai loader
                found[name, "get_preds"] = hooked(learn, learn.get_preds)
        learn = learner(reversed_dls(OwnBatches), cbs=DDPCallback())
        found["own batches"] = hooked(learn, learn.get_preds)
        learn = learner(stock_dls())
        found["callback of the call"] = hooked(learn, lambda: learn.get_preds(cbs=DDPCallback()))
        learn = learner(cbs=[DDPCallback(), MicroBatchCallback(3)])
        found["micro-batches"] = hooked(learn, learn.get_preds)
        return found

    for found in on_ranks(job, nprocs):
        assert_close(
            {name: torch.cat(values) for name, values in found.items()}, dict.fromkeys(found, embeddings(VALID))
        )
        assert [len(value) for value in found["micro-batches"]] == [8, 8, 5]
        assert not found["ours", "validate"][0].requires_grad


class Gathering(Callback):
    """Gathers the inputs of each training pass, and keeps those of the last validation pass."""

    def before_train(self):
        self.inputs = []

    def after_batch(self):
        self.inputs.append({"x": self.x, "labels": [str(int(y)) for y in self.y]})

    def after_train(self):
        self.trained, self.inputs = gather_batches(self.learn, self.inputs), []


@any_ranks
@pytest.mark.parametrize("make", [point_dls, stock_dls])
def test_a_shuffled_training_pass_with_idle_ranks_and_then_the_fit_s_validation(make, nprocs):
    def job():
        learn = learner(make(), cbs=[DDPCallback(split_batches=True), cb := Gathering()])
        learn.fit(1)
        return cb.trained, gather_batches(learn, cb.inputs)

    for passes in on_ranks(job, nprocs):
        for values, items, sizes in zip(passes, (TRAIN, VALID), ([12, 12, 12, 12, 2], [8, 8, 5]), strict=True):
            assert [len(value["x"]) for value in values] == sizes
            assert torch.equal(torch.cat([value["x"] for value in values]), torch.stack([x for x, _ in items]))
            assert [label for value in values for label in value["labels"]] == [str(int(y)) for _, y in items]


@any_ranks
def test_a_cancelled_pass_ends_where_one_process_would_stop(nprocs):
    def stop(cb):
        if cb.iter == 3:
            raise CancelValidException

    def job():
        learn = learner(point_dls(val_bs=4), cbs=[DDPCallback(), Callback(after_batch=stop)])
        return torch.cat(hooked(learn, learn.validate))

    assert_close(on_ranks(job, nprocs), [embeddings(VALID[:16])] * nprocs)


class MeanOfTokens(nn.Module):
    def forward(self, x):
        return x.mean(1)


def padded(items):
    return pad_sequence([x for x, _ in items], batch_first=True), torch.stack([y for _, y in items])


@any_ranks
def test_sorted_texts_of_different_lengths(nprocs):
    texts = [(torch.full((1 + i * 5 % 13,), i + 1), torch.tensor(i % 3)) for i in range(13)]

    def job():
        dls = DataLoaders(*(SortedDL(texts, bs=4, create_batch=padded, num_workers=0) for _ in "tv"), device="cpu")
        learn = learner(dls, nn.Sequential(nn.Embedding(14, 3), MeanOfTokens()), cbs=DDPCallback())
        with pytest.raises(ValueError, match="first dimension"):
            hooked(learn, learn.get_preds, lambda x, _: x.T)
        widths = hooked(learn, learn.get_preds, lambda x, _: x.shape[1])
        return widths, hooked(learn, learn.get_preds, lambda x, _: x)

    for widths, values in on_ranks(job, nprocs):
        assert widths == [13, 9, 5, 1]
        assert [row[row > 0].tolist() for value in values for row in value] == [x.tolist() for x, _ in texts]


@any_ranks
def test_a_language_model_s_slices_are_joined(nprocs):
    def job():
        learn = learner(language_dls(), nn.Sequential(nn.Embedding(801, 801)), cbs=DDPCallback())
        if nprocs > 1:
            with pytest.raises(ValueError, match="slices of each batch"):
                hooked(learn, learn.validate, lambda x, _: x.sum())
        return hooked(learn, learn.validate, lambda x, _: x)

    for values in on_ranks(job, nprocs):
        assert_close(values, [x for x, _ in language_dls().valid])


class Skipping(UserList):
    def __getitem__(self, i):
        if i in (3, *range(8, 16)):
            raise SkipItemException
        return super().__getitem__(i)


@any_ranks
def test_skipped_items_have_no_row(nprocs):
    def job():
        loaders = Reversed(TRAIN, bs=4, num_workers=0), Reversed(Skipping(points(24, 1)), bs=4, num_workers=0)
        learn = learner(rebatch(DataLoaders(*loaders, device="cpu")), cbs=DDPCallback())
        return torch.cat(hooked(learn, learn.validate))

    for values in on_ranks(job, nprocs):
        assert_close(values, embeddings(points(24, 1))[[0, 1, 2, 4, 5, 6, 7, *range(16, 24)]])


@any_ranks
def test_wrong_values_on_one_rank_are_an_error_on_all(nprocs):
    def job():
        learn, values = learner(cbs=DDPCallback()), []
        with pytest.raises(ValueError, match="no batch yet"):
            gather_batches(learn, values)
        learn.model[0].register_forward_hook(lambda _, inputs, output: values.append(output))
        learn.get_preds()
        for wrong in values[1:], values * 2:
            with pytest.raises(ValueError, match=rf"values, but this process has run {3 // nprocs} batches.*Empty"):
                gather_batches(learn, wrong if rank() == nprocs - 1 else values)
        with pytest.raises(TypeError, match="not a Tensor"):
            gather_batches(learn, torch.cat(values))
        with pytest.raises(TypeError, match="the learner and then the values"):
            gather_batches(values, learn)
        return torch.cat(gather_batches(learn, values))

    assert_close(on_ranks(job, nprocs), [embeddings(VALID)] * nprocs)


def test_a_rank_that_works_alone_gathers_nothing_from_the_others():
    def job():
        learn = learner(stock_dls(), cbs=DDPCallback())
        learn.validate()
        if rank() == 1:
            with local_only():
                with pytest.raises(ValueError, match="on every rank"):
                    gather_batches(learn, [0])
                return torch.cat(hooked(learn, learn.validate))

    assert_close(on_ranks(job, 2)[1], embeddings(VALID))


def test_an_earlier_pass_is_not_taken_for_the_last():
    learn = learner(reversed_dls())
    learn.get_preds(0, cbs=BatchSizeCallback(val_bs=20))
    assert_close(torch.cat(hooked(learn, learn.validate)), embeddings(VALID))


def test_an_order_that_the_loader_does_not_keep_is_refused():
    dls = DataLoaders(DataLoader(TRAIN, 8), DataLoader(VALID, 8, shuffle=True), device="cpu")
    learn = learner(dls)
    with pytest.raises(ValueError, match="rebatch"):
        hooked(learn, learn.validate)
    learn = learner(rebatch(dls))
    assert_close(torch.cat(hooked(learn, learn.validate)), embeddings(VALID))
