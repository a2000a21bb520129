"""A few rows of a real batch, and what the model and the loss make of them.

Under the restored weights a rerun must make the same of them. That tells a changed `forward` or loss, whatever the
change looks like in the code.
"""

import sys
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from fastai.learner import Learner
from torch import Tensor

from fastbatch.checkpoint import owners
from fastbatch.checkpoint.decoding import Decoder
from fastbatch.checkpoint.encoding import Encoder, TooLargeError, bare, hooks_of
from fastbatch.checkpoint.mutable_attrs import loss_of
from fastbatch.utils import nested, rng
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import DATA, rolled_back

_ROWS, _USUAL_BYTES, _MOST_BYTES = 8, 2**18, 2**25
_OUTPUTS, _VALUES = 8, 256  # the tensors of an output that are kept, and the values of each
_SMALL_MODEL = 2**26  # bytes
#: By mode: "output" and "loss" as lists of tensors, where they could be computed.
Results = dict[str, dict[str, list[Tensor]]]


class Probe:
    """That of one fit. All ranks run it together, since a model or a loss may wait for the others."""

    def __init__(self, learn: Any) -> None:
        self.learn = learn
        self.batch: dict[str, Any] | None = None  # encoded; empty if no form of it can be run
        self.known_loss = loss_of(learn)  # the one that a rerun will have when it runs the probe
        self._writes_weights = True  # until it is seen that a forward pass does not

    def candidates(self) -> list[dict[str, Any]]:
        """Ways to store the learner's batch, of which the first that runs is taken: a few rows, one, or all."""
        whole = _as_dicts(self.learn.xb), _as_dicts(self.learn.yb)
        n, tensors = nested.count_rows(whole) or 0, list(nested.tensors(whole))
        size = sum(t.numel() * t.element_size() for t in tensors)
        sizes = [min(n, _ROWS, max(2, n * _USUAL_BYTES // max(size, 1))), 1]
        # Where only some parts have a row for each item, as in a batch of graphs, the others may refer to those rows.
        by_rows = all(t.ndim == 0 or len(t) == n for t in tensors) or _is_lists_of_items(whole, n)
        cuts = [tuple(nested.take_rows(part, slice(rows), n) for part in whole) for rows in sizes if by_rows and n]
        stored = []
        for batch in (*cuts, whole):
            with suppress(TooLargeError):
                found = Encoder({}).encode(batch, "batch", 100_000, _MOST_BYTES)
                stored.append({"node": found.node, "tensors": nested.detached(found.tensors)})
        return stored

    def choose(self, candidates: list[dict[str, Any]], warn: bool) -> None:
        """Settle on a batch."""
        for candidate in candidates:
            self.batch = candidate
            if self.run():
                return
        self.batch = {}
        if warn:
            warnings.warn(
                "ResumeCallback could not run the model on a stored batch, outside the training loop. A rerun is "
                "therefore not checked for changes to `forward` or to the loss: after such a change, use another path.",
                stacklevel=2,
            )

    def run(self) -> Results:
        """The results under the present weights. Nothing is left changed."""
        results: Results = {}
        if self.batch:
            with self._without_trace():
                for mode in ("eval", "train"):
                    # A failure only means that this part is not compared; if it is a real fault, a step shows it.
                    with rng.fork_rng(0, cuda=True), suppress(Exception):
                        self._compute(mode, results)
        return results

    def _compute(self, mode: str, results: Results) -> None:
        model, loss = self.learn.model, loss_of(self.learn)
        assert self.batch is not None
        decoder = Decoder(Encoder({}), self.batch["tensors"], next(model.parameters()).device)
        xb, yb = nested.map_tensors(lambda t: t.to(decoder.device), decoder.decode(self.batch["node"], "batch"))
        model.train(mode == "train")
        if callable(getattr(model, "reset", None)):
            model.reset()
        # A model or a loss may ask the learner for these, which a rerun has not set yet.
        with patched(self.learn, xb=xb, yb=yb, training=model.training, iter=0, n_iter=1):
            output = model(*xb)
            results[mode] = {"output": _kept(output)}
            with patched(self.learn, pred=output):
                results[mode]["loss"] = _kept(loss(output, *yb)) if len(yb) else []

    @contextmanager
    def _without_trace(self) -> Iterator[None]:
        learn = self.learn
        parts = [learn.model, *(part for part in [loss_of(learn)] if isinstance(part, torch.nn.Module))]
        modules = [module for part in parts for module in part.modules()]
        weights = [p for part in parts for p in part.parameters()]
        watched = self._writes_weights or sum(p.numel() * p.element_size() for p in weights) < _SMALL_MODEL
        held = [x for module in modules for x in (*module.buffers(recurse=False), *vars(module).values())]
        tensors = [t for t in (*held, *weights * watched) if isinstance(t, Tensor) and t.layout == torch.strided]
        copies = [(t, bare(t), bare(t).to("cpu", copy=True)) for t in tensors if t.is_leaf and not t.is_meta]
        callbacks = [cb for cb in learn.cbs if owners.is_users_callback(cb)]  # their hooks see the forward pass
        hooks = [hook for module in modules for table in hooks_of(module) for hook in table.values()]
        with ExitStack() as stack:
            stack.enter_context(owners.outer_variables_rolled_back([*modules, *hooks, loss_of(learn)]))
            stack.enter_context(_layers_rolled_back(modules, hooks))
            stack.enter_context(rolled_back(*callbacks, *[loss_of(learn)] * (len(parts) == 1)))
            stack.enter_context(torch.no_grad())
            stack.enter_context(warnings.catch_warnings(record=True))
            if "torch._dynamo" in sys.modules:  # a compiled model would be compiled again for these shapes
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            try:
                yield
            finally:
                written = {id(entry[0]) for entry in copies if _put_back(*entry)}
                if watched:
                    self._writes_weights = any(id(p) in written for p in weights)

    def saved(self, world: int, is_unsaved: Callable[[str], bool]) -> dict[str, Any] | None:
        """What a checkpoint holds. It leaves out what depends on a variable of the script that `is_unsaved`."""
        if not self.batch:
            return None
        results, loss = self.run(), loss_of(self.learn)
        if any(is_unsaved(name) for layer in self.learn.model.modules() for name in owners.outer_variables(layer)):
            results = {}
        elif loss is not self.known_loss or any(map(is_unsaved, owners.outer_variables(loss))):
            results = {mode: {"output": parts["output"]} for mode, parts in results.items()}
        return {"batch": self.batch, "results": results, "world": world, "machine": _machine(self.learn)}

    def difference(self, saved: Mapping[str, Any], world: int) -> str | None:
        """How the results differ from the saved ones. What the model does not itself repeat does not count."""
        self.batch = saved["batch"]
        ours, again = self.run(), self.run()
        machine = _machine(self.learn)
        exact = machine["exact"] and saved["machine"]["exact"]
        for mode, parts in saved["results"].items():
            # Dropout draws differently elsewhere, and a loss may gather from all ranks.
            if mode == "train" and (machine != saved["machine"] or world != saved["world"]):
                continue
            tolerance = (1e-4 if mode == "eval" else 1e-3) if exact else 3e-2
            for part, theirs in parts.items():
                now, repeated = (results.get(mode, {}).get(part) for results in (ours, again))
                if (part == "loss" and world != saved["world"]) or _gap(now, repeated) > tolerance / 10:
                    continue
                where = "for a stored batch" + " in training mode" * (mode == "train")
                if now is None:
                    return f"the model's {part} {where}, which can no longer be computed"
                if (gap := _gap(theirs, now, 0.1 if part == "loss" else 1e-3)) > tolerance:
                    by = "in shape" if gap == float("inf") else f"by {gap:.2g} of its size"
                    return f"the model's {part} {where} (it differs {by})"
        return None


def _as_dicts(part: Any) -> tuple[Any, ...]:
    """A tokenizer's mapping also holds native objects."""
    return tuple(dict(x) if isinstance(x, UserDict) else x for x in part)


def _is_lists_of_items(batch: Any, n: int) -> bool:
    return all(isinstance(x, list) and len(x) == n for part in batch for x in part)


@contextmanager
def _layers_rolled_back(modules: list[torch.nn.Module], hooks: list[Any]) -> Iterator[None]:
    """Their attributes and hooks. `rolled_back` on the layers themselves would also copy all their frozen weights."""
    own = [x for m in modules for name, x in vars(m).items() if name not in owners.OF_MODULES and not _is_simple(x)]
    tables = [vars(m) for m in modules]
    tables += [x for table in tables for name, x in table.items() if name in owners.OF_MODULES and isinstance(x, dict)]
    copies = [dict(table) for table in tables]
    try:
        with rolled_back(*own, *hooks):
            yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)


def _is_simple(x: Any) -> bool:
    """Whether `x` needs no rolling back: it cannot change, it is copied elsewhere, or it is the user's data."""
    return x is None or isinstance(x, (int, float, str, Tensor, Learner, *DATA))


def _put_back(tensor: Tensor, memory: Tensor, values: Tensor) -> bool:
    """Undo what has been done to a tensor, and return whether anything has."""
    moved = bare(tensor).data_ptr() != memory.data_ptr()
    if moved:
        tensor.data = memory
    if overwritten := not (memory.cpu().equal(values) or 0 in memory.stride() or memory.is_inference()):
        memory.copy_(values)
    return moved or overwritten


def _kept(output: Any) -> list[Tensor]:
    """Evenly spaced values of the floats in an output. Integers may be ranks or signs, which rounding can flip."""
    floats = [bare(t).to_dense().flatten() for t in nested.tensors(output) if t.is_floating_point() and t.numel()]
    return [t[:: (len(t) // _VALUES) | 1].to("cpu", torch.float64, copy=True) for t in floats[:_OUTPUTS]]


def _gap(a: list[Tensor] | None, b: list[Tensor] | None, least: float = 1e-3) -> float:
    """The largest difference, relative to the largest value of its tensor or to `least`."""
    if a is None or b is None:
        return 0.0 if a is b else float("inf")
    if [t.shape for t in a] != [t.shape for t in b]:
        return float("inf")
    pairs = [[t.nan_to_num(0, 0, 0) for t in pair] for pair in zip(a, b, strict=True)]
    return max((float((x - y).abs().max() / x.abs().max().clamp(min=least)) for x, y in pairs), default=0.0)


def _machine(learn: Any) -> dict[str, Any]:
    """What decides the rounding and the random draws of a forward pass."""
    first = next(learn.model.parameters())
    name = torch.cuda.get_device_name(first.device) if first.is_cuda else first.device.type
    full_precision = all(p.element_size() >= 4 for p in learn.model.parameters())
    return {"device": name, "torch": str(torch.__version__), "exact": first.is_cpu and full_precision}
