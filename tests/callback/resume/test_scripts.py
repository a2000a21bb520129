"""Whole scripts under `ResumeCallback`: several learners, files between fits, and cells that are run again."""

from functools import partial

import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.tracker import SaveModelCallback
from fastai.data.core import DataLoaders
from fastai.data.transforms import get_image_files
from fastai.metrics import top_k_accuracy
from fastai.optimizer import Adam, ranger
from fastai.torch_core import set_seed
from fastai.vision.augment import Resize
from fastai.vision.data import ImageDataLoaders
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, WeightedRandomSampler

from fastbatch import DDPCallback, ResumeCallback, launch, rebatch
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.processes import on_ranks
from tests.helpers.support import assert_close, convnet, first_and_rest, learner, mlp, point_dls, points, weights


def member(folder="run", *cbs):
    learn = learner(point_dls(), nn.Linear(6, 3).double(), cbs=[ResumeCallback(folder, 2), DDPCallback(), *cbs])
    learn.fit(1)
    return weights(learn)


@pytest.mark.parametrize("nprocs", [1, 2])
def test_members_of_an_ensemble_never_become_copies(nprocs):
    def run():
        set_seed(0)
        first = member()
        with pytest.raises(ValueError, match=r"starting weights.*another path"):
            member()
        set_seed(0)
        assert torch.equal(member(), first) and not torch.equal(member("second"), first)
        torch.seed(), member("unseeded")
        with pytest.raises(ValueError, match=r"another learner in this process.*path of its own"):
            member("unseeded")

    on_ranks(run, nprocs)


def test_another_seed_in_another_process_is_refused_and_no_seed_is_not():
    def run(seed):
        torch.seed() if seed is None else set_seed(seed)
        return member(f"seeded-{seed is not None}")

    on_ranks(partial(run, 1), 2)
    with pytest.raises(ValueError, match=r"seed \(was 1, is 2\)"):
        on_ranks(partial(run, 2), 2)
    assert_close(on_ranks(partial(run, None), 2), on_ranks(partial(run, None), 2), 0)


@pytest.mark.parametrize("nprocs", [1, 2])
def test_a_fit_that_has_overwritten_the_file_it_began_from(nprocs):
    def run(folder, *cbs):
        learn = learner(path=folder, cbs=[ResumeCallback(folder), DDPCallback(split_batches=True), *cbs])
        learn.fit(1, cbs=SaveModelCallback())
        learn.load("model")
        learn.fit(3, cbs=SaveModelCallback())
        return weights(learn)

    def both():
        with pytest.raises(PowerCut):
            run("run", Cut(19))
        assert_close(run("run"), run("unbroken"), 0)

    on_ranks(both, nprocs)


@pytest.mark.parametrize("every", [2, 500])
@pytest.mark.parametrize("cut", [1, 3, 9, 14])
def test_a_cell_that_is_run_again_before_or_after_a_checkpoint(cut, every):
    def cell(learn):
        learn.fit(1, 0.01), learn.fit_one_cycle(2, 0.01)
        return weights(learn)

    def make(folder, *cbs):
        return learner(model=mlp(nn.Dropout(0.3)), cbs=[ResumeCallback(folder, every), *cbs], opt_func=Adam)

    learn = make("run", Cut(cut))
    with pytest.raises(PowerCut):
        cell(learn)
    assert_close(cell(learn.remove_cb(Cut)), cell(make("unbroken")), 0)


def test_a_cell_of_launches_that_is_run_again():
    def cell(learn, cbs=None):
        launch(learn.fit, 1, 0.01, nprocs=2), launch(learn.fit_one_cycle, 2, 0.01, cbs=cbs, nprocs=2)
        return weights(learn)

    learn, unbroken = (learner(cbs=ResumeCallback(folder, 2), opt_func=Adam) for folder in ("run", "unbroken"))
    with pytest.raises(PowerCut):
        cell(learn, Cut(3))
    assert_close(cell(learn), cell(unbroken), 0)


@pytest.mark.parametrize("strict", [True, False])
def test_a_cell_that_has_unfrozen_the_model_is_told_how_to_go_on(strict):
    def make(folder):
        learn = learner(cbs=ResumeCallback(folder, 2, strict), splitter=first_and_rest)
        learn.freeze(), learn.fit(1), learn.unfreeze()
        return learn

    learn, unbroken = make("run"), make("unbroken")
    with pytest.raises(PowerCut):
        learn.fit(3, cbs=Cut(12))
    with pytest.raises(ValueError, match=r"epochs.*run only that fit again.*has not been touched\.$"):
        learn.fit(1)
    learn.fit(3), unbroken.fit(3)
    assert_close(weights(learn), weights(unbroken), 0)


def test_a_script_that_failed_before_its_first_checkpoint_may_be_mended():
    def run(folder, seed, bs, *cbs):
        learn = learner(point_dls(bs=bs), mlp(seed=seed), cbs=[ResumeCallback(folder), *cbs])
        learn.fit(1)
        return weights(learn)

    with pytest.raises(PowerCut):
        run("run", 0, 12, Cut(2))
    assert_close(run("run", 5, 6), run("unbroken", 5, 6), 0)


def test_lookahead():
    def run(folder, *cbs):
        learn = learner(cbs=[ResumeCallback(folder, 2), *cbs], opt_func=ranger)
        learn.fit(2), learn.fit(2)
        return weights(learn)

    with pytest.raises(PowerCut):
        run("run", Cut(20))
    assert_close(run("run"), run("unbroken"), 0)


def test_a_weight_that_a_callback_anneals_in_the_loss_carries_over():
    class Weighted(nn.Module):
        def __init__(self, beta):
            super().__init__()
            self.beta = beta

        def forward(self, pred, target):
            return self.beta * cross_entropy(pred, target)

    class Anneal(Callback):
        def after_epoch(self):
            self.loss_func.beta *= 2

    def run(folder, *cbs):
        learn = learner(loss_func=Weighted(0.1), cbs=[ResumeCallback(folder, 1), Anneal(), *cbs])
        learn.fit(1), learn.fit(2)
        return weights(learn)

    with pytest.raises(PowerCut):
        run("run", Cut(19))
    assert_close(run("run"), run("unbroken"), 0)


def sampled(power):
    sampler = WeightedRandomSampler(torch.arange(1.0, 21) ** power, 20)
    return rebatch(DataLoaders(DataLoader(points(20), 5, sampler=sampler), DataLoader(points(5))), num_workers=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda v: {"loss_func": nn.MultiMarginLoss(margin=v)}, r"loss_func.margin \(was 1, is 2\)"),
        (lambda v: {"loss_func": partial(nn.functional.multi_margin_loss, margin=v)}, "loss_func.margin"),
        (lambda v: {"metrics": partial(top_k_accuracy, k=v)}, r"metrics\[0\].func.k"),
        (lambda v: {"dls": sampled(v)}, "sampling weights"),
        (lambda v: {"cbs": [SaveModelCallback()] * (v - 1)}, "SaveModelCallback"),
    ],
)
def test_other_arguments_of_losses_metrics_and_samplers_are_refused(options, message):
    def run(value):
        learner(**options(value)).fit(1, cbs=ResumeCallback("run"))

    torch.manual_seed(0), run(1)
    torch.manual_seed(0), run(1)
    with pytest.raises(ValueError, match=message):
        run(2)


def test_another_label_column_is_refused(images):
    names = [str(path.relative_to(images)) for path in get_image_files(images).sorted()]
    frame = pd.DataFrame({"file": names, "is smiling": [0, 1, 2] * 20, "has glasses": [2, 1, 0] * 20})

    def run(column):
        options = {"label_col": column, "seed": 0, "item_tfms": Resize(8), "bs": 24, "num_workers": 0}
        learner(ImageDataLoaders.from_df(frame, images, **options), convnet(), cbs=ResumeCallback("run")).fit(1)

    run("is smiling")
    with pytest.raises(ValueError, match=r"cols \(was \[is smiling\], is \[has glasses\]\)"):
        run("has glasses")
