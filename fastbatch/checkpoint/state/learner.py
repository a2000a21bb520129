"""Saving and restoring what every fit has: weights, optimizer, gradients, histories and random state."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from fastai.callback.schedule import ParamScheduler
from fastcore.foundation import L
from torch import Tensor
from torch.nn.parameter import is_lazy

from fastbatch.checkpoint import inspection, stored_names
from fastbatch.checkpoint.files import plain
from fastbatch.checkpoint.state import owners
from fastbatch.checkpoint.state.encoding import digest_of
from fastbatch.plan import derive_seed
from fastbatch.utils import nested, rng
from fastbatch.utils.parameters import device_of, load_optimizer, named_parameters
from fastbatch.utils.tensors import detach_plain

_PROGRESS = ("train_iter", "pct_train", "smooth_loss", "loss")
_MAX_BUFFER_VALUES = 2**24  # of one buffer that is stored for each rank


class Histories:
    """Turns the lists to which fastai adds a number in every step into tensors, converting only what is new."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, Tensor]] = {}  # by the list's id: the last member seen, and the tensor

    def packed(self, values: Any) -> Any:
        """Return a list of numbers or of scalar tensors as one tensor, and any other list as plain data."""
        last, known = self._known.get(id(values), (None, torch.empty(0)))
        if not 0 < len(known) <= len(values) or values[len(known) - 1] is not last:
            known = torch.empty(0)
        new = list(values[len(known) :])
        if not new:
            return known
        kinds = set(map(type, new))
        if all(issubclass(kind, Tensor) for kind in kinds) and not new[0].ndim:
            tail = detach_plain(torch.stack(new)).cpu()
        elif all(issubclass(kind, int | float | np.number | Tensor) for kind in kinds):
            tail = torch.from_numpy(np.fromiter(map(float, new), np.float64, len(new)))
        else:
            return plain(values)
        known = torch.cat([known, tail]) if len(known) else tail
        self._known[id(values)] = values[-1], known
        return known


def _unpacked(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, Tensor) else list(values)  # format 1 stores the list itself


def _plain_attributes(obj: Any, names: Collection[str] | None = None) -> dict[str, Any]:
    """Return those attributes of `obj`, among `names` if given, that `plain` accepts."""
    found = {}
    for name, value in vars(obj).items():
        if names is None or name in names:
            with suppress(TypeError):
                found[name] = plain(value)
    return found


def _numbered_callbacks(learn: Any) -> Iterator[tuple[str, Any]]:
    """Yield each callback with its key in a checkpoint's "callbacks", such as "ParamScheduler.0"."""
    counts = Counter[str]()
    for cb in learn.cbs:
        name = type(cb).__name__
        yield f"{name}.{counts[name]}", cb
        counts[name] += 1


def shared_state(learn: Any, histories: Histories, finished: bool = False) -> dict[str, Any]:
    """Return the state that is the same on all ranks, apart from the weights and the optimizer."""
    recorder, scaler = learn.recorder, vars(learn).get("scaler")

    def schedule(holder: Any) -> dict[str, Any]:
        hps = vars(holder).get("hps")
        return {} if hps is None else {"hps": {name: histories.packed(values) for name, values in hps.items()}}

    def sums(metric: Any) -> dict[str, Any]:
        """Return what one of fastai's metrics has accumulated, if it is still needed. A `Tracker` has the user's."""
        if not (recorder.train_metrics or finished) or not inspection.is_fastai_code(type(metric)):
            return {}
        return _plain_attributes(metric, vars(metric).keys() - inspection.constructor_arguments(metric).keys())

    # Reading `recorder.losses` comes first, since it brings a smoothed loss that is recorded late up to date.
    records = _plain_attributes(recorder, ["iters", "values", "metric_names"] + (["log"] if finished else []))
    records.update(lrs=histories.packed(recorder.lrs), losses=histories.packed(recorder.losses))
    return {
        "progress": _plain_attributes(learn, _PROGRESS),
        "recorder": {**records, **schedule(recorder)},
        "smooth_loss": _plain_attributes(recorder.smooth_loss),
        "metrics": list(map(sums, learn.metrics)),
        "valid_loss": sums(recorder.loss),
        "callbacks": {name: schedule(cb) for name, cb in _numbered_callbacks(learn) if isinstance(cb, ParamScheduler)},
        "scaler": None if scaler is None else plain(scaler.state_dict()),
        "in_eval_mode": [name for name, module in learn.model.named_modules() if not module.training],
        "trainable": [p.requires_grad for p in named_parameters(learn).values()],
        "has_gradient": [p.grad is not None for p in named_parameters(learn).values()],
    }


def weights(learn: Any) -> dict[str, Any]:
    """Return the model's state and the parameters that only the optimizer knows, without copying them."""
    state = learn.model.state_dict()
    model = {name: plain(t) for name, t in state.items() if not is_lazy(t)}
    others = {name: plain(p) for name, p in named_parameters(learn).items() if name not in state and not is_lazy(p)}
    return {"model": model, "other_parameters": others}


def trained_state(learn: Any) -> dict[str, Any]:
    """Return the weights and the optimizer's state, without copying them."""
    return {**weights(learn), "optimizer": plain(learn.opt.state_dict()), "frozen_idx": learn.opt.frozen_idx}


class FrozenWeights:
    """Finds the parameters that stay as they are, so that they need be written only once."""

    def __init__(self) -> None:
        self._digests: dict[str, str | None] = {}  # None once one has changed, as an average inside the model does

    def find(self, learn: Any, model: Mapping[str, Any]) -> dict[str, str]:
        """Return the digest of each frozen parameter, by its name in the state dict `model`."""
        found = {}
        for name, p in learn.model.named_parameters(remove_duplicate=False):
            if not p.requires_grad and isinstance(model.get(name), Tensor) and self._digests.get(name, "") is not None:
                digest = digest_of(model[name])
                if self._digests.setdefault(name, digest) == digest:
                    found[name] = digest
                else:
                    self._digests[name] = None
        return found


def rank_state(learn: Any, rank: int) -> dict[str, Any]:
    """Return what each rank has for itself: random state, accumulated gradients, buffers and an RNN's hidden state."""
    grads = {name: p.grad for name, p in named_parameters(learn).items() if p.grad is not None and p.grad.any()}
    hidden = {
        name: _plain_attributes(module, owners.HIDDEN_STATE)
        for name, module in learn.model.named_modules()
        if hasattr(module, "reset")
    }
    stored = owners.stored_buffers(learn.model) if rank else {}  # rank 0's are with the weights
    buffers = {name: t for name, t in stored.items() if _can_be_written(t) and t.numel() <= _MAX_BUFFER_VALUES}
    state: dict[str, Any] = nested.detached(plain({"gradients": grads, "hidden": hidden, "buffers": buffers}))
    random_state = plain(rng.get_state(device_of(learn.model)))
    return {**state, "random": random_state, "rows": nested.count_rows(vars(learn).get("xb"))}


def _can_be_written(t: Tensor) -> bool:
    return not is_lazy(t) and t.layout == torch.strided and 0 not in t.stride()


def _to_device(learn: Any, x: Any) -> Any:
    device = next(learn.model.parameters()).device
    return nested.map_tensors(lambda t: t.to(device) if t.ndim else t, x)


def load_weights(learn: Any, saved: Mapping[str, Any]) -> None:
    """Load the weights of a checkpoint, or those that `weights` returned."""
    frozen = {name: saved["tensors"][digest] for name, digest in saved.get("frozen", {}).items()}
    lazy = {name: t for name, t in learn.model.state_dict().items() if is_lazy(t)}  # and so they stay, if not saved
    learn.model.load_state_dict({**lazy, **saved["model"], **frozen})
    parameters = named_parameters(learn)
    for name, value in saved["other_parameters"].items():
        parameters[name].detach().copy_(value)


def restore_records(learn: Any, saved: Mapping[str, Any]) -> None:
    """Restore the learner's counters, the histories and the running metrics."""
    recorder, records = learn.recorder, saved["recorder"]
    vars(learn).update(saved["progress"])
    vars(recorder).update(records, metric_names=L(records["metric_names"]), values=[L(v) for v in records["values"]])
    if "log" in records:
        recorder.log = L(records["log"])
    recorder.lrs = _unpacked(records["lrs"])
    recorder.losses = list(torch.as_tensor(records["losses"], dtype=saved["smooth_loss"]["val"].dtype))
    vars(recorder.smooth_loss).update(saved["smooth_loss"])
    vars(recorder.loss).update(saved.get("valid_loss", {}))
    for metric, state in zip(learn.metrics, saved["metrics"], strict=True):
        vars(metric).update(state)
    if recorder.values:
        learn.final_record = recorder.values[-1]
    schedulers = [(cb, saved["callbacks"].get(name, {})) for name, cb in _numbered_callbacks(learn)]
    for holder, state in [(recorder, records), *schedulers]:
        if isinstance(holder, ParamScheduler | type(recorder)) and "hps" in state:
            vars(holder)["hps"] = {name: _unpacked(values) for name, values in state["hps"].items()}


def restore_format_1(learn: Any, saved: Mapping[str, Any]) -> None:
    """Restore what a checkpoint of format 1 has in place of tracked attributes."""
    for name, cb in _numbered_callbacks(learn):
        if (state := saved["callbacks"].get(name)) is not None:
            (cb.load_state_dict if inspection.has_state_dict(cb) else vars(cb).update)(_to_device(learn, state))
    objects = {f"layer {name}": module for name, module in learn.model.named_modules()} | inspection.losses(learn)
    for i, dl in enumerate(learn.dls.loaders):
        objects[f"loader {i} dataset"] = getattr(dl, "dataset", None)
        objects.update({f"loader {i} transform {j}": tfm for j, tfm in enumerate(inspection.transforms_of(dl))})
    for path, changes in saved[stored_names.CHANGED_NUMBERS].items():
        for name, value in changes.items():
            old: Any = getattr(objects.get(path), "__dict__", {}).get(name)
            if inspection.is_number(old):
                keeps_class = isinstance(old, tuple) and not hasattr(old, "_fields")
                setattr(objects[path], name, type(old)(value) if keeps_class else value)


def restore_training(learn: Any, saved: Mapping[str, Any], rank: int, world: int) -> None:
    """Restore the optimizer, the gradients, the hidden state and the random state, on one of `world` ranks."""
    load_optimizer(learn.opt, saved["optimizer"], next(learn.model.parameters()).device)
    learn.opt.frozen_idx = saved["frozen_idx"]
    if saved["scaler"] and vars(learn).get("scaler") is not None:
        learn.scaler.load_state_dict(saved["scaler"])

    ranks = saved["ranks"]
    own = ranks[rank] if len(ranks) == world else _for_other_world_size(ranks)
    parameters = named_parameters(learn).items()
    for (name, p), trainable, has_gradient in zip(parameters, saved["trainable"], saved["has_gradient"], strict=True):
        p.requires_grad_(trainable)
        # fastai's optimizers go on moving a frozen parameter whose gradient is zero and not None.
        p.grad = torch.zeros_like(p).add_(_to_device(learn, own["gradients"].get(name, 0))) if has_gradient else None
    for name, module in learn.model.named_modules():
        vars(module).update(_to_device(learn, own["hidden"].get(name, {})))
        if "in_eval_mode" in saved:
            module.training = name not in saved["in_eval_mode"]
    for name, buffer in learn.model.named_buffers():
        if (value := own.get("buffers", {}).get(name)) is not None and value.shape == buffer.shape:
            buffer.detach().copy_(value)
    if len(ranks) == world:
        rng.set_state(own["random"], device_of(learn.model))
    else:
        rng.seed_cpu(seed := derive_seed(*ranks[0]["random"]["random"][1][:4], learn.train_iter, rank))
        torch.manual_seed(2**32 + seed)  # which `rng.chosen_seed` does not take for the user's


def _for_other_world_size(ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the state for each of another number of ranks: the mean gradient, which the step would take anyway."""
    gradients: dict[str, Tensor] = {}
    for state in ranks:
        for name, grad in state["gradients"].items():
            gradients[name] = gradients.get(name, 0) + grad / len(ranks)
    return {"gradients": gradients, "hidden": {}}
