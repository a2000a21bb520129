"""Showing batches that are mappings, as those for a Hugging Face model are, with the collator's tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import fastai.interpret
import pandas as pd
import torch
from fastai.data.core import TfmdDL
from fastai.data.transforms import CategoryMap
from fastai.torch_core import display_df, to_cpu
from fastcore.basics import tuplify
from fastcore.foundation import L
from fastcore.imports import IN_NOTEBOOK
from torch import Tensor

from fastbatch import compat
from fastbatch.data.sources import stock
from fastbatch.output import say

_IGNORED = -100  # a label that does not count


@dataclass
class ModelHead:
    """What the labels stand for. `TransformersCallback` fills it in, and a loader shares it with its copies."""

    known: bool = False
    id2label: dict[int, str] = field(default_factory=dict)
    several_classes: bool = False  # for one item
    predicts_tokens: bool = False  # as a language model does


class _Texts(list[str]):
    """The inputs of a batch, in a type on which fastai's `plot_top_losses` can dispatch."""


class MappingView:
    """Stands in for the parts of a fastai loader that show and interpret batches, and that fail on a mapping."""

    NAMES = ("vocab", "items", "show_results", compat.BATCH_DECODER)  # what a loader looks up here

    def __init__(self, dl: Any) -> None:
        self.dl, self.head = dl, dl.model_head

    @staticmethod
    def replaces(dl: Any, name: str) -> bool:
        """Whether the stock loader `dl` has no `name` of the user's own, and no dataset that decodes its items."""
        is_stock = hasattr(dl, name) and hasattr(TfmdDL, name) and stock.inherits(dl, TfmdDL, name)
        return not hasattr(dl.dataset, "decode") if is_stock else not hasattr(dl, name)

    @property
    def vocab(self) -> Any:
        """The names of the classes, for `ClassificationInterpretation`."""
        ids, labels = _split(self.dl.one_batch())
        names = [name for _, name in sorted(self.head.id2label.items())]
        is_class = len(labels) == 1 and not labels[0].is_floating_point() and (ids is None or ids.ndim == 2)
        if not is_class or self.head.predicts_tokens or not 1 < len(set(names)) == len(names):
            raise AttributeError(
                "These loaders have no vocab, and ClassificationInterpretation has nothing to show: that takes one "
                "class for each item or token, and a name for each class in model.config.id2label. For the items "
                "with the highest loss, use Interpretation.from_learner(learn).top_losses()."
            )
        return CategoryMap(names, sort=False)

    @property
    def items(self) -> list[Any]:
        """The items, of which `Interpretation` predicts some again."""
        return [self.dl.dataset[i] for i in range(len(self.dl.dataset))]

    def show_batch(self, b: Any, max_n: int = 9, **options: Any) -> Any:
        """Show the texts of `b` and their targets."""
        return _display(self._columns(b, max_n), **options)

    def show_results(self, b: Any, out: Any, max_n: int = 9, **options: Any) -> Any:
        """Show the texts of `b`, their targets, and the decoded predictions `out`."""
        return _display(self._columns(b, max_n, tuplify(to_cpu(out))), **options)

    def _pre_show_batch(self, b: Any, max_n: int = 9) -> tuple[Any, Any, Any]:
        """Decode for `plot_top_losses`, which calls this with the targets, and again with the predictions."""
        self._refuse_language_model()
        _register_top_losses()
        columns = self._columns(b, max_n)
        return _Texts(columns["text"]), None, L(zip(*columns.values(), strict=True))

    def _refuse_language_model(self) -> None:
        if self.head.predicts_tokens:
            raise ValueError(
                "A language model has no results to show: it predicts each token from the true ones around it, and "
                "those predictions form no text. Use learn.model.generate, or learn.get_preds for the logits."
            )

    def _columns(self, b: Any, max_n: int, predicted: tuple[Tensor, ...] = ()) -> dict[str, list[Any]]:
        ids, labels = _split(b)
        tokenizer = getattr(self.dl.create_batch, "tokenizer", None)
        if tokenizer is None or ids is None or ids.ndim != 2:
            raise ValueError(
                "There is nothing to show of this batch: that takes a row of `input_ids` for each item, and a "
                "collate_fn that holds its `tokenizer`, as DataCollatorWithPadding(tokenizer) does. To see the "
                "tensors, use dls.one_batch()."
            )
        if predicted:
            self._refuse_language_model()
        columns: dict[str, list[Any]] = {"text": []}
        for i, row in enumerate(ids[:max_n]):
            columns["text"].append(tokenizer.decode([t for t in row.tolist() if t != tokenizer.pad_token_id]))
            for title, parts in (("target", labels), ("predicted", predicted)):
                if parts:
                    values, target = [part[i] for part in parts], (labels or parts)[0][i]
                    columns.setdefault(title, []).append(self._describe(tokenizer, row, values, target))
        return columns

    def _describe(self, tokenizer: Any, ids: Tensor, values: list[Tensor], target: Tensor) -> Any:
        """Return the labels or the predictions of one item in words. `target` tells which positions count."""
        value, names = values[0], self.head.id2label
        if len(values) == 2:  # the start and the end of an answer
            return tokenizer.decode(ids[int(value) : int(values[1]) + 1])
        if value.dtype is torch.bool or (self.head.several_classes and set(value.tolist()) <= {0, 1}):
            return [names.get(i, i) for i, chosen in enumerate(value.tolist()) if chosen]
        if value.is_floating_point() or len(names) == 1:
            return value.squeeze().tolist()
        if not value.ndim:
            return names.get(int(value), int(value))
        if self.head.predicts_tokens:
            return tokenizer.decode(value[value != _IGNORED])
        if not names or value.shape != ids.shape:
            return value[value != _IGNORED].tolist()
        rows = zip(tokenizer.convert_ids_to_tokens(ids.tolist()), value.tolist(), target.tolist(), strict=True)
        counted = ((token, v) for token, v, label in rows if label != _IGNORED and token != tokenizer.pad_token)
        return " ".join(f"{token}/{names.get(v, v)}" for token, v in counted)


def _split(b: Any) -> tuple[Tensor | None, tuple[Tensor, ...]]:
    """Return the `input_ids` and the labels of a batch. In a tuple, they may also stand side by side."""
    inputs, *labels = to_cpu((b,) if isinstance(b, Mapping) else b)
    if isinstance(inputs, Mapping):
        labels = labels or [inputs.get(key) for key in ("labels", "start_positions", "end_positions")]
        inputs = inputs.get("input_ids")
    is_tokens = isinstance(inputs, Tensor) and not inputs.is_floating_point()
    return inputs if is_tokens else None, tuple(each for each in labels if isinstance(each, Tensor))


def _display(columns: dict[str, list[Any]], *, show: bool = True, trunc_at: int = 150) -> Any:
    """Show a table with texts of at most `trunc_at` words, or with `show=False` return it."""
    table = pd.DataFrame({**columns, "text": [" ".join(text.split(" ")[:trunc_at]) for text in columns["text"]]})
    if not show:
        return table
    return display_df(table) if IN_NOTEBOOK else say(table.to_string())


@cache
def _register_top_losses() -> None:
    """Add a case to fastai's `plot_top_losses`. Its own for text would call the largest logit a probability."""

    def plot_top_losses(x: _Texts, y: Any, samples: Any, outs: Any, raws: Any, losses: Any, **options: Any) -> None:
        columns = {"text": x, "target": samples.itemgot(1), "predicted": outs.itemgot(0), "loss": losses.tolist()}
        _display({title: list(column) for title, column in columns.items()}, **options)

    fastai.interpret.plot_top_losses.dispatch(plot_top_losses)
