"""What `num_workers="auto"` comes to for a loader."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fastbatch import resources
from fastbatch.data.build import Builder, is_on_device
from fastbatch.data.options import Options
from fastbatch.data.sources import Source, stock
from fastbatch.data.steps import BatchRequest, Layout
from fastbatch.data.workers import starting
from fastbatch.data.workers.transport import INLINE_BYTES
from fastbatch.output import say
from fastbatch.utils import nested
from fastbatch.utils.log import logger

#: With fewer items than this, a spawned worker spends longer importing fastai than it can save.
_FEWEST_ITEMS_TO_SPAWN = 1000


def choose_workers(source: Source, options: Options, layout: Layout, in_a_worker: Callable[[Any], Any]) -> int:
    """Return the number of workers that pays for passes with `layout`. It may load one item, to learn its size."""
    count, least, reason = _choose(source, options, layout)
    if count and (sizes := _batch_bytes(source, options, layout, in_a_worker)) is None:
        count, reason = 0, "loading an item takes a GPU, which a forked worker cannot use"
    elif count and sizes is not None:
        free = {"memory": resources.available_memory(), "/dev/shm": resources.free_shared_memory()}
        for (name, room), size in zip(free.items(), sizes, strict=True):
            if (fitting := max(least, resources.workers_that_fit(room, size, options.prefetch_factor))) < count:
                reason = f"{name} has {room / 1e6:.0f} MB free, and a batch takes {size / 1e6:.3g} MB of it"
                say(f'fastbatch: num_workers="auto" is {fitting} and not {count}, since {reason}.')
                count = fitting
    logger.debug('num_workers="auto" is %d for a %s: %s', count, type(source.dl).__name__, reason)
    return count


def _choose(source: Source, options: Options, layout: Layout) -> tuple[int, int, str]:
    """Return the workers that would pay, the fewest that are needed, and why."""
    only_copies = source.in_memory() and (source.safe_to_read_here() or not source.in_workers)
    # A dataset may rely on the hook, or on working on a copy, as one that augments its arrays in place does.
    needs_one = source.has_worker_hook() or (options.had_workers and not only_copies and source.dl.n != 0)
    if only_copies:
        count, reason = 0, "the items are in memory, or the loader makes its own batches"
    elif starting.method_for(source) != "fork" and source.size(layout) < _FEWEST_ITEMS_TO_SPAWN:
        count, reason = 0, "there are too few items to pay for spawning a worker"
    else:
        # However short a validation pass is, it may open a file that the training workers would inherit.
        may_open = not source.safe_to_read_here() and source.dl.n not in (0, 1)
        needs_one |= not layout.training and may_open and resources.cores_per_rank() > 1
        steps = layout.steps_per_rank(source.batches(layout))
        count = resources.auto_workers(steps)
        reason = f"what the cores allow for {steps} batches"
    if needs_one and not count:
        count, reason = 1, "the user's code may rely on running in a worker"
    return count, int(needs_one), reason


def _batch_bytes(
    source: Source, options: Options, layout: Layout, in_a_worker: Callable[[Any], Any]
) -> tuple[int, int] | None:
    """Estimate from one item the bytes of a batch, and those that pass through /dev/shm. None if it takes a GPU."""
    step_info = next(source.steps(layout, 0).steps, None) if source.can_plan_ahead() else None
    if step_info is None:
        return 0, 0
    if (tensors := in_a_worker(partial(_item_bytes, Builder(source, options), step_info.request))) is None:
        return None
    sizes = [(len(step_info.request.keys) * size, dtype) for size, dtype in tensors]
    has_buffers = stock.only_stacks(source.dl) and hasattr(os, "memfd_create")  # into which images are stacked
    shared = (size for size, dtype in sizes if size >= INLINE_BYTES and not (has_buffers and dtype is torch.uint8))
    return sum(size for size, _ in sizes), sum(shared)


def _item_bytes(builder: Builder, request: BatchRequest) -> list[tuple[int, torch.dtype]] | None:
    try:
        built = builder(request._replace(keys=request.keys[:1]))
    except Exception as error:  # the collate function may need more than one item; a pass reports a real fault
        logger.debug("Could not build a batch of one item to measure its size", exc_info=True)
        return None if "CUDA" in str(error) else []
    if any("CUDA" in bad.error for bad in built.bad) or not is_on_device(built.batch, torch.device("cpu")):
        return None
    return [(t.nbytes, t.dtype) for t in nested.tensors(built.batch)]
