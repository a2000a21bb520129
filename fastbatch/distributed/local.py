"""Letting one rank work without the others."""

# %% ../../nbs/distributed.ipynb #api
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from fastbatch import fastai_patches


def is_local() -> bool:
    """Whether this rank is working without the others, so that fastbatch must start no collective."""
    return fastai_patches.other_ranks_are_hidden()


def skip_collectives() -> AbstractContextManager[None]:
    """Skip fastbatch's and fastai's collectives inside the block. Unlike in `local_only`, only rank 0 writes files."""
    return fastai_patches.hiding_other_ranks()


@contextmanager
def local_only() -> Iterator[None]:
    """A block in which this rank works as a single process would: it shares nothing and waits for no other rank."""
    with fastai_patches.hiding_other_ranks(), fastai_patches.saving_on_every_rank():
        yield
