"""The command's own error, and the wording that its messages share."""

import sys
from collections.abc import Sequence


class InputError(Exception):
    """An argument or a file that the command cannot use. Its message is shown without a traceback."""


def counted(n: int, noun: str) -> str:
    """Return "1 file" or "1,200 files"."""
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def some(texts: Sequence[str], most: int = 5, separator: str = ", ") -> str:
    """Return the first `most` of `texts`, and how many more there are."""
    return separator.join(texts[:most]) + (f"{separator}and {len(texts) - most:,} more" if texts[most:] else "")


def printable(text: object) -> str:
    """Return `text` with escapes for what a terminal would obey or could not show. File names may hold anything."""
    shown, encoding = (
        "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text)),
        sys.stdout.encoding or "utf-8",
    )
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as a table for the terminal, with a name on the left and numbers after it."""
    rows = [list(map(printable, row)) for row in rows]
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join(["", name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in rows)
