"""Every usual way to start ranks, each against one process."""

import ipaddress
import os
import socket
import sys
from pathlib import Path

import nbformat
import psutil
import pytest
import torch
import torch.distributed as dist
from nbclient import NotebookClient

from fastbatch import DDPCallback, launch, resources
from fastbatch.distributed import process_group
from tests.helpers import job
from tests.helpers.processes import TESTS, TORCHRUN, free_port, on_ranks, run_command, run_python, together
from tests.helpers.support import assert_close, learner

JOB = TESTS / "helpers" / "job.py"


def assert_two_ranks_gave_the_result_of_one(*runs):
    assert all(run.returncode == 0 for run in runs), "".join(run.stdout + run.stderr for run in runs)
    results = [torch.load(file, weights_only=False) for file in Path().rglob("job-?.pt")]
    assert_close(results, [(2, job.train("alone"))] * 2, 1e-6)


def test_torchrun_restarts_a_killed_job_which_then_resumes():
    options = ["--master-port", free_port(), "--nproc-per-node", 2, "--max-restarts", 1]
    run = run_command(*TORCHRUN, *options, JOB, "job", "kill")
    assert_two_ranks_gave_the_result_of_one(run)
    assert run.stdout.count("Resuming at epoch 1, step 1") == 1


def test_two_nodes_without_a_shared_folder():
    options, commands = ["--master-port", free_port(), "--nnodes", 2, "--nproc-per-node", 1], []
    for node in range(2):
        Path(f"node-{node}").mkdir()
        commands.append(([*TORCHRUN, *options, "--node-rank", node, JOB, "job"], {"cwd": f"node-{node}"}))
    runs = together(*commands)
    assert_two_ranks_gave_the_result_of_one(*runs)
    assert "valid_loss" in runs[0].stdout and runs[1].stdout == "" and not list(Path("node-1").rglob("*.pth"))


def test_accelerate_launch():
    # --multi_gpu is how accelerate is told to start local processes; ranks that find no GPU use the CPU.
    options = [
        "--multi_gpu",
        "--num_processes",
        2,
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        free_port(),
    ]
    assert_two_ranks_gave_the_result_of_one(
        run_command(sys.executable, "-m", "accelerate.commands.launch", *options, JOB, "job")
    )


def srun(*arguments):
    """Two processes with the variables that srun sets, and nothing watching over them."""
    step = {"STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "127.0.0.[1-2]", "JOB_ID": 7, "NODEID": 0}
    port = {"MASTER_PORT": str(free_port())}
    ranks = ({f"SLURM_{k}": str(v) for k, v in {**step, "PROCID": r, "LOCALID": r}.items()} for r in range(2))
    return together(*(([sys.executable, JOB, "job", *arguments], {"env": {**env, **port}}) for env in ranks))


def test_srun_variables_and_a_rank_that_raises_with_no_launcher_to_end_the_others():
    first, second = srun("raise")
    assert first.returncode == second.returncode == 1
    assert "lost contact with another rank" in first.stderr and "planted" in second.stderr
    assert_two_ranks_gave_the_result_of_one(*srun())


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0}, (0, 1, 0, 1)),  # a batch script without srun
        (
            {
                "SLURM_STEP_NUM_TASKS": 11,
                "SLURM_PROCID": 9,
                "SLURM_LOCALID": 1,
                "SLURM_NODEID": 2,
                "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
            },
            (9, 11, 1, 3),
        ),
        (
            {
                "SLURM_STEP_NUM_TASKS": 2,
                "SLURM_PROCID": 1,
                "WORLD_SIZE": 8,
                "RANK": 5,
                "LOCAL_RANK": 1,
                "LOCAL_WORLD_SIZE": 4,
            },
            (5, 8, 1, 4),
        ),
    ],
)
def test_reading_the_launchers_variables(env, place, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, str(value))
    assert resources.find_rank_info() == resources.RankInfo(*place)


def test_a_world_size_with_nowhere_to_meet(monkeypatch):
    monkeypatch.setattr(process_group, "claim", lambda place: None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match=r"no MASTER_ADDR or MASTER_PORT.*torchrun"):
        learner(cbs=DDPCallback()).fit(1)


def in_own_group(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    torch.save((2, job.train("job")), f"job-{rank}.pt")


def test_a_process_group_that_the_user_has_made(tmp_path):
    torch.multiprocessing.start_processes(in_own_group, (tmp_path,), 2, start_method="fork")
    assert_two_ranks_gave_the_result_of_one()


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
