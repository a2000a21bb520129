"""One process on a GPU, against the CPU, stock fastai or an undisturbed run."""

import sys
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.fp16 import MixedPrecision, ModelToHalf, NonNativeMixedPrecision
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.learner import load_learner
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam
from fastai.torch_core import TensorImage, set_seed
from fastai.vision.augment import RandomResizedCrop, aug_transforms
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from fastbatch import (
    BatchSizeCallback,
    FastStepCallback,
    MicroBatchCallback,
    ResumeCallback,
    ShapeLogCallback,
    WorkersCallback,
    dls_from_dblock,
    dls_from_dsets,
    rebatch,
)
from tests.helpers.applications import classifier, collab, language_model, segmentation, tabular, vision
from tests.helpers.gpus import VISIBLE, limit_memory, needs_gpu, on_gpu
from tests.helpers.planted import Cut, PowerCut, Waiting, garbage_for_children
from tests.helpers.processes import run_command
from tests.helpers.scripts import script
from tests.helpers.support import (
    assert_close,
    convnet,
    float_dls,
    image_block,
    learner,
    mlp,
    point_dls,
    points,
    weights,
)

pytestmark = needs_gpu
PRECISIONS = {
    "fp32": list,
    "fp16": lambda: [MixedPrecision()],
    "bf16": lambda: [MixedPrecision("bf16")],
    "non-native fp16": lambda: [ModelToHalf(), NonNativeMixedPrecision(max_loss_scale=2.0**20, scale_wait=3)],
}

# Loaders


def test_a_fit_gives_what_it_gives_on_the_cpu():
    def run():
        learn = learner(metrics=[accuracy, F1Score(average="macro")], cbs=ShapeLogCallback(), opt_func=Adam)
        learn.fit_one_cycle(2)
        return weights(learn).is_cuda, weights(learn), learn.recorder.values, learn.get_preds(with_loss=True)

    used_gpu, *results = on_gpu(run)
    assert used_gpu
    assert_close(results, run()[1:], 1e-5)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_are_pinned_and_keep_their_type(workers):
    def run():
        items = [(TensorImage(torch.full((3, 4, 4), float(i))), i) for i in range(16)]
        options = {"bs": 4, "shuffle": False, "num_workers": workers}
        assert all(x.is_pinned() for x, _ in dls_from_dsets(items, device="cpu", pin_memory=True, **options).train)
        assert not any(x.is_pinned() for x, _ in dls_from_dsets(items, device="cpu", **options).train)
        dl = dls_from_dsets(items, **options).train
        assert dl.pin_memory and all(x.is_cuda and type(x) is TensorImage for x, _ in dl)
        return [i for x, _ in dl for i in x[:, 0, 0, 0].tolist()]

    assert on_gpu(run) == list(range(16))


@pytest.mark.parametrize("options", [{"num_workers": 0}, {"num_workers": 2}, {"num_workers": 2, "cache": True}])
def test_no_batch_is_overwritten_while_its_copy_waits_for_a_busy_gpu(options, images):
    def run():
        block = image_block(item_tfms=RandomResizedCrop(320))
        dls, batches = dls_from_dblock(block, images, bs=4, seed=0, fast_images=True, **options), []
        for dl in 3 * dls.loaders:
            for x, _ in dl:
                batches.append(x[:, :, ::40, ::40].clone())
                if x.is_cuda:
                    torch.cuda._sleep(20_000_000)
        return batches

    assert_close(on_gpu(run), run(), 1e-6)


def test_workers_and_the_cache_change_no_bit(images):
    def run(**options):
        set_seed(0)
        block = image_block(item_tfms=RandomResizedCrop(16), batch_tfms=aug_transforms())
        learn = learner(dls_from_dblock(block, images, bs=6, **options), convnet().append(nn.Dropout(0.2)))
        if options["num_workers"]:
            learn.dls.one_batch(), learn.dls.show_batch()
        torch.default_generator.manual_seed(0)
        learn.fit(3)
        return weights(learn), learn.recorder.values

    first, *others = on_gpu(lambda: [run(num_workers=0), run(num_workers=3), run(num_workers=1, cache=True)])
    assert_close(others, [first] * 2, 0)


@pytest.mark.parametrize("application", [vision, segmentation, classifier, language_model, tabular, collab])
def test_each_application_predicts_as_on_stock_loaders_and_exports_for_the_cpu(application, images):
    def run():
        learn, item = application(images, partial(rebatch, val_mult=1))
        stock, _ = application(images, lambda dls: dls)
        assert list(map(type, learn.dls.one_batch())) == list(map(type, stock.dls.one_batch()))
        learn.fit(1, cbs=[ShapeLogCallback(), WorkersCallback(1), MicroBatchCallback(), MixedPrecision()])
        stock.model.load_state_dict(learn.model.state_dict())
        if application is not language_model:
            assert_close(learn.get_preds(), stock.get_preds(), 1e-5)
        assert_close(learn.validate(), stock.validate(), 1e-4)
        if item is not None:
            learn.predict(item)
        if application is not segmentation:  # whose labels come from a local dict
            learn.export()
        return learn.path, dict(learn.model.state_dict())

    path, state = on_gpu(run)
    if application is not segmentation:
        exported = load_learner(path / "export.pkl").model.state_dict()
        assert_close(dict(exported), state, 0)


def test_workers_start_while_pinned_batches_wait_to_be_collected():
    def run():
        dls = point_dls(num_workers=1)
        with garbage_for_children(lambda: [(x := torch.ones(9).pin_memory()), x.to("cuda", non_blocking=True)]):
            return len(list(dls.train))

    assert on_gpu(run) == 5


class OnDevice(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


@pytest.mark.parametrize("kind", [TensorDataset, OnDevice])
def test_a_dataset_that_lies_on_the_gpu_gets_no_workers(kind):
    def run():
        device = "cuda" if torch.cuda.is_available() else "cpu"
        dataset = kind(*(torch.stack(column).to(device) for column in zip(*points(64), strict=True)))
        learn = learner(dls_from_dsets(dataset, dataset, bs=8, seed=0))
        learn.fit(2)
        return learn.dls.train.num_workers, weights(learn)

    workers, trained = on_gpu(run)
    assert workers == 0
    assert_close(trained, run()[1], 1e-6)


# Memory and precision


def wide_learner(*cbs, bs=64, **options):
    """An item takes 4 MB for each of its activations."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 64, 3, padding=1), nn.GELU(), nn.Conv2d(64, 64, 3, padding=1), nn.GELU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2))
    items = TensorDataset(torch.randn(256, 3, 128, 128), torch.arange(256) % 2)
    return learner(dls_from_dsets(items, items, bs=bs, seed=0, **options), model, cbs=list(cbs))


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-3), ("bf16", 5e-3)])
def test_running_out_of_real_memory_changes_no_update(precision, tolerance):
    def run(megabytes=None):
        micro = MicroBatchCallback()
        if megabytes:
            limit_memory(megabytes)
        learn = wide_learner(*PRECISIONS[precision](), GradientAccumulation(128), *[micro] * bool(megabytes))
        learn.fit(2)
        return micro.sizes, weights(learn), learn.recorder.values

    sizes, *results = on_gpu(partial(run, 400))
    assert sizes["train"] < 64 and sizes["valid"] < 128
    assert_close(results, on_gpu(run)[1:], tolerance)


def test_a_doubled_validation_size_that_does_not_fit_runs_in_micro_batches():
    def run():
        expected = wide_learner().get_preds()
        torch.cuda.empty_cache()
        limit_memory(400)
        with pytest.warns(UserWarning, match="now run in micro-batches"):
            assert_close(wide_learner().get_preds(), expected, 1e-5)
        with pytest.raises(torch.OutOfMemoryError):
            wide_learner(val_bs=128).get_preds()

    on_gpu(run)


@pytest.mark.parametrize("precision", ["fp16", "bf16", "non-native fp16"])
def test_micro_batches_in_half_precision(precision):
    def run(*cbs):
        learn = learner(float_dls(96, bs=24), mlp().float(), cbs=[*PRECISIONS[precision](), *cbs])
        learn.fit(3)
        return weights(learn)

    split, whole = on_gpu(lambda: (run(MicroBatchCallback(5)), run()))
    assert_close(split, whole, 0.05 if precision == "non-native fp16" else 5e-3)
    assert (whole - weights(learner())).abs().max() > 0.1


def test_a_cancelled_batch_does_not_freeze_the_half_precision_weights():
    """Autocast keeps its copies of the weights for as long as it is entered."""

    class Skip(Callback):
        def before_batch(self):
            if self.train_iter == 1:
                raise CancelBatchException

    def run(order):
        skip = Skip()
        skip.order = MixedPrecision.order + order
        learn = learner(float_dls(96), mlp().float(), cbs=[MixedPrecision(), skip, BatchSizeCallback()])
        learn.fit(3)
        return weights(learn)

    assert_close(*on_gpu(lambda: (run(-1), run(+1))), 0)


# Resuming


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_resumed_run_is_bit_identical(precision):
    def fits(folder, *cbs):
        set_seed(0)
        accumulation = [GradientAccumulation(24), GradientClip()] * (precision != "non-native fp16")
        cbs = [ResumeCallback(folder, 1), *PRECISIONS[precision](), *accumulation, *cbs]
        learn = learner(float_dls(60), mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)).float(), cbs=cbs, opt_func=Adam)
        learn.fit(2, 0.01)
        learn.fit(1, 0.01)
        return dict(learn.model.state_dict()), learn.recorder.values, learn.get_preds()

    def run():
        expected = fits("unbroken")
        for cut in (4, 7, 12, 17, 20):
            with pytest.raises(PowerCut):
                fits(f"cut-{cut}", Cut(cut))
            assert_close(fits(f"cut-{cut}"), expected, 0)
        assert_close(fits("unbroken"), expected, 0)

    on_gpu(run)


def test_a_language_model_resumes_with_its_hidden_state(images):
    def fit(folder, *cbs):
        set_seed(0)
        learn, _ = language_model(images, rebatch, cbs=[ResumeCallback(folder, 1), *cbs])
        learn.fit(1)
        return weights(learn)

    def run():
        with pytest.raises(PowerCut):
            fit("cut", Cut(4))
        return fit("cut"), fit("unbroken")

    assert_close(*on_gpu(run), 1e-6)


def test_a_run_moves_between_the_cpu_and_a_gpu():
    def cut_short(at):
        with pytest.raises(PowerCut):
            script(cut=at, exact=True)

    cut_short(12)
    on_gpu(partial(cut_short, 8))
    assert_close(script(exact=True), script("unbroken", exact=True), 1e-5)


# Diagnosis and finders


class Queued(nn.Module):
    """Gives the GPU work, and returns before it is done."""

    def forward(self, x):
        torch.cuda._sleep(50_000_000)
        return x


def test_queued_work_counts_for_the_phase_that_queued_it():
    report = on_gpu(lambda: learner(point_dls(48, bs=12), mlp(Queued())).diagnose(time_limit=5).to_dict())
    assert max(report["phases"][0], key=report["phases"][0].get) == "forward"


def test_slow_loading_is_named_and_gets_workers():
    def run():
        learn = learner(dls_from_dsets(Waiting(400, 0.02), bs=4, num_workers=0))
        found = learn.workers_find(max_workers=2, time_limit=20, show_plot=False)
        return learn.diagnose(time_limit=3).bottleneck, found.num_workers

    assert on_gpu(run) == ("data", 2)


def test_the_largest_size_fits_and_a_larger_one_does_not():
    def in_1500_megabytes(use, **sizes):
        return on_gpu(lambda: limit_memory(1500) or use(wide_learner(**sizes)))

    found = in_1500_megabytes(lambda learn: learn.bs_find(min_bs=8, time_limit=60, show_plot=False))
    assert 8 <= found.bs < found.max_bs < found.max_val_bs
    in_1500_megabytes(lambda learn: learn.fit(2), bs=found.bs, val_bs=found.val_bs)
    in_1500_megabytes(lambda learn: learn.fit(1), bs=found.max_bs, val_bs=8)
    with pytest.raises(ChildProcessError, match="OutOfMemoryError"):
        in_1500_megabytes(lambda learn: learn.fit(1), bs=found.max_bs * 3 // 2, val_bs=8)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("fits_before", [0, 1])
def test_the_finders_leave_no_trace(precision, fits_before):
    def run(measure):
        set_seed(0)
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)).float()
        learn = learner(float_dls(96), model, cbs=PRECISIONS[precision](), opt_func=Adam)
        for _ in range(fits_before):
            learn.fit(1, 0.01)
        if measure:
            learn.diagnose(time_limit=1)
            learn.bs_find(time_limit=1, show_plot=False)
            learn.workers_find(time_limit=1, max_workers=1, show_plot=False)
        learn.fit(2, 0.01)
        return dict(learn.model.state_dict()), learn.recorder.values

    assert_close(*on_gpu(lambda: (run(True), run(False))), 0)


def test_the_command():
    run = run_command(sys.executable, "-m", "fastbatch", "finetune", "--epochs", 3, "--resume", env=VISIBLE)
    assert run.returncode == 0, run.stderr
    assert load_learner("export.pkl").final_record[-1] > 0.9


# FastStepCallback


class RefuseWaits(Callback):
    """Has torch raise an error at any wait for the GPU, in all training steps but the first two."""

    order, run_valid = 100, False

    def after_batch(self):
        torch.cuda.set_sync_debug_mode("error" if 0 < self.iter < self.n_iter - 1 else "default")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_fast_step_gives_what_fastais_gives_and_waits_only_to_check_fp16_for_overflow(precision):
    def run(*cbs):
        dls, others = float_dls(240, num_workers=0), [*PRECISIONS[precision](), GradientClip()]
        learn = learner(dls, mlp().float(), opt_func=Adam, cbs=[*others, *cbs])
        learn.fit_one_cycle(2, 0.01)
        assert not any(loss.is_cuda for loss in [*learn.recorder.losses, learn.smooth_loss])
        return weights(learn), learn.recorder.losses

    ours, stock = on_gpu(lambda: (run(FastStepCallback(), *[RefuseWaits()] * ("fp16" not in precision)), run()))
    assert_close(ours, stock, 1e-5 if precision == "fp32" else 1e-2)
