"""Reading each launcher's variables. tests/distributed and tests/cluster run the real launchers."""

import json
import os
import socket
from types import SimpleNamespace

import pytest
import torch
from fastai.data.block import DataBlock

from fastbatch import DDPCallback, dls_from_dblock, environment, launch, local_only, rebatch, resources
from fastbatch.distributed import process_group
from fastbatch.environment import Launcher, RankInfo
from tests.helpers.processes import TESTS
from tests.helpers.support import learner, point_dls, stock_dls

SRUN = {"SLURM_STEP_NUM_TASKS": 11, "SLURM_PROCID": 9, "SLURM_LOCALID": 1}
THIRD_NODE = {"SLURM_NODEID": 2, "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
TORCHRUN = {"WORLD_SIZE": 8, "RANK": 5, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}
OPEN_MPI = {f"OMPI_COMM_WORLD_{k}": v for k, v in {"RANK": 5, "SIZE": 8, "LOCAL_RANK": 1, "LOCAL_SIZE": 4}.items()}
MPICH = {"PMI_RANK": 5, "PMI_SIZE": 8, "MPI_LOCALRANKID": 1, "MPI_LOCALNRANKS": 4}
#: What ranks on the second node inherit from their MPI daemon, which srun has started.
DAEMON = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": 1, "SLURM_STEP_NODELIST": "b", "SLURM_JOB_ID": 7}
POD = {"KUBERNETES_SERVICE_HOST": "kubernetes", "WORLD_SIZE": 4, "RANK": 3, "MASTER_ADDR": "job-master-0"}
ALONE = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}


@pytest.fixture
def set_variables(monkeypatch):
    """Return a function that replaces the whole environment for this test."""
    return lambda env: monkeypatch.setattr(os, "environ", {name: str(value) for name, value in env.items()})


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"SLURM_NTASKS": 4, "SLURM_PROCID": 0}, RankInfo(0, 1, 0, 1)),  # a batch script without srun
        ({**SRUN, **THIRD_NODE}, RankInfo(9, 11, 1, 3)),
        ({**SRUN, **TORCHRUN}, RankInfo(5, 8, 1, 4)),
        ({**SRUN, **THIRD_NODE, "WORLD_SIZE": 11, "RANK": 9}, RankInfo(9, 11, 1, 3)),  # a script has set these two
        ({**SRUN, **THIRD_NODE, "WORLD_SIZE": 11}, RankInfo(9, 11, 1, 3)),
        ({**SRUN, **THIRD_NODE, "PMI_RANK": 9, "PMI_SIZE": 11, "PMIX_RANK": 9}, RankInfo(9, 11, 1, 3)),  # srun --mpi
        ({**SRUN, **TORCHRUN, "RANK": 0, "WORLD_SIZE": 11, "TORCHELASTIC_RUN_ID": "x"}, RankInfo(0, 11, 1, 4)),
        (OPEN_MPI, RankInfo(5, 8, 1, 4)),
        ({**OPEN_MPI, **DAEMON, "WORLD_SIZE": 8}, RankInfo(5, 8, 1, 4)),
        ({**MPICH, **DAEMON}, RankInfo(5, 8, 1, 4)),
        (POD, RankInfo(3, 4, 0, 1)),
        ({**POD, "PET_NNODES": 4}, RankInfo(3, 4, 0, 1)),
        ({**POD, **TORCHRUN, "PET_NNODES": 2}, RankInfo(5, 8, 1, 4)),
        ({**POD, "MASTER_ADDR": "localhost"}, RankInfo(3, 4, 3, 4)),  # started by hand, in one pod
        ({"WORLD_SIZE": 8, "RANK": 5, "LOCAL_WORLD_SIZE": 4}, RankInfo(5, 8, 1, 4)),
        ({"WORLD_SIZE": 0, "RANK": -1, "LOCAL_RANK": -1}, RankInfo()),
        ({"RANK": 0, "LOCAL_RANK": 0, "PMI_RANK": 0, "PMI_SIZE": 1, "PET_NNODES": "1:1"}, RankInfo()),
        ({"RANK": "captain", "WORLD_SIZE": ""}, RankInfo()),
        ({**SRUN, **ALONE}, RankInfo()),
        ({"PMIX_RANK": 3, **ALONE}, RankInfo()),
        ({"PMIX_RANK": 0, "PALS_RANKID": 0}, RankInfo()),  # mpiexec -n 1 on a Cray
        ({"WORLD_SIZE": 1, "LOCAL_RANK": 1}, RankInfo(0, 1, 1, 1)),
        ({**SRUN, **THIRD_NODE, "WORLD_SIZE": 22, "RANK": 20}, RankInfo(20, 22, 1, 3)),  # the second of two steps
        ({**POD, "MASTER_ADDR": socket.gethostname()}, RankInfo(3, 4, 3, 4)),
    ],
)
def test_reading_the_launchers_variables(env, expected, set_variables):
    set_variables(env)
    assert environment.require_rank_info() == expected
    environment.export_rank_info(expected)
    assert environment.require_rank_info() == expected


def test_kubeflows_master_may_call_itself_localhost(set_variables, monkeypatch):
    set_variables({**POD, "RANK": 0, "MASTER_ADDR": "localhost"})
    monkeypatch.setattr(socket, "gethostname", lambda: "job-master-0")
    assert environment.require_rank_info() == RankInfo(0, 4, 0, 1)


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"WORLD_SIZE": 2}, "a WORLD_SIZE and no RANK"),
        ({"WORLD_SIZE": 2, "RANK": 2}, "no rank 2 in a job of 2"),
        ({**SRUN, "WORLD_SIZE": 1}, "WORLD_SIZE is 1, and Slurm has started 11"),
        ({**OPEN_MPI, "WORLD_SIZE": 2, "RANK": 1}, "WORLD_SIZE is 2, and Open MPI has started 8"),
        ({**SRUN, "WORLD_SIZE": 11, "RANK": 0, "LOCAL_RANK": 0}, "RANK is 0 in Slurm's process 9"),
        ({**POD, "WORLD_SIZE": 32, "PET_NNODES": 4}, "Kubeflow expects torchrun"),
        ({"PET_NNODES": "1:4"}, "cannot read"),
        ({"RANK": 1}, "cannot read"),
        ({"LOCAL_RANK": 1}, "cannot read"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2}, "cannot read"),
        ({"PMIX_RANK": 1}, "cannot read"),
        ({"PMI_RANK": 0, "PMI_SIZE": 2, "WORLD_SIZE": 1}, "cannot read"),
        ({**SRUN, "WORLD_SIZE": 22, "RANK": 0}, "WORLD_SIZE is 22, and Slurm has started 11"),
        ({"PALS_RANKID": 1}, "cannot read"),
        ({"MV2_COMM_WORLD_RANK": 0, "MV2_COMM_WORLD_SIZE": 2}, "cannot read"),
        ({"SLURM_PROCID": 1}, "cannot read"),
        ({**SRUN, "PMIX_RANK": 40}, "cannot read"),  # srun has started another launcher's daemons
    ],
)
def test_a_job_that_cannot_be_understood_stops_with_its_variables(env, reason, set_variables):
    learn = learner()
    set_variables(env)
    with pytest.raises(ValueError, match=reason) as error:
        learn.fit(1, cbs=DDPCallback())
    shown = set(env) - {"SLURM_LOCALID", "KUBERNETES_SERVICE_HOST"}
    assert [name for name in shown if f"{name}={env[name]}" not in str(error.value)] == []


def test_an_unknown_launcher_does_not_stop_what_is_not_shared(monkeypatch):
    monkeypatch.setenv("PMIX_RANK", "1")
    plain, local = learner(), learner(cbs=DDPCallback())
    plain.fit(1)
    with local_only():
        local.fit(1)
    assert plain.train_iter == local.train_iter > 0


def test_a_torchrun_in_each_task_that_has_joined_no_other_warns(set_variables, recwarn):
    env = {**SRUN, **TORCHRUN, "RANK": 0, "TORCHELASTIC_RUN_ID": "x"}
    set_variables({**env, "GROUP_WORLD_SIZE": 11})
    environment.require_rank_info()
    assert not recwarn
    set_variables({**env, "GROUP_WORLD_SIZE": 1})
    with pytest.warns(UserWarning, match="Slurm has started 11 processes.*--nnodes"):
        environment.require_rank_info()


def test_launch_in_one_of_several_processes(set_variables, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # gloo does not see the replaced environment
    set_variables({"PET_NNODES": 2})
    with pytest.warns(UserWarning, match="PET_NNODES=2.*model of their own"):
        assert launch(torch.distributed.get_world_size, nprocs=2) == 2
    set_variables(OPEN_MPI)
    with pytest.raises(RuntimeError, match="RANK=0 LOCAL_RANK=0 WORLD_SIZE=1"):
        launch(print, nprocs=2)
    set_variables({**OPEN_MPI, **ALONE})
    assert launch(process_group.checked_rank_info, nprocs=2) == RankInfo(0, 2, 0, 2)


def test_ranks_that_a_batch_script_starts_get_a_port_from_the_job(set_variables):
    set_variables({**TORCHRUN, "SLURM_JOB_ID": 7})
    environment.export_rendezvous()
    assert os.environ["MASTER_PORT"] == "15112"


def test_a_variable_that_is_no_number(set_variables):
    set_variables({"WORLD_SIZE": "$SLURM_NTASKS"})
    with pytest.raises(ValueError, match=r"WORLD_SIZE must be a whole number, not '\$SLURM_NTASKS'"):
        environment.find_rank_info()


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[03-05,09],cpu1", "gpu03"), ("a,b", "a"), ("n[7-8].lan", "n7.lan"), ("r[1-2]n[3,5]", "r1n3")],
)
def test_slurm_gives_the_master_address_also_after_the_rank_is_exported(nodes, first, set_variables):
    set_variables({**SRUN, "SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 2})
    environment.export_rank_info(environment.find_rank_info())
    environment.export_rendezvous()
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == (first, "15114")


def test_a_master_address_that_is_set_is_kept(set_variables):
    set_variables({**SRUN, "SLURM_STEP_NODELIST": "a,b", "MASTER_ADDR": "b"})
    environment.export_rendezvous()
    assert os.environ["MASTER_ADDR"] == "b" and "MASTER_PORT" not in os.environ


def test_the_step_of_an_mpi_daemon_gives_no_master_address(set_variables):
    set_variables({**OPEN_MPI, **DAEMON})
    environment.export_rendezvous()
    assert "MASTER_ADDR" not in os.environ and "MASTER_PORT" not in os.environ


def test_a_new_launcher_is_one_entry(set_variables, monkeypatch):
    new = Launcher("new", ("NEW_RANK",), lambda: RankInfo(int(os.environ["NEW_RANK"]), 4))
    monkeypatch.setattr(environment, "LAUNCHERS", (*environment.LAUNCHERS, new))
    set_variables({"NEW_RANK": 3})
    assert environment.find_launcher() is new and environment.find_rank_info() == RankInfo(3, 4)


# A rank's share of its node

EIGHT_TASKS = {"SLURM_STEP_NUM_TASKS": 8, "SLURM_PROCID": 1, "SLURM_LOCALID": 1, "SLURM_STEP_TASKS_PER_NODE": 8}


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """The folder of a cgroup v1 with no limits yet."""
    (tmp_path / "membership").write_text("4:memory:/\n1:cpu:/")
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    for controller in ("cpu", "memory"):
        (tmp_path / controller).mkdir()
    return tmp_path


@pytest.mark.parametrize(
    ("env", "own", "mpirun", "expected"),
    [
        ({**EIGHT_TASKS, "SLURM_CPUS_PER_TASK": 12}, 12, 0, 12),
        ({**EIGHT_TASKS, "SLURM_CPUS_ON_NODE": 96}, 12, 0, 12),
        ({**EIGHT_TASKS, "SLURM_CPUS_ON_NODE": 96}, 48, 0, 12),  # bound to a socket
        ({**EIGHT_TASKS, "SLURM_CPUS_ON_NODE": 96}, 96, 0, 12),  # not bound
        ({**EIGHT_TASKS, "SLURM_CPUS_ON_NODE": 8, "SLURM_CPUS_PER_TASK": 12}, 8, 0, 1),  # sbatch's -c, unknown to srun
        ({**EIGHT_TASKS, "SLURM_CPUS_ON_NODE": 96, **TORCHRUN, "TORCHELASTIC_RUN_ID": "x"}, 12, 0, 3),
        (OPEN_MPI, 12, 48, 12),
        (OPEN_MPI, 24, 48, 12),
        (MPICH, 48, 48, 12),
    ],
)
def test_cores_that_a_launcher_has_bound(env, own, mpirun, expected, cgroup, set_variables, monkeypatch):
    set_variables(env)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(own), raising=False)
    starter = SimpleNamespace(cpu_affinity=lambda: range(mpirun)) if mpirun else None
    monkeypatch.setattr(environment, "starting_process", lambda launcher: starter)
    assert resources.cores_per_rank() == expected
    environment.export_rank_info(environment.find_rank_info())
    assert resources.cores_per_rank() == expected
    (cgroup / "cpu/cpu.cfs_quota_us").write_text("400000")
    (cgroup / "cpu/cpu.cfs_period_us").write_text("100000")
    assert resources.cores_per_rank() == 1  # the ranks share a quota


def test_free_memory_counts_the_cache_of_the_cgroups_below(cgroup):
    (cgroup / "memory/memory.limit_in_bytes").write_text("1000")
    (cgroup / "memory/memory.usage_in_bytes").write_text("900")
    (cgroup / "memory/memory.stat").write_text("inactive_file 5\ntotal_inactive_file 600\n")
    assert resources.available_memory() == 700


@pytest.mark.parametrize(
    ("env", "gpus", "expected"),
    [
        (TORCHRUN, 4, 1),
        ({**TORCHRUN, "LOCAL_RANK": 0}, 1, 0),  # torchrun --virtual-local-rank
        (EIGHT_TASKS, 1, 0),  # srun --gpus-per-task=1
        (OPEN_MPI, 8, 1),
        (POD, 2, 0),
        ({"WORLD_SIZE": 16, "RANK": 11, "LOCAL_RANK": 3}, 8, 3),
    ],
)
def test_the_gpu_of_a_rank(env, gpus, expected, set_variables, monkeypatch):
    set_variables(env)
    chosen = [0]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    resources.select_gpu()
    assert process_group.gpu_of(environment.require_rank_info()).index == chosen[-1] == expected


@pytest.mark.parametrize(
    "make",
    [point_dls, lambda: rebatch(stock_dls()), lambda: dls_from_dblock(DataBlock(), list(range(20)), bs=4)],
    ids=["dls_from_dsets", "rebatch", "dls_from_dblock"],
)
def test_a_factory_selects_the_ranks_gpu(make, set_variables, monkeypatch):
    set_variables(TORCHRUN)
    chosen = set()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.add)
    make()
    assert chosen == {1}


def test_a_gpu_that_is_in_use_stays_selected(set_variables, monkeypatch):
    set_variables(TORCHRUN)
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    resources.select_gpu()
    assert chosen == []


def test_the_manual_shows_the_sbatch_file_that_is_tested():
    cells = json.loads((TESTS.parent / "nbs" / "clusters.ipynb").read_text("utf-8"))["cells"]
    assert any((TESTS.parent / "examples" / "requeue.sbatch").read_text() in "".join(c["source"]) for c in cells)
