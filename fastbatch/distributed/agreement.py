"""Checking that the ranks hold the same things, before a difference turns into a wrong number."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbatch.data.fingerprint import ADVICE
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.samples import Sample, sample_differences
from fastbatch.distributed.communicator import Communicator
from fastbatch.utils import nested, summaries
from fastbatch.utils.parameters import load_optimizer

_WHOLE = "Give every rank the whole dataset or stream, not a shard of it: fastbatch shares it out."
_OTHER_ADVICE = {
    **{what: f"{ADVICE[what]} {_WHOLE}" for what in ("items", "size")},
    "model": "Build the same model on every rank.",
    "order": "A sampler or stream must give every rank the same full order: fastbatch does the sharing out. Remove any "
    "sharding of your own, and draw from the global generators or from a fixed seed.",
}


def require_same(comm: Communicator, where: str, facts: Mapping[tuple[str, str], Any]) -> None:
    """Raise on every rank unless `facts` are the same on all. Keys are (whose, what), as in ("training", "size")."""
    require_same_facts(comm.all_gather_object(where, dict(facts)))


def require_same_facts(everyone: Sequence[Mapping[tuple[str, str], Any]]) -> None:
    """As `require_same`, for facts that the ranks have already exchanged."""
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


def require_same_items(comm: Communicator, where: str, samples: Mapping[str, tuple[LoaderState, Sample]]) -> None:
    """Raise on every rank unless the items that each has loaded from its loaders, by role, are the same."""
    everyone = comm.all_gather_object(where, {role: sample for role, (_, sample) in samples.items()})
    if all(own == everyone[0] for own in everyone):
        return
    found = [
        f"{role} items ({', '.join(places)}, as loaded on ranks 0 and {comm.rank})"
        for role, (dl_state, sample) in samples.items()
        if (places := sample_differences(dl_state, sample, everyone[0].get(role, [])))
    ]
    if found := next(filter(None, comm.all_gather_object(where, found)), []):
        raise ValueError(
            f"The ranks differ in: {'; '.join(found)}. {ADVICE['items']} For a Hugging Face Dataset, pass the same "
            f"`seed` to train_test_split and shuffle. {_WHOLE}"
        )


def require_same_stream(role: str, reads: Sequence[Sequence[summaries.Summary]]) -> None:
    """Raise unless the ranks have read the same items from a stream, as far as all of them have come."""
    for rank, read in enumerate(reads):
        if any(summaries.differences(a, b) for a, b in zip(reads[0], read, strict=False)):
            raise ValueError(
                f"The ranks differ in: {role} order (ranks 0 and {rank} have read different items). The stream appears "
                f"to shard itself, and sharing it out again would lose most of its items. {_OTHER_ADVICE['order']}"
            )


def checksum(tensors: Iterable[Tensor]) -> float:
    """The sum of all magnitudes."""
    norms = [torch.linalg.vector_norm(t.detach().as_subclass(Tensor), 1) for t in tensors if t.is_floating_point()]
    return float(sum(float(norm) for norm in norms))


def all_close(comm: Communicator, where: str, value: float) -> bool:
    """Whether all ranks have about this value. Processors of different kinds may round differently."""
    first, *others = (row[0] for row in comm.sync(where, [value]).follow().values)
    return all(math.isclose(first, other, rel_tol=1e-6) or not math.isfinite(first + other) for other in others)


def require_same_weights(comm: Communicator, params: Iterable[Tensor]) -> None:
    """Raise on every rank if the ranks' weights have drifted apart."""
    if not all_close(comm, "the end of the training pass", checksum(params)):
        raise RuntimeError(
            "The ranks no longer hold the same weights. A callback or the optimizer has changed weights, gradients or "
            "hyperparameters on some ranks only, or at random. Make the same change on every rank."
        )


def align_optimizer(comm: Communicator, opt: Any) -> None:
    """Give all ranks rank 0's optimizer state if it differs, as it does after one rank has trained alone."""
    where = "the start of fit"
    if not all_close(comm, where, checksum(nested.tensors(opt.state_dict()))):
        load_optimizer(opt, comm.broadcast_object(where, opt.state_dict), comm.device)
