"""The arithmetic that combines the losses of slices or micro-batches into the loss of the whole batch.

The share of a mean is the part's *weight* (what its loss divides by: items, tokens, class weights) over the total
weight: with 3 labels in one part and 9 in the other, the shares are 1/4 and 3/4. The share of a sum is 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Part:
    """The size and loss of a slice, of a micro-batch, or of the whole batch that they make up."""

    rows: float = 0  # the number of items; 0 on an idle rank
    weight: float = 0  # what a mean loss over these items divides by
    loss: Any = 0.0
    added_loss: Any = 0.0  # what callbacks have added to `learn.loss`, if that is a mean over items
    is_sum: bool = False
    clamped: bool = False  # the weight is 0, and the loss was divided by 1 instead
    adds_term: bool = False  # a callback has added a term to the loss, and nothing says what that divides by

    def share_of(self, whole: "Part") -> float:
        """Return what this part's loss is multiplied by in the loss of `whole`."""
        return float(self.rows > 0) if self.is_sum else (self.weight or self.clamped) / (whole.weight or 1)


def combine(parts: Sequence[Part]) -> Part:
    """Return the whole that `parts` make up, with the loss that one forward pass over it would give."""
    parts = [p for p in parts if p.rows]
    whole = Part(sum(p.rows for p in parts), sum(p.weight for p in parts))
    # A part with no weight may have a loss of 0/0. If no part has any, so has the undivided batch.
    counted = [p for p in parts if p.share_of(whole)]
    loss = sum(p.loss * p.share_of(whole) for p in counted) if counted else sum(p.loss for p in parts)
    added_loss = sum(p.added_loss * (p.rows / whole.rows) for p in parts)
    is_sum, clamped = any(p.is_sum for p in parts), not whole.weight and any(p.clamped for p in parts)
    return Part(whole.rows, whole.weight, loss, added_loss, is_sum, clamped, any(p.adds_term for p in parts))
