"""The default validation size never breaks a script that works at the training size."""

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.rnn import ModelResetter
from fastai.data.core import DataLoaders, TfmdDL
from torch import nn

from fastbatch import BatchSizeCallback, rebatch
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


SCRIPTS = [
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


def test_a_callback_that_fails_on_a_doubled_batch_gets_the_cure():
    learn = learner(rebatch(loaders(points(8))), cbs=Callback(before_batch=lambda cb: cb.x.view(4, 6)))
    with pytest.warns(UserWarning, match="set val_bs=4"), pytest.raises(RuntimeError, match="invalid for input"):
        learn.validate()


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
