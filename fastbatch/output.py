"""Printing for the user, once in a job."""

import sys

from fastcore.imports import IN_NOTEBOOK

from fastbatch import fastai_patches
from fastbatch.environment import find_rank_info


def say(line: str, mid_pass: bool = False) -> None:
    """Print on rank 0 only. With `mid_pass`, first clear the line that fastai's progress bar is using."""
    if find_rank_info().rank == 0 or fastai_patches.other_ranks_are_hidden():
        clear = "" if not mid_pass or IN_NOTEBOOK else "\r\033[K" if sys.stdout.isatty() else "\n"
        print(clear + line, flush=True)
