"""Keeping the ranks' models alike in what no gradient reaches."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fastbatch.distributed import agreement, copies
from fastbatch.distributed.communicator import Communicator


@contextmanager
def first_ranks_model(comm: Communicator, where: str, model: nn.Module, trained: nn.Module) -> Iterator[None]:
    """Make `model` rank 0's for a validation. A callback may just have swapped in other weights, or another model."""
    params = list(model.parameters())
    differ = not agreement.all_close(comm, where, agreement.checksum(params))
    shared = set(map(id, trained.parameters()))
    own = [(p, p.detach().to("cpu", copy=True)) for p in params if differ and comm.rank and id(p) in shared]
    comm.broadcast_tensors(where, [*(params if differ else ()), *model.buffers()])
    try:
        yield
    finally:
        for p, values in own:  # these may be the weights that go on training
            copies.overwrite(p, values)


def align_callback_modules(comm: Communicator, where: str, learn: Any) -> None:
    """Make the modules that callbacks hold rank 0's. A copy made from unseeded weights, such as a teacher, differs."""
    shared = set(map(id, learn.model.parameters())) | set(map(id, learn.model.buffers()))
    own = {
        (cb.name, attribute, name): tensor
        for cb in learn.cbs
        for attribute, module in vars(cb).items()
        if isinstance(module, nn.Module)
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        if id(tensor) not in shared and not (nn.parameter.is_lazy(tensor) or tensor.is_meta)
    }
    everyone = comm.all_gather_object(where, {key: repr(_magnitude(tensor)) for key, tensor in own.items()})
    common = [key for key in everyone[0] if all(key in sums for sums in everyone)]  # one rank may hold more
    if differing := [own[key] for key in common if len({sums[key] for sums in everyone}) > 1]:
        comm.broadcast_tensors(where, differing)


def _magnitude(buffer: Tensor) -> float:
    """A sum in which position counts too, since counts that are spread differently can have one total."""
    dense = buffer.layout == torch.strided
    values = (copies.stored_part(buffer) if dense else buffer.detach().to_sparse_coo().coalesce().values()).flatten()
    values = values[:: 1 + len(values) // 2**20].detach().cpu()
    values = (values.dequantize() if values.is_quantized else values.abs() if values.is_complex() else values).double()
    return float((values.nan_to_num(0, 0, 0).abs() * torch.linspace(1, 2, len(values), device="cpu")).sum())


def warn_of_diverged_buffers(comm: Communicator, model: nn.Module, loss_func: Any) -> bool:
    """Warn if buffers differ between ranks, and return whether they do. Running statistics are expected to."""
    loss_modules = loss_func.named_modules(prefix="loss_func") if isinstance(loss_func, nn.Module) else ()
    own = {
        f"{path}.{name}".lstrip("."): (tuple(buffer.shape), _magnitude(buffer))
        for path, module in (*model.named_modules(), *loss_modules)
        if not hasattr(module, "track_running_stats")
        for name, buffer in module.named_buffers(recurse=False)
    }
    first, *others = comm.all_gather_object("the end of the training pass", own)
    diverged = [
        name
        for name, (shape, value) in first.items()
        if any(
            name in other and other[name][0] == shape and not math.isclose(other[name][1], value, rel_tol=1e-6)
            for other in others
        )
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
