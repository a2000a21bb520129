"""The arithmetic that combines the losses of slices or micro-batches into the loss of the whole batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import reduce
from operator import or_
from typing import Any


class AddedTerms(IntFlag):
    """How the terms that callbacks have added to a loss are weighted."""

    NONE = 0
    BY_ROWS = 1  # as means over items
    LIKE_LOSS = 2  # by the declared weight of the loss itself


@dataclass(frozen=True)
class Part:
    """The size and loss of a slice, of a micro-batch, or of the whole batch that they make up."""

    rows: float = 0  # the number of items; 0 on an idle rank
    weight: float = 0  # what a mean loss over these items divides by
    loss: Any = 0.0
    is_sum: bool = False
    added_loss: Any = 0.0  # what callbacks have added to `learn.loss`; taken to be a mean over items
    added_terms: AddedTerms = AddedTerms.NONE
    # The sum of the constants that callbacks have multiplied the terms by. A constant that differs between parts
    # hides a count, and makes this NaN in the whole.
    coefficients: float = 0
    clamped: bool = False  # the weight is 0, and the loss was divided by 1 instead

    @property
    def divisor(self) -> float:
        """What the loss was divided by, or 0 if the part does not count."""
        return self.weight or float(self.clamped)

    def share_of(self, whole: "Part") -> float:
        """Return what this part's loss is multiplied by in the loss of `whole`."""
        return 1.0 if self.is_sum else self.divisor / (whole.weight or 1)


def combine(parts: Sequence[Part]) -> Part:
    """Return the whole that `parts` make up, with the loss that one forward pass over it would give."""
    rows, weight = sum(p.rows for p in parts), sum(p.weight for p in parts)
    is_sum = any(p.is_sum for p in parts)
    if is_sum:
        loss = sum(p.loss for p in parts if p.rows and (p.is_sum or p.weight))
    elif not weight:  # with no weight at all, the loss is NaN here as it is for the undivided batch
        loss = sum(p.loss for p in parts if p.rows)
    else:
        loss = sum(p.loss * (p.divisor / weight) for p in parts if p.divisor)
    added_loss = sum(p.added_loss * (p.rows / rows) for p in parts if p.rows)
    added_terms = reduce(or_, (p.added_terms for p in parts))
    first, *others = [p.coefficients for p in parts if p.coefficients] or [0]
    coefficients = first if all(math.isclose(first, other, rel_tol=1e-6) for other in others) else math.nan
    clamped = not weight and any(p.clamped for p in parts)
    return Part(rows, weight, loss, is_sum, added_loss, added_terms, coefficients, clamped)
