"""Joining the process group under each usual launcher, with the results compared to those of one process."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from fastbatch import DDPCallback
from fastbatch.distributed import process_group
from tests.helpers import job
from tests.helpers.job import assert_two_ranks_gave_the_result_of_one
from tests.helpers.processes import TESTS, TORCHRUN, free_port, run_command, together, with_variables
from tests.helpers.support import learner

JOB = TESTS / "helpers" / "job.py"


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
    options = ["--multi_gpu", "--num_processes", 2]
    options += ["--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    assert_two_ranks_gave_the_result_of_one(
        run_command(sys.executable, "-m", "accelerate.commands.launch", *options, JOB, "job")
    )


def test_srun_variables_and_a_rank_that_raises_with_no_launcher_to_end_the_others():
    def tasks():
        step = {"STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": 2, "STEP_NODELIST": "127.0.0.[1-2]", "JOB_ID": 7}
        port = {"MASTER_PORT": str(free_port())}
        numbers = ({**step, "NODEID": 0, "PROCID": r, "LOCALID": r} for r in range(2))
        return [{**port, **{f"SLURM_{name}": str(value) for name, value in each.items()}} for each in numbers]

    first, second = together(*(([sys.executable, JOB, "job", "raise"], {"env": env}) for env in tasks()))
    assert first.returncode == second.returncode == 1
    assert "lost contact with another rank" in first.stderr and "planted" in second.stderr
    assert with_variables(lambda: job.main("job"), *tasks()) == [None, None]
    assert_two_ranks_gave_the_result_of_one()


def test_a_world_size_without_a_master_address(monkeypatch):
    monkeypatch.setattr(process_group, "init_rank", lambda info: None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(ValueError, match=r"no MASTER_ADDR or MASTER_PORT.*torchrun"):
        learner(cbs=DDPCallback()).fit(1)


def in_own_group(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    job.main("job")


def test_a_process_group_that_the_user_has_made(tmp_path):
    torch.multiprocessing.start_processes(in_own_group, (tmp_path,), 2, start_method="fork")
    assert_two_ranks_gave_the_result_of_one()


STUCK_AT_EXIT = """
import atexit, gc, os, sys, time, torch, torch.distributed as dist
from fastai.callback.core import Callback
from fastbatch import DDPCallback
from fastbatch.distributed import process_group
from tests.helpers.support import learner

def fail(cb):
    if dist.get_rank() == 0:  # busy, so that it does not notice
        while not os.path.exists("ended"):
            time.sleep(0.1)
        os._exit(0)
    dist.all_reduce(torch.ones(1), group=cb.ddp.hooks.comm.data_group, async_op=True)  # as a bucket of gradients is
    raise ZeroDivisionError("a fault on one rank")  # fastai makes an IndexError of an error without a message

atexit.register(gc.collect)  # Freeing the group is what waits, and Python does not always free it at exit.
process_group.EXIT_SECONDS = 2
try:
    learner(cbs=[DDPCallback(), Callback(after_batch=fail)]).fit(1)
except ZeroDivisionError:
    sys.exit(1)
"""


def test_a_rank_that_fails_with_a_collective_queued_still_ends():
    Path("stuck.py").write_text(STUCK_AT_EXIT)
    env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(run_command, sys.executable, "stuck.py", env={**env, "RANK": "0"})
        try:
            failed = run_command(sys.executable, "stuck.py", env={**env, "RANK": "1"}, timeout=200)
        finally:
            Path("ended").touch()
    assert (busy.result().returncode, failed.returncode) == (0, 1) and "Timeout (0:00:02)" in failed.stderr
