"""Averaging gradients with `DistributedDataParallel`, while the learner keeps the user's own model."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from fastbatch.distributed.communicator import Communicator, waiting
from fastbatch.utils import checks

_OURS = {
    **dict.fromkeys(["module", "device_ids", "output_device", "dim"], "each rank runs the model on its own device"),
    "process_group": "all ranks of the job take part",
    "device_mesh": "all ranks of the job take part",
    "init_sync": "rank 0's weights are always copied at the start",
    "gradient_as_bucket_view": "fastai's optimizers cannot zero gradients that are views",
    "mixed_precision": "use learn.to_fp16() or learn.to_bf16()",
    "static_graph": "steps without synchronisation, and ranks without items, change the graph",
}

#: torch's names for copying rank 0's buffers before each forward pass, the newer one first.
BUFFER_OPTIONS = ("forward_sync_buffers", "broadcast_buffers")


def check_options(options: Mapping[str, Any], own: Iterable[str]) -> None:
    """Refuse what `DistributedDataParallel` does not take, and what cannot work here."""
    checks.known_options(
        "DDPCallback", options, {*inspect.signature(DistributedDataParallel).parameters, *own, *BUFFER_OPTIONS}
    )
    for name, value in options.items():
        if name in _OURS and value not in (None, False):
            raise ValueError(f"DDPCallback cannot pass on {name}={value!r}: {_OURS[name]}. Leave it out.")


class _Carrier(nn.Module):
    """Holds the parameters and passes the loss through.

    DDP gets ready for backward at the end of its own forward. With the loss as its input, all choices can wait until
    then: whether the step was cancelled, whether to synchronise, and which parameters are frozen.
    """

    def __init__(self, params: list[nn.Parameter]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


def nothing_of(tensors: Iterable[Tensor]) -> Tensor:
    """A zero that depends on each of `tensors`, and gives each a gradient of zeros whatever it holds."""
    parts = [t.as_subclass(Tensor).unsqueeze(0)[:0].sum().float() for t in tensors if t.requires_grad]
    return torch.stack(parts).sum() if parts else torch.zeros((), requires_grad=True)


def parameters_behind(loss: Tensor) -> set[int] | None:
    """The ids of the parameters behind `loss`, or None if reentrant checkpointing hides some of them."""
    found, seen = set(), set()
    stack: list[Any] = [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            found.add(id(node.variable))
        elif type(node).__name__ == "CheckpointFunctionBackward":
            return None
        stack.extend(child for child, _ in node.next_functions)
    return found


def _is_held(p: nn.Parameter) -> bool:
    return p.grad is not None and bool(p.grad.any())


class GradientReducer:
    """Averages the gradients of whichever parameters are trainable now."""

    def __init__(self, comm: Communicator, options: Mapping[str, Any]) -> None:
        self.comm = comm
        self.options = {name: value for name, value in options.items() if name not in (*_OURS, *BUFFER_OPTIONS)}
        self._params: list[nn.Parameter] = []
        self._ddp: DistributedDataParallel | None = None
        self.frozen: int | None = None  # a checksum of which parameters were frozen in the last step

    def flush(self, params: list[nn.Parameter]) -> None:
        """Average the accumulated gradients of `params`, which no backward will reach.

        fastai's optimizers apply the gradient of a frozen parameter too, and carry gradients into the next fit.
        """
        where = "the averaging of accumulated gradients"
        held = self.comm.all_gather_object(where, [_is_held(p) for p in params])
        with waiting(where, self.comm.rank, self.comm.timeout):
            for p, on_ranks in zip(params, zip(*held, strict=True), strict=False):
                if any(on_ranks):
                    total = (torch.zeros_like(p) if p.grad is None else p.grad).contiguous()
                    dist.all_reduce(total, group=self.comm.data_group)
                    p.grad = torch.empty_like(p).copy_(total / self.comm.world)

    def add_up(self, params: list[nn.Parameter]) -> None:
        """Replace each gradient by the sum over the ranks. One that no rank has stays None."""
        where = "the gradients of a callback's call of backward"
        held = self.comm.all_gather_object(where, [p.grad is not None for p in params])
        used = [p for p, *on_ranks in zip(params, *held, strict=True) if any(on_ranks)]
        totals = [(torch.zeros_like(p) if p.grad is None else p.grad).detach().contiguous() for p in used]
        with waiting(where, self.comm.rank, self.comm.timeout):
            for work in [dist.all_reduce(total, group=self.comm.data_group, async_op=True) for total in totals]:
                work.wait()
        for p, total in zip(used, totals, strict=True):
            if p.grad is None or not p.grad.is_contiguous():
                p.grad = torch.empty_like(p).copy_(total)

    def _wrapper(self, params: list[nn.Parameter]) -> DistributedDataParallel:
        if self._ddp is None or list(map(id, params)) != list(map(id, self._params)):
            self._ddp = None  # its hooks go with it
            self._params = params
            self._ddp = DistributedDataParallel(
                _Carrier(params), process_group=self.comm.data_group, init_sync=False, **self.options
            )
            if self.comm.world > 2:
                self._settle_buckets(self._ddp)
        return self._ddp

    def _settle_buckets(self, ddp: DistributedDataParallel) -> None:
        """DDP regroups its buckets after the first step, which changes the order of a sum over three or more ranks.

        An empty first step keeps a resumed run bit-identical to an unbroken one.
        """
        grads = [p.grad for p in self._params]
        for p in self._params:
            p.grad = None
        ddp(nothing_of(self._params)).backward()
        for p, grad in zip(self._params, grads, strict=True):
            p.grad = grad

    def backward(self, params: list[nn.Parameter], loss: Tensor | None, run: Callable[[Tensor], None]) -> None:
        """Call `run` to backpropagate `loss`, and average the gradients, accumulated ones included, meanwhile."""
        reached = set() if loss is None else parameters_behind(loss)
        if loss is not None and reached is None:
            run(loss)
            loss, reached = None, set()
        # DDP waits for every parameter, so those that this rank did not use report zeros.
        unused = [p for p in params if id(p) not in (reached or ())]
        untouched = [p for p in unused if p.grad is None]
        total = nothing_of(unused) if loss is None else loss + nothing_of(unused) if unused else loss
        with waiting("the averaging of gradients", self.comm.rank, self.comm.timeout):
            run(self._wrapper(params)(total))
        for p in untouched:
            if p.grad is not None and not p.grad.any():  # no rank used it; the optimizer must not decay it
                p.grad = None
