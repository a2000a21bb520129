"""Keeping a `CSVLogger(append=True)` from repeating the rows that a killed run has already written."""

import tempfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

from fastai.callback.progress import CSVLogger

from fastbatch.utils.patches import patched


def _appending(learn: Any) -> Iterator[tuple[CSVLogger, Path]]:
    """Yield this rank's appending loggers and their files, after flushing them."""
    for cb in learn.cbs:
        file = vars(cb).get("file")
        if isinstance(cb, CSVLogger) and cb.append and file is not None and not file.closed:
            file.flush()
            if Path(file.name).is_file():
                yield cb, Path(file.name)


@contextmanager
def not_appending(learn: Any) -> Iterator[None]:
    """Discard the rows that appending loggers write inside the block. The screen and other logs still get them."""
    with ExitStack() as stack:
        for cb, _ in list(_appending(learn)):
            stack.enter_context(patched(cb, file=stack.enter_context(tempfile.TemporaryFile("w"))))
        yield


def positions(learn: Any) -> dict[str, tuple[int, int]]:
    """Return the length and the checksum of each appending logger's file, by its name."""
    contents = {Path(cb.fname).name: path.read_bytes() for cb, path in _appending(learn)}
    return {name: (len(content), zlib.crc32(content)) for name, content in contents.items()}


def rewind(learn: Any, saved: Mapping[str, tuple[int, int]]) -> None:
    """Cut each file back to its saved length. What another run has appended since then stays, under its own header."""
    for cb, path in _appending(learn):
        length, checksum = saved.get(Path(cb.fname).name, (0, None))
        content = path.read_bytes()
        if zlib.crc32(content[:length]) != checksum:
            continue
        later = content[length:].splitlines(keepends=True)
        own_rows = len(list(takewhile(lambda line: b"epoch," not in line, later)))
        rest = later[own_rows:]
        with open(path, "r+b") as file:
            file.truncate(length)
            if any(b"epoch," not in line for line in rest):
                file.seek(length)
                file.writelines(rest)
