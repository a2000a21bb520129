"""Errors in workers: passing on those of the user's code, and explaining torch's reports of a failed worker."""

import re
import traceback
from typing import NamedTuple, NoReturn

from fastbatch.data.workers import starting
from fastbatch.utils import pickling

#: torch names its blocks of shared memory /torch_PID_N.
_NO_SHARED_MEMORY = re.compile(r"Bus error|out of shared memory|allocate shared memory|</torch_\d|torch_shm_manager")
#: What torch raises when a worker's end of a pipe or socket has gone. A user's stream may raise these too.
CONNECTION_ERRORS = (ConnectionError, EOFError, FileNotFoundError)


class Failure(NamedTuple):
    """An error that a worker returns in place of a result. If it raised it, torch would rebuild it from its text."""

    error: BaseException
    trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Return `error` and its traceback in a form that can be pickled."""
        return cls(pickling.picklable_error(error), "".join(traceback.format_exception(error)))

    def reraise(self) -> NoReturn:
        """Raise the error in this process."""
        raise self.error from RuntimeError(f"in a worker:\n{self.trace}")


def shared_memory_error(error: BaseException | None) -> BaseException | None:
    """Return the first error in the `__context__` chain of `error` that reports a lack of shared memory, or None.

    fastai catches errors in collation to describe them, and that may fail with another error, which hides the first.
    """
    while error is not None and not _NO_SHARED_MEMORY.search(str(error)):
        error = error.__context__
    return error


def explain_failure(error: BaseException, num_workers: int) -> RuntimeError | None:
    """Return an error that says what to do if `error` is torch's report of a failed worker, and None otherwise."""
    text = str(error)
    if text.startswith(("Shared memory ran out", "A loader worker died")):  # it has been explained already
        return None
    if _NO_SHARED_MEMORY.search(text):
        return RuntimeError(
            f"Shared memory ran out while {num_workers} workers were handing over batches. Lower num_workers, "
            "prefetch_factor or bs (num_workers=0 needs none), or enlarge /dev/shm (for Docker: --shm-size)."
        )
    # torch writes "worker process" into the errors that it passes on from the user's code in a living worker.
    lost_contact = isinstance(error, CONNECTION_ERRORS) and "worker process" not in text
    if not lost_contact and "DataLoader worker (pid" not in text:
        return None
    last_line = text.strip().splitlines()[-1].strip() if text else type(error).__name__
    guard = "" if starting.start_method() == "fork" else ' A script also needs an `if __name__ == "__main__":` guard.'
    return RuntimeError(
        f"A loader worker died ({last_line}). If it was killed, memory has probably run out: lower "
        f"num_workers={num_workers} or prefetch_factor. Otherwise num_workers=0 shows the crash in this process.{guard}"
    )
