"""Passing mapping batches to a model as keyword arguments, and its logits to fastai's metrics and predictions."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from copy import copy
from typing import TYPE_CHECKING, Any

from fastai.callback.core import Callback
from fastcore.basics import detuplify
from torch import Tensor, bfloat16
from torch.nn import functional

if TYPE_CHECKING:
    from fastbatch.callback.transformers.model_loss import ModelLoss

#: The keys of the labels in a batch, by how many there are.
_LABEL_KEYS = {0: (), 1: ("labels",), 2: ("start_positions", "end_positions")}
_LABEL_PADDING = -100


def _read_output(output: Any) -> tuple[Any, Any]:
    """Return a model's loss, or None, and its logits. For a model without logits, return its other tensors."""
    if isinstance(output, Tensor):
        output = (output,)
    if isinstance(output, tuple | list) and not hasattr(output, "_asdict"):  # as with `return_dict=False`
        has_loss = isinstance(output[0], Tensor) and not output[0].ndim
        return output[0] if has_loss else None, detuplify(tuple(output[has_loss : has_loss + 1]))
    fields = output if isinstance(output, Mapping) else getattr(output, "_asdict", lambda: vars(output))()
    tensors = {name: value for name, value in fields.items() if isinstance(value, Tensor) and value.ndim}
    names = ["logits"] if "logits" in tensors else [name for name in tensors if name.endswith("logits")] or tensors
    return fields.get("loss"), detuplify(tuple(tensors[name] for name in names))


def _padded(batches: list[Any], value: float) -> list[Any]:
    """Pad the tensors of `batches` at the end of each axis but the first, so that they can be concatenated."""
    first = batches[0]
    if isinstance(first, tuple) and first:
        return list(zip(*(_padded(list(column), value) for column in zip(*batches, strict=True)), strict=True))
    if not isinstance(first, Tensor) or first.ndim < 2:
        return batches
    sizes = {axis: max(t.shape[axis] for t in batches) for axis in range(first.ndim - 1, 0, -1)}
    for i, t in enumerate(batches):  # in place, to hold only one batch twice
        batches[i] = functional.pad(t, [n for axis in sizes for n in (0, sizes[axis] - t.shape[axis])], value=value)
    return batches


class ModelFeeder(Callback):
    """Makes `learn.x` the model's keyword arguments, `learn.y` the labels and `learn.pred` the logits.

    The `wrap_` methods and `predict_through` take the place of the learner's, which they get as `inner`.
    """

    order = -90  # before any callback that reads the batch or the predictions

    def __init__(self, model_loss: "ModelLoss") -> None:
        self.model_loss = model_loss
        self._checked_keys: set[str] = set()

    # The batch

    def wrap_one_batch(self, inner: Callable[[int, Any], None], i: int, b: Any) -> None:
        inner(i, (b,) if isinstance(b, Mapping) else b)

    def before_batch(self) -> None:
        learn = self.learn
        if len(learn.xb) != 1 or not isinstance(learn.x, Mapping) or len(learn.yb) not in _LABEL_KEYS:
            raise TypeError(
                "TransformersCallback needs batches that are mappings of the model's arguments, such as "
                f"{{'input_ids': ..., 'labels': ...}}, and this one starts with a {type(learn.xb[0]).__name__}. Make "
                "each item a dict, and collate them with one of transformers' data collators."
            )
        inputs = dict(learn.x)
        if not learn.yb:
            keys = next((keys for keys in _LABEL_KEYS.values() if keys and inputs.keys() >= set(keys)), ())
            labels = tuple(inputs.pop(key) for key in keys)
            learn.yb = () if any(each is None for each in labels) else labels
        learn.xb = (inputs,)
        if not learn.yb and "gather_preds" not in vars(learn):
            raise ValueError(
                f"This batch has no `labels`, so the model cannot compute a loss. Its keys are {list(inputs)}. Rename "
                'the column of targets, as in dataset.rename_column("target", "labels"). For a language model, have '
                "DataCollatorForLanguageModeling make the labels. Only get_preds and predict work without them."
            )
        if not self._checked_keys.issuperset(inputs):
            self._check_columns(inputs)
            self._checked_keys.update(inputs)

    def _check_columns(self, inputs: dict[str, Any]) -> None:
        if isinstance(inputs.get("input_ids"), list):
            raise TypeError(
                "The `input_ids` of this batch are a list, and not one tensor. Give the loaders a collate_fn that "
                "pads the items, such as DataCollatorWithPadding(tokenizer)."
            )
        taken = inspect.signature(self.learn.model.forward).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values())
        texts = [key for key, x in inputs.items() if isinstance(x, list | tuple) and x and isinstance(x[0], str)]
        if extra := [key for key in (texts if takes_any else inputs) if key not in taken]:
            raise ValueError(
                f"This batch has the columns {extra}, which {type(self.learn.model).__name__} does not take. Remove "
                f"them once the texts are tokenized, as in dataset.remove_columns({extra})."
            )

    # The forward pass

    def wrap_do_one_batch(self, inner: Callable[[], None]) -> None:
        learn, model = self.learn, self.learn.model

        def call_once(inputs: Mapping[str, Any]) -> Any:
            learn.model = model
            return self._forward(inputs)

        learn.model = call_once  # fastai's first move is `learn.model(*learn.xb)`, so no callback sees this
        try:
            inner()
        finally:
            self.model_loss.value = None
            if learn.model is call_once:
                learn.model = model

    def _forward(self, inputs: Mapping[str, Any]) -> Any:
        """Run the model, keep its loss for `loss_func`, and return its logits."""
        learn, needs_loss = self.learn, self.learn.loss_func is self.model_loss
        labels = dict(zip(_LABEL_KEYS[len(learn.yb)], learn.yb, strict=True))
        loss, pred = _read_output(learn.model(**inputs, **(labels if self._takes(labels) else {})))
        if labels and isinstance(loss, Tensor) and loss.numel() == 1:
            self.model_loss.value = loss = loss.squeeze() if loss.ndim else loss
            self.model_loss.observe(loss, pred, learn.yb)
        elif labels and needs_loss:
            found = "no loss" if loss is None else "a loss that is not one number"
            raise ValueError(
                f"{type(learn.model).__name__} returned {found} for a batch with {list(labels)}. Load a model with a "
                "head for the task, as AutoModelForSequenceClassification does and AutoModel does not. Or give the "
                "Learner a loss_func, which gets the model's logits and the labels."
            )
        return pred

    def _takes(self, labels: Mapping[str, Any]) -> bool:
        """Whether the model accepts `labels`. One that is trained with the learner's own loss may not."""
        forward = self.learn.model.forward
        code = getattr(forward, "__code__", None)
        if code is None or code.co_flags & inspect.CO_VARKEYWORDS:  # as in transformers; a signature takes longer
            return True
        return inspect.signature(forward).parameters.keys() >= labels.keys()

    # Metrics

    def after_batch(self) -> None:
        """Leave a validation batch in which no label counts out of the metrics. Its loss is 0/0."""
        learn = self.learn
        counts_labels = not learn.training and learn.loss_func is self.model_loss and "gather_preds" not in vars(learn)
        if counts_labels and learn.yb and not self.model_loss.unknown and not self.model_loss.count(learn.yb, 1):
            learn.yb = ()

    def accumulate_labelled(self, accumulate: Callable[[Any], None], learn: Any) -> None:
        """Have a metric `accumulate` the labels that count, each with the logits that predict it."""
        if (labelled := self.model_loss.labelled(learn.pred, learn.yb)) is None:
            accumulate(learn)
            return
        if self.model_loss.unknown and learn.pred.ndim > 2:
            warnings.warn(
                "The model's loss does not show which logits belong to which label. fastai's metrics assume that the "
                f"logits predict {self.model_loss.formulas[0]}. To be sure, write the metric as a function of your "
                "own, which gets the logits and labels unchanged.",
                stacklevel=2,
            )
        logits, labels = labelled
        if len(labels):
            view = copy(learn)
            view.pred, view.yb = logits.float() if logits.dtype is bfloat16 else logits, (labels,)  # NumPy has none
            accumulate(view)

    # Predictions

    def after_validate(self) -> None:
        """Bring the batches of `get_preds` to one length, and keep only the model's main input, for fastai to join."""
        gathered = vars(self.learn).get("gather_preds")
        if gathered is None:
            return
        config = getattr(self.learn.model, "config", None)
        self.model_loss.assume(getattr(config, "problem_type", None))
        padding = {"inputs": getattr(config, "pad_token_id", None) or 0, "preds": 0, "targets": _LABEL_PADDING}
        for name, value in padding.items():
            if batches := vars(gathered).get(name):
                if name == "inputs":
                    batches[:] = [(self._main_input(inputs),) for (inputs,) in batches]
                batches[:] = _padded(batches, value)

    def _main_input(self, inputs: Mapping[str, Any]) -> Any:
        name = getattr(self.learn.model, "main_input_name", "input_ids")
        return inputs[name] if name in inputs else next(iter(inputs.values()))

    def predict_through(
        self, inner: Callable[..., Any], item: Any, rm_type_tfms: Any = None, with_input: bool = False
    ) -> Any:
        """Predict as fastai does, but without its decoding of the batch, which fails on a mapping.

        A text, or a pair of texts, is tokenized first, and its class is named.
        """
        texts = item if isinstance(item, tuple) else (item,)
        is_text = all(isinstance(text, str) for text in texts)
        items = [self._tokenized(texts) if is_text else item]
        dl = self.learn.dls.test_dl(items, rm_type_tfms=rm_type_tfms, num_workers=0)
        inputs, logits, _, decoded = self.learn.get_preds(dl=dl, with_input=True, with_decoded=True)
        found = (inputs, decoded, logits)
        inputs, decoded, logits = (tuple(t[0] for t in each) if isinstance(each, tuple) else each[0] for each in found)
        result = (self._named(decoded, logits) if is_text else decoded, decoded, logits)
        return (item if is_text else inputs, *result) if with_input else result

    def _tokenized(self, texts: tuple[str, ...]) -> dict[str, Any]:
        tokenizer = getattr(getattr(self.learn.dls.valid, "create_batch", None), "tokenizer", None)
        if tokenizer is None:
            raise TypeError(
                "predict cannot tokenize this text, since the loaders' collate_fn holds no `tokenizer`. Pass a "
                "tokenized item, as in learn.predict(tokenizer(text)), or use DataCollatorWithPadding(tokenizer)."
            )
        return dict(tokenizer(*texts, truncation=True))

    def _id2label(self) -> dict[int, str]:
        return dict(getattr(getattr(self.learn.model, "config", None), "id2label", None) or {})

    def _named(self, decoded: Any, logits: Any) -> Any:
        """Return the name of the predicted class, or the names if there are several. Anything else stays as it is."""
        names = self._id2label()
        if not isinstance(logits, Tensor) or logits.shape[-1:] != (len(names),) or decoded.is_floating_point():
            return decoded
        if decoded.shape == logits.shape:  # a yes or a no for each class
            return [names[i] for i, chosen in enumerate(decoded.tolist()) if chosen]
        return [names[i] for i in decoded.tolist()] if decoded.ndim else names[int(decoded)]
