"""Letting one rank work alone."""

# %% ../../nbs/distributed.ipynb #api
from collections.abc import Iterator
from contextlib import contextmanager

import fastai.learner
import fastai.text.learner
import fastai.torch_core

from fastbatch.utils.patches import patched

_depth = 0


def is_local() -> bool:
    """Whether this rank is working alone."""
    return _depth > 0


@contextmanager
def alone() -> Iterator[None]:
    """No collectives, ours or fastai's. Files are still written by rank 0 only."""
    global _depth
    _depth += 1
    try:
        with patched(fastai.torch_core, num_distrib=lambda: 1):
            yield
    finally:
        _depth -= 1


@contextmanager
def local_only() -> Iterator[None]:
    """A block in which this rank works as a single process would: it shares nothing and waits for no other rank."""
    first = {"rank_distrib": lambda: 0}  # fastai's `save` does nothing on other ranks, and `lr_find` depends on it
    with alone(), patched(fastai.learner, **first), patched(fastai.text.learner, **first):
        yield
