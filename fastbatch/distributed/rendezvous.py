"""How ranks find each other: the store through which they exchange addresses, and the error when they cannot."""

import atexit
import os
import shutil
import socket
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import psutil
import torch.distributed as dist

from fastbatch import environment
from fastbatch.environment import RankInfo
from fastbatch.errors import RankError
from fastbatch.utils.log import logger

_POLL_SECONDS = 0.02


def open_store(where: str, info: RankInfo, timeout: timedelta, backend: str) -> dist.Store:
    """Wait for all ranks, and return a store that holds nothing from an earlier attempt of the job."""
    environment.export_rendezvous()
    missing = [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]
    file = _file_on_this_node(info, missing) if missing else None
    place = file or f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    logger.debug("Rank %d joins the process group at %s, with backend %s", info.rank, place, backend)
    try:
        if file is None:
            store, _, _ = next(dist.rendezvous("env://", info.rank, info.world, timeout=timeout))
        else:
            _prefer_loopback()
            store = dist.FileStore(str(file), info.world)
        store.set_timeout(timeout)
        store = dist.PrefixStore("fastbatch", store)
        if info.rank:
            attempt = _ask_for_attempt(store, info.rank)
        else:
            attempt = uuid.uuid4().hex if file is None else _folder_until_exit()
            _announce_attempt(store, attempt, info.world, timeout)
    except (RuntimeError, TimeoutError) as error:
        network = (
            "MASTER_ADDR must be the host of rank 0, under a name that all nodes can reach, and MASTER_PORT a port "
            "that is free there and open in its firewall. Once ranks have met, GLOO_SOCKET_IFNAME and "
            "NCCL_SOCKET_IFNAME choose the network interface for the rest. "
        )
        raise RankError(
            f"Rank {info.rank} of {info.world} could not meet the other ranks at {place}, for {where}: "
            f"{_summary(error)}\n{'' if file else network}Every rank must start and make this call within "
            f"{timeout.total_seconds():g} s; put a call that one makes alone inside local_only()."
        ) from error
    if file is None:
        return dist.PrefixStore(attempt, store)
    # The first file has a name that the launcher's next script would use too, so it serves only to pass on this one.
    store = dist.FileStore(os.path.join(attempt, "store"), info.world)
    store.set_timeout(timeout)
    return store


def _folder_until_exit() -> str:
    folder, owner = tempfile.mkdtemp(prefix="fastbatch-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # forked children inherit exit handlers
            shutil.rmtree(folder, ignore_errors=True)

    return folder


def _prefer_loopback() -> None:
    """Make gloo and NCCL listen on loopback only, unless the user has chosen an interface."""
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)


def _file_on_this_node(info: RankInfo, missing: list[str]) -> Path:
    """Return a private file for ranks that one process has started. Refuse other jobs: they need the variables."""
    launcher = environment.launcher_of(info)
    starter = environment.starting_process(launcher) if launcher and info.local_world == info.world else None
    if starter is None:
        raise ValueError(
            f"This process is rank {info.rank} of {info.world}, but has no {' or '.join(missing)} to find the others "
            f"by. It has {environment.describe_variables()}. {(launcher or environment.TORCHRUN).advice}, or start the "
            "job with torchrun."
        )
    # All ranks derive this name, and no other job does. The store deletes the file when they have all let go of it.
    started = starter.create_time() - psutil.boot_time()  # which setting the clock does not change
    file = Path(tempfile.gettempdir(), f"fastbatch-{socket.gethostname()}-{starter.pid}-{started:.2f}")
    with open(os.open(file, os.O_CREAT | os.O_NOFOLLOW, 0o600)) as opened:
        if os.fstat(opened.fileno()).st_uid != os.getuid():  # ranks unpickle what they send each other
            raise PermissionError(f"The ranks would meet through {file}, which another user owns. Set TMPDIR.")
    return file


# torchrun's store outlives a restart, with the addresses of the dead ranks still in it. So each attempt needs a name,
# and TORCHELASTIC_RESTART_COUNT is none: a node counts only the restarts that its own ranks have caused. Rank 0 draws
# one, and answers each rank under a key which that rank has drawn, so that no old answer can be taken for a new one.


def _announce_attempt(store: dist.Store, attempt: str, world: int, timeout: timedelta) -> None:
    absent, deadline = list(range(1, world)), time.monotonic() + timeout.total_seconds()
    while absent := [rank for rank in absent if not store.check([f"{attempt}/arrived/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"these ranks never came: {absent}")
        for key in (f"question/{rank}" for rank in absent):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", attempt)
        time.sleep(_POLL_SECONDS)


def _ask_for_attempt(store: dist.Store, rank: int) -> str:
    question = uuid.uuid4().hex
    store.set(f"question/{rank}", question)
    attempt = store.get(f"answer/{question}").decode()
    store.set(f"{attempt}/arrived/{rank}", "")
    return attempt


@contextmanager
def connecting(rank: int, backend: str) -> Iterator[None]:
    """Explain the error of a backend, "gloo" or "nccl", that is opening its connections to the other ranks."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistStoreError) or "wait timeout" in str(error).lower():
            raise  # from the store: a rank has not given its address, so no connection was tried
        variable = f"{backend.upper()}_SOCKET_IFNAME"
        interfaces = ", ".join(name for _, name in socket.if_nameindex())
        raise RankError(
            f"Rank {rank} could not connect to the other ranks with {backend}: {_summary(error)}\nThis host is "
            f"{_own_address()}, and {variable} is {os.environ.get(variable) or 'not set'}. On every node, set it to "
            f"the network interface that reaches the other nodes; this one has {interfaces}. If another rank has "
            "failed, its own output has the cause."
        ) from error


def _own_address() -> str:
    """Describe the address on which gloo listens by default. Debian and Ubuntu often give a host's name 127.0.1.1."""
    host = socket.gethostname()
    try:
        return f"{host} ({socket.gethostbyname(host)})"
    except OSError:
        return f"{host} (a name without an address)"


def _summary(error: BaseException) -> str:
    """Return torch's message, which has the address that failed, on one line and without its C++ stack."""
    return " ".join(str(error).partition("Exception raised from")[0].split())
