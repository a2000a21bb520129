"""Taking the state of a fit out of a learner, and putting it back."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from fastai.callback.fp16 import NonNativeMixedPrecision
from fastai.callback.tracker import TrackerCallback
from fastai.callback.training import GradientAccumulation
from fastcore.foundation import L
from torch import Tensor

from fastbatch import nested, rng
from fastbatch.checkpoint.files import plain
from fastbatch.parameters import load_optimizer, named_parameters
from fastbatch.plan import derive_seed

_PROGRESS = ("train_iter", "pct_train", "smooth_loss", "loss")
_RECORDS = ("lrs", "iters", "losses", "values", "metric_names", "hps")


def _plain_attributes(obj: Any, names: Any = None) -> dict[str, Any]:
    """Those attributes of `obj` that a checkpoint can hold."""
    found = {}
    for name, value in vars(obj).items():
        if names is None or name in names:
            with suppress(TypeError):
                found[name] = plain(value)
    return found


def _numbered(objects: Any) -> Iterator[tuple[str, Any]]:
    """Each object under its class's name, counted if there are several: a name that a rerun will give it too."""
    counts: dict[str, int] = {}
    for obj in objects:
        kind = type(obj).__name__
        counts[kind] = counts.get(kind, -1) + 1
        yield f"{kind}.{counts[kind]}", obj


def _keeps_own_state(cb: Any) -> bool:
    # Looked up statically, since a callback passes unknown names on to the model, which has both.
    return all(inspect.getattr_static(cb, name, None) for name in ("state_dict", "load_state_dict"))


def _callback_state(cb: Any) -> Any:
    if _keeps_own_state(cb):
        return plain(cb.state_dict())
    if isinstance(cb, TrackerCallback):
        return _plain_attributes(cb, ("best", "new_best", "wait"))
    if isinstance(cb, NonNativeMixedPrecision):
        return _plain_attributes(cb, ("loss_scale", "count"))
    return _plain_attributes(cb, ("count",) if isinstance(cb, GradientAccumulation) else ("hps",))


def shared_state(learn: Any) -> dict[str, Any]:
    """What is the same on all ranks, apart from the weights and the optimizer."""
    recorder, scaler = learn.recorder, vars(learn).get("scaler")
    records = _plain_attributes(recorder, _RECORDS)
    records["losses"] = [float(loss) for loss in records.get("losses", ())]
    return {
        "progress": _plain_attributes(learn, _PROGRESS),
        "recorder": records,
        "smooth_loss": _plain_attributes(recorder.smooth_loss),
        "metrics": [_plain_attributes(metric) if recorder.train_metrics else {} for metric in learn.metrics],
        "callbacks": {
            name: state for name, cb in _numbered(learn.cbs) if cb is not recorder and (state := _callback_state(cb))
        },
        "scaler": None if scaler is None else plain(scaler.state_dict()),
        "trainable": [p.requires_grad for p in named_parameters(learn).values()],
        "has_gradient": [p.grad is not None for p in named_parameters(learn).values()],
    }


def trained_state(learn: Any) -> dict[str, Any]:
    """The weights and the optimizer. Nothing is copied."""
    weights = {name: plain(t) for name, t in learn.model.state_dict().items()}
    others = {name: plain(p) for name, p in named_parameters(learn).items() if name not in weights}
    return {
        "model": weights,
        "other_parameters": others,
        "optimizer": plain(learn.opt.state_dict()),
        "frozen_idx": learn.opt.frozen_idx,
    }


def rank_state(learn: Any) -> dict[str, Any]:
    """What each rank has for itself: random state, gradients on their way to a step, and an RNN's hidden state."""
    grads = {name: p.grad for name, p in named_parameters(learn).items() if p.grad is not None and p.grad.any()}
    carried = {
        name: _plain_attributes(module, ("hidden", "h", "bs"))
        for name, module in learn.model.named_modules()
        if hasattr(module, "reset")
    }
    state: dict[str, Any] = nested.detached(plain({"gradients": grads, "hidden": carried}))
    return {**state, "random": plain(rng.get_state(cuda=True))}


def restore(learn: Any, saved: Mapping[str, Any], rank: int, world: int) -> None:
    """Put a checkpoint into `learn`, on one of `world` ranks."""
    device = next(learn.model.parameters()).device

    def here(x: Any) -> Any:
        return nested.map_tensors(lambda t: t.to(device) if t.ndim else t, x)

    learn.model.load_state_dict(saved["model"])
    for name, value in saved["other_parameters"].items():
        named_parameters(learn)[name].detach().copy_(value)
    load_optimizer(learn.opt, saved["optimizer"], device)
    learn.opt.frozen_idx = saved["frozen_idx"]
    _restore_records(learn, saved)
    for name, cb in _numbered(learn.cbs):
        if (state := saved["callbacks"].get(name)) is not None:
            (cb.load_state_dict if _keeps_own_state(cb) else vars(cb).update)(here(state))
    if saved["scaler"] and vars(learn).get("scaler") is not None:
        learn.scaler.load_state_dict(saved["scaler"])

    ranks = saved["ranks"]
    own = ranks[rank] if len(ranks) == world else _on_another_layout(ranks)
    parameters = named_parameters(learn).items()
    for (name, p), trainable, has_gradient in zip(parameters, saved["trainable"], saved["has_gradient"], strict=True):
        p.requires_grad_(trainable)
        # fastai's optimizers go on moving a frozen parameter whose gradient is zero and not None.
        p.grad = torch.zeros_like(p).add_(here(own["gradients"].get(name, 0))) if has_gradient else None
    for name, module in learn.model.named_modules():
        vars(module).update(here(own["hidden"].get(name, {})))
    if len(ranks) == world:
        rng.set_state(own["random"])
    else:
        rng.seed_cpu(seed := derive_seed(*ranks[0]["random"]["random"][1][:4], learn.train_iter, rank))
        torch.manual_seed(2**32 + seed)  # which `rng.chosen_seed` does not take for the user's


def _on_another_layout(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Gradients are averaged over ranks in the end, so every new rank can start from that average."""
    gradients: dict[str, Tensor] = {}
    for state in ranks:
        for name, grad in state["gradients"].items():
            gradients[name] = gradients.get(name, 0) + grad / len(ranks)
    return {"gradients": gradients, "hidden": {}}


def _restore_records(learn: Any, saved: Mapping[str, Any]) -> None:
    recorder, records = learn.recorder, saved["recorder"]
    vars(learn).update(saved["progress"])
    vars(recorder).update(records, metric_names=L(records["metric_names"]), values=[L(v) for v in records["values"]])
    recorder.losses = list(torch.tensor(records["losses"], dtype=saved["smooth_loss"]["val"].dtype))
    vars(recorder.smooth_loss).update(saved["smooth_loss"])
    for metric, state in zip(learn.metrics, saved["metrics"], strict=True):
        vars(metric).update(state)
    if recorder.values:
        learn.final_record = recorder.values[-1]
