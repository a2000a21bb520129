"""What there is to look at after training: the history, a figure, and the accuracy of each class."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastbatch.cli import outputs
from fastbatch.cli.messages import aligned, printable

_SHOWN = 30  # classes in the confusion matrix

#: For each pair of an actual and a predicted class, by their numbers, how many images have it.
Confusion = Counter[tuple[int, int]]


class Epoch(NamedTuple):
    """A row of the history."""

    frozen: bool
    train_loss: float
    valid_loss: float
    accuracy: float


def confusion_of(learn: Any, dl: Any) -> Confusion:
    """Run the model on a labelled loader. Every rank must call this, and gets the whole result."""
    preds, targets = learn.get_preds(dl=dl)
    return Counter(zip(targets.tolist(), preds.argmax(1).tolist(), strict=True))


def accuracy(confusion: Confusion) -> float:
    """Return the share of all images that got their class."""
    return sum(n for (actual, predicted), n in confusion.items() if actual == predicted) / confusion.total()


def chance(confusion: Confusion) -> float:
    """Return the accuracy of always naming the largest class."""
    return max(Counter(actual for actual, _ in confusion.elements()).values()) / confusion.total()


def is_at_chance(confusion: Confusion) -> bool:
    """Whether the model makes mistakes, and beats `chance` by two standard errors at most."""
    reached, share = accuracy(confusion), chance(confusion)
    return reached < 1 and reached <= share + 2 * math.sqrt(share * (1 - share) / confusion.total())


def accuracy_table(classes: Sequence[str], splits: dict[str, Confusion]) -> str:
    """Return the accuracy of each class in each of the `splits`."""
    columns = []
    for confusion in splits.values():
        totals = Counter[int]()
        for (actual, _), n in confusion.items():
            totals[actual] += n
        counts = [(confusion[i, i], totals[i]) for i in range(len(classes))]
        columns.append([f"{right} of {n}  {right / n:6.1%}" if n else "-" for right, n in counts])
    return aligned([["accuracy", *splits], *zip(classes, *columns, strict=True)])


def write_history(path: Path, history: Sequence[Epoch]) -> None:
    """Write a row for each epoch, numbered through both stages of a fine-tune."""
    rows = [(i, row.frozen, *(float(f"{value:.6g}") for value in row[1:])) for i, row in enumerate(history)]
    outputs.write_table(path, [("epoch", *Epoch._fields), *rows])


def write_figure(path: Path, history: Sequence[Epoch], classes: Sequence[str], confusion: Confusion) -> None:
    """Draw the losses and the confusion matrix side by side."""
    height = max(4.5, 2.5 + 0.27 * min(len(classes), _SHOWN))
    figure = Figure(figsize=(5 + height * 1.1, height), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[5, height * 1.1])
    _draw_losses(left, history)
    _draw_confusion(right, classes, confusion)
    with outputs.replacing(path) as temporary, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(temporary, format="png", dpi=120)


def _draw_losses(axes: Any, history: Sequence[Epoch]) -> None:
    axes.plot([row.train_loss for row in history], marker="o", label="training (smoothed)")
    axes.plot([row.valid_loss for row in history], marker="s", label="validation")
    if frozen := sum(row.frozen for row in history):
        axes.axvspan(-0.5, frozen - 0.5, color="0.92", label="only the head is trained")
    axes.set(title="Loss at the end of each epoch", xlabel="epoch", xlim=(-0.5, len(history) - 0.5), ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()


def _draw_confusion(axes: Any, classes: Sequence[str], confusion: Confusion) -> None:
    errors = Counter[int]()
    for pair, n in confusion.items():
        errors.update(dict.fromkeys(pair, n) if pair[0] != pair[1] else {})
    shown = sorted(sorted(range(len(classes)), key=lambda i: -errors[i])[:_SHOWN])
    counts = np.array([[confusion[actual, predicted] for predicted in shown] for actual in shown])
    shares = counts / counts.sum(1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for (row, column), n in np.ndenumerate(counts):
        colour = "white" if shares[row, column] > 0.55 else "black"
        axes.text(column, row, n or "", ha="center", va="center", color=colour, size=10 if len(shown) < 13 else 7)
    names = [name if len(name) <= 24 else f"{name[:23]}…" for name in (printable(classes[i]) for i in shown)]
    # A name between dollar signs would be read as a formula.
    axes.set_xticks(range(len(shown)), names, rotation=45, ha="right", rotation_mode="anchor", parse_math=False)
    axes.set_yticks(range(len(shown)), names, parse_math=False)
    part = f": the {_SHOWN} most confused of {len(classes):,} classes" if len(classes) > _SHOWN else ""
    axes.set(title=f"Validation images{part}", xlabel="predicted", ylabel="actual")
