"""Checking that the ranks hold the same things, before a difference turns into a wrong number."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from fastbatch import nested
from fastbatch.data.fingerprint import ADVICE
from fastbatch.distributed.team import Team
from fastbatch.parameters import load_optimizer

_OTHER_ADVICE = {
    "model": "Build the same model on every rank.",
    "order": "A sampler or stream must give every rank the same full order: fastbatch does the sharing out. Remove any "
    "sharding of your own, and draw from the global generators or from a fixed seed.",
}


def require_same(team: Team, where: str, facts: Mapping[tuple[str, str], Any]) -> None:
    """Raise on every rank unless `facts` are the same on all. Keys are (whose, what), as in ("training", "size")."""
    everyone = team.exchange(where, dict(facts))
    differences, advice = [], []
    for key in dict.fromkeys(key for facts in everyone for key in facts):
        values = [facts.get(key) for facts in everyone]
        if (rank := next((r for r, value in enumerate(values) if value != values[0]), None)) is not None:
            readable = not isinstance(values[0], str) and len(repr(values[0])) < 200
            detail = f"{values[0]} on rank 0, {values[rank]} on rank {rank}" if readable else f"ranks 0 and {rank}"
            differences.append(f"{' '.join(key).strip()} ({detail})")
            advice.append({**ADVICE, **_OTHER_ADVICE}.get(key[1], f"Use the same {key[1]} on every rank."))
    if differences:
        raise ValueError(f"The ranks differ in: {'; '.join(differences)}. {' '.join(dict.fromkeys(advice))}")


def checksum(tensors: Iterable[Tensor]) -> float:
    """The sum of all magnitudes."""
    norms = [torch.linalg.vector_norm(t.detach().as_subclass(Tensor), 1) for t in tensors if t.is_floating_point()]
    return float(sum(float(norm) for norm in norms))


def all_close(team: Team, where: str, value: float) -> bool:
    """Whether all ranks have about this value. Processors of different kinds may round differently."""
    first, *others = (row[0] for row in team.meet(where, [value]).follow().values)
    return all(math.isclose(first, other, rel_tol=1e-6) or not math.isfinite(first + other) for other in others)


def require_same_weights(team: Team, params: Iterable[Tensor]) -> None:
    """Raise on every rank if the ranks' weights have drifted apart."""
    if not all_close(team, "the end of the training pass", checksum(params)):
        raise RuntimeError(
            "The ranks no longer hold the same weights. A callback or the optimizer has changed weights, gradients or "
            "hyperparameters on some ranks only, or at random. Make the same change on every rank."
        )


def align_optimizer(team: Team, opt: Any) -> None:
    """Give all ranks rank 0's optimizer state if it differs, as it does after one rank has trained alone."""
    where = "the start of fit"
    if not all_close(team, where, checksum(nested.tensors(opt.state_dict()))):
        load_optimizer(opt, team.from_first(where, opt.state_dict), team.device)
