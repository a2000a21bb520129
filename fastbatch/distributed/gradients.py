"""Averaging gradients with `DistributedDataParallel`, while the learner keeps the user's own model."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from fastbatch import compat
from fastbatch.distributed.communicator import Communicator, waiting
from fastbatch.utils import checks
from fastbatch.utils.log import logger
from fastbatch.utils.packages import package_of

#: The options of `DistributedDataParallel` that a user cannot set, each with the reason.
_REFUSED_OPTIONS = {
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


def check_options(options: Mapping[str, Any], own_names: Iterable[str]) -> None:
    """Refuse the `options` that `DistributedDataParallel` does not take, and those that cannot work here."""
    known = {*inspect.signature(DistributedDataParallel).parameters, *own_names, *BUFFER_OPTIONS}
    checks.known_options("DDPCallback", options, known)
    for name, value in options.items():
        if name in _REFUSED_OPTIONS and value not in (None, False):
            raise ValueError(f"DDPCallback cannot pass on {name}={value!r}: {_REFUSED_OPTIONS[name]}. Leave it out.")


class _LossPassThrough(nn.Module):
    """The module that DDP wraps in place of the model. It holds the parameters, and returns the loss it is given.

    DDP gets ready for backward at the end of its own forward. With the loss as its input, all choices can wait until
    then: whether the step was cancelled, whether to synchronise, and which parameters are frozen.
    """

    def __init__(self, params: list[nn.Parameter]) -> None:
        super().__init__()
        self.params = nn.ParameterList(params)

    def forward(self, loss: Tensor) -> Tensor:
        return loss


def zero_loss_from(tensors: Iterable[Tensor]) -> Tensor:
    """Return a zero loss that depends on each of `tensors`, and gives each a gradient of zeros whatever it holds."""
    parts = [t.as_subclass(Tensor).unsqueeze(0)[:0].sum().float() for t in tensors if t.requires_grad]
    return torch.stack(parts).sum() if parts else torch.zeros((), requires_grad=True)


def graph_nodes(loss: Tensor, is_end: Callable[[Any], bool] | None = None) -> set[Any]:
    """Return the autograd nodes that a backward pass from `loss` runs, up to any for which `is_end` holds."""
    seen = set()
    stack: list[Any] = [loss.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack.extend(child for child, _ in (() if is_end and is_end(node) else node.next_functions))
    return seen


def parameters_in_graph(loss: Tensor, params: list[nn.Parameter]) -> set[int] | None:
    """Return the ids of the leaves in the graph of `loss`, or None if backward may reach others of `params`.

    An autograd function may run a backward pass of its own, as reentrant checkpointing and reversible layers do.
    """
    nodes = graph_nodes(loss)
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    functions = [type(node) for node in nodes if isinstance(node, BackwardCFunction)]
    if any(kind.__name__ == "CheckpointFunctionBackward" for kind in functions):
        return None
    is_foreign = any(package_of(compat.function_of(kind)) not in ("torch", "fastbatch") for kind in functions)
    return None if is_foreign and not reached.issuperset(map(id, params)) else reached


def _has_nonzero_grad(p: nn.Parameter) -> bool:
    return p.grad is not None and bool(p.grad.any())


class GradientReducer:
    """Averages over the ranks the gradients of whichever parameters are trainable in a step."""

    def __init__(self, comm: Communicator, options: Mapping[str, Any]) -> None:
        self.comm = comm
        self.options = {k: v for k, v in options.items() if k not in (*_REFUSED_OPTIONS, *BUFFER_OPTIONS)}
        self.frozen: int | None = None  # a checksum of which parameters were frozen in the last step
        self._params: list[nn.Parameter] = []
        self._ddp: DistributedDataParallel | None = None

    def backward(
        self, params: list[nn.Parameter], loss: Tensor | None, run: Callable[[Tensor], None], overlap: bool = True
    ) -> None:
        """Backpropagate `loss` by calling `run`, and average the gradients, accumulated ones included.

        With `overlap`, each bucket is averaged as soon as it is ready, and otherwise all of them after backward.
        Without a `loss`, only the gradients that are there already are averaged.
        """
        reached = set() if loss is None else parameters_in_graph(loss, params)
        with waiting("the averaging of gradients", self.comm.rank, self.comm.timeout):
            if loss is not None and (reached is None or not overlap):
                run(loss)
                loss = None
            # DDP waits for every parameter, so those that this rank did not use report zeros.
            unused = [p for p in params if id(p) not in (reached or ())]
            had_no_grad = [p for p in unused if p.grad is None]
            if loss is None:
                loss = zero_loss_from(params)
            elif unused:
                loss = loss + zero_loss_from(unused)
            run(self._ddp_for(params)(loss))
        for p in had_no_grad:
            if not _has_nonzero_grad(p):  # no rank used it; the optimizer must not decay it
                p.grad = None

    def average(self, params: list[nn.Parameter], what: str) -> None:
        """Average the gradients of `params` outside a backward pass. A gradient that no rank has stays None."""
        where = f"the averaging of {what}"
        by_rank = self.comm.all_gather_object(where, [p.grad is not None for p in params])
        used = [p for p, *has_grad in zip(params, *by_rank, strict=True) if any(has_grad)]
        totals = [(torch.zeros_like(p) if p.grad is None else p.grad).detach().contiguous() for p in used]
        with waiting(where, self.comm.rank, self.comm.timeout):
            for work in [dist.all_reduce(total, group=self.comm.data_group, async_op=True) for total in totals]:
                work.wait()
        for p, total in zip(used, totals, strict=True):
            total.div_(self.comm.world)
            if p.grad is None or not p.grad.is_contiguous():  # or else it was reduced in place
                p.grad = torch.empty_like(p).copy_(total)

    def _ddp_for(self, params: list[nn.Parameter]) -> DistributedDataParallel:
        """Return the DDP module for `params`. It is rebuilt when they change, as after `unfreeze`."""
        if self._ddp is None or list(map(id, params)) != list(map(id, self._params)):
            logger.debug("Building DistributedDataParallel for %d trainable parameters", len(params))
            self._ddp = None  # its hooks go with it
            self._params = params
            self._ddp = DistributedDataParallel(
                _LossPassThrough(params), process_group=self.comm.data_group, init_sync=False, **self.options
            )
            if self.comm.world > 2:
                self._build_final_buckets(self._ddp)
        return self._ddp

    def _build_final_buckets(self, ddp: DistributedDataParallel) -> None:
        """Run an empty first step, so that a resumed run stays bit-identical to an unbroken one.

        DDP regroups its buckets after its first step, which changes the order of a sum over three or more ranks.
        """
        grads = [p.grad for p in self._params]
        for p in self._params:
            p.grad = None
        ddp(zero_loss_from(self._params)).backward()
        for p, grad in zip(self._params, grads, strict=True):
            p.grad = grad
