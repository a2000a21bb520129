"""The settings that decide the result of a fit, and the error that says how those of two runs differ."""

import math
import zlib
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from fastai.callback.mixup import MixHandler
from fastai.callback.schedule import ParamScheduler
from fastai.callback.training import GradientAccumulation, GradientClip
from fastcore.foundation import L
from torch import Tensor, nn

from fastbatch.checkpoint import inspection
from fastbatch.checkpoint.files import plain
from fastbatch.checkpoint.identity import arguments
from fastbatch.checkpoint.identity.arguments import name_of
from fastbatch.data.fingerprint import ADVICE
from fastbatch.data.loader_state import LoaderState
from fastbatch.plan import Shard
from fastbatch.utils.parameters import named_parameters

GLOBAL_BATCH, ARGUMENTS = "global batch", "arguments"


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
        "model": {name: list(t.shape) for name, t in named_parameters(learn).items()},
        "layers": [f"{type(m).__name__}{inspection.numeric_arguments(m).get('p', '')}" for m in layers],
        "transforms": inspection.describe_transforms(learn.dls.loaders[0]),
        ARGUMENTS: {**arguments.read(learn), **({} if seed is None else {"seed": str(seed)})},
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


def differences(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return the names of the saved settings that are different now."""
    return [
        name
        for name, old in saved.items()
        if (arguments.changed(old, now[name]) if name == ARGUMENTS else not _same(old, now.get(name)))
        and not (name.endswith(" statistics") and name not in now)  # see `fingerprint`
    ]


def other_settings_error(path: Path, saved: Mapping[str, Any], now: Mapping[str, Any], shard: Shard) -> ValueError:
    """Return the error for a checkpoint with other settings, which names each difference."""
    parts, advice = [], []
    for name in differences(saved, now):
        old, new, kind = saved[name], now.get(name), name.partition(" ")[2]
        if name == "model":
            layer = next(key for key in {**old, **now[name]} if old.get(key) != now[name].get(key))
            parts.append(f"model ({layer} was {old.get(layer, 'absent')}, is {now[name].get(layer, 'absent')})")
        elif name == ARGUMENTS:
            at = arguments.changed(old, now[name])[0]
            parts.append(f"{at} (was {old[at]}, is {now[name][at]})")
        elif name in ("layers", "transforms", "loss settings"):
            was, is_now = next(pair for pair in zip_longest(old, now[name], fillvalue="nothing") if pair[0] != pair[1])
            parts.append(f"{name} (had {was}, has {is_now})")
        elif kind in ADVICE and isinstance(old, str):  # a digest
            parts.append(name)
            advice.append(ADVICE[kind])
        else:
            parts.append(f"{name} (was {_brief(old)}, is {_brief(new)})")
        if name == GLOBAL_BATCH and old is not None:
            bs_factor = shard.global_bs(1)
            way = f"bs={old // bs_factor}" if old % bs_factor == 0 else f"bs={old} with split_batches=True"
            advice.append(f"{way} restores the global batch.")
    return other_run_error(path, parts, advice)


def other_run_error(path: Path, parts: list[str], advice: list[str]) -> ValueError:
    """Return the error for a checkpoint of a run that differs in `parts`."""
    advice = [*advice, "Another run, fold or learner needs another path; the checkpoint has not been touched."]
    return ValueError(f"{path} is from a run that differs in: {'; '.join(parts)}. {' '.join(dict.fromkeys(advice))}")


def _brief(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join(map(_brief, value[:6])) + (", ...]" if value[6:] else "]")
    return f"{value:.4g}" if isinstance(value, float) else str(value)
