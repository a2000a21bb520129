"""Running a function on real ranks, and a command under a deadline."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cloudpickle
import psutil
import pytest
import torch.distributed as dist

from fastbatch import launch
from fastbatch.utils import forking
from tests.helpers.support import assert_close

TESTS = Path(__file__).parents[1]


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def on_ranks(fn, nprocs):
    """Return the result of `fn()` on each of `nprocs` real ranks."""

    def run():
        return Path(f"result-{rank()}").write_bytes(cloudpickle.dumps(fn()))  # or `launch` remarks on a lost model

    launch(run, nprocs=nprocs)
    return [cloudpickle.loads(Path(f"result-{r}").read_bytes()) for r in range(nprocs)]


def with_variables(fn, *envs, timeout=200):
    """Return what `fn()` gives or raises in one forked process for each set of variables. They have no group yet."""

    def run(number, env):
        forking.collect_only_new_objects()
        os.environ.update({"GLOO_SOCKET_IFNAME": "lo", **{name: str(value) for name, value in env.items()}})
        try:
            outcome = fn()
        except Exception as error:
            traceback.print_exc()
            outcome = error
        (folder / f"outcome-{number}").write_bytes(cloudpickle.dumps(outcome))

    folder, deadline = Path.cwd(), time.monotonic() + timeout
    processes = [multiprocessing.get_context("fork").Process(target=run, args=pair) for pair in enumerate(envs)]
    try:
        with forking.gc_disabled():
            for process in processes:
                process.start()
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
        assert [process.exitcode for process in processes] == [0] * len(envs)
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()
    return [cloudpickle.loads((folder / f"outcome-{number}").read_bytes()) for number in range(len(envs))]


def in_another_process(fn):
    """Return what `fn()` gives in a forked process, or raise its error."""
    (outcome,) = with_variables(fn, {}, timeout=400)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def wait_until(condition, explain=str, seconds=200):
    """Fail with `explain()` unless `condition()` comes true in time."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.1)


def has_ended(process):
    """Whether a `psutil.Process` has ended, even if nobody has collected its exit code."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def same_as_one_process(fn, nprocs, tolerance=1e-6):
    """Check that `fn()` gives on every rank what it gives in this process, and return that."""
    results = on_ranks(fn, nprocs)
    expected = fn()
    for result in results:
        assert_close(result, expected, tolerance)
    return expected


def run_command(*command, timeout=300, **kwargs):
    """Run a command in a process group of its own, and end what is left of it."""
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]),
        "GLOO_SOCKET_IFNAME": "lo",
        **kwargs.pop("env", {}),
    }
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), env=env, start_new_session=True, **pipes, **kwargs) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        finally:
            with suppress(psutil.Error):  # torchrun gives each rank a process group of its own
                for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
                    child.kill()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def run_python(*args, **kwargs):
    result = run_command(sys.executable, *args, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def together(*commands):
    """Run commands at the same time. Each is a list of arguments and a dict of options for `run_command`."""
    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(lambda entry: run_command(*entry[0], **entry[1]), commands))


ranks = pytest.mark.parametrize("nprocs", [2, 3])
