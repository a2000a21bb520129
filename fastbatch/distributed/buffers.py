"""Keeping the ranks equal in what gradient averaging does not cover: buffers, and weights that callbacks hold."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastbatch.distributed import consistency, tensor_copy
from fastbatch.distributed.communicator import Communicator
from fastbatch.utils.log import logger


@contextmanager
def using_rank0_model(comm: Communicator, where: str, model: nn.Module, trained: nn.Module) -> Iterator[None]:
    """Give `model` rank 0's buffers and weights for a validation pass.

    A callback may just have swapped in other weights, or another model than the `trained` one, and those can differ
    between ranks. Each rank gets its own weights back afterwards if they are ones that go on training.
    """
    params = list(model.parameters())
    differing = [] if consistency.same_checksum(comm, where, params) else params
    if differing:
        logger.debug("The ranks' weights differ at %s, so all use rank 0's for this pass", where)
    in_training = set(map(id, trained.parameters()))
    saved = [(p, p.detach().to("cpu", copy=True)) for p in differing if comm.rank and id(p) in in_training]
    comm.broadcast_tensors(where, [*differing, *model.buffers()])
    try:
        yield
    finally:
        for p, values in saved:
            tensor_copy.overwrite(p, values)


def broadcast_callback_modules(comm: Communicator, where: str, learn: Any) -> None:
    """Give the modules that callbacks hold rank 0's values. A teacher copied from unseeded weights would differ."""
    in_model = set(map(id, learn.model.parameters())) | set(map(id, learn.model.buffers()))
    tensors = {
        (cb.name, attribute, name): tensor
        for cb in learn.cbs
        for attribute, module in vars(cb).items()
        if isinstance(module, nn.Module)
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if id(tensor) not in in_model and not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    }
    by_rank = comm.all_gather_object(where, {key: repr(_positional_checksum(t)) for key, t in tensors.items()})
    common = [key for key in by_rank[0] if all(key in sums for sums in by_rank)]  # one rank may hold more
    if differing := [tensors[key] for key in common if len({sums[key] for sums in by_rank}) > 1]:
        logger.debug("%d tensors in the callbacks' modules differ between ranks, so all take rank 0's", len(differing))
        comm.broadcast_tensors(where, differing)


def _positional_checksum(tensor: Tensor) -> float:
    """Return a sum that weighs each value by its position, since counts that are spread differently have one total."""
    dense = tensor.layout == torch.strided
    values = (
        tensor_copy.unexpanded_view(tensor) if dense else tensor.detach().to_sparse_coo().coalesce().values()
    ).flatten()
    values = values[:: 1 + len(values) // 2**20].detach().cpu()  # a million values are enough
    if values.is_quantized:
        values = values.dequantize()
    elif values.is_complex():
        values = values.abs()
    return float((values.double().nan_to_num(0, 0, 0).abs() * torch.linspace(1, 2, len(values), device="cpu")).sum())


def warn_of_diverged_buffers(comm: Communicator, model: nn.Module, loss_func: Any) -> bool:
    """Warn if buffers differ between ranks, and return whether they do. Running statistics are expected to."""
    loss_modules = loss_func.named_modules(prefix="loss_func") if isinstance(loss_func, nn.Module) else ()
    own = {
        (f"{path}.{name}".lstrip("."), tuple(buffer.shape)): _positional_checksum(buffer)
        for path, module in (*model.named_modules(), *loss_modules)
        if not hasattr(module, "track_running_stats")
        for name, buffer in module.named_buffers(recurse=False)
    }
    first, *others = comm.all_gather_object("the end of the training pass", own)
    # A buffer whose shape differs between ranks, such as a hidden state, belongs to each rank's own items.
    diverged = [
        name
        for (name, shape), value in first.items()
        if any(not math.isclose(other.get((name, shape), value), value, rel_tol=1e-6) for other in others)
    ]
    if diverged:
        warnings.warn(
            f"Each rank has updated the buffers {diverged[:5]} from its own items, so they differ between ranks and "
            "from those of one process. For the result of one process, all_reduce the update. "
            "DDPCallback(broadcast_buffers=True) copies the model's from rank 0 before each forward pass, as torch "
            "does, and broadcast_buffers=False accepts the difference.",
            stacklevel=2,
        )
    return bool(diverged)
