"""Running a command on `--nprocs` processes, or on those that a launcher has started."""

from argparse import Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from fastai.torch_core import default_device

from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.ddp.launching import launch
from fastbatch.cli.messages import InputError
from fastbatch.environment import find_rank_info
from fastbatch.output import say

T = TypeVar("T")


def count(options: Namespace) -> int:
    """Return the number of processes that were asked for, after checking it against a launcher's."""
    world = find_rank_info().world
    if world > 1 and options.nprocs not in (None, world):
        raise InputError(f"--nprocs {options.nprocs} contradicts the launcher's {world} processes. Leave it out.")
    return int(options.nprocs or world)


def run(options: Namespace, fn: Callable[..., T], *args: Any) -> T:
    """Call `fn(options, *args)` on every rank."""
    return fn(options, *args) if find_rank_info().world > 1 else launch(fn, options, *args, nprocs=options.nprocs)


def join_ranks(doing: str = "Predicting") -> DDPCallback:
    """Return this rank's callback. Call it first, so that the rank has its GPU before any tensor is made."""
    ddp = DDPCallback(split_batches=True)
    if ddp.active and default_device().type == "mps":
        say(f"{doing} on the CPU, since processes cannot share an Apple GPU. Use --nprocs 1 for the GPU.")
        default_device(False)
    return ddp
