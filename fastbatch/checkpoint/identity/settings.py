"""The settings that decide the result of a fit, and the error that says how those of two runs differ."""

import math
import warnings
import zlib
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from fastai.callback.core import event
from fastai.callback.mixup import MixHandler
from fastai.callback.schedule import ParamScheduler
from fastai.callback.training import GradientAccumulation, GradientClip
from fastcore.foundation import L
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastbatch.checkpoint import inspection
from fastbatch.checkpoint.files import plain
from fastbatch.checkpoint.identity import arguments, code
from fastbatch.checkpoint.identity.arguments import name_of
from fastbatch.data.fingerprint import ADVICE
from fastbatch.data.loader_state import LoaderState
from fastbatch.plan import Shard
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.tensors import detach_plain

GLOBAL_BATCH, ARGUMENTS, ATTRIBUTES = "global batch", "arguments", "attributes"
CODE, START = "code", "starting weights"
#: With another of these, the checkpoint's state would not fit the learner, so `strict=False` does not help.
ESSENTIAL = frozenset({"model", "optimizer", "metrics", "frozen parameters"})
_BY_ENTRY = ("model", ARGUMENTS, ATTRIBUTES, CODE, START)
_SAMPLED_VALUES = 2**16  # of each parameter


def starting_weights(learn: Any, seed: int | None) -> dict[str, list[float]]:
    """Return a few numbers for each parameter that a rerun should start from too: all with a seed, else the frozen."""
    found = {}
    for name, p in named_parameters(learn).items():
        if (seed is not None or not p.requires_grad) and not is_lazy(p) and p.is_floating_point() and p.numel():
            values = detach_plain(p).flatten()[:: 1 + p.numel() // _SAMPLED_VALUES].cpu().double().nan_to_num()
            found[name] = [float(values.abs().sum()), *values[:: 1 + len(values) // 4].tolist()]
    return found


def settings_of(
    learn: Any, train: LoaderState, fingerprints: Mapping[str, Mapping[str, Any]], lr_factor: float, seed: int | None
) -> dict[str, Any]:
    """Return the settings of the fit that is about to start. Ranks, workers and micro-batches are not among them."""
    shard, bs, bs_factor = train.shard, train.options.bs, train.shard.global_bs(1)
    hypers = {name: [h[name] for h in learn.opt.hypers] for name in learn.opt.hypers[0]}
    for scheduler in (cb for cb in learn.cbs if isinstance(cb, ParamScheduler)):
        for name, schedule in scheduler.scheds.items():
            hypers[name] = [value for point in (0.0, 0.1, 0.5, 0.9) for value in L(plain(schedule(point)))]
    hypers["lr"] = [rate * lr_factor for rate in hypers["lr"]]
    inner_loss = getattr(learn.loss_func, "func", learn.loss_func)
    layers = learn.model.modules()
    found = {
        **{f"{role} {what}": value for role, facts in fingerprints.items() for what, value in facts.items()},
        "model": {name: None if is_lazy(t) else list(t.shape) for name, t in named_parameters(learn).items()},
        "layers": [f"{inspection.class_name_of(m)}{inspection.numeric_arguments(m).get('p', '')}" for m in layers],
        "transforms": inspection.describe_transforms(learn.dls.loaders[0]),
        ARGUMENTS: {**arguments.read(learn), **({} if seed is None else {"seed": str(seed)})},
        ATTRIBUTES: arguments.attributes(learn),
        CODE: code.digests(learn),
        "callbacks in the step": sorted(map(_describe_callback, inspection.step_callbacks(learn).values())),
        "frozen parameters": [name for name, p in named_parameters(learn).items() if not p.requires_grad],
        "mixing": [type(cb).__name__ for cb in learn.cbs if isinstance(cb, MixHandler)],
        "epochs": learn.n_epoch,
        GLOBAL_BATCH: None if bs is None else shard.global_bs(bs),
        "steps an epoch": len(train),
        "shuffle": train.options.shuffle,
        "sampling weights": _sampling_weights(train.source),
        "optimizer": optimizer_steps(learn),
        "loss": name_of(inner_loss),
        "loss settings": _loss_settings(learn.loss_func, inner_loss),
        "metrics": [getattr(metric, "name", None) for metric in learn.metrics],
        "accumulation": [cb.n_acc * bs_factor for cb in learn.cbs if isinstance(cb, GradientAccumulation)],
        "clipping": [cb.max_norm for cb in learn.cbs if isinstance(cb, GradientClip)],
        **{f"hyperparameter {name}": values for name, values in hypers.items()},
    }
    settings: dict[str, Any] = plain(found)
    return settings


def _describe_callback(cb: Any) -> str:
    handlers = sorted(f"{name}={name_of(f)}" for name, f in vars(cb).items() if hasattr(event, name))
    return type(cb).__name__ + f"({', '.join(handlers)})" * bool(handlers)


def optimizer_steps(learn: Any) -> list[str]:
    """Return the names of a fastai optimizer's step functions, or the name of a torch optimizer."""
    return [name_of(step) for step in getattr(learn.opt, "cbs", [getattr(learn.opt, "opt", learn.opt)])]


def _sampling_weights(source: Any) -> str:
    """Return a checksum of the weights of fastai's weighted loader or torch's `WeightedRandomSampler`."""
    weights = getattr(source.dl, "wgts", getattr(getattr(source, "sampler", None), "weights", None))
    return "none" if weights is None else f"{zlib.crc32(np.asarray(weights, np.float32).tobytes()):08x}"


def _loss_settings(*losses: Any) -> list[str]:
    found = {}
    for loss in losses:
        for name in ("reduction", "ignore_index", "label_smoothing", "eps", "gamma", "weight", "pos_weight"):
            value = getattr(loss, "keywords", {}).get(name, getattr(loss, name, None))
            if isinstance(value, str | int | float | Tensor) and not isinstance(value, nn.Parameter):
                found[name] = value.tolist() if isinstance(value, Tensor) else value
    return [f"{name}={_brief(value)}" for name, value in found.items()]


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) and isinstance(b, float) else bool(a == b)


def _changed_entries(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Return the entries of the setting `name` that differ. Of code and weights, those count that both runs have."""
    if name in (ARGUMENTS, ATTRIBUTES):
        return arguments.changed(old, new)
    keys = {**old, **new} if name == "model" else [key for key in old if key in new]
    pairs = ((key, old.get(key, "absent"), new.get(key, "absent")) for key in keys)
    return [key for key, *pair in pairs if None not in pair and not _same(*pair)]  # a lazy layer's shape is None


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the names of the saved settings that are different now."""
    return [
        name
        for name, old in saved.items()
        if (_changed_entries(name, old, now[name]) if name in _BY_ENTRY else not _same(old, now.get(name)))
        and not (name.endswith(" statistics") and name not in now)  # see `fingerprint`
    ]


def describe(name: str, old: Any, new: Any, shard: Shard) -> tuple[str, str]:
    """Return in words how the setting `name` differs, and any advice."""
    kind, entries = name.partition(" ")[2], _changed_entries(name, old, new) if name in _BY_ENTRY else []
    if name == "model":
        return f"model ({entries[0]} was {old.get(entries[0], 'absent')}, is {new.get(entries[0], 'absent')})", ""
    if name in (ARGUMENTS, ATTRIBUTES):
        advice = "A callback with a `state_dict` may have attributes that start afresh." * (name == ATTRIBUTES)
        return "; ".join(f"{at} (was {old[at]}, is {new[at]})" for at in entries[:3]), advice
    if name == CODE:
        return f"the code of {', '.join(entries[:6])}", ""
    if name == START:
        return f"{name} ({entries[0]})", "If they are drawn at random, call set_seed before the model is built."
    if name in ("layers", "transforms", "loss settings"):
        was, is_now = next(pair for pair in zip_longest(old, new, fillvalue="nothing") if pair[0] != pair[1])
        return f"{name} (had {was}, has {is_now})", ""
    if kind in ADVICE and isinstance(old, str):  # a digest
        return name, ADVICE[kind]
    advice, bs_factor = "", shard.global_bs(1)
    if name == GLOBAL_BATCH and old is not None:
        way = f"bs={old // bs_factor}" if old % bs_factor == 0 else f"bs={old} with split_batches=True"
        advice = f"{way} restores the global batch."
    return f"{name} (was {_brief(old)}, is {_brief(new)})", advice


def other_run_error(path: Path, parts: list[str], advice: list[str], may_go_on: bool = False) -> ValueError:
    """Return the error for a checkpoint of a run that differs in `parts`."""
    advice = [*advice, "Another run, fold or learner needs another path; the checkpoint has not been touched."]
    advice += ["To go on from it anyway, use ResumeCallback(path, strict=False)."] * may_go_on
    said = " ".join(dict.fromkeys(filter(None, advice)))
    return ValueError(f"{path} is from a run that differs in: {'; '.join(parts)}. {said}")


def refuse(path: Path, parts: list[str], advice: list[str], strict: bool, warn: bool) -> None:
    """Raise if the checkpoint's run differs in any `parts`. Unless `strict`, only list them."""
    if parts and strict:
        raise other_run_error(path, parts, advice, may_go_on=True)
    if parts and warn:
        warnings.warn(f"Going on from {path}, though its run differs in: {'; '.join(parts)}.", stacklevel=2)


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_brief, value[:6])) + (", ...]" if value[6:] else "]")
    return f"{value:.4g}" if isinstance(value, float) else str(value)
