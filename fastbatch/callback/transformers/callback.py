"""Training a Hugging Face model with its own collator and its own loss."""

# %% ../../../nbs/huggingface.ipynb #api
import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from fastai.learner import AvgMetric
from fastai.metrics import AccumMetric
from fastcore.imports import noop

from fastbatch import compat, fastai_patches
from fastbatch.callback.transformers.feeder import ModelFeeder
from fastbatch.callback.transformers.model_loss import ModelLoss
from fastbatch.data.loader import PlannedLoader
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.wrapper import Body, Method, OneBatch, Position
from fastbatch.step.handlers import DeclaredWeight
from fastbatch.utils import checks, rng
from fastbatch.utils.packages import package_of
from fastbatch.utils.patches import patched
from fastbatch.utils.rollback import rolled_back

#: The methods of an exported learner that go through its `ModelFeeder`, and the method of the feeder for each.
_FED_METHODS = {
    "one_batch": "wrap_one_batch",
    compat.LOOP_METHODS["compute"]: "wrap_do_one_batch",
    "predict": "predict_through",
}


class TransformersLoss(ModelLoss, DeclaredWeight):
    """The model's own loss, which tells ranks and micro-batches what it divides by."""

    def weight_of(self, learn: Any, rows: int) -> float:
        return self.count(learn.yb, rows)

    def holds(self, learn: Any) -> bool:
        """On one row, a sum or a mean with class weights may equal a plain mean. The library's models use neither."""
        model = learn.model.get_base_model() if package_of(type(learn.model)) == "peft" else learn.model
        return not self.unknown and (self.saw_several_rows or package_of(type(model).forward) == "transformers")


class TransformersCallback(ModelFeeder, HookedCallback):
    """Feeds mapping batches to a Hugging Face model, takes its loss and logits, and counts its labels.

    The `Learner` then needs no `loss_func`. If it has one, that gets the logits and the labels, and is used instead.
    """

    position = Position.TRANSFORMERS
    brings_loss = True

    def __init__(self, **unknown: Any) -> None:
        checks.known_options("TransformersCallback", unknown, [])
        super().__init__(TransformersLoss())
        self._checked_loss: Any = self.model_loss
        fastai_patches.allow_no_loss_func()

    def __setattr__(self, name: str, value: Any) -> None:
        before = self.learn
        if name == "learn" and value is not None:
            _remove_exported_feeder(value)
        super().__setattr__(name, value)
        if name == "learn" and value is not None and value.loss_func is noop:
            value.loss_func = self.model_loss
        elif name == "learn" and value is None and before is not None and before.loss_func is self.model_loss:
            before.loss_func = noop
        if name == "learn" and value is not None:
            self._describe_head()

    def after_validate(self) -> None:
        super().after_validate()
        self._describe_head()

    def _describe_head(self) -> None:
        """Tell the loaders what the labels stand for. fastai asks them, and not the model, when it shows results."""
        model = self.learn.model
        problem_type = getattr(getattr(model, "config", None), "problem_type", None)
        for dl in getattr(self.learn.dls, "loaders", ()):
            if isinstance(dl, PlannedLoader):
                dl.model_head.known, dl.model_head.id2label = True, self._id2label()
                dl.model_head.several_classes = problem_type == "multi_label_classification"
                dl.model_head.predicts_tokens = getattr(model, "get_output_embeddings", lambda: None)() is not None

    def wrap_method(self, inner: Method, name: str, /, *args: Any, **kwargs: Any) -> Any:
        ours: dict[str, Method] = {"predict": self.predict_through, "summary": self._summary, "export": self._export}
        return ours[name](inner, *args, **kwargs) if name in ours else inner(*args, **kwargs)

    def _summary(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Give fastai the batch in a tuple, from which it takes the inputs, and the main input first."""
        train = self.learn.dls.train
        if not isinstance(batch := train.one_batch(), Mapping):
            return inner(*args, **kwargs)
        main = self._main_input(batch)
        keys = sorted((key for key in batch if torch.is_tensor(batch[key])), key=lambda key: batch[key] is not main)
        with patched(train, one_batch=lambda: ({key: batch[key] for key in keys},)):
            return inner(*args, **kwargs)

    def after_pred(self) -> None:
        """Refuse a loss of the user's that would teach a causal language model to repeat its input."""
        learn = self.learn
        if learn.loss_func is self._checked_loss or not (learn.yb and self.model_loss.predicts_next_token):
            return
        if learn.loss_func is not self.model_loss and learn.pred.shape[1] == learn.y.shape[1]:
            logits, losses = learn.pred[:1].detach().float(), []
            for first in (0, 1):  # no logits predict the first token, so it must not matter
                labels = learn.y[:1].clone()
                labels[:, 0] = first
                with rolled_back(learn.loss_func), rng.fork_rng(0, cuda=True):
                    losses.append(learn.loss_func(logits, labels))
            if not torch.allclose(losses[0], losses[1], rtol=0, atol=0, equal_nan=True):
                raise ValueError(
                    "This model's logits predict the next token, but the Learner's loss_func compares them with the "
                    "label of the same position. Leave loss_func out to use the model's own loss, or have it compare "
                    "logits[:, :-1] with labels[:, 1:]."
                )
        self._checked_loss = learn.loss_func

    # Metrics. Ranks send each other the sums of an `AvgMetric` after each batch, and for an `AccumMetric` the batch
    # itself, which they show to the `accumulate` that it had when the pass began.

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        with _counting_labels(self, self.learn.metrics, AvgMetric):
            super().wrap_one_batch(inner, i, b)

    def wrap_pass(self, inner: Body, training: bool) -> None:
        with _counting_labels(self, self.learn.metrics, AccumMetric):
            inner()

    def _export(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Export the learner with a plain callback in place of this one."""
        learn, loss = self.learn, _standalone(ModelLoss)()
        vars(loss).update(vars(self.model_loss), value=None)
        feeder = _standalone(ModelFeeder)(loss)
        feeder.learn = learn
        held = {name: partial(getattr(feeder, hook), getattr(learn, name)) for name, hook in _FED_METHODS.items()}
        held[feeder.name], held["cbs"] = feeder, learn.cbs + feeder
        held["loss_func"] = loss if learn.loss_func is self.model_loss else learn.loss_func
        with patched(learn, **held), _counting_labels(feeder, learn.metrics, AvgMetric, AccumMetric):
            return inner(*args, **kwargs)


@contextmanager
def _counting_labels(feeder: ModelFeeder, metrics: Any, *kinds: type) -> Iterator[None]:
    """Show fastai's metrics of these `kinds` only the labels that count. The user's own see the batch as it is."""
    with ExitStack() as stack:
        for metric in metrics.items:
            function = getattr(metric.func, "func", metric.func) if type(metric) in kinds else None
            if package_of(function) in ("fastai", "sklearn"):
                stack.enter_context(patched(metric, accumulate=partial(feeder.accumulate_labelled, metric.accumulate)))
        yield


@cache
def _standalone(kind: type) -> Any:
    """Return a copy of the class `kind` that is pickled with its code, as if the user's script had defined it."""
    names: dict[str, Any] = {"__name__": "__main__"}
    exec(compile(inspect.getsource(inspect.getmodule(kind) or kind), "<export>", "exec"), names)
    return names[kind.__name__]


def _remove_exported_feeder(learn: Any) -> None:
    """Undo `_export` in a learner that was loaded, so that a `TransformersCallback` can take over."""
    if (feeder := vars(learn).get("model_feeder")) is None:
        return
    learn.remove_cb(feeder)
    if learn.loss_func is feeder.model_loss:
        learn.loss_func = noop
    for metric in learn.metrics:
        vars(metric).pop("accumulate", None)
    Hooks.of(learn).patcher.uninstall()  # until the callback is attached
    for name in _FED_METHODS:
        del vars(learn)[name]
