"""The loss that a model computes itself, and the formula behind it.

The formula tells which labels count, and which logits belong to each. It is found by computing the usual formulas from
the model's own logits, and keeping those that give the model's loss.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

IGNORED = -100  # a label that does not count
# The first three are cross-entropies. In the third, prompt tuning has put positions without labels in front.
CLASSES, NEXT_TOKEN, AFTER_PROMPT = "a class at each position", "the next token", "the next token, after a prompt"
_ELEMENTWISE: dict[str, Any] = {
    "squared error": functional.mse_loss,
    "binary cross-entropy": functional.binary_cross_entropy_with_logits,
}
_PROBLEM_TYPES = {"regression": "squared error", "multi_label_classification": "binary cross-entropy"}
_FORMULAS = (CLASSES, NEXT_TOKEN, AFTER_PROMPT, *_ELEMENTWISE)
_FIRST_CHECKS, _CHECK_EVERY = 10, 100  # in forward passes


def _fits(formula: str, logits: Any, labels: Any) -> bool:
    """Whether `formula` can be computed from tensors of these shapes and types."""
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)):
        return False
    if not (logits.ndim and labels.ndim and len(logits) == len(labels)):
        return False
    if formula in _ELEMENTWISE:
        return logits.numel() == labels.numel()
    if labels.is_floating_point() or logits.ndim < 2:
        return False
    if formula == CLASSES:
        return math.prod(logits.shape[:-1]) == labels.numel()
    if (logits.ndim, labels.ndim) != (3, 2):
        return False
    return logits.shape[1] == labels.shape[1] if formula == NEXT_TOKEN else logits.shape[1] > labels.shape[1]


def _aligned(formula: str, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of `logits` and `labels` in which each label is at the position of the logits that predict it."""
    if formula == NEXT_TOKEN:
        return logits[:, :-1], labels[:, 1:]
    if formula == AFTER_PROMPT:
        return logits[:, -labels.shape[1] - 1 : -1], labels
    return logits, labels.reshape(logits.shape if formula in _ELEMENTWISE else logits.shape[:-1])


def _counts(formula: str, labels: Tensor) -> Tensor:
    """Return how many labels of each row `formula` averages over."""
    labels = (labels[:, 1:] if formula == NEXT_TOKEN and labels.ndim > 1 else labels).unsqueeze(-1).flatten(1)
    return (torch.ones_like(labels, dtype=torch.bool) if formula in _ELEMENTWISE else labels != IGNORED).sum(1)


def _sums(formula: str, logits: Tensor, labels: Tensor, upcast: bool) -> Tensor:
    """Return the sum of the losses in each row, or infinity if some label is not a class.

    Under autocast on CUDA, `cross_entropy` does not `upcast` the logits, but only their `log_softmax`.
    """
    logits, labels = _aligned(formula, logits.detach(), labels.to(logits.device))
    if formula in _ELEMENTWISE:
        losses: Tensor = _ELEMENTWISE[formula](logits.float(), labels.float(), reduction="none")
        return losses.reshape(len(losses), -1).sum(1)
    classes = logits.shape[-1]
    if ((labels != IGNORED) & ((labels < 0) | (labels >= classes))).any():
        return torch.full((len(labels),), math.inf, device=logits.device)
    # Row by row, since a copy of a language model's logits may not fit in memory.
    dtype = torch.float32 if upcast else logits.dtype
    scores = (row.reshape(-1, classes).log_softmax(1, dtype=dtype).float() for row in logits)
    pairs = zip(scores, labels, strict=True)
    return torch.stack([functional.nll_loss(x, y.flatten().long(), reduction="sum") for x, y in pairs])


def _pairs(pred: Any, yb: Any) -> list[tuple[Any, Any]]:
    """Pair logits with labels. Question answering has two of each: for the start of the answer, and for its end."""
    logits = pred if isinstance(pred, tuple) else (pred,)
    return list(zip(logits, yb, strict=True)) if len(logits) == len(yb) else [(None, None)]


def _fitting(pred: Any, yb: Any) -> list[str]:
    return [formula for formula in _FORMULAS if all(_fits(formula, *pair) for pair in _pairs(pred, yb))]


def _totals(formula: str, pred: Any, yb: Any, upcast: bool = True) -> tuple[Tensor, Tensor]:
    """Return the sum of the losses in each row, and their number."""
    sums = torch.stack([_sums(formula, *pair, upcast) for pair in _pairs(pred, yb)]).sum(0)
    return sums, torch.stack([_counts(formula, labels) for labels in yb]).sum(0).to(sums.device)


def _distance(formula: str, pred: Any, yb: Any, loss: float) -> float:
    """Return how far the result of `formula` is from `loss`. NaN if the logits are not finite, and so tell nothing."""
    sums, counts = _totals(formula, pred, yb)
    total, count = sum(sums.tolist()), int(counts.sum())
    if not count:
        return 0 if not loss or math.isnan(loss) else math.inf
    if math.isnan(loss) and not math.isnan(total):
        return math.inf
    is_half = any(logits.dtype.itemsize == 2 for logits, _ in _pairs(pred, yb))
    totals = [total, sum(_totals(formula, pred, yb, upcast=False)[0].tolist())] if is_half else [total]
    return min(abs(each / count - loss) for each in totals)


class ModelLoss:
    """A `loss_func` that returns the loss of the model's last forward pass. Checkpoints store its attributes."""

    reduction = "mean"  # `get_preds(with_loss=True)` sets it to "none"

    def __init__(self) -> None:
        self.value: Tensor | None = None  # only while a batch runs
        self.formulas = _FORMULAS  # those that have given the model's loss, from the closest
        self.unknown = False  # none has, or some that divide by different numbers have. `formulas` is then a guess
        self.saw_several_rows = False  # in a batch that was compared
        self.passes = 0

    def __repr__(self) -> str:
        return "the model's own loss"

    def __call__(self, pred: Any, *yb: Any) -> Tensor:
        if self.value is None:
            raise RuntimeError(
                "learn.loss_func only hands on the loss that the model has computed for the batch under way. For "
                "other data, use learn.model(**inputs, labels=labels).loss or learn.get_preds(with_loss=True)."
            )
        if self.reduction != "none":
            return self.value.float()  # fastai's Recorder fails on any other type
        if self.unknown:
            raise ValueError(
                "with_loss=True needs the loss of each item, and this model's loss is not a plain mean from which "
                "that follows. Compute it from the logits and labels of get_preds(), or give the Learner a loss_func."
            )
        sums, counts = _totals(self.formulas[0], pred, yb)
        return sums / counts.clamp(min=1)

    def loss_by_rows(self, ybs: list[Any]) -> Any:
        """Return a loss function for the parts of the batch under way that have these labels, or None if none does."""

        def mean(pred: Any, *yb: Any) -> Tensor:
            sums, counts = _totals(self.formulas[0], pred, yb)
            return sums.sum() / counts.sum()

        if self.reduction == "none":
            return self
        return None if self.unknown or not all(self.count(yb, 1) for yb in ybs) else mean

    def assume(self, problem_type: str | None) -> None:
        """Decode by the `problem_type` in a model's config, until a batch with labels shows what its loss is."""
        if not self.passes and problem_type in _PROBLEM_TYPES:
            self.formulas = (_PROBLEM_TYPES[problem_type],)

    def decodes(self, logits: Any) -> Any:
        """Return the predicted classes, or the values themselves in a regression."""
        if isinstance(logits, tuple):
            return tuple(map(self.decodes, logits))
        if self.formulas[0] == "binary cross-entropy":
            return logits > 0
        return logits if self.formulas[0] in _ELEMENTWISE or logits.shape[-1] == 1 else logits.argmax(-1)

    def observe(self, loss: Tensor, pred: Any, yb: Any) -> None:
        """Compare the model's `loss` with the formulas: until one is left, in the first passes, and now and again."""
        self.passes += 1
        if self.unknown:
            return
        fitting = _fitting(pred, yb)
        settled = len(self.formulas) == 1 and self.formulas[0] in fitting
        if settled and self.passes > _FIRST_CHECKS and self.passes % _CHECK_EVERY:
            return
        value = float(loss.detach())
        distances = {formula: _distance(formula, pred, yb, value) for formula in fitting}
        if math.isinf(value) or any(map(math.isnan, distances.values())):
            return
        size = 0 if math.isnan(value) else abs(value)
        rounding = 4 * max(torch.finfo(loss.dtype).eps, torch.finfo(torch.float32).eps) * size
        closest = sorted(fitting, key=distances.__getitem__)
        matching = [formula for formula in closest if distances[formula] <= max(rounding, 2e-5 * size) + 1e-6]
        self.formulas = tuple([f for f in matching if f in self.formulas] or matching or closest[:1] or [CLASSES])
        self.saw_several_rows |= bool(matching) and int(_counts(matching[0], yb[0]).count_nonzero()) > 1
        tied = [f for f in self.formulas if f in matching and distances[f] <= distances[matching[0]] + rounding]
        self.unknown = not matching or len({int(_counts(formula, yb[0]).sum()) for formula in tied}) > 1

    def count(self, yb: Any, rows: int) -> int:
        """Return what the loss over a batch of `rows` items with these labels divides by."""
        if not all(isinstance(labels, Tensor) and labels.ndim for labels in yb):
            return rows
        return sum(int(_counts(self.formulas[0], labels).sum()) for labels in yb)

    def labelled(self, pred: Any, yb: Any) -> tuple[Tensor, Tensor] | None:
        """Return the labels that count, in one row, and the logits for each. None if the labels are not classes."""
        formula = self.formulas[0]
        if len(yb) != 1 or formula in _ELEMENTWISE or not _fits(formula, pred, yb[0]) or pred.shape[-1] == 1:
            return None
        logits, labels = _aligned(formula, pred, yb[0].to(pred.device))
        counted = labels != IGNORED
        return logits[counted], labels[counted]

    @property
    def predicts_next_token(self) -> bool:
        """Whether the model was seen to compare each label with the logits of the position before it."""
        return not self.unknown and self.formulas in ((NEXT_TOKEN,), (AFTER_PROMPT,))
