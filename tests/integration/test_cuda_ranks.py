"""Ranks on GPUs, with NCCL, against one process."""

import os
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback, CancelBatchException, CancelFitException
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.tracker import SaveModelCallback
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam
from fastai.torch_core import TensorImage, set_seed
from torch import nn

from fastbatch import DDPCallback, MicroBatchCallback, ShapeLogCallback, dls_from_dblock, rebatch
from fastbatch.errors import RankError
from tests.helpers import batch_norms, job
from tests.helpers.applications import classifier, collab, language_model, segmentation, tabular, without_batch_effects
from tests.helpers.cpu_sync_bn import Collectives
from tests.helpers.gpus import GPUS, VISIBLE, needs_gpu, on_gpu, on_gpu_ranks
from tests.helpers.planted import LOSSES, Holds, PowerCut
from tests.helpers.processes import TESTS, TORCHRUN, free_port, rank, ranks, run_python, together, world
from tests.helpers.scripts import script
from tests.helpers.support import assert_close, convnet, float_dls, image_block, learner, mlp, point_dls, weights

pytestmark = needs_gpu


def ddp(**options):
    return DDPCallback(**{"split_batches": True, "timeout": 60, **options})


def same_as_one_gpu(fn, nprocs, tolerance):
    expected = on_gpu(fn)
    assert_close(on_gpu_ranks(fn, nprocs), [expected] * nprocs, tolerance)
    return expected


@ranks
def test_nccl_gives_the_results_of_one_process_on_the_cpu(nprocs):
    def run():
        metrics, cbs = [accuracy, F1Score(average="macro")], [ddp(), ShapeLogCallback()]
        learn = learner(point_dls(499, 101, bs=48), metrics=metrics, cbs=cbs, opt_func=Adam)
        learn.recorder.train_metrics = True
        learn.fit_one_cycle(2, cbs=SaveModelCallback())
        if world() > 1:
            assert weights(learn).is_cuda and dist.get_backend(cbs[0].join("the test").data_group) == "nccl"
        return weights(learn), learn.recorder.values, learn.get_preds(with_loss=True), learn.validate()

    assert_close(on_gpu_ranks(run, nprocs), [run()] * nprocs, 1e-5)


def test_every_loss_on_uneven_and_empty_slices():
    def fitted(loss_func):
        learn = learner(point_dls(51, bs=7, seed=2), loss_func=deepcopy(loss_func), cbs=ddp())
        learn.fit(1)
        return weights(learn), learn.recorder.values

    def run():
        movable = {name: loss for name, loss in LOSSES.items() if not isinstance(loss, partial)}
        return {name: fitted(loss) for name, loss in movable.items()}

    assert_close(on_gpu_ranks(run, 3), [run()] * 3, 1e-5)


@ranks
@pytest.mark.parametrize("kind", ["plain", "checkpointed", "converted"])
def test_batch_norm_is_synchronised_with_fastais_tensor_types(kind, nprocs, images):
    def run():
        norm = {"converted": nn.SyncBatchNorm}.get(kind, nn.BatchNorm2d)(4)
        model = convnet().insert(1, batch_norms.Recomputed(norm) if kind == "checkpointed" else norm)
        # 45 items at 14 end in a batch of 3, which leaves all ranks but the first with nothing.
        dls = dls_from_dblock(image_block(), images, bs=14, val_bs=4, drop_last=False, seed=0, num_workers=0)
        assert type(dls.one_batch()[0]) is TensorImage
        learn = learner(dls, model, cbs=ddp())
        learn.fit(2)
        return dict(model.state_dict()), list(learn.final_record), learn.get_preds()

    same_as_one_gpu(run, nprocs, 1e-4)


def with_the_same_collectives(fit, nprocs):
    def run():
        with Collectives() as collectives:
            return fit(), collectives.calls

    results, calls = zip(*on_gpu_ranks(run, nprocs), strict=True)
    assert calls[0] and all(own == calls[0] for own in calls)
    return results


@ranks
@pytest.mark.parametrize("name", batch_norms.FITS)
def test_sync_batch_norm_and_averaging_come_in_one_order_on_all_ranks(name, nprocs):
    fit = batch_norms.FITS[name]
    assert_close(with_the_same_collectives(fit, nprocs), [fit()] * nprocs, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_idle_rank_sends_its_statistics_in_the_dtype_of_the_others(dtype):
    fit = partial(batch_norms.in_half_precision, dtype)
    assert_close(with_the_same_collectives(fit, 2), [on_gpu(fit)] * 2, 2e-2)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_a_micro_batch_of_one_item_uses_the_running_statistics(norm):
    results = with_the_same_collectives(partial(batch_norms.micro_batches_of_one_item, norm), 2)
    assert_close(results, [batch_norms.micro_batches_of_one_item(nn.BatchNorm1d)] * 2, 1e-6)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_torch_compile_with_sync_batch_norm_is_done_after_one_epoch(norm):
    expected = batch_norms.compilations(norm)[1]
    for counts, state in on_gpu_ranks(partial(batch_norms.compilations, norm, "aot_eager"), 2):
        assert counts[0] > 0 and counts == [counts[0]] * 3
        assert_close(state, expected, 1e-6)


@pytest.mark.parametrize("mode", ["fp16", "bf16"])
def test_half_precision_with_batch_norm_accumulation_and_an_overflow_on_one_rank(mode):
    class Overflow(Callback):
        def before_backward(self):
            if mode == "fp16" and self.train_iter == 3 and rank() == world() - 1:
                self.learn.loss_grad = self.loss_grad * torch.inf

        def after_epoch(self):
            self.scale = self.scaler.get_scale()

    def run():
        cbs = [Overflow(), ddp(), MixedPrecision(mode, init_scale=256.0), GradientAccumulation(48), GradientClip()]
        learn = learner(float_dls(96, bs=24), mlp(nn.BatchNorm1d(8)).float(), cbs=cbs)
        learn.fit(3)
        return weights(learn), cbs[0].scale

    assert same_as_one_gpu(run, 2, 1e-2)[1] == (128 if mode == "fp16" else 1)


@pytest.mark.parametrize("application", [language_model, classifier, tabular, collab, segmentation])
def test_real_models(application, images):
    def run():
        wrap = partial(rebatch, seed=0, val_bs=4, num_workers=1)
        learn, _ = application(images, wrap, cbs=ddp(), opt_func=partial(Adam, eps=1e-2))
        without_batch_effects(learn).fit(1, 1e-3)
        return weights(learn), list(learn.final_record)[1:]

    same_as_one_gpu(run, 2, 1e-3)


def test_one_rank_runs_out_of_memory():
    def run():
        model = mlp(Holds(5, 3, "backward") if rank() else Holds())
        learn = learner(point_dls(96, bs=24), model, cbs=[ddp(), MicroBatchCallback(), GradientAccumulation(48)])
        learn.fit(2)
        return weights(learn), learn.recorder.values

    assert_close(on_gpu_ranks(run, 2), [run()] * 2, 1e-5)


def test_fixed_micro_batches_with_sync_batch_norm_keep_the_ranks_equal():
    def run():
        cbs = [ddp(sync_bn=True), MicroBatchCallback(3)]
        learn = learner(point_dls(41, bs=13), mlp(nn.BatchNorm1d(8)), cbs=cbs)
        learn.fit(2)
        return weights(learn)

    first, second = on_gpu_ranks(run, 2)
    assert first.isfinite().all()
    assert_close(first, second, 0)


@pytest.mark.parametrize("cancel", [CancelBatchException, CancelFitException])
@pytest.mark.parametrize("event", ["before_batch", "after_pred", "before_step"])
def test_when_one_rank_cancels_all_follow_also_with_sync_batch_norm(event, cancel):
    def raise_once(self):
        if self.training and self.train_iter == 2 and rank() == world() - 1:
            raise cancel

    def run():
        canceller = type("Canceller", (Callback,), {event: raise_once})()
        learn = learner(model=mlp(nn.BatchNorm1d(8)), cbs=[ddp(), canceller])
        learn.fit(2)
        return dict(learn.model.state_dict())

    assert_close(on_gpu_ranks(run, 2), [run()] * 2, 1e-5)


def test_a_resumed_run_is_bit_identical():
    def run():
        expected = script("unbroken")
        for cut in (3, 8, 18):
            with pytest.raises(PowerCut):
                script(f"cut-{cut}", cut)
            assert_close(script(f"cut-{cut}"), expected, 0)

    on_gpu_ranks(run, 2)


def test_the_finders_agree_and_leave_no_trace():
    def run(measure):
        set_seed(0)
        learn = learner(point_dls(96), mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)), cbs=ddp(), opt_func=Adam)
        found = measure and (
            learn.diagnose(time_limit=5).to_dict(),
            learn.bs_find(time_limit=2, show_plot=False),
            learn.workers_find(time_limit=2, max_workers=1, show_plot=False),
        )
        learn.fit(1, 0.01)
        learn.lr_find(num_it=10, show_plot=False, suggest_funcs=None)
        return found, weights(learn)

    first, second = on_gpu_ranks(lambda: (run(True), run(False)), 2)
    assert first[0][0] == second[0][0] and first[0][0][0]["data_differ"]
    assert_close(first[0][1], first[1][1], 0)


def test_a_rank_that_dies_between_steps_is_named_by_the_other():
    class Leave(Callback):
        def after_batch(self):
            if rank() and self.train_iter == 2:
                torch.cuda.synchronize()
                raise PowerCut("planted")

    def run():
        with pytest.raises(PowerCut if rank() else RankError, match=None if rank() else "lost contact"):
            learner(model=mlp(nn.BatchNorm1d(8)), cbs=[ddp(), Leave()]).fit(2)

    on_gpu_ranks(run, 2, timeout=50)


def test_a_rank_that_dies_inside_a_collective_leaves_none_waiting():
    """No Python code runs while a GPU waits, so it is NCCL's watchdog that ends the other rank."""

    class Die(Callback):
        def before_backward(self):
            if rank() and self.train_iter == 3:
                self.pred.register_hook(lambda grad: os._exit(3))

    with pytest.raises(ChildProcessError, match=r"exit codes \[-?\d+, 3\]"):
        on_gpu_ranks(lambda: learner(cbs=[ddp(timeout=20), Die()]).fit(2), 2, timeout=150)


def test_two_torchrun_nodes():
    options = ["--master-port", free_port(), "--nnodes", 2, "--nproc-per-node", 1]
    runs = together(
        *(
            (
                [*TORCHRUN, *options, "--node-rank", node, TESTS / "helpers" / "job.py", "job"],
                {"env": {**VISIBLE, **own}},
            )
            for node, own in enumerate({"NCCL_HOSTID": name} for name in "ab")
        )
    )
    assert all(run.returncode == 0 for run in runs), "".join(run.stdout + run.stderr for run in runs)
    results = [torch.load(file, "cpu", weights_only=False) for file in Path().glob("job-?.pt")]
    assert_close(results, [(2, job.train("alone"))] * 2, 1e-5)


LAUNCH_TWICE = """
import os, torch
from fastai.torch_core import set_seed
from fastbatch import launch
from fastbatch.distributed import process_group
from tests.helpers import job

if torch.cuda.device_count() == 1:  # as in gpus.py
    process_group.check_gpus, process_group.gpu_of = lambda ranks: None, lambda info: torch.device("cuda", 0)
    os.environ["NCCL_HOSTID"] = str(os.getpid())

def draw():
    return torch.rand(4, device="cuda")

if __name__ == "__main__":
    set_seed(7)
    torch.save((launch(job.train, "job", nprocs=2), launch(draw, nprocs=2), draw().cpu()), "results.pt")
"""


def test_launch_twice_with_results_from_the_gpu_and_the_parents_seed():
    Path("twice.py").write_text(LAUNCH_TWICE)
    run_python("twice.py", env=VISIBLE)
    trained, drawn_by_rank, drawn_here = torch.load("results.pt", "cpu", weights_only=False)
    assert_close(trained, job.train("alone"), 1e-5)
    assert_close(drawn_by_rank, drawn_here, 0)


def test_ranks_that_share_a_gpu_are_refused():
    def run():
        os.environ["NCCL_HOSTID"] = "one-node"
        with pytest.raises(ValueError, match="need one GPU each"):
            learner(cbs=ddp()).fit(1)

    on_gpu_ranks(run, len(GPUS) + 1)


@pytest.mark.skipif(len(GPUS) == 1, reason="a rank that sees one GPU takes it")
def test_more_ranks_than_gpus_are_refused():
    def run():
        os.environ.update(RANK="0", WORLD_SIZE=str(len(GPUS) + 1))
        with pytest.raises(ValueError, match="need one GPU each"):
            DDPCallback()

    on_gpu(run)
