"""Reading the terms of a loss from its autograd graph, for code such as a callback that cannot be run again."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from fastbatch import compat
from fastbatch.utils import nested

_LINEAR = {"Add", "Sub", "Rsub", "Neg", "Clone", "ToCopy", "Alias", "View", "Squeeze", "Unsqueeze", "_ScaleLater"}
_ARITHMETIC = {*_LINEAR, "Mul", "Div"}
_LAYERS = {"Addmm", "Convolution", "Embedding", "EmbeddingBag"}
_TORCH_MEAN = 1  # torch's code for reduction="mean"


def nodes_behind(roots: Iterable[Any]) -> Iterator[Any]:
    """Yield `roots` and every node that they were computed from, once each."""
    seen, stack = set(), list(roots)
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            stack.extend(_children(node))


def operation_of(node: Any) -> str:
    """Return the name of the operation that made `node`, such as "Mean"."""
    return str(node.name()).partition("Backward")[0]


def last_nodes(loss: Tensor) -> list[Any]:
    """Return the node that ends each term of `loss`."""
    found, stack = {}, [loss.grad_fn]
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in found:
            found[node] = operation_of(node)
            stack.extend(_children(node) if found[node] in _ARITHMETIC else ())
    return [node for node, operation in found.items() if operation not in _ARITHMETIC]


def last_operations(loss: Tensor) -> list[str]:
    """Return the operation that ends each term of `loss`. Two results of one loss function have the same list."""
    return sorted(map(reduction_of, last_nodes(loss)))


def is_mean_loss(node: Any) -> bool:
    """Whether `node` was made by one of torch's loss functions with `reduction="mean"`."""
    return bool(compat.saved_value(node, "reduction") == _TORCH_MEAN)


def has_class_weights(node: Any) -> bool:
    """Whether `node` was made by a cross-entropy with a `weight`."""
    return operation_of(node).startswith("NllLoss") and compat.saved_value(node, "weight") is not None


def reduction_of(node: Any) -> str:
    """Return the operation that made `node`, with its `reduction` argument if it has one."""
    return f"{operation_of(node)} {compat.saved_value(node, 'reduction')}"


def _is_parameter(node: Any) -> bool:
    return hasattr(node, "variable")


def _children(node: Any) -> list[Any]:
    """Return the nodes of the operands of `node`, with None for one that needs no gradient."""
    return [child for child, _ in node.next_functions]


def _shape(edge: GradientEdge) -> tuple[int, ...]:
    return compat.result_shapes(edge.node)[edge.output_nr]


@dataclass
class Terms:
    """The terms that a loss adds up, sorted by how each must be weighted."""

    has_learner_loss: bool = False  # what `loss_func` returned is among them
    has_penalty: bool = False  # one depends on no item, such as a penalty on the weights
    has_others: bool = False  # one is neither of these, nor a mean over all rows
    means: dict[Any, float] = field(default_factory=dict)  # the nodes of means over all rows, and their divisors
    loss_coefficient: float = 0  # the constant that the learner's loss is multiplied by
    mean_coefficients: float = 0  # the sum of those of the means
    divisors: list[float] = field(default_factory=list)  # every scalar that a term is divided by


class GraphReader:
    """Reads autograd graphs that were built from the learner's current batch, which has `rows` items."""

    def __init__(self, learn: Any, rows: int) -> None:
        self.learn, self.rows = learn, rows

    @cached_property
    def _parameter_shapes(self) -> set[tuple[int, ...]]:
        return {tuple(sorted(p.shape)) for p in self.learn.model.parameters()}

    @cached_property
    def _full_counts(self) -> set[int]:
        """The sizes that a flattened input, target or prediction can have if no value was masked out."""
        shapes = [t.shape for t in nested.tensors((self.learn.xb, self.learn.yb, self.learn.pred))]
        return {math.prod(s[: k + 1]) for s in shapes if s[:1] == (self.rows,) for k in range(len(s))}

    def depends_on_items(self, *roots: Any) -> bool:
        """Whether a tensor with a row for each item went into `roots`."""
        for node in nodes_behind(roots):
            if operation_of(node) in _LAYERS:
                return True
            for shape in () if _is_parameter(node) else compat.result_shapes(node):
                if self.rows in shape and tuple(sorted(shape)) not in self._parameter_shapes:
                    return True
        return False

    def terms(self, loss: Tensor, learner_loss: Any = None) -> Terms:
        """Split `loss` into terms, through additions and constant factors. The node `learner_loss` is one term."""
        found, seen = Terms(), set()
        # Each node comes with the constant that it is multiplied by in `loss`, and the divisors in that constant.
        stack: list[tuple[Any, float, tuple[float, ...]]] = [(loss.grad_fn, 1.0, ())]
        while stack:
            node, factor, divisors = stack.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            operand = compat.saved_value(node, "other") if operation_of(node) == "Div" else None
            if operand is not None and torch.as_tensor(operand).numel() == 1:
                found.divisors.append(torch.as_tensor(operand).item())
            if node is learner_loss:
                found.has_learner_loss, found.loss_coefficient = True, factor
            elif divisor := _constant_divisor(node):
                stack.append((_children(node)[0], factor / abs(divisor), (*divisors, divisor)))
            elif self._is_linear(node):
                stack.extend((child, factor * _constant_factor(node), divisors) for child in _children(node))
            elif not self.depends_on_items(node):
                found.has_penalty = True
            elif (count := self._mean_over_rows(node, divisors)) is not None:
                found.means[node] = count
                found.mean_coefficients += factor * self._row_coefficient(node, count)
            elif (stacked := self._stacked_scalars(node)) is not None:
                stack.extend((child, factor, divisors) for child in _children(stacked))
            else:
                found.has_others = True
        return found

    def _row_coefficient(self, node: Any, count: float) -> float:
        """Return a number that differs between parts if the mean `node` hides a mask.

        A mask gives a flat tensor, or a sum that is then divided. Other shapes are ignored: padding changes them too.
        """
        edge = _first_input(node)
        if operation_of(node) != "Mean" and compat.saved_value(node, "reduction") != _TORCH_MEAN:
            return self.rows  # a sum, whose divisor is already in the constant
        return self.rows / count if edge and len(_shape(edge)) == 1 else 1

    def _is_linear(self, node: Any) -> bool:
        if operation_of(node) != "Mul":
            return operation_of(node) in _LINEAR
        factors = [child for child in _children(node) if child is not None]
        return len(factors) == 1 or not all(map(self.depends_on_items, factors))

    def _stacked_scalars(self, node: Any) -> Any:
        """Return the stack if `node` is `torch.stack(terms).sum()` or `.mean()`, which is another way to add terms."""
        if operation_of(node) in ("Sum", "Mean") and operation_of(child := _children(node)[0]) == "Stack":
            return child if len(compat.result_shapes(child)[0]) == 1 else None
        return None

    def _mean_over_rows(self, node: Any, divisors: tuple[float, ...]) -> float | None:
        """Return what `node` is divided by if it is a mean to which all rows contribute alike, and otherwise None."""
        if (edge := _first_input(node)) is None:
            return None
        operation, shape = operation_of(node), _shape(edge)
        count, reduction = math.prod(shape), compat.saved_value(node, "reduction")
        if operation.startswith("NllLoss"):
            count //= shape[min(1, len(shape) - 1)]
            if (weight := compat.saved_value(node, "total_weight")) is None or float(weight) != count:
                return None  # it has class weights or ignored targets
        if shape[:1] != (self.rows,) and count not in self._full_counts:
            return None
        if operation == "Mean" or reduction == _TORCH_MEAN:
            return count
        is_sum = operation == "Sum" or reduction is not None
        return next((divisor for divisor in divisors if is_sum and divisor in (self.rows, count)), None)

    def keeps_rows_apart(self, mean: Any) -> bool | None:
        """Whether the first row that `mean` averages depends on only one row of the model's activations.

        In a contrastive term it does not. Return None if `mean` does not use the learner's forward pass.
        """
        start = _first_input(mean)
        forward = set(nodes_behind(t.grad_fn for t in nested.tensors(self.learn.pred)))
        if start is None or start.node in forward or self.rows < 2:
            return True
        used = [
            GradientEdge(child, place)
            for node in nodes_behind([start.node])
            if node not in forward
            for child, place in node.next_functions
            if child in forward and not _is_parameter(child) and compat.result_shapes(child)[place][:1] == (self.rows,)
        ]
        if not used:
            return None
        latest = max(used, key=lambda edge: compat.creation_number(edge.node))  # so no layer's backward is run
        dtype = compat.result_dtype(start.node, start.output_nr)
        grad_output = torch.zeros(_shape(start), dtype=dtype, device=self.learn.loss.device)
        first_row = grad_output.view(-1)[: max(1, grad_output.numel() // self.rows)]
        first_row.copy_(torch.linspace(1, 2, len(first_row)))  # not uniform, which a softmax would cancel
        (gradient,) = torch.autograd.grad([start], [latest], [grad_output], retain_graph=True, allow_unused=True)
        return gradient is None or int(gradient.reshape(self.rows, -1).ne(0).any(1).sum()) <= 1


def _constant_divisor(node: Any) -> float | None:
    """Return the number or count that `node` divides by, or None if it is no such division."""
    if operation_of(node) != "Div" or any(child is not None for child in _children(node)[1:]):
        return None
    divisor = compat.saved_value(node, "other")
    is_number = not isinstance(divisor, Tensor) or divisor.dtype in (torch.int64, torch.float64)
    return float(divisor) if divisor is not None and is_number else None


def _constant_factor(node: Any) -> float:
    children = _children(node)
    if operation_of(node) != "Mul" or sum(child is not None for child in children) > 1:
        return 1.0
    factor = compat.saved_value(node, "self" if children[0] is None else "other")
    return 1.0 if factor is None else abs(float(factor))


def _first_input(node: Any) -> GradientEdge | None:
    return next((GradientEdge(child, place) for child, place in node.next_functions if child is not None), None)
