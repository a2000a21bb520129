"""Ranks finding each other, their devices and rank 0's files. The processes are forked, with a launcher's variables."""

import os
import socket
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from fastai.learner import load_learner

from fastbatch import DDPCallback, local_only
from fastbatch.errors import RankError
from fastbatch.utils import pickling
from tests.helpers import applications
from tests.helpers.processes import free_port, on_ranks, rank, with_variables, world
from tests.helpers.support import assert_close, learner, weights


def meeting_point():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def open_mpi(rank, on_node=2):
    numbers = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": rank % on_node, "LOCAL_SIZE": on_node}
    return {f"OMPI_COMM_WORLD_{name}": value for name, value in numbers.items()}


def fit(timeout=60):
    learn = learner(cbs=DDPCallback(split_batches=True, timeout=timeout))
    learn.fit(1)
    return world(), weights(learn)


STARTS = {
    "srun with WORLD_SIZE": lambda rank: {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": rank, "WORLD_SIZE": 2},
    "Open MPI on two nodes": lambda rank: open_mpi(rank, on_node=1),
    "MPICH": lambda rank: {"PMI_RANK": rank, "PMI_SIZE": 2, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": 2},
    "Kubeflow": lambda rank: {"KUBERNETES_SERVICE_HOST": "kubernetes", "WORLD_SIZE": 2, "RANK": rank, "PET_NNODES": 2},
}


@pytest.mark.parametrize("start", STARTS)
def test_ranks_share_the_fit(start):
    shared = meeting_point()
    results = with_variables(fit, *({**STARTS[start](rank), **shared} for rank in range(2)))
    assert_close(results, [(2, fit()[1])] * 2)


def test_mpi_on_two_nodes_says_how_to_pass_the_address():
    for error in with_variables(fit, open_mpi(0, on_node=1), open_mpi(1, on_node=1)):
        assert isinstance(error, ValueError) and "mpirun -x MASTER_ADDR" in str(error) and "WORLD_SIZE=2" in str(error)


def test_ranks_meet_again_in_a_store_that_outlives_them_whatever_their_restart_counts():
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)  # as torchrun's agent has one
    agent = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
    for counts in [(0, 0, 0), (0, 1, 0), (0, 0, 0)]:
        envs = [{**agent, "WORLD_SIZE": 3, "RANK": r, "TORCHELASTIC_RESTART_COUNT": n} for r, n in enumerate(counts)]
        assert_close(with_variables(fit, *envs), [(3, fit()[1])] * 3, 1e-6)
    (error,) = with_variables(lambda: fit(timeout=1), envs[0])  # the others' keys are there, but they are not
    assert isinstance(error, RankError) and "never came: [1, 2]" in str(error)


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_meets_nobody_names_the_address(rank):
    shared = meeting_point()
    (error,) = with_variables(lambda: fit(timeout=1), {"WORLD_SIZE": 2, "RANK": rank, **shared})
    assert isinstance(error, RankError) and f"meet the other ranks at 127.0.0.1:{shared['MASTER_PORT']}" in str(error)


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {"WORLD_SIZE": 2, "RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": taken.getsockname()[1]}
        (error,) = with_variables(fit, env)
    assert isinstance(error, RankError) and "in use" in str(error) and "MASTER_PORT" in str(error)


def test_a_wrong_interface_is_named():
    shared = {"WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": "absent0", **meeting_point()}
    for error in with_variables(fit, {**shared, "RANK": 0}, {**shared, "RANK": 1}):
        assert isinstance(error, RankError) and "GLOO_SOCKET_IFNAME is absent0" in str(error)


# Devices


def test_ranks_that_have_the_same_gpu_and_a_failure_of_nccl():
    def run():
        comm = learner(cbs=DDPCallback()).ddp.join("the test")
        torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=f"GPU-{rank() % 2}")
        with pytest.raises(ValueError, match=r"Ranks \[0, 2\] need one GPU each"):
            comm.connect_gpus()
        torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid=f"GPU-{rank()}")
        comm.connect_gpus()

        def refuse(*args, **kwargs):
            raise dist.DistBackendError("NCCL error: system error\nLast error:\nConnect to node2<4711> failed")

        dist.all_reduce = refuse
        with pytest.raises(RankError, match=r"(?s)node2<4711>.*NCCL_SOCKET_IFNAME is lo"):
            comm.connect_gpus()

    on_ranks(run, 3)


def test_several_ranks_leave_an_apple_gpu_for_the_cpu_and_say_so():
    def run():
        learn = learner(cbs=DDPCallback(split_batches=True))
        learn.dls.to(torch.device("mps", 0))  # fastai's default on a Mac
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            learn.fit(1)
            learn.validate()
        return sum("use the CPU" in str(warning.message) for warning in caught), weights(learn)

    assert_close(on_ranks(run, 2), [(1, fit()[1]), (0, fit()[1])])


# Files


def on_a_node_of_its_own():
    Path(f"node-{rank()}").mkdir()
    os.chdir(f"node-{rank()}")


def test_load_learner_without_a_shared_folder():
    def run():
        on_a_node_of_its_own()
        learn = learner(cbs=DDPCallback())
        untrained = weights(learn)
        with local_only():
            learn.export("stale.pkl"), learn.export(f"own-{rank()}.pkl")
        learn.fit(1)
        learn.export("new.pkl"), learn.export("stale.pkl")
        assert_close(weights(load_learner("new.pkl")), weights(learn), 0)
        assert_close(weights(load_learner(fname=Path("stale.pkl"), cpu=True)), weights(learn), 0)
        assert_close(weights(load_learner(f"own-{rank()}.pkl")), untrained, 0)
        with local_only():
            assert_close(weights(load_learner("stale.pkl")), untrained if rank() else weights(learn), 0)
        with pytest.raises(FileNotFoundError):
            load_learner("absent.pkl")
        os.chdir("..")

    on_ranks(run, 2)


def test_load_encoder_without_a_shared_folder():
    def run():
        on_a_node_of_its_own()
        first, second = (applications.language_model(None, lambda dls: dls, path="run")[0] for _ in range(2))
        first.fit(1, cbs=DDPCallback())
        first.save_encoder("encoder")
        assert Path("run/models/encoder.pth").exists() == (rank() == 0)
        assert second.load_encoder("encoder") is second
        assert_close(second.model[0].state_dict(), first.model[0].state_dict(), 0)
        if rank() == 0:
            with local_only():
                second.load_encoder("encoder")
        os.chdir("..")

    on_ranks(run, 2)


def test_a_file_is_sent_at_its_own_size():
    data = bytes(range(256)) * 4096
    assert pickling.unpack(pickling.pack(data)) == data and len(pickling.pack(data)) < 1.01 * len(data)
