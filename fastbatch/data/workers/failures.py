"""Saying why a worker has failed."""

import re

from fastbatch.data.workers import starting

#: torch names its blocks of shared memory /torch_PID_N.
_NO_SHARED_MEMORY = re.compile(r"Bus error|out of shared memory|allocate shared memory|</torch_\d|torch_shm_manager")


def shared_memory_error(error: BaseException | None) -> BaseException | None:
    """The lack of shared memory during which `error` was raised, if any. fastai's report of it may itself fail."""
    while error is not None and not _NO_SHARED_MEMORY.search(str(error)):
        error = error.__context__
    return error


def explain_failure(error: BaseException, count: int) -> RuntimeError | None:
    """An error that names the cause and the setting to change, if `error` is torch's report of a failed worker."""
    text = str(error)
    if text.startswith(("Shared memory ran out", "A loader worker died")):
        return None
    if _NO_SHARED_MEMORY.search(text):
        return RuntimeError(
            f"Shared memory ran out while {count} workers were handing over batches. Lower num_workers, "
            "prefetch_factor or bs (num_workers=0 needs none), or enlarge /dev/shm (for Docker: --shm-size)."
        )
    lost_contact = isinstance(error, ConnectionError | EOFError | FileNotFoundError) and "worker process" not in text
    if lost_contact or "DataLoader worker (pid" in text:
        guard = (
            "" if starting.start_method() == "fork" else ' A script also needs an `if __name__ == "__main__":` guard.'
        )
        sign = text.strip().splitlines()[-1].strip() if text else type(error).__name__
        return RuntimeError(
            f"A loader worker died ({sign}). If it was killed, memory has probably run out: lower "
            f"num_workers={count} or prefetch_factor. Otherwise num_workers=0 shows the crash in this process.{guard}"
        )
    return None
