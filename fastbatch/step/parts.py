"""The parts of a batch, and the whole that they make."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import reduce
from operator import or_
from typing import Any


class Added(IntFlag):
    """How the terms that callbacks have added to a loss are weighted."""

    NOTHING = 0
    BY_ROWS = 1
    AS_THE_LOSS = 2


@dataclass(frozen=True)
class Part:
    """A rank's slice, a micro-batch, or the whole that they make."""

    rows: float = 0
    weight: float = 0  # what a mean loss over it divides by
    loss: Any = 0.0
    is_sum: bool = False
    added: Any = 0.0  # to `learn.loss` by callbacks; taken to be a mean over rows
    terms: Added = Added.NOTHING
    factors: float = 0  # that callbacks have multiplied by; NaN in a whole whose parts differ in them
    clamped: bool = False  # its weight is 0, and its loss was divided by 1 in place of that

    @property
    def divisor(self) -> float:
        """What the loss was divided by, or 0 if it counts for nothing."""
        return self.weight or float(self.clamped)

    def share_of(self, whole: "Part") -> float:
        """What this part's loss is multiplied by in the loss of `whole`."""
        return 1.0 if self.is_sum else self.divisor / (whole.weight or 1)


def combine(parts: Sequence[Part]) -> Part:
    """The whole that `parts` make, with the loss that one pass over it would give."""
    rows, weight = sum(p.rows for p in parts), sum(p.weight for p in parts)
    is_sum = any(p.is_sum for p in parts)
    if is_sum:
        loss = sum(p.loss for p in parts if p.rows and (p.is_sum or p.weight))
    elif not weight:  # with no weight at all, the loss is NaN here as it is in one pass
        loss = sum(p.loss for p in parts if p.rows)
    else:
        loss = sum(p.loss * (p.divisor / weight) for p in parts if p.divisor)
    added = sum(p.added * (p.rows / rows) for p in parts if p.rows)
    first, *others = [p.factors for p in parts if p.factors] or [0]
    factors = first if all(math.isclose(first, other, rel_tol=1e-6) for other in others) else math.nan
    terms = reduce(or_, (p.terms for p in parts))
    return Part(rows, weight, loss, is_sum, added, terms, factors, not weight and any(p.clamped for p in parts))
