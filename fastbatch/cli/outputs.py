"""Writing the command's files whole or not at all."""

import csv
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from fastbatch.cli.messages import InputError

HISTORY, FIGURE = ".history.csv", ".report.png"  # the ends of the names of the files beside a model
_MODEL_EXTENSIONS = (".pkl", ".pickle", ".pt", ".pth")
_FORMULA_STARTS = ("=", "+", "-", "@")


def writable(given: str, default_name: str, inputs: Iterable[Path | None] = ()) -> Path:
    """Return the file that `--out` means, after checking that it can be written: now, and not after hours of work."""
    is_folder = given.endswith(("/", os.sep)) or Path(given).is_dir()
    out = Path(given, default_name if is_folder else "").absolute()
    if out.exists() and not out.is_file():
        raise InputError(f"{out} is not an ordinary file. Choose another --out.")
    if out.exists() and any(file is not None and file.exists() and out.samefile(file) for file in inputs):
        raise InputError(f"{out} is also an input, and would be overwritten. Choose another --out.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"Cannot write to {out.parent}: {error.strerror}. Choose another --out.") from None
    return out


def beside(model: Path, end: str) -> Path:
    """Return the path of a file that goes with `model`. In a name such as lr0.01, .01 is no extension."""
    return model.with_name((model.stem if model.suffix.lower() in _MODEL_EXTENSIONS else model.name) + end)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a temporary file, which takes the place of `path` if the block ends well."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        os.replace(temporary, path)
    except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Could not write {path} ({reason}). Any earlier file is intact.") from error
    finally:
        temporary.unlink(missing_ok=True)


def write_table(path: Path, rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file. Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    # A file name need not be valid UTF-8.
    with (
        replacing(path) as temporary,
        open(temporary, "w", encoding="utf-8", errors="backslashreplace", newline="") as f,
    ):
        csv.writer(f).writerows(map(_as_text, row) for row in rows)


def _as_text(cell: object) -> object:
    is_formula = isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell[:1] in ("\t", "\r"))
    return f"'{cell}" if is_formula else cell
