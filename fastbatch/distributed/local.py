"""Letting one rank work without the others."""

# %% ../../nbs/distributed.ipynb #api
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from fastai.callback.schedule import LRFinder
from torch.nn.parallel import DistributedDataParallel

from fastbatch import fastai_patches
from fastbatch.distributed.process_group import current_rank_info


class SharesFits:
    """A callback that shares a fit among the ranks. By this base class, lower layers need not import `DDPCallback`."""


def is_local() -> bool:
    """Whether this rank is working without the others, so that fastbatch must start no collective."""
    return fastai_patches.other_ranks_are_hidden()


def lacks_ddp(learn: Any, cbs: Iterable[Any]) -> bool:
    """Whether this is one of several ranks that would each do all of a fit with `cbs`, without having said so."""
    if current_rank_info().world == 1 or is_local() or "lr_finder" in vars(learn):  # a search may run anywhere
        return False
    if isinstance(learn.model, DistributedDataParallel) or fastai_patches.in_distrib_ctx(learn):
        return False
    return not any(issubclass(cb if isinstance(cb, type) else type(cb), SharesFits | LRFinder) for cb in cbs)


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
