"""Talking among ranks.

Every exchange opens with the same small message, a *meeting*. So wherever the others are waiting, a rank that has
been cancelled can tell them, and ranks that have come to different places get an error and not each other's bytes.
"""

import pickle
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from fastai.callback import core as events
from torch import Tensor

from fastbatch.distributed import copies, fastai_patches, process_group
from fastbatch.errors import RankError
from fastbatch.resources import RankInfo
from fastbatch.utils import pickling

#: From the narrowest to the widest. When ranks cancel different things, the widest wins.
CANCELS: tuple[type[Exception], ...] = (
    events.CancelBackwardException,
    events.CancelStepException,
    events.CancelBatchException,
    events.CancelValidException,
    events.CancelTrainException,
    events.CancelEpochException,
    events.CancelFitException,
)
_HEADER, _VALUES = 3, 9
_BUCKET_BYTES = 2**24


def cancel_code(cancel: BaseException | None) -> int:
    """A cancellation as a number that can be sent. 0 is none."""
    return next((code for code, kind in enumerate(CANCELS, 1) if isinstance(cancel, kind)), 0)


def agreed_cancel(code: int) -> Exception:
    """The cancellation for a code, marked as one that all ranks know of."""
    cancel = CANCELS[code - 1]()
    vars(cancel)["agreed"] = True
    return cancel


@dataclass(frozen=True)
class SyncResult:
    """What the ranks told each other."""

    values: list[list[float]]  # by rank
    cancel: int  # the widest code

    def follow(self) -> "SyncResult":
        """Raise the cancellation, if a rank had one."""
        if self.cancel:
            raise agreed_cancel(self.cancel)
        return self


class Communicator:
    """The ranks of a job. Small messages go through gloo, so that they never queue behind a GPU."""

    def __init__(self, place: RankInfo, timeout: timedelta, device: torch.device) -> None:
        self.rank, self.world, self.timeout, self.device = place.rank, place.world, timeout, device
        self.wants_to_stop = False  # set on this rank, by a signal
        self.stopping = False  # some rank wanted to, as of the last meeting
        self._control: Any = dist.new_group(backend="gloo", timeout=timeout)
        nccl = device.type == "cuda" and dist.get_backend() != "gloo"
        self.data_group: Any = dist.new_group(backend="nccl" if nccl else "gloo", timeout=timeout)
        # torch makes every rank take part in the creation of every group.
        self.own_group: Any = [dist.new_group([rank], timeout=timeout) for rank in range(self.world)][self.rank]

    def sync(self, where: str, values: Sequence[float] = (), cancel: int = 0) -> SyncResult:
        """The one small collective. `where` names the call, for errors."""
        header = [zlib.crc32(where.encode()), cancel, self.wants_to_stop]
        mine = torch.tensor([*header, *values, *[0] * (_VALUES - len(values))], dtype=torch.float64, device="cpu")
        rows = [row.tolist() for row in self._gather(where, mine)]
        self.stopping = any(row[2] for row in rows)
        widest = int(max(row[1] for row in rows))
        if not widest and len({row[0] for row in rows}) > 1:
            names: list[Any] = [None] * self.world
            dist.all_gather_object(names, where, group=self._control)
            raise RankError(
                "The ranks are out of step: " + "; ".join(f"rank {r} is at {name}" for r, name in enumerate(names))
                + ". Every rank must make the same calls in the same order; put what one does alone in local_only()."
            )  # fmt: skip
        return SyncResult([row[_HEADER:] for row in rows], widest)

    def _gather(self, where: str, mine: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(mine) for _ in range(self.world)]
        with waiting(where, self.rank, self.timeout):
            dist.all_gather(parts, mine, group=self._control)
        return parts

    def all_gather_object(self, where: str, mine: Any) -> list[Any]:
        """One object from each rank, on all of them."""
        data = bytearray(pickling.dumps(mine))
        sizes = [int(row[0]) for row in self.sync(where, [len(data)]).follow().values]
        padded = torch.frombuffer(data.ljust(max(sizes), b"\0"), dtype=torch.uint8)
        return [
            pickle.loads(part.numpy().data[:size])
            for part, size in zip(self._gather(where, padded), sizes, strict=True)
        ]

    def broadcast_object(self, where: str, produce: Callable[[], Any]) -> Any:
        """What `produce()` gives on rank 0, on all ranks. If it raises there, it raises everywhere."""
        value, failure, data = None, None, bytearray()
        if self.rank == 0:
            try:
                value = produce()
            except Exception as error:
                failure = error
            data = bytearray(pickling.pack((value, failure and pickling.portable(failure))))
        size = int(self.sync(where, [len(data)]).follow().values[0][0])
        data = data or bytearray(size)
        with waiting(where, self.rank, self.timeout):
            dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, group=self._control)
        if self.rank:
            value, failure = pickling.unpack(memoryview(data))
        if failure is not None:
            raise failure
        return value

    def broadcast_tensors(self, where: str, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` with rank 0's. Any whose shape differs between ranks, such as a hidden state, is left."""
        tensors = list(tensors)
        forms = self.all_gather_object(
            where, [(str(t.dtype), str(t.layout), tuple(t.shape), _stored_shape(t)) for t in tensors]
        )
        if len(set(map(len, forms))) > 1:
            raise RankError(
                f"The ranks' models have different numbers of parameters or buffers at {where}: "
                f"{list(map(len, forms))}. Build, change and swap the model in the same way on every rank."
            )
        alike = [t for t, *form in zip(tensors, *forms, strict=True) if t.numel() and len(set(form)) == 1]
        if sparse := [t for t in alike if t.layout != torch.strided]:
            firsts = self.broadcast_object(where, lambda: [t.detach().cpu() for t in sparse])
            for tensor, first in zip(sparse, firsts, strict=True) if self.rank else ():
                copies.overwrite(tensor, first)
        with waiting(where, self.rank, self.timeout):
            for bucket in _buckets(copies.stored_part(t) for t in alike if t.layout == torch.strided):
                flat = torch.cat([copies.as_bytes(t).to(self.device) for t in bucket])
                dist.broadcast(flat, 0, group=self.data_group)
                for tensor, data in (
                    zip(bucket, flat.split([t.nbytes for t in bucket]), strict=True) if self.rank else ()
                ):
                    tensor.copy_(data.clone().view(tensor.dtype).view(tensor.shape))  # the clone is aligned


def _stored_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(copies.stored_part(tensor).shape) if tensor.layout == torch.strided else ()


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """Small tensors travel together."""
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
    """Turn the errors of a collective into one that says which call was waiting, and why it may have been."""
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
    """The team of this job, formed at the first call."""
    place = process_group.current_rank_info()
    with waiting(where, place.rank, timeout):
        process_group.ensure_group(place, timeout)
        communicators = _communicators.setdefault(dist.group.WORLD, {})
        if (timeout, device) not in communicators:
            communicators[timeout, device] = Communicator(place, timeout, device)
            fastai_patches.replace_barrier(_barrier)
    return communicators[timeout, device]


def last_joined() -> Communicator | None:
    """The team that was formed last, if any has been."""
    communicators = list(_communicators.get(dist.group.WORLD, {}).values()) if dist.is_initialized() else []
    return communicators[-1] if communicators else None


def _barrier() -> None:
    """A meeting, so that a rank which loads alone gets an error at once and does not wait for the timeout."""
    if (comm := last_joined()) is not None:
        comm.sync("load_learner, or another call of fastai's distrib_barrier").follow()
    elif dist.is_initialized():
        dist.barrier()
