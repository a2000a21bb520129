"""What there is to look at after training: the history, a figure, and the accuracy of each class."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fastbatch.cli import outputs
from fastbatch.cli.images import Split
from fastbatch.cli.messages import aligned, printable
from fastbatch.cli.split_names import TEST, VALID
from fastbatch.environment import find_rank_info
from fastbatch.output import say

_SHOWN = 30  # classes in the confusion matrix


class Epoch(NamedTuple):
    """A row of the history."""

    frozen: bool
    train_loss: float
    valid_loss: float
    accuracy: float


def report(learn: Any, out: Path, split: Split, history: Sequence[Epoch]) -> None:
    """Print the accuracies, and write the history and the figure beside the model `out`. Every rank must call this."""
    results = {VALID: _results(learn, learn.dls.valid)}
    if split.test:
        dl = learn.dls.test_dl(split.test, with_labels=True, fast_images=False, cache=False)  # as the export would
        results[TEST] = _results(learn, dl)
    columns = [_accuracies(each, len(split.classes)) for each in results.values()]
    say(aligned([["accuracy", *results], *zip(split.classes, *columns, strict=True)]))
    if split.test:
        say(f"Test accuracy {results[TEST].right.mean():.2%}.")
    valid = results[VALID]
    chance = valid.actual.value_counts(normalize=True).max()
    if is_at_chance(valid.right.mean(), chance, len(valid)):
        say(
            "The model is not clearly better than chance: always naming the largest class scores "
            f"{chance:.2%} in validation. Check the labels, raise --epochs, or try --lr find."
        )
    table, figure = outputs.beside(out, outputs.HISTORY), outputs.beside(out, outputs.FIGURE)
    if find_rank_info().rank == 0:
        rows = [(i, row.frozen, *(float(f"{value:.6g}") for value in row[1:])) for i, row in enumerate(history)]
        outputs.write_table(table, [("epoch", *Epoch._fields), *rows])
        _write_figure(figure, history, split.classes, valid)
    say(printable(f"Wrote {table.name} and {figure.name} beside the model."))
    say(printable(f"Validation accuracy {valid.right.mean():.2%}. Exported to {out}"))


def is_at_chance(accuracy: float, chance: float, n: int) -> bool:
    """Whether a model makes mistakes on `n` images, and beats `chance` by two standard errors at most."""
    return accuracy < 1 and accuracy <= chance + 2 * math.sqrt(chance * (1 - chance) / n)


def _results(learn: Any, dl: Any) -> pd.DataFrame:
    """Return for each image the numbers of its `actual` and `predicted` class, and whether that is `right`."""
    preds, targets = learn.get_preds(dl=dl)
    actual, predicted = targets.numpy(), preds.argmax(1).numpy()
    return pd.DataFrame({"actual": actual, "predicted": predicted, "right": actual == predicted})


def _accuracies(results: pd.DataFrame, n_classes: int) -> list[str]:
    counts = results.groupby("actual").right.agg(["sum", "size"]).reindex(range(n_classes), fill_value=0)
    return [f"{right} of {n}  {right / n:6.1%}" if n else "-" for right, n in counts.to_numpy()]


def _write_figure(path: Path, history: Sequence[Epoch], classes: Sequence[str], results: pd.DataFrame) -> None:
    """Draw the losses and the confusion matrix side by side."""
    height = max(4.5, 2.5 + 0.27 * min(len(classes), _SHOWN))
    figure = Figure(figsize=(5 + height * 1.1, height), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[5, height * 1.1])
    _draw_losses(left, history)
    _draw_confusion(right, classes, results)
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


def _draw_confusion(axes: Any, classes: Sequence[str], results: pd.DataFrame) -> None:
    errors = np.bincount(
        results.loc[~results.right, ["actual", "predicted"]].to_numpy().ravel(), minlength=len(classes)
    )
    shown = sorted(np.argsort(-errors, kind="stable")[:_SHOWN])
    pairs = results.value_counts(["actual", "predicted"])
    counts = np.array([[pairs.get((actual, predicted), 0) for predicted in shown] for actual in shown])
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
