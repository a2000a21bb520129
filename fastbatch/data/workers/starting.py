"""How workers are started, and when they cannot be."""

import multiprocessing
import os

from fastbatch import pickling
from fastbatch.data.build import Builder


def start_method() -> str:
    """How this program starts processes, without settling the choice if it is still open."""
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


def obstacle(builder: Builder) -> str | None:
    """Why no worker can be started for `builder`, if none can."""
    if multiprocessing.current_process().daemon:
        return "this process is a daemon, which may have no children"
    if start_method() != "fork":
        try:
            with open(os.devnull, "wb") as sink:
                pickling.Pickler(sink).dump(builder.source)
        except Exception as error:
            return f"workers are started by {start_method()}, and the data cannot be pickled for them ({error})"
    return None
