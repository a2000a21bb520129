"""Forking a child that never collects its parent's garbage.

Freeing an inherited process group, or a tensor that is pinned or on a GPU, would abort the child. Any collection would
also copy the pages that it goes through.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def gc_disabled() -> Iterator[None]:
    """Disable garbage collection while children are forked. Each then calls `collect_only_new_objects`."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def collect_only_new_objects() -> None:
    """Enable garbage collection in a child, for the objects that it makes from now on."""
    gc.freeze()
    gc.enable()
