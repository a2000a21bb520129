"""A run that is stopped and started again against one that is not."""

import errno
import os
import shutil
import signal
import warnings
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.data import CollectDataCallback
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import MixUp
from fastai.callback.progress import CSVLogger
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback
from fastai.callback.training import GradientClip
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam, OptimWrapper
from fastai.torch_core import set_seed
from fastai.vision.augment import Resize, aug_transforms
from fastai.vision.core import PILImage
from torch import nn
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from fastbatch import DDPCallback, ResumeCallback, dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.checkpoint import files
from fastbatch.checkpoint.identity.data import RESAMPLED_ITEMS
from tests.helpers.applications import classifier, collab, language_model, segmentation, tabular, vision
from tests.helpers.planted import Cut, PowerCut, Tempered
from tests.helpers.processes import TESTS, on_ranks, rank, world
from tests.helpers.scripts import small_script, stored
from tests.helpers.support import (
    Noisy,
    assert_close,
    convnet,
    first_and_rest,
    float_dls,
    image_block,
    learner,
    mlp,
    point_dls,
    stock_dls,
    weights,
)


def broken(cut, **options):
    with pytest.raises(PowerCut):
        small_script(cut=cut, **options)


@cache
def unbroken(**options):
    """The result of `small_script` in one process."""
    return small_script("unbroken", **options)


@pytest.mark.parametrize("cut", [1, 4, 7, 9, 14, 16, 20, 24, 32])
def test_bit_identical_wherever_it_is_cut(cut):
    broken(cut)
    assert_close(small_script(workers=cut % 2), unbroken(), 0)


class CutAnew(Cut):
    """Counts from the start of this run, and not on from the checkpoint."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_training_metrics_and_several_cuts():
    for cut in (4, 9, 6):
        with pytest.raises(PowerCut):
            small_script(every=1, train_metrics=True, cbs=[CutAnew(cut)])
    assert_close(small_script(train_metrics=True), small_script("unbroken", train_metrics=True), 0)


def test_the_seed_of_the_plan_comes_from_the_checkpoint():
    broken(4)
    assert_close(small_script(seed=1), unbroken(), 0)


def test_bit_identical_on_the_same_ranks_without_a_shared_folder():
    def run():
        broken(8, folder=f"node-{rank()}", every=1, train_metrics=True)
        return small_script(f"node-{rank()}", train_metrics=True), small_script("unbroken", train_metrics=True)

    for resumed, expected in on_ranks(run, 3):
        assert_close(resumed, expected, 0)
    assert not Path("node-1").exists()


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
def test_on_another_number_of_ranks(before, after):
    on_ranks(lambda: broken(9 if world() > 1 else 12, exact=True, every=1), before)  # in the middle of an accumulation
    expected = unbroken(exact=True)
    assert_close(on_ranks(lambda: small_script(exact=True, workers=int(after == 1)), after), [expected] * after, 1e-6)


def test_skipped_items_are_not_loaded():
    class Counted(Noisy):
        loads = 0

        def __getitem__(self, i):
            type(self).loads += 1
            return super().__getitem__(i)

    def run(*cbs):
        learn = learner(dls_from_dsets(Counted(100), bs=10, num_workers=0), cbs=[ResumeCallback("run", 1), *cbs])
        learn.fit(3, cbs=Callback(before_fit=lambda cb: setattr(Counted, "loads", 0)))  # after the sample of items

    with pytest.raises(PowerCut):
        run(Cut(28))
    run()
    assert Counted.loads == 30 + 5 * RESAMPLED_ITEMS  # to compare, and for three checkpoints and the last


def test_stock_loaders_a_torch_optimizer_and_a_new_callback_for_each_fit():
    def run(folder, *cbs):
        learn = learner(stock_dls(), opt_func=lambda p, lr: OptimWrapper(p, torch.optim.AdamW, lr=lr), cbs=list(cbs))
        learn.fit(1, 0.01, cbs=ResumeCallback(folder, 2))
        learn.get_preds(), learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
        learn.fit(2, 0.02, cbs=ResumeCallback(folder, 2))
        return weights(learn)

    with pytest.raises(PowerCut):
        run("run", Cut(29))
    assert torch.equal(run("run"), run("unbroken"))
    assert sorted(path.name for path in Path("run").glob("fit-?.pt")) == ["fit-0.pt", "fit-1.pt"]


def test_a_language_model_goes_on_with_its_hidden_state(images):
    def run(folder, *cbs):
        learn, _ = language_model(images, lambda dls: rebatch(dls, seed=0), cbs=[ResumeCallback(folder, 3), *cbs])
        learn.fit(1, 0.01)
        return weights(learn)

    with pytest.raises(PowerCut):
        run("run", Cut(6))
    assert torch.equal(run("run"), run("unbroken"))


class Counter(Callback):
    """A callback with state of its own, and an effect at the start of an epoch."""

    steps = 0

    def before_epoch(self):
        if self.epoch == 1:
            self.model[1].marked = True

    def after_step(self):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_trackers_logs_scaler_and_callbacks_with_state():
    class Scaling(Callback):
        def before_fit(self):
            self.learn.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

        def after_step(self):
            self.scaler.scale(torch.ones(()))
            self.scaler.update(self.scaler.get_scale() + 1)

    def run(folder, *cbs):
        trackers = [
            SaveModelCallback(comp=np.greater),
            ReduceLROnPlateau(min_delta=9),
            EarlyStoppingCallback(min_delta=9, patience=4),
        ]
        learn = learner(
            path=folder, cbs=[ResumeCallback(folder, 2), CSVLogger(), Counter(), Scaling(), *trackers, *cbs]
        )
        learn.fit(9)
        log = pd.read_csv(Path(folder, "history.csv")).drop(columns="time").to_numpy().tolist()
        return weights(learn), log, learn.counter.steps, learn.model[1].marked, learn.scaler.get_scale()

    with pytest.raises(PowerCut):
        run("run", Cut(28))
    resumed = run("run")
    assert_close(resumed, run("unbroken"), 0)
    assert len(resumed[1]) == 5


def test_a_finished_run_loads_its_result_and_says_so(capsys):
    expected = small_script()
    capsys.readouterr()
    assert_close(small_script(cut=1), expected, 0)
    assert capsys.readouterr().out.count("already finished") == 3


def test_running_a_notebook_cell_again_after_ctrl_c():
    def make(folder):
        return learner(cbs=ResumeCallback(folder, 2), splitter=first_and_rest, opt_func=Adam)

    whole = make("unbroken")
    whole.fine_tune(2)
    for cut in (9, 14):  # before and after the second fit's first checkpoint
        learn = make(f"run-{cut}")
        with pytest.raises(PowerCut):
            learn.fine_tune(2, cbs=Cut(cut))
        learn.fine_tune(2)
        assert torch.equal(weights(learn), weights(whole))


class Terminate(Callback):
    def __init__(self, training):
        self.in_training = training

    def after_batch(self):
        if self.train_iter == 5 - 2 * self.in_training and self.training == self.in_training and rank() == world() - 1:
            self.run = False
            os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("nprocs", [1, 2])
@pytest.mark.parametrize("training", [True, False])
def test_sigterm_on_one_rank_saves_and_ends_all(nprocs, training):
    def run():
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stopped:
            small_script(every=500, cbs=[Terminate(training)])
        assert stopped.value.code == 143 and signal.getsignal(signal.SIGTERM) is handler
        saved = torch.load("run/fit-0.pt", weights_only=True)
        assert not saved["finished"] and saved["step"] in ((3, 4) if training else (5,))
        return small_script(every=500), small_script("unbroken")

    for resumed, expected in on_ranks(run, nprocs):
        assert_close(resumed, expected, 0)


def simple(n=50, bs=12, epochs=2, lr=0.1, model=None, dls=None, cut=None, **kwargs):
    cbs = [ResumeCallback("run", 2), *[Cut(cut)] * bool(cut)]
    learn = learner(point_dls(n, bs=bs) if dls is None else dls, model, cbs=cbs, **kwargs)
    learn.fit_one_cycle(epochs, lr)
    return weights(learn)


@pytest.fixture
def interrupted():
    """Leaves checkpoints of steps 2 and 4, and gives the weights of the unbroken run."""
    expected = simple()
    shutil.rmtree("run")
    with pytest.raises(PowerCut):
        simple(cut=5)
    return expected


def test_another_run_is_refused_and_nothing_is_overwritten(interrupted):
    before = stored()
    for change, message in (
        ({"n": 51}, r"training size \(was 50, is 51\)"),
        ({"dls": dls_from_dsets(Noisy(50, 9), Noisy(21), bs=12, drop_last=False)}, "training items"),
        ({"model": mlp(out=4)}, r"model \(2.weight was \[3, 8\], is \[4, 8\]\)"),
        ({"epochs": 3}, r"epochs \(was 2, is 3\)"),
        ({"lr": 0.2}, "hyperparameter lr"),
        ({"wd": 0.3}, "hyperparameter wd"),
        ({"opt_func": Adam}, "optimizer"),
        ({"bs": 10}, r"global batch \(was 12, is 10\).*bs=12 restores"),
    ):
        with pytest.raises(ValueError, match=message):
            simple(**change)
        assert stored() == before
    assert torch.equal(simple(), interrupted)


def test_the_refusal_names_the_bs_for_this_number_of_ranks(interrupted):
    def run():
        with pytest.raises(ValueError, match=r"was 12, is 24.*bs=6 restores"):
            learner(cbs=[ResumeCallback("run"), DDPCallback()]).fit_one_cycle(2, 0.1)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_a_newer_format_and_a_foreign_file_are_refused(interrupted):
    torch.save({**torch.load("run/fit-0.pt", weights_only=True), "version": 4}, "run/fit-0.pt")
    before = stored()
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade"):
        simple()
    assert stored() == before
    torch.save(mlp().state_dict(), "run/fit-0.pt")
    with pytest.raises(ValueError, match="not a fastbatch checkpoint"):
        simple()


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:900] + b"\xff\x00" + b[902:]]
)
def test_a_damaged_checkpoint_falls_back_on_the_previous(interrupted, damage):
    newest = Path("run/fit-0.pt")
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"), pytest.raises(PowerCut):
        simple(cut=3)  # writes once, and must not push the damaged file over the good one
    assert [torch.load(f"run/{name}", weights_only=True)["step"] for name in sorted(stored())] == [2, 4]
    assert torch.equal(simple(), interrupted)


def test_with_no_whole_checkpoint_nothing_is_overwritten(interrupted):
    for name in stored():
        Path("run", name).write_bytes(b"PK")
    with pytest.raises(ValueError, match="No checkpoint can be read"):
        simple()
    assert set(stored().values()) == {b"PK"}


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run(interrupted, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = stored()
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="No space left"):
        patch.setattr(os, "fsync", full)
        assert torch.equal(simple(), interrupted)
    assert stored() == before and torch.equal(simple(), interrupted)


def test_a_second_writer_is_refused(monkeypatch):
    monkeypatch.setattr(files, "LOCK_SECONDS", 0.1)
    with files.locked(Path("run")), pytest.raises(RuntimeError, match=r"Another run.*without flock.*delete .*run.lock"):
        simple()


def test_a_version_1_checkpoint_still_resumes():
    """tests/fixtures/version-1.pt is `simple` at step 4. It must never be written again."""
    expected = simple()
    shutil.rmtree("run")
    Path("run").mkdir()
    shutil.copy(TESTS / "fixtures" / "version-1.pt", "run/fit-0.pt")
    assert_close(simple(model=mlp(seed=9)), expected, 1e-6)


class Nudge(Callback):
    def before_fit(self):
        self.total, self.counts = torch.zeros(8, dtype=torch.float64), {"steps": np.zeros(1)}

    def after_step(self):
        self.total += self.model[0].bias.detach()
        self.counts["steps"] += 1
        self.model[0].bias.data += self.total / self.counts["steps"][0] / 10


def nudged(*cbs):
    learn = learner(cbs=[ResumeCallback("run", 2), Nudge(), *cbs])
    learn.fit_one_cycle(2, 0.1)
    return weights(learn)


def test_a_version_2_checkpoint_still_resumes(capsys):
    """tests/fixtures/version-2.pt is `nudged` at step 4. It must never be written again."""
    expected = nudged()
    shutil.rmtree("run")
    Path("run").mkdir()
    shutil.copy(TESTS / "fixtures" / "version-2.pt", "run/fit-0.pt")
    assert_close(nudged(), expected, 1e-6)
    assert "Resuming at epoch 0, step 4" in capsys.readouterr().out


def test_changed_layers_losses_and_transforms_are_refused(images):
    def fit(size=16, model=None, cbs=(), **kwargs):
        dls = dls_from_dblock(image_block(item_tfms=Resize(size)), images, bs=40, num_workers=0)
        learner(dls, model or convnet().append(nn.Dropout(0.1)), cbs=[ResumeCallback("run"), *cbs], **kwargs).fit(1)

    fit()
    for change, message in (
        ({"size": 24}, r"transforms \(had Resize\(.*size=\(16, 16\)"),
        ({"model": convnet().append(nn.Dropout(0.9))}, "had Dropout0.1, has Dropout0.9"),
        ({"loss_func": CrossEntropyLossFlat(label_smoothing=0.3)}, "label_smoothing=0.3"),
        ({"cbs": [MixUp()]}, "mixing"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(**change)


def invert(image: PILImage):
    return image.point(lambda value: 255 - value)


def darken(image: PILImage):
    return image.point(lambda value: value // 2)


def augmented(images, folder="run", cbs=(), aug=None, item=None, norm=None, freeze=False, **options):
    """Two fits, since the second is compared after the first has used every transform."""
    set_seed(0)
    block = image_block(
        item_tfms=item or [invert, Resize(16)], batch_tfms=aug_transforms(**{"min_scale": 0.8, **(aug or {})})
    )
    dls = dls_from_dblock(block, images, bs=20, num_workers=0)
    model = convnet().insert(1, nn.BatchNorm2d(4, **(norm or {})))
    model[0].requires_grad_(not freeze)
    cbs = cbs or [MixUp(0.4), GradientClip(), EarlyStoppingCallback(patience=3)]
    learn = learner(dls, model, cbs=[ResumeCallback(folder, 1), *cbs], **options)
    learn.fit(1), learn.fit(1)
    return weights(learn)


def test_arguments_are_compared_however_deep_they_lie(images):
    expected = augmented(images)
    assert_close(augmented(images), expected, 0)
    for change, message in (
        ({"aug": {"max_rotate": 90}}, r"rotate_mat\].max_deg \(was 10, is 90\)"),
        ({"aug": {"max_lighting": 0.8}}, r"max_lighting \(was 0.2, is 0.8\)"),
        ({"aug": {"max_warp": 0}}, "coord_fs"),
        ({"aug": {"max_warp": 0.5}}, "magnitude"),
        ({"aug": {"max_zoom": 2}}, "max_zoom"),
        ({"aug": {"p_affine": 0.1}}, r"\.p \(was 0.75, is 0.1\)"),
        ({"aug": {"pad_mode": "zeros"}}, "was reflection, is zeros"),
        ({"item": [invert, Resize(16, "squish")]}, "was crop, is squish"),
        ({"item": [darken, Resize(16)]}, "invert.*darken"),
        ({"norm": {"momentum": 0.5}}, r"model.1.momentum \(was 0.1, is 0.5\)"),
        ({"freeze": True}, "frozen parameters"),
        ({"wd_bn_bias": True}, "wd_bn_bias"),
        ({"cbs": [MixUp(1.0), GradientClip(), EarlyStoppingCallback(patience=3)]}, "MixUp.alpha"),
        ({"cbs": [MixUp(0.4), GradientClip(norm_type=1), EarlyStoppingCallback(patience=3)]}, "norm_type"),
        ({"cbs": [MixUp(0.4), GradientClip(), EarlyStoppingCallback(patience=1)]}, "patience"),
        ({"cbs": [MixUp(0.4), GradientClip()]}, "callbacks"),
    ):
        with pytest.raises(ValueError, match=message):
            augmented(images, **change)


@pytest.mark.parametrize("application", [vision, segmentation, classifier, language_model, tabular, collab])
def test_nothing_that_training_changes_in_a_real_model_is_taken_for_an_argument(application, images):
    def run():
        set_seed(0)
        learn, _ = application(images, partial(rebatch, num_workers=0), cbs=ResumeCallback("run"))
        learn.fit(1, 1e-3), learn.fit(1, 1e-3)
        return weights(learn)

    assert_close(run(), run(), 0)


def test_the_transforms_of_a_torch_dataset_are_compared(images):
    def run(degrees, root):
        steps = transforms.Compose(
            [transforms.RandomRotation(degrees), transforms.Resize((8, 8)), transforms.ToTensor()]
        )
        dls = dls_from_dsets(Subset(ImageFolder(root, steps), range(40)), bs=20, num_workers=0, seed=0)
        learn = learner(dls, convnet(), cbs=ResumeCallback("run"))
        learn.fit(1)
        return weights(learn)

    assert_close(run(5, images), run(5, shutil.copytree(images, "moved")), 0)
    with pytest.raises(ValueError, match=r"RandomRotation\].degrees \(was \[-5, 5\], is \[-9, 9\]\)"):
        run(9, images)


def test_a_number_that_a_callback_changes_in_a_layer_carries_over():
    class Steepen(Callback):
        def after_epoch(self):
            self.model[2].negative_slope *= 3

    def run(folder, *cbs):
        learn = learner(model=mlp(nn.LeakyReLU()), cbs=[ResumeCallback(folder, 1), Steepen(), *cbs])
        learn.fit(2), learn.fit(2)
        return weights(learn), learn.model[2].negative_slope

    with pytest.raises(PowerCut):
        run("run", Cut(27))
    assert_close(run("run"), run("unbroken"), 0)


class Scaled(Noisy):
    def __init__(self, n):
        super().__init__(n)
        self.scale, self.vocab = 1.0, Unending()

    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x * self.scale, y

    def state_dict(self):
        return self.scale

    def load_state_dict(self, scale):
        self.scale = scale


class Unending:
    """A vocabulary that answers every key."""

    def __len__(self):
        return 3

    def __getitem__(self, token):
        return 0


@pytest.mark.parametrize(("cut", "workers"), [(14, 0), (19, 1)])
def test_what_callbacks_did_to_the_data_and_parameters_in_the_loss_carry_over(cut, workers):
    class Grow(Callback):
        def after_epoch(self):
            self.dls.train.dataset.scale *= 1.5

    def run(folder, *cbs):
        loss = Tempered()
        options = {"loss_func": loss, "splitter": lambda model: [*model.parameters(), loss.temperature]}
        dls = dls_from_dsets(Scaled(20), bs=4, seed=0, num_workers=workers)
        learn = learner(dls, cbs=[ResumeCallback(folder, 2), Grow(), *cbs], **options)
        learn.fit(4, start_epoch=1), learn.fit(1)
        return weights(learn), loss.temperature.item()

    with pytest.raises(PowerCut):
        run("run", Cut(cut))
    assert_close(run("run"), run("unbroken"), 0)


def test_checkpoints_go_on_after_predictions_in_mid_epoch():
    class Peek(Callback):
        def after_batch(self):
            if self.training and self.train_iter == 1:
                self.learn.get_preds(inner=True)
                self.learn.training, self.learn.n_iter = True, 5
            if self.train_iter == 4:
                raise PowerCut("planted")

    with pytest.raises(PowerCut):
        learner(cbs=[ResumeCallback("run", 1), Peek()]).fit(1)
    assert torch.load("run/fit-0.pt", weights_only=True)["step"] == 3


def test_ctrl_c_with_mixup():
    learn = learner(float_dls(), mlp().float(), cbs=[ResumeCallback("run", 1), MixUp()])
    with pytest.raises(PowerCut):
        learn.fit(1, cbs=Cut(3))
    learn.fit(1)
    assert len(learn.recorder.losses) == 5


def test_metrics_and_the_results_of_fastais_callbacks_are_those_of_the_whole_fit():
    def script(folder, *cut):
        set_seed(0)
        cbs = [ActivationStats(), CollectDataCallback(), SaveModelCallback()]
        learn = learner(metrics=[accuracy, F1Score(average="macro")], cbs=ResumeCallback(folder, every=2))
        learn.validate()
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "ResumeCallback")
            learn.fit(2, cbs=[*cbs, *cut])
        values = [float(metric.value) for metric in (*learn.metrics, learn.recorder.loss)], learn.recorder.log[:5]
        return values, cbs[0].layer_stats(0), [loss for *_, loss in cbs[1].data], str(cbs[2].last_saved_path)

    expected = script("unbroken")
    with pytest.raises(PowerCut):
        script("run", Cut(12))
    assert_close([script("run"), script("run")], [expected] * 2)  # the second loads a finished fit
