"""`launch`, from a script. test_notebook.py has it in a kernel."""

import ipaddress
import multiprocessing
import pickle
import threading
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from fastbatch import DDPCallback, launch, resources
from tests.helpers.processes import on_ranks, rank, run_python
from tests.helpers.support import learner


@pytest.mark.parametrize("nprocs", [1, 2])
def test_arguments_and_keywords_reach_the_function(nprocs):
    assert launch(max, 1, -2, key=abs, nprocs=nprocs) == -2
    with pytest.raises(TypeError, match="unexpected keyword argument 'nproc'"):
        launch(lambda: None, nproc=2, nprocs=nprocs)


def test_a_rank_lets_its_queued_collectives_run_before_it_exits():
    """A timer stands in for the GPU's queue: as with NCCL, rank 1 returns before its part has been sent."""

    def run():
        total = torch.ones(1)
        if rank() == 0:
            dist.all_reduce(total)
            return int(total)
        queue = threading.Timer(0.5, dist.all_reduce, [total])
        queue.start()
        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, queue.join

    assert launch(run, nprocs=2) == 2


def test_an_error_in_queued_work_is_raised():
    def run():
        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, lambda: 1 / 0

    with pytest.raises(ZeroDivisionError):
        launch(run, nprocs=2)


def test_launch_after_the_parent_has_used_its_threads_and_by_spawning():
    """Spawned ranks, as on GPUs, get the script's classes by value, and must still raise fastai's own cancellations."""
    Path("script.py").write_text("""
import multiprocessing, torch
from fastai.callback.core import Callback, CancelFitException
from fastbatch import DDPCallback, launch

def total(n):
    torch.set_num_threads(2)
    value = torch.ones(n).add(1).sum()
    torch.distributed.all_reduce(value)
    return int(value)

class StopEarly(Callback):
    def before_batch(self):
        if self.train_iter == 2:
            raise CancelFitException

def steps():
    from tests.helpers.support import learner
    learn = learner(cbs=[DDPCallback(), StopEarly()])
    with learn.no_logging():
        learn.fit(1)
    return learn.train_iter

if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(10**6).add(1).sum()
    print(launch(total, 10**6, nprocs=2))
    multiprocessing.set_start_method("spawn")
    from fastai.callback.fp16 import Learner  # a spawned rank does not run this line, which adds `to_fp16`
    print(*launch(lambda n: (total(n), hasattr(Learner, "to_fp16"), steps()), n=3, nprocs=2))
""")
    assert run_python("script.py").split() == ["4000000", "12", "True", "2"]


SETTINGS = """
import functools, multiprocessing, threading, torch
from fastai.torch_core import set_seed
from PIL import Image, ImageFile
from fastbatch import launch

LOCK = threading.Lock()

@functools.cache
def guarded(): return LOCK.locked()

def settings():
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    tf32 = [getattr(each, "fp32_precision", None) for each in (matmul, cudnn, getattr(cudnn, "conv", None))]
    modes = cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled(), matmul.allow_tf32
    return torch.ones(1).dtype, modes, tf32, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    set_seed(0, reproducible=True)
    torch.set_default_dtype(torch.float64)
    torch.use_deterministic_algorithms(True)
    torch.set_float32_matmul_precision("high")
    if hasattr(torch.backends.cudnn, "conv"):
        torch.backends.cudnn.conv.fp32_precision = "ieee"
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = True, None
    in_rank, function = launch(lambda: (settings(), guarded), nprocs=2)
    assert in_rank == settings() and function is guarded, in_rank
"""


def test_spawned_ranks_have_the_callers_settings_and_cached_functions():
    Path("script.py").write_text(SETTINGS)
    run_python("script.py")


def test_what_cannot_be_sent_to_spawned_ranks_is_named(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    (learn := learner()).guard = threading.Lock()
    with pytest.raises(pickle.PicklingError, match=r"cannot send them.*lock.*Launch a function"):
        launch(learn.fit, 1, nprocs=2)


def test_ranks_can_train_after_their_parent_has_trained_a_compiled_model():
    Path("script.py").write_text("""
import torch
from fastbatch import launch

def gradient():
    weight = torch.ones((), requires_grad=True)
    (3 * weight).backward()
    return weight.grad.item()

if __name__ == "__main__":
    torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")(torch.ones(2)).sum().backward()
    print(launch(gradient, nprocs=2))
""")
    assert run_python("script.py").split() == ["3.0"]


def test_launch_listens_on_loopback_only_and_divides_the_threads():
    def run():
        learner(cbs=DDPCallback()).fit(1)
        sockets = [c for process in (psutil.Process(), psutil.Process().parent()) for c in process.net_connections()]
        return [c.laddr.ip for c in sockets], torch.get_num_threads()

    torch.set_num_threads(resources.cpu_count())
    try:
        results = on_ranks(run, 2)
    finally:
        torch.set_num_threads(1)
    for addresses, threads in results:
        assert addresses and all(ipaddress.ip_address(ip).is_loopback for ip in addresses)
        assert threads == max(1, resources.cpu_count() // 2)


def test_a_result_that_cannot_be_pickled_is_named():
    with pytest.raises(pickle.PicklingError, match=r"has finished.*a lock.*learn\.model"):
        launch(threading.Lock, nprocs=2)


def test_launch_refuses_what_cannot_work():
    with pytest.raises(ValueError, match="nprocs=0"):
        launch(print, nprocs=0)
    with pytest.raises(TypeError, match=r"launch\(train\)"):
        launch(None)
    with pytest.raises(RuntimeError, match="already a rank"):
        launch(lambda: launch(print, nprocs=2), nprocs=2)
