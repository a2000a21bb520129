"""The probe: a few rows of a real batch, stored with the output and the loss that the model gives for them.

Under the restored weights a rerun must give the same. That shows a changed `forward` or loss, whatever the change looks
like in the code.
"""

import sys
import warnings
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
from fastai.learner import Learner
from torch import Tensor, nn

from fastbatch.checkpoint.inspection import is_user_callback, loss_of
from fastbatch.checkpoint.state.decoding import Decoder
from fastbatch.checkpoint.state.encoding import Encoder, Limits, TooLargeError, digest_of, hooks_of, view_of
from fastbatch.checkpoint.state.outer_variables import outer_variables, outer_variables_rolled_back
from fastbatch.checkpoint.state.owners import MODULE_INTERNALS
from fastbatch.step.model_call import calling_model
from fastbatch.utils import nested, rng
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import DATA, Rollback, rolled_back
from fastbatch.utils.tensors import detach_plain

_ROWS, _USUAL_BYTES, _LIMITS = 8, 2**18, Limits(100_000, 2**25)  # of the stored batch
_OUTPUTS, _VALUES = 8, 256  # the tensors of an output that are kept, and the values of each
_SMALL_MODEL = 2**26  # bytes of weights, up to which they are always copied before the probe runs
#: By mode: "output" and "loss" as lists of tensors, where they could be computed.
Results = dict[str, dict[str, list[Tensor]]]


class Probe:
    """The probe of one fit. All ranks run it together, since a model or a loss may wait for the others."""

    def __init__(self, learn: Any) -> None:
        self.learn = learn
        self.batch: dict[str, Any] | None = None  # encoded; empty if no form of it can be run
        self.known_loss = loss_of(learn)  # the one that a rerun will have when it runs the probe
        self._writes_weights = True  # until it is seen that a forward pass does not

    def candidates(self) -> list[dict[str, Any]]:
        """Return the learner's batch encoded in several sizes, the preferred one first: a few rows, one, and all."""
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
                found = Encoder({}).encode(batch, "batch", _LIMITS)
                stored.append({"node": found.node, "tensors": nested.detached(found.tensors)})
        return stored

    def choose(self, candidates: list[dict[str, Any]], warn: bool) -> None:
        """Keep the first of the candidates that the model can run."""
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
        """Return the results under the present weights, and leave everything as it was."""
        results: Results = {}
        if self.batch:
            with self._rolled_back():
                for mode in ("eval", "train"):
                    try:
                        with rng.fork_rng(0, cuda=True):
                            self._compute(self.batch, mode, results)
                    except Exception:  # the user's code; if this is a real fault, a training step shows it
                        logger.debug("The probe failed in %s mode, so that part is not compared.", mode, exc_info=True)
        return results

    def _compute(self, batch: dict[str, Any], mode: str, results: Results) -> None:
        model, loss = self.learn.model, loss_of(self.learn)
        decoder = Decoder(Encoder({}), batch["tensors"], next(model.parameters()).device)
        xb, yb = nested.map_tensors(lambda t: t.to(decoder.device), decoder.decode(batch["node"], "batch"))
        model.train(mode == "train")
        if callable(getattr(model, "reset", None)):
            model.reset()
        # A model or a loss may ask the learner for these, which a rerun has not set yet.
        as_in_a_step = patched(self.learn, xb=xb, yb=yb, training=model.training, iter=0, n_iter=1)
        with as_in_a_step, calling_model(self.learn) as call:
            output = call(*xb)
            results[mode] = {"output": _sampled_values(output)}
            with patched(self.learn, pred=output):
                results[mode]["loss"] = _sampled_values(loss(output, *yb)) if len(yb) else []

    @contextmanager
    def _rolled_back(self) -> Iterator[None]:
        """Undo what the block does to the model, the loss, their hooks and the user's callbacks."""
        loss = loss_of(self.learn)
        roots = [self.learn.model, loss] if isinstance(loss, nn.Module) else [self.learn.model]
        modules = [module for root in roots for module in root.modules()]
        hooks = [hook for module in modules for table in hooks_of(module) for hook in table.values()]
        attributes = [x for m in modules for name, x in vars(m).items() if name not in MODULE_INTERNALS]
        callbacks = filter(is_user_callback, self.learn.cbs)  # their hooks see the forward pass
        others = [*filter(_may_have_state, attributes), *hooks, *callbacks]
        weights = [p for root in roots for p in root.parameters() if _has_values(p)]
        is_large = sum(p.nbytes for p in weights) >= _SMALL_MODEL
        if is_large and not self._writes_weights:
            weights = []
        with ExitStack() as stack:
            stack.enter_context(outer_variables_rolled_back([*modules, *hooks, loss]))
            stack.enter_context(rolled_back(*others) if isinstance(loss, nn.Module) else rolled_back(*others, loss))
            stack.callback(_rollback_of_layers(modules, weights).restore)
            stack.enter_context(torch.no_grad())
            stack.enter_context(warnings.catch_warnings(record=True))
            if "torch._dynamo" in sys.modules:  # a compiled model would be compiled again for these shapes
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            before = [(view_of(p), digest_of(p)) for p in weights if is_large]
            yield
            if is_large:
                self._writes_weights = before != [(view_of(p), digest_of(p)) for p in weights]

    def saved(self, world: int, is_unsaved: Callable[[str], bool]) -> dict[str, Any] | None:
        """Return what a checkpoint holds of the probe, without results that depend on an unsaved outer variable."""
        if not self.batch:
            return None
        results, loss = self.run(), loss_of(self.learn)
        if any(is_unsaved(name) for layer in self.learn.model.modules() for name in outer_variables(layer)):
            logger.debug("The probe is not stored: the model reads a variable that changes and cannot be saved.")
            results = {}
        elif loss is not self.known_loss or any(map(is_unsaved, outer_variables(loss))):
            logger.debug("The probe's loss is not stored: it was replaced, or reads a variable that cannot be saved.")
            results = {mode: {"output": parts["output"]} for mode, parts in results.items()}
        return {"batch": self.batch, "results": results, "world": world, "machine": _machine(self.learn)}

    def difference(self, saved: Mapping[str, Any], world: int) -> str | None:
        """Return in words how the results differ from the saved ones. What differs between two tries does not count."""
        self.batch = saved["batch"]
        ours, again = self.run(), self.run()
        machine = _machine(self.learn)
        exact = machine["exact"] and saved["machine"]["exact"]
        for mode, parts in saved["results"].items():
            # Dropout draws differently elsewhere, and a loss may gather from all ranks.
            if mode == "train" and (machine != saved["machine"] or world != saved["world"]):
                logger.debug("The probe is not compared in training mode: the machine or the number of ranks differs.")
                continue
            tolerance = (1e-4 if mode == "eval" else 1e-3) if exact else 3e-2
            for part, theirs in parts.items():
                now, repeated = (results.get(mode, {}).get(part) for results in (ours, again))
                if (part == "loss" and world != saved["world"]) or _gap(now, repeated) > tolerance / 10:
                    logger.debug("The probe's %s in %s mode is not compared: it is not repeatable.", part, mode)
                    continue
                where = "for a stored batch" + " in training mode" * (mode == "train")
                if now is None:
                    return f"the model's {part} {where}, which can no longer be computed"
                if (gap := _gap(theirs, now, 0.1 if part == "loss" else 1e-3)) > tolerance:
                    by = "in shape" if gap == float("inf") else f"by {gap:.2g} of its size"
                    return f"the model's {part} {where} (it differs {by})"
        return None


def _as_dicts(part: Any) -> tuple[Any, ...]:
    """Replace each `UserDict` with a dict, since a tokenizer's also holds native objects."""
    return tuple(dict(x) if isinstance(x, UserDict) else x for x in part)


def _is_lists_of_items(batch: Any, n: int) -> bool:
    return all(isinstance(x, list) and len(x) == n for part in batch for x in part)


def _rollback_of_layers(modules: list[nn.Module], weights: list[Tensor]) -> Rollback:
    """Note the layers' tensors and tables. `rolled_back` would skip the large tensors, and copy all frozen weights."""
    rollback, tensors = Rollback(), list(weights)
    for module in modules:
        rollback.note(vars(module))
        for name, x in vars(module).items():
            if name in MODULE_INTERNALS and isinstance(x, dict):
                rollback.note(x)
        tensors += filter(_has_values, (*module.buffers(recurse=False), *vars(module).values()))
    for t in tensors:
        rollback.note(detach_plain(t))  # its values only: the probe computes no gradient
        rollback.undo.append(partial(_move_back, t, detach_plain(t)))
    return rollback


def _move_back(tensor: Tensor, memory: Tensor) -> None:
    if view_of(tensor) != view_of(memory):  # `forward` has assigned to `tensor.data`
        tensor.data = memory


def _has_values(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and x.is_leaf and not x.is_meta


def _may_have_state(x: Any) -> bool:
    """Whether a layer's attribute needs `rolled_back`. Tensors are copied apart, and the user's data is left alone."""
    return not (x is None or isinstance(x, (int, float, str, Tensor, Learner, *DATA)))


def _sampled_values(output: Any) -> list[Tensor]:
    """Return evenly spaced values of an output's floats. Integers may be ranks or signs, which rounding can flip."""
    floats = [t for t in nested.tensors(output) if t.is_floating_point() and t.numel()]
    flat = [detach_plain(t).to_dense().flatten() for t in floats[:_OUTPUTS]]
    return [t[:: (len(t) // _VALUES) | 1].cpu().to(torch.float64, copy=True) for t in flat]


def _gap(a: list[Tensor] | None, b: list[Tensor] | None, least: float = 1e-3) -> float:
    """Return the largest difference, relative to the largest value of its tensor or to `least`."""
    if a is None or b is None:
        return 0.0 if a is b else float("inf")
    if [t.shape for t in a] != [t.shape for t in b]:
        return float("inf")
    pairs = [[t.nan_to_num(0, 0, 0) for t in pair] for pair in zip(a, b, strict=True)]
    return max((float((x - y).abs().max() / x.abs().max().clamp(min=least)) for x, y in pairs), default=0.0)


def _machine(learn: Any) -> dict[str, Any]:
    """Return what decides the rounding and the random draws of a forward pass."""
    first = next(learn.model.parameters())
    name = torch.cuda.get_device_name(first.device) if first.is_cuda else first.device.type
    full_precision = all(p.element_size() >= 4 for p in learn.model.parameters())
    return {"device": name, "torch": str(torch.__version__), "exact": first.is_cpu and full_precision}
