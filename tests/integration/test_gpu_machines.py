"""What only a machine with GPUs or many cores would meet, with stand-ins on the CPU."""

import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from fastai.metrics import F1Score
from torch import nn
from torch.utils.data import IterableDataset

from fastbatch import DDPCallback, MicroBatchCallback, compat, dls_from_dsets, environment, resources
from fastbatch.distributed import process_group
from fastbatch.distributed.communicator import Communicator
from fastbatch.environment import RankInfo
from fastbatch.utils import pickling
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.support import Noisy, assert_close, learner, mlp, point_dls, points, weights


@pytest.mark.parametrize("in_use", [False, True])
def test_the_callback_leaves_the_current_gpu_once_loaders_may_be_on_it(in_use, monkeypatch):
    def run():
        chosen = []
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "device_count", lambda: 3)
            patch.setattr(torch.cuda, "is_initialized", lambda: in_use)
            patch.setattr(torch.cuda, "set_device", chosen.append)
            process_group.init_rank(RankInfo(2, 3, 2, 3))
        return [device.index for device in chosen]

    assert on_ranks(run, 2) == [[] if in_use else [2]] * 2


def test_fastais_metrics_send_no_inputs(monkeypatch):
    class Corner(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, :6])

    def run():
        items = [(x.repeat(10_000), y) for x, y in points(16)]
        torch.manual_seed(0)
        options = {"metrics": F1Score(average="macro"), "cbs": DDPCallback()}
        learn = learner(dls_from_dsets(items, items, bs=4, val_bs=4), Corner(6, 3).double(), **options)
        return learn.validate(), max(sent, default=0) < 100_000

    def noting(comm, where, mine):
        sent.append(len(pickling.dumps(mine)))
        return gather(comm, where, mine)

    sent, gather = [], Communicator.all_gather_object
    monkeypatch.setattr(Communicator, "all_gather_object", noting)
    same_as_one_process(run, 2)


class Images(Noisy):
    def __init__(self, dtype):
        super().__init__(2000)
        self.dtype = dtype

    def __getitem__(self, i):
        return torch.zeros(3, 224, 224, dtype=self.dtype), 0


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="elsewhere all batches pass through shared memory")
@pytest.mark.parametrize(("dtype", "workers"), [(torch.uint8, 16), (torch.float32, 0)])
def test_a_small_dev_shm_lowers_the_workers_only_for_batches_that_use_it(dtype, workers, monkeypatch, capsys):
    monkeypatch.setattr(resources, "cores_per_rank", lambda: 64)
    monkeypatch.setattr(resources, "available_memory", lambda: 2**36)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    assert dls_from_dsets(Images(dtype), bs=64).train.num_workers == workers
    assert ("is 0 and not 16, since /dev/shm has 67 MB free" in capsys.readouterr().out) == (not workers)


def test_a_rank_that_torchrun_has_bound_keeps_its_cores(monkeypatch):
    variables = {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 8, "TORCHELASTIC_RUN_ID": "x"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    torchrun = SimpleNamespace(environ=dict, cpu_affinity=lambda: range(96))
    monkeypatch.setattr(environment.psutil, "Process", lambda: SimpleNamespace(parents=lambda: [torchrun]))
    monkeypatch.setattr(resources, "_within_quota", lambda cores: cores)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12), raising=False)
    assert resources.cores_per_rank() == 12


def test_persistent_workers_are_not_started_as_such(monkeypatch):
    """With pinning, torch would register each for its exit."""
    started, keep = [], compat.keep_workers
    monkeypatch.setattr(compat, "keep_workers", lambda dl, it: (started.append(dl.persistent_workers), keep(dl, it)))

    class Pids(Noisy):
        def __getitem__(self, i):
            return os.getpid(), 0

    dl = dls_from_dsets(Pids(8), bs=4, num_workers=1, persistent_workers=True).train
    assert len({int(pid) for _ in range(3) for pids, _ in dl for pid in pids}) == 1
    dl.close()
    assert started == [False]


@pytest.mark.parametrize(
    "words", ["CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "FIND was unable to find an engine to execute"]
)
def test_cudnn_9_runs_out_of_memory(words):
    class Small(nn.Module):
        most = 4

        def forward(self, x):
            if len(x) > self.most:
                raise RuntimeError(words)
            return x

    learn, whole = learner(model=mlp(small := Small()), cbs=MicroBatchCallback()), learner()
    learn.fit(1), whole.fit(1)
    assert_close(weights(learn), weights(whole), 1e-6)
    small.most = 0
    with pytest.raises(torch.OutOfMemoryError) as caught:
        learn.fit(1)
    assert str(caught.value.__cause__) == words


def test_a_layer_that_runs_backward_inside_its_own_function():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x = layer, x.detach().requires_grad_()
            return layer(x)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.layer(ctx.x).backward(grad)
            return None, ctx.x.grad

    class Reversible(nn.Sequential):
        def forward(self, x):
            return Recompute.apply(self[0], x)

    def run():
        torch.manual_seed(0)
        learn = learner(point_dls(bs=12 // world()), mlp(Reversible(nn.Linear(8, 8))), cbs=DDPCallback(timeout=30))
        learn.fit(1)
        return weights(learn)

    same_as_one_process(run, 2)


def test_validating_when_a_ranks_shares_of_the_streams_are_empty():
    class OnRank0(IterableDataset):
        def __iter__(self):
            return iter(points(20) if rank() == 0 else [])

    def run():
        dls = dls_from_dsets(OnRank0(), OnRank0(), bs=4, val_bs=4, sharded=True, n=20, val_n=20, num_workers=0)
        return learner(dls, cbs=DDPCallback(timeout=30)).validate()

    same_as_one_process(run, 2)
