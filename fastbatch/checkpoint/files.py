"""Writing and reading checkpoint files so that the last good one is never lost."""

import os
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from filelock import FileLock, Timeout
from torch import Tensor

FORMAT, VERSION = "fastbatch checkpoint", 1
LOCK_SECONDS = 10.0  # the workers of a killed run hold the lock for a moment longer


def plain(x: Any) -> Any:
    """`x` in the types that `torch.load(weights_only=True)` accepts. Raises `TypeError` for what has no such form."""
    if isinstance(x, Tensor):
        return x.detach().as_subclass(Tensor)
    if isinstance(x, np.generic):
        return x.item()
    if isinstance(x, np.ndarray):
        return x.tolist()
    if x is None or type(x) in (bool, int, float, str, bytes):
        return x
    if isinstance(x, Mapping):
        return {plain(key): plain(value) for key, value in x.items()}
    if isinstance(x, tuple | list | L):
        return (tuple if isinstance(x, tuple) else list)(plain(value) for value in x)
    raise TypeError(
        f"A checkpoint holds tensors, numbers, text, lists and dicts, and cannot hold a {type(x).__name__}."
    )


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer in `folder`."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, and ResumeCallback keeps a folder there. Give it another path.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / "lock")
    try:
        lock.acquire(timeout=LOCK_SECONDS)
    except Timeout:
        raise RuntimeError(f"Another run is writing checkpoints to {folder}. Stop it, or use another path.") from None
    try:
        yield
    finally:
        lock.release()


class Slot:
    """The newest checkpoint of one fit of a script, and the one before it."""

    def __init__(self, folder: Path, fit: int) -> None:
        self.newest, self.previous, self.partial = (
            folder / f"fit-{fit}{end}" for end in (".pt", ".previous.pt", ".tmp")
        )
        self._newest_is_damaged = False

    def write(self, content: dict[str, Any]) -> None:
        """Store a checkpoint. If the disk refuses, only warn: the training is worth more than one checkpoint."""
        try:
            with open(self.partial, "wb") as file:
                torch.save({"format": FORMAT, "version": VERSION, **content}, file)
                file.flush()
                os.fsync(file.fileno())
            if self.newest.exists() and not self._newest_is_damaged:
                os.replace(self.newest, self.previous)
            os.replace(self.partial, self.newest)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            with suppress(OSError):
                self.partial.unlink()
            reason = error.__context__ if isinstance(error.__context__, OSError) else error
            warnings.warn(f"Could not write {self.newest} ({reason}). Any earlier checkpoint is intact.", stacklevel=2)
            return
        self._newest_is_damaged = False
        with suppress(OSError):  # Windows cannot open a folder
            descriptor = os.open(self.newest.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def read(self) -> dict[str, Any] | None:
        """The newest checkpoint that is whole, or None if there has never been one."""
        damaged: list[str] = []
        for path in (path for path in (self.newest, self.previous) if path.exists()):
            if not _is_whole(path):
                damaged.append(str(path))
                continue
            content = _load(path)
            if damaged:
                self._newest_is_damaged = True
                warnings.warn(f"{self.newest} is damaged, so the run goes on from {path}.", stacklevel=2)
            return content
        if damaged:
            raise ValueError(
                f"No checkpoint can be read: {' and '.join(damaged)} {'are' if damaged[1:] else 'is'} damaged. "
                "Restore from a backup, or move the folder away to start again."
            )
        return None


def _is_whole(path: Path) -> bool:
    """torch writes a zip archive with checksums, and does not check them when it loads."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except Exception:  # damaged headers raise many kinds of error
            return False


def _load(path: Path) -> dict[str, Any]:
    foreign = ValueError(f"{path} is not a fastbatch checkpoint. Move it away, or use another path.")
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise foreign from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise foreign
    if content["version"] > VERSION:
        raise ValueError(
            f"{path} has format version {content['version']}, and only up to {VERSION} can be read. Upgrade fastbatch."
        )
    return content
