"""Listing the parameters that a learner trains, and loading its optimizer's state."""

from collections.abc import Iterable
from typing import Any

import torch
from fastcore.foundation import L
from torch import nn

from fastbatch.utils import nested


def named_parameters(learn: Any) -> dict[str, nn.Parameter]:
    """Return the model's parameters, and any that only the optimizer knows, such as a loss's learned temperature."""
    found = dict(learn.model.named_parameters())
    known = set(map(id, found.values()))
    others = [p for group in getattr(learn.opt, "param_lists", ()) for p in group if id(p) not in known]
    return {**found, **{f"<optimizer>.{i}": p for i, p in enumerate(others) if isinstance(p, nn.Parameter)}}


def refuse_lazy(parameters: Iterable[nn.Parameter], why: str) -> None:
    """Raise with the sentence `why`, and the way out, if any of `parameters` belongs to a layer that has not run."""
    if any(map(nn.parameter.is_lazy, parameters)):
        call = "learn.model(*learn.dls.one_batch()[:-1])"
        raise ValueError(f"{why} Run one batch through the model first, as in {call}.")


def device_of(model: nn.Module) -> torch.device:
    """Return the device on which fastai runs `model`."""
    return next(model.parameters()).device


def load_optimizer(opt: Any, state: dict[str, Any], device: Any) -> None:
    """Load a `state` that is on the CPU. torch's optimizers move it to `device` themselves, and fastai's do not."""
    if "hypers" in state:
        state = {**nested.map_tensors(lambda t: t.to(device), state), "hypers": L(state["hypers"])}
    opt.load_state_dict(state)
