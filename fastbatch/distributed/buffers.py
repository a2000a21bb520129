"""Keeping the ranks' models alike in what no gradient reaches."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fastbatch.distributed import agreement, copies
from fastbatch.distributed.team import Team


@contextmanager
def first_ranks_model(team: Team, where: str, model: nn.Module, trained: nn.Module) -> Iterator[None]:
    """Make `model` rank 0's for a validation. A callback may just have swapped in other weights, or another model."""
    params = list(model.parameters())
    differ = not agreement.all_close(team, where, agreement.checksum(params))
    shared = set(map(id, trained.parameters()))
    own = [(p, p.detach().to("cpu", copy=True)) for p in params if differ and team.rank and id(p) in shared]
    team.copy_from_first(where, [*(params if differ else ()), *model.buffers()])
    try:
        yield
    finally:
        for p, values in own:  # these may be the weights that go on training
            copies.overwrite(p, values)


def _magnitude(buffer: Tensor) -> float:
    """A sum in which position counts too, since counts that are spread differently can have one total."""
    dense = buffer.layout == torch.strided
    values = (copies.stored_part(buffer) if dense else buffer.detach().to_sparse_coo().coalesce().values()).flatten()
    values = values[:: 1 + len(values) // 2**20].cpu()
    values = (values.dequantize() if values.is_quantized else values.abs() if values.is_complex() else values).double()
    return float((values.nan_to_num(0, 0, 0).abs() * torch.linspace(1, 2, len(values), device="cpu")).sum())


def warn_of_diverged_buffers(team: Team, model: nn.Module) -> bool:
    """Warn if buffers differ between ranks, and return whether they do. Running statistics are expected to."""
    own = {
        f"{path}.{name}".lstrip("."): (tuple(buffer.shape), _magnitude(buffer))
        for path, module in model.named_modules()
        if not hasattr(module, "track_running_stats")
        for name, buffer in module.named_buffers(recurse=False)
    }
    first, *others = team.exchange("the end of the training pass", own)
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
            "from those of one process. For the result of one process, all_reduce the update in the model. "
            "DDPCallback(broadcast_buffers=True) copies rank 0's before each forward pass, as torch does, and "
            "broadcast_buffers=False accepts the difference.",
            stacklevel=2,
        )
    return bool(diverged)
