"""Micro-batches against whole ones, and the guard on the doubled validation size."""

import gc
import resource
import weakref

import psutil
import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.training import BnFreeze, GradientAccumulation, GradientClip
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam
from torch import nn

from fastbatch import (
    DDPCallback,
    LossWeightCallback,
    MicroBatchCallback,
    ShapeLogCallback,
    dls_from_dblock,
    dls_from_dsets,
    local_only,
    rebatch,
)
from tests.helpers.applications import classifier, language_model, without_batch_effects
from tests.helpers.planted import LOSSES, Holds
from tests.helpers.processes import on_ranks, rank, world
from tests.helpers.support import (
    CpuPrecision,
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


def results(model, cbs=(), dls=None, **kwargs):
    dls = point_dls(150, 50, bs=48, val_bs=40) if dls is None else dls
    learn = learner(dls, model, cbs=list(cbs), metrics=[accuracy, F1Score(average="macro")], **kwargs)
    learn.fit_one_cycle(2)
    recorder = learn.recorder
    fitted = weights(learn), recorder.values, recorder.losses, recorder.lrs
    return fitted, learn.get_preds(with_input=True, with_decoded=True, with_loss=hasattr(learn.loss_func, "reduction"))


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_model_that_holds_13_of_48_items(where, capsys):
    micro = MicroBatchCallback()
    assert_close(results(mlp(Holds(13, 25, where)), [micro], opt_func=Adam), results(mlp(), opt_func=Adam), 1e-5)
    assert micro.sizes == {"train": 12, "valid": 20}
    said = [line for line in capsys.readouterr().out.replace("\r", "\n").splitlines() if "Out of memory" in line]
    assert len(said) == 2 and "train batches now run in micro-batches of at most 12" in said[0]


@pytest.mark.parametrize("loss", LOSSES)
def test_a_fixed_size_is_exact_for_each_kind_of_loss(loss):
    def run(model, *cbs):
        return results(model, cbs, point_dls(30, 17), loss_func=LOSSES[loss], lr=0.02)

    assert_close(run(mlp(Holds(5, 5)), MicroBatchCallback(5)), run(mlp()), 1e-5)


class Shrink(Callback):
    """Memory gets short in the middle of an accumulation."""

    def after_batch(self):
        if self.train_iter == 1:
            self.model[2].most[True] = 13


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_with_accumulation_clipping_mixup_and_mixed_precision(where):
    def run(holds, *extra):
        model = mlp(holds).float()
        cbs = [GradientAccumulation(96), GradientClip(0.1), MixUp(), MixedPrecision("bf16"), *extra]
        return results(model, cbs, float_dls(250, bs=48))

    assert_close(run(Holds(where=where), MicroBatchCallback(), Shrink()), run(Holds()), 1e-5)
    assert torch.autocast_increment_nesting() == 1 and torch.autocast_decrement_nesting() == 0


def test_autocast_covers_every_micro_batch():
    model, seen = mlp(Holds(13, 5, "backward")).float(), set()
    model[0].register_forward_hook(lambda module, args, out: seen.add(out.dtype))
    results(model, [CpuPrecision(), MicroBatchCallback()], float_dls(150, bs=48))
    assert seen == {torch.bfloat16} and not torch.is_autocast_enabled("cpu")


def test_with_cutmix(images):
    def run(*extra):
        dls = dls_from_dblock(image_block(), images, bs=12, seed=0, num_workers=0)
        return results(convnet(), [CutMix(), *extra], dls)

    assert_close(run(MicroBatchCallback(5)), run(), 1e-5)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_retry_restores_buffers_and_the_random_state(where):
    def run(micro_bs):
        model = mlp(nn.BatchNorm1d(8), nn.Dropout(0.4), Holds(13, None, where))
        learn = learner(point_dls(96, bs=48), model, cbs=MicroBatchCallback(micro_bs, min_bs=12))
        learn.fit(2)
        return dict(model.state_dict())

    assert_close(run("auto"), run(12), 0)


def test_under_ddp_when_only_one_rank_runs_out():
    def run(where, **kwargs):
        holds = Holds(5, 9, where) if rank() == 1 else Holds()
        extra = [MicroBatchCallback(), DDPCallback(split_batches=True, timeout=30)] * (world() > 1)
        return results(mlp(holds), [GradientAccumulation(96), *extra], point_dls(146, 50, bs=48, val_bs=20), **kwargs)

    def both():
        return run("forward"), run("backward", loss_func=LOSSES["class weights"])

    assert_close(on_ranks(both, 3), [both()] * 3, 1e-5)


@pytest.mark.parametrize(("holds", "min_bs", "size"), [(17, None, 16), (15, None, None), (15, 8, 12), (5, 8, None)])
def test_with_batch_norm_auto_stops_at_min_bs_and_says_what_the_statistics_cover(holds, min_bs, size, capsys):
    micro = MicroBatchCallback(min_bs=min_bs)
    learn = learner(point_dls(96, 8, bs=48), mlp(nn.BatchNorm1d(8), Holds(holds, 2)), cbs=micro)
    if size is None:
        with pytest.raises(torch.OutOfMemoryError, match=f"fewer than {min_bs or 16}. BatchNorm.*min_bs="):
            learn.fit(1)
        return
    learn.fit(2)
    (said,) = (line for line in capsys.readouterr().out.splitlines() if "BatchNorm" in line)
    assert micro.sizes == {"train": size, "valid": 2} and f"statistics over {size} items" in said


def test_frozen_batch_norm_sets_no_limit(capsys):
    def run(holds, *cbs):
        return results(mlp(nn.BatchNorm1d(8).requires_grad_(False), holds), [BnFreeze(), *cbs])

    assert_close(run(Holds(3), MicroBatchCallback()), run(Holds()), 1e-5)
    assert "BatchNorm" not in capsys.readouterr().out


def test_auto_is_refused_with_sync_batch_norm():
    def run():
        with pytest.raises(ValueError, match=r"SyncBatchNorm.*Give micro_bs a number"):
            learner(model=mlp(nn.SyncBatchNorm(8)), cbs=[MicroBatchCallback(), DDPCallback()]).fit(1)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_what_cannot_be_helped_is_said(images):
    class Never(nn.Module):
        def forward(self, x):
            raise torch.OutOfMemoryError("CUDA out of memory")

    class Broken(nn.Module):
        def forward(self, x):
            raise planted

    planted = RuntimeError("shapes do not match")
    with pytest.raises(RuntimeError) as caught:
        results(mlp(Broken()), [MicroBatchCallback()])
    assert caught.value is planted
    with pytest.raises(torch.OutOfMemoryError, match="Not even one item"):
        results(mlp(Never()), [MicroBatchCallback()])
    with pytest.raises(torch.OutOfMemoryError, match="micro_bs=20"):
        results(mlp(Holds(13)), [MicroBatchCallback(20)])
    with pytest.raises(ValueError, match="cannot be split: it is stateful"):
        language_model(images, rebatch, cbs=MicroBatchCallback(2))[0].fit(1)
    with pytest.raises(ValueError, match="micro_bs=0"):
        MicroBatchCallback(0)


def test_a_text_classifier_can_be_split(images):
    def run(*cbs):
        learn, _ = classifier(images, lambda dls: rebatch(dls, seed=0), cbs=list(cbs), opt_func=Adam)
        return without_batch_effects(learn).get_preds()

    assert_close(run(MicroBatchCallback(3)), run(), 1e-5)


def test_the_shape_log_shows_the_micro_batches():
    log = ShapeLogCallback()
    learner(point_dls(48, 0, bs=24), cbs=[log, MicroBatchCallback(8)]).fit(1)
    assert log.to_df()[["batches", "bs", "note"]].values.tolist() == [[6, 8, "micro-batches of a batch of 24"]]


class Hungry(nn.Module):
    """Asks the allocator for 256 MB for each item."""

    def forward(self, x):
        return x + 0 * torch.empty(len(x), 2**28, dtype=torch.uint8)[:, :1]


@pytest.mark.skipif(not psutil.LINUX, reason="needs an enforced address-space limit")
def test_a_real_allocation_failure_under_a_memory_cap():
    def run():
        room = psutil.Process().memory_info().vms + 16 * 2**28  # far from each size that is tried: 24 and 12, 20 and 10
        resource.setrlimit(resource.RLIMIT_AS, (room, room))
        micro = MicroBatchCallback()
        return results(mlp(Hungry()), [micro], dls=point_dls(150, 50, bs=48, val_bs=40)), micro.sizes

    def alone():
        with local_only():
            return run() if rank() == 0 else None

    outcome, sizes = on_ranks(alone, 2)[0]
    assert sizes["train"] <= 12
    assert_close(outcome, results(mlp()), 1e-5)


def doubled_dls():
    return dls_from_dsets(points(96), points(70, 1), bs=24, seed=0)


def test_the_doubled_validation_size_shrinks_with_a_warning_and_no_callback():
    with pytest.warns(UserWarning, match=r"does not fit in memory.*Set val_bs=24") as caught:
        outcome = results(mlp(Holds(24, 30)), dls=doubled_dls())
    assert sum("val_bs" in str(w.message) for w in caught) == 1
    assert_close(outcome, results(mlp(), dls=doubled_dls()), 1e-6)


def test_the_doubled_validation_size_under_ddp():
    def run():
        holds = Holds(None, 10) if rank() == 1 else Holds()
        dls = dls_from_dsets(points(96), points(70, 1), bs=24 // world(), seed=0)
        return results(mlp(holds), [DDPCallback()], dls)

    assert_close(on_ranks(run, 2), [run()] * 2, 1e-6)


def test_the_doubled_validation_size_of_a_stateful_model_is_an_error_that_names_the_way_out():
    model = mlp(Holds(24, 20))  # it validates at the training size, and those micro-batches do not fit
    model.reset = lambda: None
    with pytest.raises(torch.OutOfMemoryError, match=r"val_bs=48.*MicroBatchCallback.*Set a smaller val_bs"):
        results(model, dls=doubled_dls())


def test_a_validation_size_that_the_user_chose_is_left_to_fail():
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory$"):
        results(mlp(Holds(48, 30)))


@pytest.mark.parametrize("declared", [[], [LossWeightCallback]])
def test_a_step_leaves_no_batch_to_the_garbage_collector(declared):
    class Notes(Callback):
        def after_loss(self):
            targets.append(weakref.ref(self.y))
            alive.append(sum(ref() is not None for ref in targets))

    targets, alive = [], []
    gc.disable()
    try:
        learner(point_dls(96, 8), cbs=[MicroBatchCallback(4), GradientAccumulation(24), Notes(), *declared]).fit(1)
    finally:
        gc.enable()
    assert max(alive) <= 4  # the three micro-batches of a batch, and the last one of the batch before
