"""From a stock learner to several ranks in one line, and what such a job prints."""

import multiprocessing
import sys
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import SaveModelCallback
from fastai.metrics import accuracy
from fastai.optimizer import SGD, Adam
from fastai.torch_core import set_seed
from fastai.vision.augment import Resize
from fasttransform import Transform
from torch import nn

from fastbatch import DDPCallback, FastStepCallback, ResumeCallback, launch, local_only, rebatch
from fastbatch.distributed import quiet
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.support import (
    assert_close,
    convnet,
    first_and_rest,
    image_block,
    learner,
    mlp,
    point_dls,
    stock_dls,
    weights,
)


def two_groups(bs, dls=point_dls, **kwargs):
    options = {"splitter": first_and_rest, "opt_func": Adam, "metrics": accuracy, **kwargs}
    return learner(dls(48, bs=bs), mlp(nn.BatchNorm1d(8)), **options)


def state_of(learn):
    frozen = [p.requires_grad for p in learn.model.parameters()], learn.opt.frozen_idx
    averages = [state["grad_avg"] for state in learn.opt.state_dict()["state"] if "grad_avg" in state]
    return dict(learn.model.state_dict()), averages, frozen, learn.recorder.values, learn.recorder.losses


@pytest.mark.parametrize("dls", [point_dls, stock_dls])
def test_launching_a_method_leaves_the_learner_as_one_process_would(dls):
    learn, alone = two_groups(6, dls), two_groups(12, dls)
    launch(learn.fine_tune, 1, base_lr=0.01, nprocs=2), alone.fine_tune(1, base_lr=0.01)
    assert_close(state_of(learn), state_of(alone), 1e-6)
    # The next fit takes the next order, and goes on with the optimizer.
    freeze = Callback(before_fit=lambda cb: cb.learn.freeze())
    launch(learn.fit, 1, 0.01, cbs=freeze, nprocs=2), alone.fit(1, 0.01, cbs=freeze)
    assert_close(state_of(learn), state_of(alone), 1e-6)
    assert_close(launch(learn.get_preds, nprocs=2), alone.get_preds(), 1e-6)


def test_so_does_launching_spawned_ranks_even_if_the_learner_has_written_a_log(monkeypatch):
    make = partial(two_groups, 12, opt_func=partial(SGD, mom=0.9))
    learn, alone = make(cbs=CSVLogger(append=True)), make()
    learn.fit(1, 0.01), alone.fit(1, 0.01)
    learn.dls.train.bs = 6
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    launch(learn.fine_tune, 1, base_lr=0.01, nprocs=2), alone.fine_tune(1, base_lr=0.01)
    assert_close(state_of(learn), state_of(alone), 1e-6)
    assert len(learn.csv_logger.read_log().query("epoch == '0'")) == 3


def test_launched_fits_have_a_checkpoint_each_and_use_the_learners_own_callback():
    def run(folder, launcher):
        learn = two_groups(12, cbs=[DDPCallback(split_batches=True), ResumeCallback(folder)])
        launcher(learn.fit, 1), launcher(partial(learn.fit, 1))
        return weights(learn)

    expected = run("alone", lambda f, *args: f(*args))
    assert_close([run("run", partial(launch, nprocs=2)) for _ in range(2)], [expected] * 2, 1e-6)
    assert sorted(path.name for path in Path("run").glob("fit-*")) == ["fit-0.pt", "fit-1.pt"]


class Losses(Callback):
    order = 70  # after the recorder

    def __init__(self):
        self.seen = []

    def after_epoch(self):
        self.seen.append(float(self.recorder.values[-1][1]))


@pytest.mark.parametrize("to_the_fit", [False, True])
def test_callbacks_keep_their_state_so_a_worse_launch_does_not_replace_the_best_model(to_the_fit):
    def run(launcher):
        cbs = [SaveModelCallback(reset_on_fit=False), losses := Losses()]
        learn = two_groups(12, cbs=[DDPCallback(split_batches=True), *cbs * (not to_the_fit)])
        for lr in (0.01, 30.0):
            launcher(learn.fit, 1, lr, cbs=cbs * to_the_fit)
        assert losses.seen[1] > losses.seen[0]
        return weights(learn), losses.seen[0], cbs[0].best

    assert_close(run(partial(launch, nprocs=2)), run(lambda f, *args, **kwargs: f(*args, **kwargs)), 1e-6)


def test_loaders_that_are_assigned_before_a_launch_are_converted_and_those_assigned_in_it_are_mentioned():
    learn = learner(stock_dls()).to_fast()
    learn.dls = stock_dls(24)
    launch(learn.fit, 1, nprocs=2)
    assert type(learn.dls.train) is type(point_dls().train)
    with pytest.warns(UserWarning, match="replaced learn.dls"):
        launch(learn.fit, 1, cbs=Callback(before_epoch=lambda cb: setattr(cb.learn, "dls", point_dls())), nprocs=2)


def test_a_function_that_trains_and_returns_nothing_is_told_where_the_model_is(capsys):
    launch(lambda: learner(cbs=DDPCallback()).validate() and None, nprocs=2)
    launch(lambda: learner(cbs=DDPCallback()).fit(1) or 1, nprocs=2)
    assert "stayed in the ranks" not in capsys.readouterr().out
    launch(lambda: learner(cbs=DDPCallback()).fit(1), nprocs=2)
    assert capsys.readouterr().out.count("stayed in the ranks") == 1


def test_to_fast_gives_the_result_of_one_process_on_any_ranks():
    def run():
        set_seed(0)
        learn = learner(stock_dls(48, bs=12 // world(), val_bs=12 // world())).to_fast().to_fast(drop_last=True)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", module="fastbatch")
            learn.fit(2)
        assert [sum(isinstance(cb, kind) for cb in learn.cbs) for kind in (DDPCallback, FastStepCallback)] == [1, 1]
        return weights(learn), learn.dls.valid.bs * world()

    same_as_one_process(run, 2)


def test_to_fast_covers_loaders_that_are_assigned_later(images):
    def dls(size, bs):
        return image_block(item_tfms=Resize(size)).dataloaders(images, bs=bs, num_workers=0)

    def grow(cb):
        if cb.epoch == 1:
            cb.learn.dls = dls(16, 4)

    seen = []
    note = Callback(before_train=lambda cb: seen.append((cb.dl.bs, cb.dl.fast_images, cb.dls.valid.bs)))
    learn = learner(dls(8, 5), convnet(), cbs=note).to_fast(bs=10, val_mult=3)
    learn.fit(1)
    learn.dls = dls(12, 8)
    learn.fit(2, cbs=Callback(before_epoch=grow))
    assert seen == [(10, True, 30), (8, True, 24), (4, True, 12)]
    learn.export("model.pkl")
    assert b"fastbatch." not in Path("model.pkl").read_bytes()


def test_one_process_says_once_that_it_leaves_gpus_idle(monkeypatch, capsys):
    learn = learner(cbs=DDPCallback())
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    with local_only():
        learn.fit(1)
    assert "GPUs" not in capsys.readouterr().out
    learn.fit(1), learn.fit(1)
    assert capsys.readouterr().out.count("only one of 4 GPUs is in use. For all, call launch(") == 1


@pytest.mark.parametrize("nprocs", [1, 2])
@pytest.mark.parametrize("seconds", [0, 1000])
def test_output_to_a_file_has_plain_lines_and_no_bars(nprocs, seconds, monkeypatch, capfd):
    def run():
        learn = learner(point_dls(24, 8, bs=12 // world()), cbs=DDPCallback())
        learn.fit(2), learn.get_preds()

    monkeypatch.setattr(quiet, "PROGRESS_SECONDS", seconds)
    on_ranks(run, nprocs)
    out = capfd.readouterr().out
    assert "\r" not in out and "|" not in out and out.count("train_loss") == 1
    assert out.count("epoch 1: training batch 2 of 2\n") == (seconds == 0)


def test_a_warning_that_every_rank_gives_is_shown_once_at_the_users_line(capfd):
    def run():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *args: sys.stderr.write(warnings.formatwarning(*args[:4]))  # as without pytest
        own = Callback(before_train=lambda cb: warnings.warn(f"only on rank {rank()}", stacklevel=1))
        learner(rebatch(stock_dls(), fast_images=True), cbs=[DDPCallback(), own]).fit(1)

    on_ranks(run, 2)
    lines = capfd.readouterr().err.splitlines()
    (shared,) = (line for line in lines if "Warning: fast_images has no effect" in line)
    assert shared.startswith(__file__) and sum("Warning: only on rank" in line for line in lines) == 2


def test_the_scripts_own_name_for_the_loaders_still_reaches_them_after_to_fast():
    def run(convert):
        first, later = stock_dls(shuffle=False), stock_dls(30, shuffle=False)
        learn, results = convert(learner(first)), []
        for dls in (first, later):
            learn.dls = dls
            learn.fit(1)
            dls.train.bs, dls.valid = 5, stock_dls(n_valid=7).valid
            dls.add_tfms([Transform(lambda x: 2 * x if x.is_floating_point() else x)], "after_batch")
            learn.fit(1)
            results += [weights(learn), learn.get_preds()]
        return results

    assert_close(run(lambda learn: learn.to_fast()), run(lambda learn: learn), 1e-6)
