"""Sending values between the ranks of a job.

Every exchange opens with the same small message, `Communicator.sync`. So a rank that has been cancelled can tell the
others wherever they are waiting, and ranks that have reached different calls get an error and not each other's bytes.
"""

import io
import os
import pickle
import socket
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from fastai.callback import core as events
from torch import Tensor

from fastbatch import compat, fastai_patches
from fastbatch.distributed import process_group, quiet, rendezvous, tensor_copy
from fastbatch.environment import RankInfo
from fastbatch.errors import RankError
from fastbatch.utils import pickling

T = TypeVar("T")
#: fastai's cancellations, from the narrowest to the widest. When ranks cancel different things, the widest wins.
CANCELS: tuple[type[Exception], ...] = (
    events.CancelBackwardException,
    events.CancelStepException,
    events.CancelBatchException,
    events.CancelValidException,
    events.CancelTrainException,
    events.CancelEpochException,
    events.CancelFitException,
)
_MOST_VALUES = 7  # in a sync. Every sync is padded to this size, so that any two of them match
_BUCKET_BYTES = 2**24


def cancel_code(cancel: BaseException | None) -> int:
    """Return the number by which a cancellation is sent, or 0 for anything else."""
    return next((code for code, kind in enumerate(CANCELS, 1) if isinstance(cancel, kind)), 0)


def agreed_cancel(code: int) -> Exception:
    """Return the cancellation for a code, marked as one that all ranks know of."""
    cancel = CANCELS[code - 1]()
    vars(cancel)["agreed"] = True
    return cancel


class _Header(NamedTuple):
    """What a rank sends in every sync, ahead of the caller's values."""

    where: float  # a checksum of the name of the call
    cancel: float  # the code of this rank's cancellation, or 0
    wants_to_stop: float


@dataclass(frozen=True)
class SyncResult:
    """What the ranks told each other in a sync."""

    values: list[list[float]]  # a row for each rank, as long as this rank's own
    cancel: int  # the widest cancellation of any rank, or 0

    def follow(self) -> "SyncResult":
        """Raise the cancellation if any rank had one, and otherwise return this result."""
        if self.cancel:
            raise agreed_cancel(self.cancel)
        return self


class Communicator:
    """Collectives among the ranks of a job. All ranks make each call, and its `where` names the call in errors."""

    #: Entered around each sync. `diagnose` sets it on an instance, to time the wait.
    around_sync: Callable[[], AbstractContextManager[Any]] = nullcontext
    #: Entered around the gathering of a batch or of its outputs. `diagnose` sets it likewise.
    around_gather: Callable[[], AbstractContextManager[Any]] = nullcontext
    wants_to_stop = False  # set on this rank by a signal, and sent in each sync
    stopping = False  # some rank wanted to stop, as of the last sync

    def __init__(self, rank_info: RankInfo, timeout: timedelta, device: torch.device) -> None:
        self.rank, self.world, self.timeout, self.device = rank_info.rank, rank_info.world, timeout, device
        nccl = device.type == "cuda" and dist.get_backend() != "gloo"
        with rendezvous.connecting(self.rank, "gloo"):
            # Small messages go through gloo, so that they never queue behind a GPU.
            self._control_group: Any = dist.new_group(backend="gloo", timeout=timeout)
            self.data_group: Any = dist.new_group(backend="nccl" if nccl else "gloo", timeout=timeout)
            # A group of this rank alone. torch makes every rank take part in the creation of every group.
            self.own_group: Any = [dist.new_group([rank], timeout=timeout) for rank in range(self.world)][self.rank]
        self.groups = self._control_group, self.data_group
        if nccl:
            self.connect_gpus()

    def connect_gpus(self) -> None:
        """Refuse ranks that share a GPU, and make NCCL connect now, while a failure can only be one to connect."""
        host = os.environ.get("NCCL_HOSTID") or socket.gethostname()  # as NCCL tells hosts apart
        mine = host, str(torch.cuda.get_device_properties(self.device).uuid)
        gpus = self.all_gather_object("the choice of GPUs", mine)
        busiest = max(gpus, key=gpus.count)
        if len(sharing := [rank for rank, gpu in enumerate(gpus) if gpu == busiest]) > 1:
            raise ValueError(
                f"Ranks {sharing} need one GPU each, but have the same one on {busiest[0]}. Start one process "
                'for each GPU, or set CUDA_VISIBLE_DEVICES="" to train on the CPU.'
            )
        with rendezvous.connecting(self.rank, "nccl"):
            dist.all_reduce(torch.zeros(1, device=self.device), group=self.data_group)

    def sync(self, where: str, values: Sequence[float] = (), cancel: int = 0) -> SyncResult:
        """Wait for all ranks, and exchange a few numbers and any cancellation with them."""
        header = _Header(zlib.crc32(where.encode()), cancel, self.wants_to_stop)
        padding = [0] * (_MOST_VALUES - len(values))
        with self.around_sync():
            message = torch.tensor([*header, *values, *padding], dtype=torch.float64, device="cpu")
            rows = [row.tolist() for row in self._all_gather(where, message)]
        headers = [_Header(*row[: len(header)]) for row in rows]
        self.stopping = any(each.wants_to_stop for each in headers)
        widest = int(max(each.cancel for each in headers))
        if not widest and any(each.where != header.where for each in headers):
            names: list[Any] = [None] * self.world
            dist.all_gather_object(names, where, group=self._control_group)
            calls = "; ".join(f"rank {rank} is at {name}" for rank, name in enumerate(names))
            raise RankError(
                f"The ranks are out of step: {calls}. Every rank must make the same calls in the same order; put what "
                "one does alone in local_only()."
            )
        return SyncResult([row[len(header) : len(header) + len(values)] for row in rows], widest)

    def _all_gather(self, where: str, mine: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(mine) for _ in range(self.world)]
        with waiting(where, self.rank, self.timeout):
            dist.all_gather(parts, mine, group=self._control_group)
        return parts

    def all_gather_tensor(self, where: str, mine: Tensor) -> list[Tensor]:
        """Return each rank's tensor of one size on the ranks' devices, right after a sync."""
        parts = [torch.empty_like(mine) for _ in range(self.world)]
        with waiting(where, self.rank, self.timeout):
            dist.all_gather(parts, mine, group=self.data_group)
        return parts

    def start_sum(self, where: str, mine: Tensor) -> Callable[[], Tensor]:
        """Start to add up a tensor on the ranks' devices, right after a sync, and return a function that gives the sum.

        With NCCL, that function only makes later work on the GPU wait for the sum, and not the host.
        """
        with waiting(where, self.rank, self.timeout):
            work = dist.all_reduce(mine, group=self.data_group, async_op=True)

        def result() -> Tensor:
            with waiting(where, self.rank, self.timeout):
                work.wait()
            return mine

        return result

    def all_gather_object(self, where: str, mine: T) -> list[T]:
        """Return one object from each rank, in the order of the ranks."""
        data = bytearray(pickling.dumps(mine))
        sizes = [int(row[0]) for row in self.sync(where, [len(data)]).follow().values]
        parts = self._all_gather(where, torch.frombuffer(data.ljust(max(sizes), b"\0"), dtype=torch.uint8))
        return [pickle.loads(part.numpy().data[:size]) for part, size in zip(parts, sizes, strict=True)]

    def all_gather_result(self, where: str, produce: Callable[[], T]) -> list[T]:
        """Return what `produce()` gives on each rank. If it raises on one rank, it raises on all."""
        outcome: tuple[Any, BaseException | None]
        try:
            outcome = produce(), None
        except Exception as error:
            self.all_gather_object(where, (None, pickling.picklable_error(error)))
            raise
        outcomes = self.all_gather_object(where, outcome)
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise failure from RuntimeError(f"on rank {rank}, during {where}")
        return [value for value, _ in outcomes]

    def broadcast_object(self, where: str, produce: Callable[[], Any]) -> Any:
        """Return on all ranks what `produce()` gives on rank 0. If it raises there, it raises on all."""
        value, failure, data = None, None, bytearray()
        if self.rank == 0:
            try:
                value = produce()
            except Exception as error:  # raised below, once the others have it
                failure = error
            data = bytearray(pickling.pack((value, failure and pickling.picklable_error(failure))))
        size = int(self.sync(where, [len(data)]).follow().values[0][0])
        data = data or bytearray(size)
        with waiting(where, self.rank, self.timeout):
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, group=self._control_group)
        if self.rank:
            value, failure = pickling.unpack(memoryview(data))
        if failure is not None:
            raise failure
        return value

    def broadcast_tensors(self, where: str, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's. One whose shape differs between ranks, such as a hidden state, is left."""
        tensors = list(tensors)
        forms = self.all_gather_object(where, list(map(_form, tensors)))
        if len(set(map(len, forms))) > 1:
            raise RankError(
                f"The ranks' models have different numbers of parameters or buffers at {where}: "
                f"{list(map(len, forms))}. Build, change and swap the model in the same way on every rank."
            )
        alike = [t for t, *form in zip(tensors, *forms, strict=True) if t.numel() and len(set(form)) == 1]
        if sparse := [t for t in alike if t.layout != torch.strided]:
            received = self.broadcast_object(where, lambda: [t.detach().cpu() for t in sparse])
            if self.rank:
                for tensor, value in zip(sparse, received, strict=True):
                    tensor_copy.overwrite(tensor, value)
        with waiting(where, self.rank, self.timeout):
            for bucket in _buckets(tensor_copy.unexpanded_view(t) for t in alike if t.layout == torch.strided):
                flat = torch.cat([tensor_copy.as_bytes(t).to(self.device) for t in bucket])
                dist.broadcast(flat, 0, group=self.data_group)
                if self.rank:
                    for tensor, data in zip(bucket, flat.split([t.nbytes for t in bucket]), strict=True):
                        tensor.copy_(data.clone().view(tensor.dtype).view(tensor.shape))  # the clone is aligned


class SingleProcessCommunicator(Communicator):
    """The communicator of a process that works alone. It needs no process group, and never waits."""

    def __init__(self) -> None:
        self.rank, self.world, self.device = 0, 1, torch.device("cpu")

    def sync(self, where: str, values: Sequence[float] = (), cancel: int = 0) -> SyncResult:
        self.stopping = self.wants_to_stop
        return SyncResult([list(values)], cancel)

    def start_sum(self, where: str, mine: Tensor) -> Callable[[], Tensor]:
        return lambda: mine

    def all_gather_object(self, where: str, mine: T) -> list[T]:
        return [mine]

    def broadcast_object(self, where: str, produce: Callable[[], Any]) -> Any:
        return produce()

    def broadcast_tensors(self, where: str, tensors: Iterable[Tensor]) -> None:
        pass


def _form(tensor: Tensor) -> tuple[Any, ...]:
    """Return all that two tensors must have in common for one to overwrite the other."""
    stored = tuple(tensor_copy.unexpanded_view(tensor).shape) if tensor.layout == torch.strided else ()
    return str(tensor.dtype), str(tensor.layout), tuple(tensor.shape), stored


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Group `tensors`, so that small ones are sent together."""
    bucket, size = [], 0
    for tensor in tensors:
        bucket.append(tensor)
        if (size := size + tensor.nbytes) >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


@contextmanager
def waiting(where: str, rank: int, timeout: timedelta) -> Iterator[None]:
    """Turn the error of a collective into a `RankError` that names the call that was waiting, and the likely cause."""
    try:
        yield
    except RuntimeError as error:
        text = str(error).lower()
        if isinstance(error, RankError) or not (
            isinstance(error, dist.DistError) or "gloo" in text or "timeout" in text
        ):
            raise
        if "timed out" in text or "timeout" in text:
            raise RankError(
                f"Rank {rank} waited {timeout.total_seconds():g} s at {where}, and another rank never came. Most "
                "likely only some ranks make this call: make it on all, or inside local_only(). If a rank is only "
                "slow, raise DDPCallback(timeout=)."
            ) from error
        raise RankError(
            f"Rank {rank} lost contact with another rank at {where}. That rank has failed, was killed or has already "
            "finished; its own output has the cause. If one rank makes this call alone, put it inside local_only()."
        ) from error


_communicators: "weakref.WeakKeyDictionary[Any, dict[Any, Communicator]]" = weakref.WeakKeyDictionary()


def join(where: str, timeout: timedelta, device: torch.device) -> Communicator:
    """Return the communicator of this job. The first call, which all ranks must make, creates it."""
    rank_info = process_group.current_rank_info()
    with waiting(where, rank_info.rank, timeout):
        process_group.ensure_group(where, rank_info, timeout)
        communicators = _communicators.setdefault(dist.group.WORLD, {})
        if not communicators:
            quiet.show_each_warning_once(compat.default_store())
        if (timeout, device) not in communicators:
            communicators[timeout, device] = Communicator(rank_info, timeout, device)
            fastai_patches.replace_barrier(_barrier)
            fastai_patches.load_files_with(_file_of_first_rank)
    return communicators[timeout, device]


def last_joined() -> Communicator | None:
    """Return the communicator that was created last, if there is one."""
    communicators = list(_communicators.get(dist.group.WORLD, {}).values()) if dist.is_initialized() else []
    return communicators[-1] if communicators else None


def _barrier() -> None:
    """Stand in for fastai's barrier with a sync, so that a rank which loads alone gets an error and not a timeout."""
    _file_of_first_rank(None)


def _file_of_first_rank(file: Any) -> Any:
    """Wait for all ranks. If they all name the same path, return rank 0's file, which only its node may have."""
    if (comm := last_joined()) is None:
        if dist.is_initialized():
            dist.barrier()
        return file
    where = "load_learner, load_encoder or another call of fastai's distrib_barrier"
    name = 1 + zlib.crc32(os.fsencode(file)) if isinstance(file, str | os.PathLike) else 0
    if all(name and row == [name] for row in comm.sync(where, [name]).follow().values):
        return io.BytesIO(comm.broadcast_object(where, Path(file).read_bytes))
    return file
