"""What a script finds after `launch(learn.method)`, against the same script in one process."""

import multiprocessing
import re
import threading
import warnings
from copy import deepcopy
from functools import partial
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.callback.hook import ActivationStats
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders
from fastai.layers import Flatten
from fastai.losses import LabelSmoothingCrossEntropyFlat
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam, Lamb, OptimWrapper
from fastai.torch_core import set_seed
from fastai.vision.augment import RandomResizedCrop, Resize
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.data import DataLoader

from fastbatch import DDPCallback, ShapeLogCallback, WorkersCallback, dls_from_dblock, dls_from_dsets, launch
from tests.helpers.processes import run_python
from tests.helpers.support import (
    assert_close,
    convnet,
    image_block,
    learner,
    mlp,
    point_dls,
    points,
    stock_dls,
    weights,
)


def same_when_launched(script, make=learner, **options):
    """Check that `script(learn, call)` gives the same whether `call` launches two ranks or not, and return that."""

    def run(call):
        set_seed(0)
        return script(make(cbs=DDPCallback(split_batches=True), **options), call)

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "launch cannot")
        launched = run(partial(launch, nprocs=2))
    assert_close(launched, run(lambda f, *args, **kwargs: f(*args, **kwargs)), 1e-6)
    return launched


class Average(Callback):
    """Is given the model, and puts its average in the learner at the end."""

    def __init__(self, trained):
        self.trained, self.mean = trained, deepcopy(trained)

    def after_step(self):
        for mean, p in zip(self.mean.parameters(), self.trained.parameters(), strict=True):
            mean.data.lerp_(p.data, 0.5)

    def after_fit(self):
        self.learn.model = self.mean


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_accumulated_gradients_and_an_argument_that_holds_the_model(method, monkeypatch):
    def script(learn, call):
        learn.add_cb(GradientAccumulation(36)).fit(1)  # each fit leaves 14 of the 50 items for the next
        call(learn.fit, 1, cbs=(average := Average(learn.model)))
        left = [p.grad for p in average.trained.parameters()]
        assert all(grad.any() for grad in left)
        return weights(learn), left, list(average.trained.parameters())

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)
    same_when_launched(script)


@pytest.mark.parametrize("opt_func", [Lamb, partial(OptimWrapper, opt=torch.optim.AdamW)])
def test_a_new_optimizer_for_a_new_head(opt_func):
    def script(learn, call):
        learn.fit(1)
        learn.model[-1], learn.opt_func = mlp(seed=1)[-1], opt_func
        call(learn.fit, 1, reset_opt=True)
        learn.fit(1)
        return weights(learn)

    same_when_launched(script, opt_func=Adam)


def test_validating_makes_no_optimizer_that_would_miss_a_new_head():
    def script(learn, call):
        call(learn.validate)
        learn.model[-1] = mlp(seed=1)[-1]
        call(learn.fit, 1)
        learn.fit(1)
        return weights(learn)

    same_when_launched(script, opt_func=Adam)


class Surgery(Callback):
    handle = None

    def before_fit(self):
        if self.handle is None:
            self.model[1] = nn.ReLU()
            prune.l1_unstructured(self.model[0], "weight", 0.5)
            self.handle = self.model[2].register_forward_hook(lambda layer, x, y: 2 * y)


def test_layers_and_hooks_that_a_callback_has_changed():
    def script(learn, call):
        surgery, results = Surgery(), []
        for _ in range(2):
            call(learn.fit, 1, cbs=surgery)
            results.append(learn.validate())
        surgery.handle.remove()
        return results, learn.validate(), weights(learn)

    same_when_launched(script)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_model_with_parametrizations_and_a_copy_of_it(method, monkeypatch):
    def script(learn, call):
        parametrizations.weight_norm(learn.model[0])
        parametrizations.spectral_norm(learn.model[2])
        call(learn.fit, 1, cbs=Average(learn.model))
        return weights(learn), learn.validate()

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)
    same_when_launched(script)


def test_spawned_ranks_take_loaders_with_an_unfinished_pass_or_persistent_workers(images, monkeypatch):
    def make(**options):
        train = image_block(item_tfms=Resize(16, "squish")).dataloaders(images, bs=8, shuffle=False, num_workers=0)[0]
        valid = DataLoader([*zip(*train.one_batch(), strict=True)], 4, num_workers=1, persistent_workers=True)
        return learner(DataLoaders(train, valid), convnet()), options["cbs"]

    def script(made, call):
        learn, ddp = made
        learn.lr_find(num_it=2, show_plot=False, suggest_funcs=())
        learn.validate()
        call(learn.fit, 1, cbs=ddp)
        return learn.recorder.values[0][1]

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    same_when_launched(script, make)


class Bound(Callback):
    """Parametrizes one tensor, or takes its parametrization off."""

    def __init__(self, tensor):
        self.tensor = tensor

    def before_fit(self):
        if parametrize.is_parametrized(self.model[0], self.tensor):
            parametrize.remove_parametrizations(self.model[0], self.tensor)
        else:
            parametrize.register_parametrization(self.model[0], self.tensor, nn.Tanh())


def test_parametrizations_that_a_callback_adds_and_removes():
    def script(learn, call):
        results = []
        for tensor in ("weight", "bias", "weight", "bias"):
            call(learn.fit, 1, cbs=Bound(tensor))
            results.append((learn.validate(), type(learn.model[0]).__name__))
        learn.export()
        return results, weights(learn)

    same_when_launched(script)


class Notes(Callback):
    def __init__(self, series, frame, run):
        self.series, self.frame, self.notes = series, frame, run

    def after_epoch(self):
        self.series.append(pd.Series([self.epoch]))
        self.frame.loc[self.epoch] = self.notes.last = self.epoch
        self.notes.frames.append(self.frame.copy())


class SavedNotes(Callback):
    def __init__(self):
        self.epochs = []

    def after_epoch(self):
        self.epochs.append(self.epoch)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_objects_that_the_script_shares_with_a_callback_are_filled():
    def script(learn, call):
        series, frame, run = [], pd.DataFrame(columns=["a"]), SimpleNamespace(last=None, frames=[])
        call(learn.fit, 2, 0.1, 0.0, [Notes(series, frame, run), saved := SavedNotes()])
        return [each[0] for each in series], frame.a.tolist(), run.last, len(run.frames), saved.epochs

    assert same_when_launched(script) == ([0, 1], [0, 1], 1, 2, [0, 1])


def test_metrics_counters_and_the_models_mode():
    def script(learn, call):
        learn.validate(), learn.model.train()
        call(learn.fit, 2)
        values = [float(metric.value) for metric in (*learn.metrics, learn.recorder.loss)]
        return values, learn.recorder.log[:5], learn.epoch, learn.n_epoch, [m.training for m in learn.model.modules()]

    same_when_launched(script, metrics=[accuracy, F1Score(average="macro")])


class Table(Callback):
    order = 70  # after the recorder

    def __init__(self, rows):
        self.table, self.rows, self.frames = pd.DataFrame(columns=["loss"]), rows, []

    def after_epoch(self):
        self.table.loc[self.epoch] = self.recorder.values[-1][1]
        self.rows.append(self.epoch)
        self.frames.append(self.table.copy())


def test_what_callbacks_have_collected():
    def script(learn, call):
        cbs = [Table(rows := []), FetchPredsCallback(), ActivationStats(), SaveModelCallback(), ShapeLogCallback()]
        call(learn.fit, 2, cbs=cbs)
        table, fetched, activations, saver, shapes = cbs
        assert rows == [0, 1] and saver.last_saved_path.exists() and set(shapes.to_df().epoch) == {0, 1}
        return table.table.loss.tolist(), list(map(len, table.frames)), fetched.preds, len(activations.stats)

    same_when_launched(script)


class Once(Callback):
    def before_epoch(self):
        self.learn.loss_func = LabelSmoothingCrossEntropyFlat(eps=0.3)

    def after_fit(self):
        self.learn.add_cb(GradientClip()).remove_cb(self)


def test_a_loss_and_callbacks_that_a_callback_has_changed():
    def script(learn, call):
        call(learn.add_cb(Once()).fit, 1)
        return learn.validate(), [cb.name for cb in learn.cbs]

    same_when_launched(script)


def test_what_cannot_be_pickled_is_named_and_the_rest_comes_back():
    class Locking(Callback):
        def __init__(self):
            self.unchanged = threading.Lock()

        def after_fit(self):
            self.guard, self.frame = threading.Lock(), pd.DataFrame({"a": [1]})

    learn, cb = learner(), Locking()
    before = weights(learn)
    with pytest.warns(UserWarning, match=r"cannot pickle Locking\.guard, so"):
        launch(learn.fit, 1, cbs=cb, nprocs=2)
    assert cb.frame.a.tolist() == [1] and not torch.equal(weights(learn), before)


def test_a_hook_that_cannot_be_pickled_is_named_also_on_a_layer_of_fastais():
    class Hooking(Callback):
        def before_fit(self):
            self.model[2].register_forward_hook(partial(lambda lock, *args: None, threading.Lock()))

    with pytest.warns(UserWarning, match=r"cannot pickle Flatten\._forward_hooks, so"):
        launch(learner(model=mlp(Flatten())).fit, 1, cbs=Hooking(), nprocs=2)


@pytest.mark.parametrize("whole", [False, True])
def test_the_weights_of_layers_that_cannot_be_pickled_are_saved(whole):
    class Swap(Callback):
        def after_fit(self):
            model = self.learn.model = deepcopy(self.model) if whole else self.model
            model[0] = nn.Sequential(model[0])
            model[0].guard = threading.Lock()

    alone, learn = learner(), learner()
    alone.fit(1)
    before = weights(learn)
    with pytest.raises(RuntimeError, match="cannot pickle") as error:
        launch(learn.fit, 1, cbs=[Swap(), DDPCallback(split_batches=True)], nprocs=2)
    assert torch.equal(weights(learn), before)
    learn.model[0] = nn.Sequential(learn.model[0])
    learn.load(re.search(r"learn.load\('(.*)'\)", str(error.value))[1])
    assert_close(weights(learn), weights(alone), 1e-6)


def test_each_tta_draws_other_augmentations(images):
    def make(**options):
        dls = dls_from_dblock(image_block(item_tfms=RandomResizedCrop(8)), images, bs=8, num_workers=0, seed=0)
        return learner(dls, convnet(), **options)

    def script(learn, call):
        test = learn.dls.test_dl(learn.dls.valid.items)
        return [call(learn.tta, n=1, beta=0, dl=dl)[0] for dl in (None, None, test, test)]

    first, second, *of_test_set = same_when_launched(script, make)
    assert not torch.equal(first, second) and not torch.equal(*of_test_set)


def test_loaders_that_are_assigned_between_launches_have_one_order():
    def script(learn, call):
        later = stock_dls(36)
        call(learn.to_fast().fit, 1)
        learn.dls = later
        call(learn.fit, 1)
        return weights(learn)

    same_when_launched(script, lambda **options: learner(stock_dls(), **options))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_torch_loaders_go_on_with_their_order_and_the_script_with_its_draws(method, monkeypatch):
    def make(**options):
        return learner(DataLoaders(DataLoader(points(50), 12, shuffle=True), DataLoader(points(9), 4)), **options)

    def script(learn, call):
        learn.add_cb(WorkersCallback(0)).fit(1)  # with which one process follows a plan too
        torch.manual_seed(1)
        call(learn.fit, 1)
        learn.fit(1)
        return weights(learn), torch.rand(3)

    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)
    same_when_launched(script, make)


@pytest.mark.parametrize("dls", [point_dls, stock_dls])
def test_a_batch_size_that_a_callback_has_set(dls):
    def grow(cb):
        cb.dls.train.bs = 16 + cb.epoch

    def script(learn, call):
        call(learn.fit, 2, cbs=Callback(before_epoch=grow))
        learn.fit(1)
        return learn.dls.train.bs, learn.dls.valid.bs, weights(learn)

    assert same_when_launched(script, lambda **options: learner(dls(), **options))[0] == 17


def test_a_single_loader_that_a_callback_has_replaced_is_named():
    def replace(cb):
        cb.dls.loaders[0] = cb.dls.train.new(bs=6)

    with pytest.warns(UserWarning, match="one of its loaders"):
        launch(learner().fit, 1, cbs=Callback(before_epoch=replace), nprocs=2)


class OneMissing:
    def __len__(self):
        return 24

    def __getitem__(self, i):
        return points(24)[i] if i != 5 else {}["file"]


def test_skipped_items_are_listed():
    learn = learner(dls_from_dsets(OneMissing(), points(4), bs=6, num_workers=0, max_bad_items=1), mlp(nn.Dropout()))
    launch(learn.fit, 1, nprocs=2)
    assert [bad.name for bad in learn.dls.train.bad_items] == ["training item 5"]


IN_MAIN = """
from fastai.callback.core import Callback
from fastbatch import launch
from tests.helpers.support import learner

class Result:
    def limit(self): return LIMIT

class Keep(Callback):
    def after_fit(self): self.result = Result()

LIMIT, keep = 1, Keep()
launch(learner().fit, 1, cbs=keep, nprocs=2)
LIMIT = 2
assert type(keep.result) is Result and keep.result.limit() == 2
"""


def test_an_object_of_the_scripts_own_class_is_of_that_class():
    run_python("-c", IN_MAIN)


def test_lazy_layers_are_refused_until_they_have_run():
    def script(learn, call):
        learn.model(*learn.dls.one_batch()[:-1])
        call(learn.fit, 1)
        return weights(learn)

    def make(**options):
        return learner(model=mlp(nn.LazyLinear(8)), **options)

    with pytest.raises(ValueError, match=r"lazy layers.*one_batch"):
        launch(make().fit, 1, nprocs=2)
    same_when_launched(script, make)
