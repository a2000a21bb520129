"""Writing and reading checkpoint files so that the last good one is never lost."""

import errno
import hashlib
import io
import os
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastcore.foundation import L
from filelock import FileLock, Timeout
from torch import Tensor

from fastbatch.utils.log import logger

FORMAT, VERSION = "fastbatch checkpoint", 3
MIN_FROZEN_BYTES = 2**20  # a group of unchanging tensors gets a file of its own from this size on
LOCK_SECONDS = 10.0  # the workers of a killed run hold the lock for a moment longer


def plain(x: Any) -> Any:
    """Return `x` in the types that `torch.load(weights_only=True)` accepts, or raise `TypeError`."""
    if isinstance(x, Tensor):
        return x.detach().as_subclass(Tensor) if x.layout == torch.strided else x.detach()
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
def locked(folder: Path) -> Iterator[Callable[[], None]]:
    """Lock `folder` against other runs inside the block. It is given a function that makes both again, if need be."""
    if folder.is_file():
        raise NotADirectoryError(f"{folder} is a file, and ResumeCallback keeps a folder there. Give it another path.")
    path = folder / "lock"
    lock = FileLock(path)

    def renew() -> None:
        if lock.is_locked and path.exists():
            return
        lock.release()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=LOCK_SECONDS)
        except Timeout:
            raise RuntimeError(
                f"Another run is writing checkpoints to {folder}. Stop it, or use another path. On a file system "
                f"without flock, a run that was killed leaves its lock behind: if none is running, delete {path}."
            ) from None

    renew()
    try:
        yield renew
    finally:
        lock.release()


class FitFiles:
    """The checkpoint files of one fit of a script: the newest and, until the fit has finished, the one before it."""

    def __init__(self, folder: Path, fit: int) -> None:
        self.folder = folder
        self.newest, self.previous = folder / f"fit-{fit}.pt", folder / f"fit-{fit}.previous.pt"
        self.partial = folder / f"fit-{fit}.tmp"
        self.renew: Callable[[], None] = lambda: None  # is called before each write, in case the folder has gone
        self._newest_is_damaged = False
        self._intact: set[Path] = set()  # files of frozen tensors that this process has written or checked
        self._own_files: set[str] = set()  # those that this fit has made, which no earlier fit can need
        self._last_files: list[str] = []  # those that the last checkpoint needs

    def write(self, content: dict[str, Any], frozen: Iterable[dict[str, Tensor]] = ()) -> str | None:
        """Store a checkpoint. If the disk refuses, warn and return why: the training is worth more than a checkpoint.

        `frozen` are groups of tensors, by digest, that later checkpoints are likely to have too. A large group goes to
        a file of its own, once. `read` gives them back among `content["tensors"]`.
        """
        tensors, frozen_files = dict(content["tensors"]), []
        try:
            self.renew()
            for group in frozen:
                if sum(t.numel() * t.element_size() for t in group.values()) < MIN_FROZEN_BYTES:
                    tensors.update(group)
                else:
                    frozen_files.append(self._write_once(group))
                    tensors = {digest: t for digest, t in tensors.items() if digest not in group}
            names = {"files": frozen_files, "own_files": sorted(self._own_files)}
            _save({**content, "tensors": tensors, **names}, self.partial)
            if self.newest.exists() and not self._newest_is_damaged:
                os.replace(self.newest, self.previous)
            os.replace(self.partial, self.newest)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            with suppress(OSError):
                self.partial.unlink()
            full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            reason = f"the disk is full: {getattr(error, 'strerror', '')}" if full else str(error)
            kept = os.path.exists(self.newest) or os.path.exists(self.previous)
            earlier = "The one before is still there" if kept else "There is no earlier one"
            warnings.warn(f"Could not write the checkpoint {self.newest} ({reason}). {earlier}.", stacklevel=2)
            return reason
        self._newest_is_damaged = False
        with suppress(OSError):  # Windows cannot open a folder
            descriptor = os.open(self.folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        self._remove_unneeded(frozen_files, content["finished"])
        return None

    def _remove_unneeded(self, needed: list[str], finished: bool) -> None:
        unneeded = self._own_files - {*needed, *(() if finished else self._last_files)}
        with suppress(OSError):
            for path in [self.previous] * finished + [self.folder / Path(name).name for name in unneeded]:
                path.unlink(missing_ok=True)
        self._own_files, self._last_files = self._own_files - unneeded, needed

    def _write_once(self, group: dict[str, Tensor]) -> str:
        digest = hashlib.sha1(" ".join(sorted(group)).encode(), usedforsecurity=False).hexdigest()
        path = self.folder / f"frozen-{digest[:16]}.pt"
        if not path.exists():
            self._own_files.add(path.name)
        if not (path.exists() and (path in self._intact or _is_intact(path))):
            _save({"tensors": group}, self.partial)
            os.replace(self.partial, path)
        self._intact.add(path)
        return path.name

    def read(self) -> dict[str, Any] | None:
        """Return the newest checkpoint that is intact, or None if there has never been one."""
        faults: list[str] = []
        for path in (path for path in (self.newest, self.previous) if path.exists()):
            if not _is_intact(path):
                faults.append(f"{path} is damaged")
                continue
            content = _load(path)
            needed = [self.folder / Path(name).name for name in content.get("files", ())]
            if lost := next((file for file in needed if not (file.exists() and _is_intact(file))), None):
                state = "damaged" if lost.exists() else "missing"
                faults.append(f"{path} keeps its frozen weights in {lost.name}, which is {state}")
                continue
            for file in needed:
                content["tensors"].update(_load(file)["tensors"])
            self._own_files, self._last_files = set(content.get("own_files", ())), content.get("files", [])
            if faults:
                self._newest_is_damaged = True
                warnings.warn(f"{faults[0]}, so the run goes on from {path}.", stacklevel=2)
            return content
        if faults:
            raise ValueError(
                f"No checkpoint can be read: {'; '.join(faults)}. Restore the whole folder from a backup, or move it "
                "away to start again."
            )
        return None


class _File(io.BufferedWriter):
    """A file that remembers why a write has failed, which torch's own error does not say."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = self.error or error
            raise


def _save(content: dict[str, Any], path: Path) -> None:
    with _File(io.FileIO(path, "wb")) as file:
        try:
            torch.save({"format": FORMAT, "version": VERSION, **content}, file)
        except RuntimeError as error:
            raise file.error or error from None
        file.flush()
        os.fsync(file.fileno())


def _is_intact(path: Path) -> bool:
    """Whether the checksums in a file are right. torch writes them, but does not check them when it loads."""
    with open(path, "rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return archive.testzip() is None
        except Exception:  # damaged headers raise many kinds of error
            logger.debug("%s is not a readable archive.", path, exc_info=True)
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
