"""`diagnose` and the finders leave no trace on a learner, its data or the disk."""

import os
import random
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.optimizer import Adam, OptimWrapper, ranger
from fastai.tabular.all import Categorify, Normalize, TabularDataLoaders, tabular_learner
from fastai.text.all import AWD_LSTM, awd_lstm_lm_config, get_language_model, rnn_cbs
from fastai.torch_core import set_seed
from torch import nn
from torch.nn.utils import parametrize
from torch.utils import data

from fastbatch import (
    DDPCallback,
    FastStepCallback,
    MicroBatchCallback,
    ResumeCallback,
    ShapeLogCallback,
    WorkersCallback,
    dls_from_dblock,
    dls_from_dsets,
)
from tests.helpers.planted import Busy
from tests.helpers.processes import on_ranks
from tests.helpers.support import (
    Noisy,
    assert_close,
    convnet,
    image_block,
    language_dls,
    learner,
    mlp,
    point_dls,
    stock_dls,
    table,
    weights,
)

pytestmark = pytest.mark.usefixtures("one_larger_size")
MEASUREMENTS = (
    lambda learn: learn.diagnose(time_limit=600),
    lambda learn: learn.bs_find(max_bs=2, time_limit=600, show_plot=False),
    lambda learn: learn.workers_find(max_workers=1, time_limit=600, show_plot=False),
)


class Count:
    """A helper of the user's, with no `state_dict`."""

    value = 0


class Averaging(Callback):
    """Keeps state from fit to fit, in a model, a counter and a generator of its own, and trains by it."""

    def __init__(self):
        self.average, self.calls, self.chance = None, Count(), random.Random(0)

    def before_fit(self):
        self.average = self.average or deepcopy(self.learn.model)

    def after_step(self):
        self.calls.value += 1
        for own, p in zip(self.average.parameters(), self.learn.model.parameters(), strict=True):
            own.data.lerp_(p.data, self.chance.random())
            p.data.lerp_(own.data, 1 / (1 + self.calls.value))


def noisy_model():
    return mlp(nn.BatchNorm1d(8), nn.Dropout(0.3))


def language_learner():
    config = {**awd_lstm_lm_config, "emb_sz": 8, "n_hid": 8, "n_layers": 1}
    return learner(language_dls(201), get_language_model(AWD_LSTM, 201, config), cbs=rnn_cbs(2, 1), opt_func=Adam)


def table_learner():
    names = {"cat_names": ["kind"], "cont_names": ["size"], "y_names": "label"}
    return tabular_learner(TabularDataLoaders.from_df(table(), procs=[Categorify, Normalize], bs=32, **names), [4])


def torch_learner():
    train = data.DataLoader(Noisy(40), 8, shuffle=True, generator=torch.Generator().manual_seed(0))
    dls = DataLoaders(train, data.DataLoader(Noisy(9), 8), device="cpu")
    return learner(dls, noisy_model(), opt_func=partial(OptimWrapper, opt=torch.optim.AdamW))


LEARNERS = {
    "ours": lambda _: learner(dls_from_dsets(Noisy(40), Noisy(9), bs=8, num_workers=1), noisy_model(), opt_func=ranger),
    "stock": lambda _: learner(stock_dls(), noisy_model(), cbs=[Averaging(), GradientAccumulation(30)], opt_func=Adam),
    "to_fast": lambda _: learner(stock_dls(), noisy_model(), opt_func=Adam).to_fast(num_workers=0),
    "torch": lambda _: torch_learner(),
    "torch with callbacks": lambda _: torch_learner().add_cbs([WorkersCallback(0), MicroBatchCallback(4)]),
    "images": lambda path: learner(image_block().dataloaders(path, bs=8, num_workers=0), convnet(), cbs=MixUp()),
    "cached": lambda path: learner(
        dls_from_dblock(image_block(), path, bs=8, num_workers=0, cache=True, fast_images=True), convnet()
    ),
    "language": lambda _: language_learner(),
    "table": lambda _: table_learner(),
}


def history(learn, measurements):
    """Two fits, with the measurements before each."""
    recorded = []
    for _ in range(2):
        for measure in measurements:
            measure(learn)
        recorded.append([list(getattr(learn.recorder, name, [])) for name in ("losses", "lrs")])
        learn.fit(1)
    draws = [random.random(), np.random.rand(), torch.rand(1)]
    return [weights(learn), list(learn.model.buffers()), recorded, learn.recorder.values, draws]


@pytest.mark.parametrize("name", LEARNERS)
def test_a_fit_gives_the_same_weights_with_and_without_measurements(name, images):
    results = []
    for measurements in ((), MEASUREMENTS):
        set_seed(0)
        results.append(history(LEARNERS[name](images), measurements))
    assert_close(*results, tolerance=0)


def test_a_shared_fit_gives_the_same_weights_with_and_without_measurements():
    def run():
        results = []
        for measurements in ((), MEASUREMENTS):
            set_seed(0)
            learn = learner(
                stock_dls(), noisy_model(), cbs=[DDPCallback(timeout=60), ShapeLogCallback()], opt_func=Adam
            )
            results.append(history(learn, measurements))
        return results

    for results in on_ranks(run, 2):
        assert_close(*results, tolerance=0)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_leaves_no_trace_either(error):
    class Failing(Callback):
        armed = False

        def before_batch(self):
            if Failing.armed:
                torch.autocast("cpu").__enter__()  # as MixedPrecision does, to leave it after the loss
                if self.train_iter:
                    raise error("planted")

    def fail(learn, measure):
        Failing.armed, before, children = True, dict(vars(learn)), len(psutil.Process().children())
        with pytest.raises(error):
            measure(learn)
        Failing.armed = False
        assert vars(learn).keys() == before.keys() and all(vars(learn)[name] is before[name] for name in before)
        assert not torch.is_autocast_enabled("cpu") and len(psutil.Process().children()) <= children

    results = []
    for measurements in ((), [partial(fail, measure=measure) for measure in MEASUREMENTS]):
        set_seed(0)
        learn = learner(point_dls(num_workers=1), noisy_model(), cbs=[Failing(), Averaging()], opt_func=Adam)
        results.append(history(learn, measurements))
    assert_close(*results, tolerance=0)


def test_hooks_that_a_callback_would_remove_after_the_fit_are_gone():
    class Hooking(Callback):
        def before_fit(self):
            self.learn.model.register_forward_hook(lambda module, args, out: 0 * out)
            self.learn.model[0].weight.register_hook(torch.zeros_like)

    learn, plain = learner(cbs=Hooking()), learner()
    learn.diagnose(time_limit=1e-6)
    learn.remove_cb(Hooking).fit(1)
    plain.fit(1)
    assert_close(weights(learn), weights(plain), tolerance=0)


def test_a_layer_that_a_callback_parametrizes_has_its_class_again():
    class Bound(Callback):
        def before_fit(self):
            parametrize.register_parametrization(self.model[0], "weight", nn.Tanh())

    measured, fresh = learner(cbs=Bound()), learner(cbs=Bound())
    measured.diagnose(time_limit=0.1)
    assert type(measured.model[0]) is nn.Linear
    assert_close(measured.validate(), fresh.validate())


def test_nothing_is_saved_or_logged_and_callbacks_that_shape_a_step_still_run(capsys):
    class StepLogger(Callback):
        def after_batch(self):
            Path("steps.txt").touch()

    class EpochWriter(Callback):
        def before_fit(self):
            Path("epochs.txt").touch()

        def after_epoch(self):
            pass

    class BatchChanger(Callback):
        def before_batch(self):
            os.environ["SHAPED"] = "yes"
            self.learn.save("often")
            self.learn.export()

        def after_train(self):
            Path("ended.txt").touch()

        after_epoch = after_fit = after_train

    cbs = [
        SaveModelCallback(every_epoch=True),
        CSVLogger(),
        ShapeLogCallback(),
        StepLogger(),
        EpochWriter(),
        BatchChanger(),
    ]
    learn = learner(point_dls(24), cbs=[*cbs, ResumeCallback("checkpoints", every=1), FastStepCallback()])
    with learn.no_bar():
        for measure in MEASUREMENTS:
            measure(learn)
            assert os.environ.pop("SHAPED") == "yes"
    assert list(Path().iterdir()) == []
    said = capsys.readouterr().out
    assert "train_loss" not in said and said.count("The trials left out StepLogger, EpochWriter, which") == 3


@pytest.mark.parametrize(
    ("event", "attributes", "runs"),
    [
        ("after_loss", {}, True),
        ("before_fit", {}, True),
        ("after_batch", {}, False),
        ("after_batch", {"run_in_trials": True}, True),
        ("after_loss", {"run_in_trials": False}, False),
        ("after_loss", {"remove_on_fetch": True}, False),
    ],
)
def test_events_and_declarations_decide_whether_a_callback_runs_and_its_name_does_not(event, attributes, runs):
    calls = []
    named = type("CheckpointLogger", (Callback,), {event: lambda self: calls.append("class"), **attributes})()
    plain = Callback(**{event: lambda self: calls.append("instance")})
    vars(plain).update(attributes)
    learner(cbs=[named, plain]).diagnose(time_limit=1e-6)
    assert set(calls) == ({"class", "instance"} if runs else set())


@pytest.mark.parametrize("nprocs", [1, 2])
def test_callbacks_hear_one_pass_however_often_the_loader_runs_out(nprocs):
    def run():
        heard = []

        class Listening(Callback):
            def __call__(self, event):
                if hasattr(self.learn, "lr_finder") and not event.endswith(("pred", "loss", "backward", "step")):
                    heard.append(event)

        learn = learner(point_dls(4 * nprocs, bs=2), cbs=[Listening(), DDPCallback(timeout=60)])
        learn.workers_find(max_workers=1, time_limit=600, show_plot=False)
        return heard

    one_trial = ["before_fit", "before_epoch", "before_train", *["before_batch", "after_batch"] * 6]
    for heard in [run()] if nprocs == 1 else on_ranks(run, nprocs):
        assert heard == 2 * one_trial


@pytest.mark.parametrize("inner", [lambda learn: learn.validate(), lambda learn: learn.fit(1)], ids=["validate", "fit"])
def test_a_callback_may_start_a_pass_of_its_own_which_counts_as_its_cost_and_saves_nothing(inner, clock):
    class Rehearsing(Callback):
        busy = False

        def after_step(self):
            if not self.busy:
                self.busy, kept = True, {name: getattr(self.learn, name) for name in ("dl", "xb", "yb", "loss", "pred")}
                inner(self.learn)
                self.busy = False
                vars(self.learn).update(kept, training=True)

        def after_epoch(self):
            Path("weights.pth").touch()

    learn = learner(point_dls(4, 3, bs=4, val_bs=1), mlp(Busy(step=0.01)), cbs=Rehearsing())
    report = learn.diagnose(time_limit=1e-6)
    assert report.phases[0]["callbacks"] >= 0.03 and report.phases[0]["forward"] == pytest.approx(0.01, abs=1e-3)
    assert report.items_per_second * sum(report.phases[0].values()) == pytest.approx(4)
    assert learn.bs_find(max_bs=2, time_limit=1e-6, show_plot=False).bs == 2
    assert list(Path().iterdir()) == []


def test_an_error_in_a_trial_names_the_callbacks_that_were_left_out(capsys):
    class Teacher(Callback):
        def before_fit(self):
            self.learn.temperature = 2

        def after_fit(self):
            del self.learn.temperature

    with pytest.raises(AttributeError, match="temperature"):
        learner(cbs=[Teacher(), Callback(after_loss=lambda cb: cb.temperature)]).diagnose(time_limit=1e-6)
    assert "left out Teacher" in capsys.readouterr().out
