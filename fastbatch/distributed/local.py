"""Letting one rank work without the others."""

# %% ../../nbs/distributed.ipynb #api
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from fastbatch import fastai_patches
from fastbatch.distributed.process_group import current_rank_info

#: Callbacks that are aware of the other ranks, by name since this layer cannot import them. `lr_find` may run anywhere.
_RANK_AWARE_CALLBACKS = {"DDPCallback", "DistributedTrainer", "LRFinder"}


def is_local() -> bool:
    """Whether this rank is working without the others, so that fastbatch must start no collective."""
    return fastai_patches.other_ranks_are_hidden()


def lacks_ddp(learn: Any, cbs: Iterable[Any]) -> bool:
    """Whether this is one of several ranks that would each do all of a fit with `cbs`, without having said so."""
    is_trial = "lr_finder" in vars(learn)  # of `diagnose` or a finder, whose own report names a missing callback
    if is_trial or is_local() or isinstance(learn.model, DistributedDataParallel) or current_rank_info().world == 1:
        return False
    classes = [cb if isinstance(cb, type) else type(cb) for cb in cbs]
    return not any(base.__name__ in _RANK_AWARE_CALLBACKS for cls in classes for base in cls.__mro__)


def require_ddp(learn: Any) -> None:
    """Refuse a fit that every rank would do all of."""
    if lacks_ddp(learn, learn.cbs):
        raise ValueError(
            f"This process is one of {current_rank_info().world} ranks, but the fit has no DDPCallback, so each would "
            "train a model of its own on all the data. Add DDPCallback() to the learner's cbs, or call "
            "learn.to_fast(). If each rank is meant to fit alone, put the fit in local_only()."
        )


def skip_collectives() -> AbstractContextManager[None]:
    """Skip fastbatch's and fastai's collectives inside the block. Unlike in `local_only`, only rank 0 writes files."""
    return fastai_patches.hiding_other_ranks()


@contextmanager
def local_only() -> Iterator[None]:
    """A block in which this rank works as a single process would: it shares nothing and waits for no other rank."""
    with fastai_patches.hiding_other_ranks(), fastai_patches.saving_on_every_rank():
        yield
