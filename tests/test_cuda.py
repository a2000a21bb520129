"""The CUDA paths. Each skips without enough GPUs, and runs in processes of its own."""

from contextlib import nullcontext

import pytest
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.torch_core import TensorImage
from support import assert_close, convnet, float_dls, image_block, learner, mlp, run_python, weights, world
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastbatch import DDPCallback, MicroBatchCallback, dls_from_dblock, dls_from_dsets, launch
from fastbatch.distributed.sync_bn import synchronised


def gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} GPUs")


def in_fresh_process(check, *args):
    """`launch` refuses a process that has used CUDA, so this one never does."""
    run_python("-c", f"import test_cuda; test_cuda.{check.__name__}(*{args!r})")


def train_with_batch_norm(folder):
    class KeepTensorTypes(Callback):
        order = 20

        def before_batch(self):
            self.learn.xb = (TensorImage(self.x),)

    ddp = DDPCallback(split_batches=True)
    torch.backends.cudnn.allow_tf32 = False
    model = convnet()
    model.insert(1, nn.BatchNorm2d(4))
    # 45 items at 14 end in a batch of 3, which leaves the second rank with nothing.
    dls = dls_from_dblock(image_block(), folder, bs=14, val_bs=4, drop_last=False, seed=0, num_workers=0)
    learn = learner(dls, model, cbs=[ddp, KeepTensorTypes()])
    learn.fit(2)
    if world() > 1:
        assert torch.distributed.get_backend(ddp.join("the test").data_group) == "nccl"
        assert weights(learn).device.index == torch.distributed.get_rank()
    return {name: t.cpu() for name, t in model.state_dict().items()}, list(learn.final_record), learn.get_preds()


def check_nccl_and_sync_batch_norm(folder):
    assert_close(launch(train_with_batch_norm, folder, nprocs=2), train_with_batch_norm(folder), 1e-4)


def train_in_half_precision(*cbs):
    learn = learner(float_dls(96, bs=24), mlp().float(), cbs=[DDPCallback(split_batches=True), MixedPrecision(), *cbs])
    learn.fit(3)
    return weights(learn).cpu()


def check_fp16_on_two_ranks():
    assert_close(launch(train_in_half_precision, nprocs=2), train_in_half_precision(), 5e-3)


def check_fp16_in_pieces():
    assert_close(train_in_half_precision(MicroBatchCallback(5)), train_in_half_precision(), 5e-3)


def check_pinned_memory():
    items = [(TensorImage(torch.full((3, 4, 4), float(i))), i) for i in range(16)]
    for workers in (0, 2):
        options = {"bs": 4, "shuffle": False, "num_workers": workers}
        assert all(x.is_pinned() for x, _ in dls_from_dsets(items, device="cpu", pin_memory=True, **options).train)
        dl = dls_from_dsets(items, **options).train
        assert dl.pin_memory and all(x.is_cuda and type(x) is TensorImage for x, _ in dl)
        assert [i for x, _ in dl for i in x[:, 0, 0, 0].tolist()] == list(range(16))


def check_a_real_out_of_memory_error():
    class Hungry(nn.Module):
        def forward(self, x):
            share = torch.cuda.get_device_properties(x.device).total_memory // 20
            return x + 0 * torch.empty(len(x), share, dtype=torch.uint8, device=x.device)[:, :1]

    def train(model, *cbs):
        learn = learner(float_dls(96, bs=48), model.float(), cbs=list(cbs))
        learn.fit(2)
        return weights(learn)

    assert_close(train(mlp(Hungry()), MicroBatchCallback()), train(mlp()), 1e-4)


@gpus(2)
def test_nccl_and_sync_batch_norm_with_fastai_tensor_types(images):
    in_fresh_process(check_nccl_and_sync_batch_norm, str(images))


@gpus(2)
def test_fp16_on_two_ranks():
    in_fresh_process(check_fp16_on_two_ranks)


@gpus(1)
@pytest.mark.parametrize("check", [check_pinned_memory, check_fp16_in_pieces, check_a_real_out_of_memory_error])
def test_on_one_gpu(check):
    in_fresh_process(check)


def test_batch_norm_calls_are_handed_to_sync_batch_norm_with_the_layers_own_tensors():
    """With no process group SyncBatchNorm is plain BatchNorm, so this much can be checked on the CPU."""

    class WithActivation(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x).relu()

    def run(context):
        torch.manual_seed(0)
        layer, x = WithActivation(3, momentum=None), TensorImage(torch.randn(4, 3, 2, 2))
        with context(layer) as twin:
            twin.register_forward_hook(lambda *_: calls.append(1))
            outputs = layer(x), checkpoint(layer, 2 * x.requires_grad_(), use_reentrant=True)
            outputs[1].pow(2).sum().backward()
        return outputs, layer.weight.grad, dict(layer.state_dict()), type(outputs[0]).__name__

    calls = []
    ours = run(lambda layer: synchronised(layer, None, idle=lambda: False))
    assert len(calls) == 3
    assert_close(ours, run(nullcontext), 1e-6)
