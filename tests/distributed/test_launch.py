"""`launch`, from a script and from a notebook."""

import ipaddress
from pathlib import Path

import nbformat
import psutil
import pytest
import torch
from nbclient import NotebookClient

from fastbatch import DDPCallback, launch, resources
from tests.helpers.processes import TESTS, on_ranks, run_python
from tests.helpers.support import learner


def test_launch_twice_from_a_jupyter_kernel(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS.parent))
    cells = [
        "from tests.helpers.support import learner, point_dls, weights\nfrom fastbatch import *",
        "def train(bs):\n"
        "    learn = learner(point_dls(bs=bs), cbs=[DDPCallback(), ShapeLogCallback()])\n"
        "    learn.fit(1)\n"
        "    return weights(learn)",
        "alone = train(12)",
        "first = launch(train, 6, nprocs=2)",
        "second = launch(train, 4, nprocs=3)",
        "launch(lambda: learner(cbs=DDPCallback()).fit(1), nprocs=2)  # shows a table before it has printed anything",
        "bool(max((first - alone).abs().max(), (second - alone).abs().max()) < 1e-6)",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    NotebookClient(notebook, timeout=120, kernel_name="python3").execute()
    assert notebook.cells[-1].outputs[-1].data["text/plain"] == "True"
    assert any("valid_loss" in o.get("data", {}).get("text/html", "") for o in notebook.cells[-2].outputs)
    for cell, processes in zip(notebook.cells[2:5], (1, 2, 3), strict=True):
        printed = "".join(output.get("text", "") for output in cell.outputs)
        tables = [o for o in cell.outputs if "valid_loss" in o.get("data", {}).get("text/html", "")]
        assert printed.count(f"12 global on {processes} process") == len(tables) == 1 and "\r" not in printed


def test_launch_by_spawning_and_after_the_parent_has_used_its_threads():
    Path("script.py").write_text("""
import multiprocessing, torch
from fastbatch import launch

def total(n):
    torch.set_num_threads(2)
    value = torch.ones(n).add(1).sum()
    torch.distributed.all_reduce(value)
    return int(value)

if __name__ == "__main__":
    torch.set_num_threads(2)
    torch.ones(10**6).add(1).sum()
    print(launch(total, 10**6, nprocs=2))
    multiprocessing.set_start_method("spawn")
    print(launch(lambda: total(3), nprocs=2))
""")
    assert run_python("script.py").split() == ["4000000", "12"]


def test_a_spawned_rank_raises_fastais_own_cancellations():
    """Ranks on GPUs are always spawned, and get the script's classes by value."""
    Path("script.py").write_text("""
import multiprocessing
from fastai.callback.core import Callback, CancelFitException
from tests.helpers.support import learner
from fastbatch import DDPCallback, launch

class StopEarly(Callback):
    def before_batch(self):
        if self.train_iter == 2:
            raise CancelFitException

def train():
    learn = learner(cbs=[DDPCallback(), StopEarly()])
    learn.fit(1)
    return learn.train_iter

if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    print("steps:", launch(train, nprocs=2))
""")
    assert "steps: 2" in run_python("script.py")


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


def test_launch_refuses_what_cannot_work(monkeypatch):
    assert launch(max, 1, 2, nprocs=1) == 2
    with pytest.raises(ValueError, match="nprocs=0"):
        launch(print, nprocs=0)
    with pytest.raises(TypeError, match=r"launch\(train\)"):
        launch(None)
    with pytest.raises(RuntimeError, match="already a rank"):
        launch(lambda: launch(print, nprocs=2), nprocs=2)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with pytest.raises(RuntimeError, match=r"CUDA is already initialised.*Restart the kernel"):
        launch(print, nprocs=2)


def test_the_log_says_how_the_ranks_are_started(caplog):
    caplog.set_level("DEBUG", "fastbatch")
    launch(int, nprocs=2)
    assert "launch starts 2 ranks by fork, with backend gloo" in caplog.messages
