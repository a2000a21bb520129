"""One process on a stand-in for an Apple GPU."""

import pytest
import torch
from fastai.metrics import accuracy
from fastai.optimizer import Adam
from fastai.torch_core import set_seed
from torch import nn

from fastbatch import MicroBatchCallback, ResumeCallback, ShapeLogCallback, dls_from_dsets
from tests.helpers import fake_mps
from tests.helpers.planted import CLASS_WEIGHTS, Cut, Holds, PowerCut
from tests.helpers.support import assert_close, float_dls, learner, mlp, points, weights

DEVICE = torch.device("cpu")


def test_the_stand_in_refuses_float64_on_the_gpu_only():
    with fake_mps.without_float64():
        x = torch.ones(2).to(DEVICE) + 1
        assert x.is_mps and not x.cpu().double().is_mps and not x.to("cpu").is_mps
        for convert in (x.double, lambda: x.to("cpu", torch.float64), lambda: x.cpu().double().to(DEVICE)):
            with pytest.raises(TypeError, match="float64"):
                convert()


class WithScalar(nn.Sequential):
    """Returns a number beside its rows, as a model with an auxiliary loss does."""

    def forward(self, x):
        return super().forward(x), x.new_ones(())


def test_a_run_with_every_callback_needs_no_float64():
    def run(folder, device, cut=None):
        set_seed(0)
        items = [(x.float().to(device), y.to(device)) for x, y in points(16)]  # the dataset lies on the GPU too
        dls = dls_from_dsets(items, items[:8], bs=8, num_workers=0)
        cbs = [ResumeCallback(folder, 1), MicroBatchCallback(), ShapeLogCallback(), *[Cut(cut)] * bool(cut)]
        loss_func = nn.CrossEntropyLoss(weight=CLASS_WEIGHTS.float())
        learn = learner(dls, mlp(Holds(4, 4)).float(), loss_func=loss_func, metrics=accuracy, cbs=cbs, opt_func=Adam)
        learn.fit_one_cycle(2)
        assert weights(learn).is_mps == (device is DEVICE)
        return weights(learn), learn.recorder.values, learn.get_preds(with_loss=True)

    with fake_mps.without_float64():
        with pytest.raises(PowerCut):
            run("mps", DEVICE, cut=4)
        resumed = run("mps", DEVICE)
    assert_close(resumed, run("cpu", "cpu"), 1e-6)


def test_micro_batches_join_a_scalar_output_without_float64():
    loss_func = lambda pred, y: nn.functional.cross_entropy(pred[0], y)  # noqa: E731

    def run(*cbs):
        return learner(float_dls(num_workers=0), WithScalar(*mlp().float()), loss_func=loss_func, cbs=cbs).validate()

    with fake_mps.without_float64():
        in_parts = run(MicroBatchCallback(3))
    assert_close(in_parts, run(), 1e-6)


def test_the_finders_need_no_float64():
    with fake_mps.without_float64():
        learn = learner(float_dls(16, bs=4, num_workers=0), mlp().float())
        assert learn.diagnose(time_limit=0.5).items_per_second > 0
        assert learn.bs_find(time_limit=0.5, max_bs=8, show_plot=False).bs <= 8


def fit_with_dropout(folder, *cbs, dropout=fake_mps.Dropout):
    set_seed(0)
    learn = learner(float_dls(36, num_workers=0), mlp(dropout()).float(), cbs=[ResumeCallback(folder, 1), *cbs])
    learn.fit(2)
    return weights(learn)


def test_a_resumed_run_goes_on_with_the_gpus_generator():
    with fake_mps.with_its_generator():
        with pytest.raises(PowerCut):
            fit_with_dropout("cut", Cut(8))
        assert_close(fit_with_dropout("cut"), fit_with_dropout("unbroken"), 0)


def test_a_batch_that_is_run_again_draws_the_same_numbers_on_the_gpu():
    def fit(micro_bs):
        set_seed(0)
        model = mlp(fake_mps.Dropout(), Holds(6)).float()
        learn = learner(float_dls(36, num_workers=0), model, cbs=MicroBatchCallback(micro_bs))
        learn.fit(1)
        return weights(learn)

    with fake_mps.with_its_generator():
        assert_close(fit("auto"), fit(6), 1e-6)


def test_a_checkpoint_opens_with_or_without_the_gpus_generator():
    def cut_short(at):
        with pytest.raises(PowerCut):
            fit_with_dropout("moved", Cut(at), dropout=nn.Dropout)

    cut_short(3)
    with fake_mps.with_its_generator():
        cut_short(6)
    assert_close(fit_with_dropout("moved", dropout=nn.Dropout), fit_with_dropout("unbroken", dropout=nn.Dropout), 0)
