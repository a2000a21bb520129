"""Reading each launcher's variables. tests/distributed runs the real launchers."""

import os

import pytest

from fastbatch import environment
from fastbatch.environment import Launcher, RankInfo

SRUN = {"SLURM_STEP_NUM_TASKS": 11, "SLURM_PROCID": 9, "SLURM_LOCALID": 1}
THIRD_NODE = {"SLURM_NODEID": 2, "SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}
TORCHRUN = {"WORLD_SIZE": 8, "RANK": 5, "LOCAL_RANK": 1, "LOCAL_WORLD_SIZE": 4}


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
    ],
)
def test_reading_the_launchers_variables(env, expected, set_variables):
    set_variables(env)
    assert environment.find_rank_info() == expected


@pytest.mark.parametrize(("nodes", "first"), [("gpu[03-05,09],cpu1", "gpu03"), ("a,b", "a"), ("n[7-8].lan", "n7.lan")])
def test_slurm_gives_the_master_address_also_after_the_rank_is_exported(nodes, first, set_variables):
    set_variables({**SRUN, "SLURM_STEP_NODELIST": nodes, "SLURM_JOB_ID": 7, "SLURM_STEP_ID": 2})
    environment.export_rank_info(environment.find_rank_info())
    environment.export_rendezvous()
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == (first, "15114")


def test_a_master_address_that_is_set_is_kept(set_variables):
    set_variables({**SRUN, "SLURM_STEP_NODELIST": "a,b", "MASTER_ADDR": "b"})
    environment.export_rendezvous()
    assert os.environ["MASTER_ADDR"] == "b" and "MASTER_PORT" not in os.environ


def test_a_new_launcher_is_one_entry(set_variables, monkeypatch):
    new = Launcher("new", ("NEW_RANK",), lambda: RankInfo(int(os.environ["NEW_RANK"]), 4))
    monkeypatch.setattr(environment, "LAUNCHERS", (*environment.LAUNCHERS, new))
    set_variables({"NEW_RANK": 3})
    assert environment.find_launcher() is new and environment.find_rank_info() == RankInfo(3, 4)
