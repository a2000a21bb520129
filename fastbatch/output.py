"""Printing for the user, once in a job."""

import sys
from contextlib import AbstractContextManager, nullcontext

from fastcore.imports import IN_NOTEBOOK
from fastprogress import fastprogress

from fastbatch import fastai_patches
from fastbatch.environment import find_rank_info


def say(line: str, mid_pass: bool = False) -> None:
    """Print on rank 0 only. With `mid_pass`, first clear the line that fastai's progress bar is using."""
    if find_rank_info().rank == 0 or fastai_patches.other_ranks_are_hidden():
        has_bar = mid_pass and not (IN_NOTEBOOK or fastprogress.NO_BAR)
        print(("\r\033[K" if sys.stdout.isatty() else "\n") * has_bar + line, flush=True)


def is_plain() -> bool:
    """Whether the output goes to a file or a pipe, which a progress bar would fill with its frames."""
    return not (IN_NOTEBOOK or sys.stdout.isatty())


def plain_if_redirected() -> AbstractContextManager[None]:
    """Return a context without progress bars, unless the output goes to a terminal or a notebook."""
    return fastai_patches.without_bars() if is_plain() else nullcontext()
