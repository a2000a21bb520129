"""Checking that the ranks have the same data, model and weights, before a difference turns into a wrong number.

Every function that takes a communicator is a collective: all ranks must call it, and it raises on all or on none.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastbatch.data.batch_transforms import sample_effect
from fastbatch.data.fingerprint import ADVICE
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.samples import load_sample, sample_differences
from fastbatch.distributed.communicator import Communicator
from fastbatch.utils import nested, summaries
from fastbatch.utils.log import logger
from fastbatch.utils.parameters import load_optimizer

_COMPARED_ITEMS = 16
_DO_NOT_SHARD = (
    "Give every rank the whole dataset or stream, since fastbatch shares it out, or pass sharded=True for a stream "
    "that is split by rank."
)
_ADVICE = {
    **ADVICE,
    "items": f"{ADVICE['items']} {_DO_NOT_SHARD}",
    "size": f"{ADVICE['size']} {_DO_NOT_SHARD}",
    "model": "Build the same model on every rank.",
    "order": "A sampler or stream must give every rank the same full order: fastbatch does the sharing out. Remove any "
    "sharding of your own, and draw from the global generators or from a fixed seed. For a stream that is split by "
    "rank, pass sharded=True and n to dls_from_dsets or rebatch.",
}


def require_same_facts(by_rank: Sequence[Mapping[tuple[str, str], Any]]) -> None:
    """Raise unless all ranks have the same facts. A key is a loader's role or "", and a property such as "size"."""
    differences, advice = [], []
    for role, what in dict.fromkeys(key for facts in by_rank for key in facts):
        values = [facts.get((role, what)) for facts in by_rank]
        if (rank := next((r for r, value in enumerate(values) if value != values[0]), None)) is not None:
            readable = not isinstance(values[0], str) and len(repr(values[0])) < 200  # a string is a digest
            detail = f"{values[0]} on rank 0, {values[rank]} on rank {rank}" if readable else f"ranks 0 and {rank}"
            differences.append(f"{role} {what} ({detail})".strip())
            advice.append(_ADVICE.get(what, f"Use the same {what} on every rank."))
    if differences:
        raise ValueError(f"The ranks differ in: {'; '.join(differences)}. {' '.join(dict.fromkeys(advice))}")


def require_same_items(comm: Communicator, where: str, dl_states: Mapping[str, LoaderState]) -> None:
    """Raise unless the ranks load and transform a sample of each loader's items alike. `dl_states` is keyed by role."""
    samples = {role: load_sample(dl_state, _COMPARED_ITEMS) for role, dl_state in dl_states.items()}
    effects = {role: sample_effect(dl_state) for role, dl_state in dl_states.items()}
    by_rank, effects_by_rank = zip(*comm.all_gather_object(where, (samples, effects)), strict=True)
    _require_same_effects(effects_by_rank)
    if all(own == by_rank[0] for own in by_rank):
        return
    # Summaries may differ by rounding or by chance, so each rank takes a closer look at its own.
    differences = [
        f"{role} items ({', '.join(places)}, as loaded on ranks 0 and {comm.rank})"
        for role, dl_state in dl_states.items()
        if (places := sample_differences(dl_state, samples[role], by_rank[0].get(role, [])))
    ]
    for found in comm.all_gather_object(where, differences):
        if found:
            raise ValueError(
                f"The ranks differ in: {'; '.join(found)}. {ADVICE['items']} For a Hugging Face Dataset, pass the same "
                f"`seed` to train_test_split and shuffle. {_DO_NOT_SHARD}"
            )


def _require_same_effects(by_rank: Sequence[Mapping[str, Any]]) -> None:
    """Raise if the batch transforms of two ranks have made different things of the same batch."""
    for rank, effects in enumerate(by_rank):
        for role, effect in effects.items():
            if effect is None or (first := by_rank[0].get(role)) is None or summaries.differences(first[0], effect[0]):
                continue
            if summaries.differences(first[1], effect[1]):
                raise ValueError(
                    f"The ranks differ in: {role} batch transforms (ranks 0 and {rank} make different things of the "
                    "same batch). Most likely one has taken its statistics from a random batch. Give it fixed ones, or "
                    "call set_seed before the loaders are built."
                )


def require_same_stream(role: str, by_rank: Sequence[Sequence[summaries.Summary]]) -> None:
    """Raise unless each rank has read the same items from a stream as rank 0, as far as both have read."""
    for rank, read in enumerate(by_rank):
        if any(summaries.differences(a, b) for a, b in zip(by_rank[0], read, strict=False)):
            raise ValueError(
                f"The ranks differ in: {role} order (ranks 0 and {rank} have read different items). The stream appears "
                f"to shard itself, and sharing it out again would lose most of its items. {_ADVICE['order']}"
            )


def checksum(tensors: Iterable[Tensor]) -> float:
    """Return the sum of the absolute values of the floating-point `tensors`, as a cheap way to compare weights."""
    known = (t for t in tensors if t.is_floating_point() and not torch.nn.parameter.is_lazy(t))
    norms = [torch.linalg.vector_norm(t.detach().as_subclass(Tensor), 1) for t in known]
    return float(sum(float(norm) for norm in norms))


def same_checksum(comm: Communicator, where: str, tensors: Iterable[Tensor]) -> bool:
    """Whether `tensors` have about the same checksum on all ranks. Different processors may round differently."""
    first, *others = (row[0] for row in comm.sync(where, [checksum(tensors)]).follow().values)
    return all(math.isclose(first, other, rel_tol=1e-6) or not math.isfinite(first + other) for other in others)


def require_same_weights(comm: Communicator, params: Iterable[Tensor]) -> None:
    """Raise if the ranks' weights have drifted apart."""
    if not same_checksum(comm, "the end of the training pass", params):
        raise RuntimeError(
            "The ranks no longer hold the same weights. A callback or the optimizer has changed weights, gradients or "
            "hyperparameters on some ranks only, or at random. Make the same change on every rank."
        )


def broadcast_optimizer_state(comm: Communicator, opt: Any) -> None:
    """Give all ranks rank 0's optimizer state if theirs differs, as it does after one rank has trained locally."""
    where = "the start of fit"
    if not same_checksum(comm, where, nested.tensors(opt.state_dict())):
        logger.debug("The ranks' optimizer states differ, so all load rank 0's")
        load_optimizer(opt, comm.broadcast_object(where, opt.state_dict), comm.device)
