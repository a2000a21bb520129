"""The forward pass and loss of a validation batch, which one rank runs as one process would."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.distributed as dist

from fastbatch import compat
from fastbatch.distributed.communicator import Communicator
from fastbatch.distributed.single_rank import CollectiveError, RefuseFunctionalCollectives, SingleRank
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.wrapper import Body
from fastbatch.step.handlers import DeclaredWeight
from fastbatch.step.out_of_memory import is_out_of_memory
from fastbatch.utils import nested
from fastbatch.utils.patches import patched

_ADVICE = (
    "Call dist.get_world_size() and dist.get_rank() each time they are needed, and leave out the `group` argument."
)


@contextmanager
def on_single_rank(learn: Any, single: SingleRank, others_idle: bool = False) -> Iterator[None]:
    """Show the model and the loss a job of one rank. Callbacks see the real job, but may not wait for an idle rank."""
    fire = compat.loop_method(learn, "event")

    def event(name: str) -> None:
        with single.suspended(), SingleRank(dist.group.WORLD) if others_idle else nullcontext():
            fire(name)

    with patched(learn, **{compat.LOOP_METHODS["event"]: event}), single:
        yield


class NeedsAllRanks:
    """What a rank sends in place of a batch's results when it cannot run the batch alone."""

    def __init__(self, rows: int | None) -> None:
        self.rows = rows  # None if the ranks need not have as many


def uneven_batches_error(messages: list[Any]) -> ValueError:
    """Return the error for a step in which some ranks need the others, which have no batch or one of another size."""
    sizes = [(need.rows or "some") if isinstance(need, NeedsAllRanks) else 0 for need in messages]
    return ValueError(
        "A callback communicates between ranks, or the model or the loss does so with a stored world size, rank or "
        f"process group. So every rank needs a validation batch of the same size, but the last ones have {sizes} "
        f"items. Move the callback's term to `loss_func`, or compute it in training only. {_ADVICE} Or choose val_bs "
        "so that the ranks times val_bs divides the validation set."
    )


class ValidationForward:
    """Runs a whole batch on one rank, where a loss that gathers finds only that batch and waits for no idle rank."""

    def __init__(self, hooks: Hooks) -> None:
        self.learn, self.warned = hooks.learn, hooks.warned

    def _warn(self, message: str) -> None:
        if "validation" not in self.warned:
            self.warned.add("validation")
            warnings.warn(f"{message} {_ADVICE}", stacklevel=2)

    def run(self, compute: Body, comm: Communicator, where: str, others_idle: bool) -> None:
        """Run `compute` on this rank alone. If it needs the others, tell them at `where`, and run it with them."""
        learn, single = self.learn, SingleRank(comm.own_group)
        batch = learn.xb, learn.yb
        # It slows every operation. Without a declaration, training has refused such a loss already.
        is_declared = any(isinstance(cb, DeclaredWeight) for cb in learn.cbs.items)
        functional = RefuseFunctionalCollectives(comm.own_group) if is_declared else nullcontext()
        try:
            with on_single_rank(learn, single, others_idle), functional:
                compute()
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            if not (single.calls or isinstance(error, CollectiveError)) or is_out_of_memory(error):
                raise
            learn.xb, learn.yb = batch
            self._wait_for_all(comm, where, single, error)
        else:
            if "all_reduce" in single.calls and "get_world_size" not in single.calls:
                self._warn(
                    "The model or the loss calls all_reduce, and each rank runs its validation batches as a job of "
                    "one rank. If it then divides by a stored world size, the validation loss is off by that factor."
                )
            return
        compute()

    def _wait_for_all(self, comm: Communicator, where: str, single: SingleRank, error: Exception) -> None:
        any_size = single.collectives and not any("gather" in name for name in single.collectives)
        rows = None if any_size else nested.count_items((*self.learn.xb, *self.learn.yb))
        messages = comm.all_gather_object(where, NeedsAllRanks(rows))
        if not all(isinstance(need, NeedsAllRanks) and need.rows == rows for need in messages):
            raise uneven_batches_error(messages) from error
        self._warn(
            "The model or the loss communicates with a stored world size, rank or process group, so its validation "
            "loss is over the batches of all ranks together, and not that of one process at val_bs."
        )
