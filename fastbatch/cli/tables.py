"""Reading a table of labels: finding its separator, its header, and the columns of files and of labels."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fastbatch.cli.messages import InputError, some

#: From a cell to the images that it may name.
Find = Callable[[str], Sequence[Path]]

_SEPARATORS = ",;\t| "
_SAMPLED = 500  # rows by which the separator and the column of files are chosen
_FILE_HEADER = re.compile(r"((image|img|photo|picture|file|f)s?|[\W_]|name|path|id|code)+", re.IGNORECASE)
_LABEL_HEADER = re.compile(r"(label|class|category|target|breed|species)(s|es)?([\W_]?name)?", re.IGNORECASE)


class Row(NamedTuple):
    """A row that is not empty."""

    number: int  # as a spreadsheet counts them
    cells: list[str]

    def cell(self, column: int) -> str:
        """Return the text in a column, which is empty beyond the row's end."""
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """The `rows` below the `header`, and the numbers of the two columns that are used."""

    def __init__(self, path: Path, find: Find, file_col: str | None, label_col: str | None) -> None:
        self.path, self._find = path, find
        rows = self._read()
        matches = _matches(rows, find)
        best = matches.index(max(matches))
        start = self._header_index(rows, best, [name for name in (file_col, label_col) if name])
        self.header = [] if start is None else rows[start].cells
        if start is None:  # a title has one cell
            start = next(i for i, row in enumerate(rows) if sum(map(bool, row.cells)) > 1) - 1
        self.rows = [row for row in rows[start + 1 :] if row.cells != self.header]  # tables get pasted together
        self._width = self._checked_width()
        self.file_column, self.label_column = self._columns(matches, file_col, label_col)

    def name(self, column: int) -> str:
        """Return a column's name in quotes, or else its number."""
        return repr(self.header[column]) if self.header and self.header[column] else str(column + 1)

    def _read(self) -> list[Row]:
        """Return the rows, split by the separator with which most of them name an image."""
        try:
            text = self.path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f'{self.path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except OSError as error:
            raise InputError(f"Cannot read --labels {self.path}: {error.strerror}.") from None
        best: tuple[int, list[Row], str | None] = 0, [], None
        for separator in (separator for separator in _SEPARATORS if separator in text):
            rows, fault = _split(text, separator)
            if (score := max(_matches(rows, self._find), default=0)) > best[0] or (fault and best == (0, [], None)):
                best = score, rows, fault
        score, rows, fault = best
        if fault is not None:
            raise InputError(f"{self.path} is not a well-formed table: {fault}. Check its quotes.")
        if not score:
            lines = some([repr(line[:60]) for line in text.splitlines() if line.strip()][:3]) or "nothing"
            raise InputError(
                f"No row of {self.path} has both the name of an image in the folder and a label. "
                f"It begins with {lines}. Give the folder that holds its images."
            )
        return rows

    def _header_index(self, rows: list[Row], column: int, given: list[str]) -> int | None:
        """Return which row is the header. It is at or above the first that names an image, and may be below a title."""
        first = next(i for i, row in enumerate(rows) if len(row.cells) > 1 and self._find(row.cell(column)))
        above = [i for i in range(first, -1, -1) if len(rows[i].cells) > 1]
        for i in above:
            if _FILE_HEADER.fullmatch(rows[i].cell(column)) or any(
                not n.isdecimal() and n in rows[i].cells for n in given
            ):
                return i
        # A row whose image is missing must not pass for the header: it has a number, an extension or a usual label.
        below = {cell for row in rows[first : first + _SAMPLED] for cell in row.cells if row.cells[column:]} - {""}
        for i in above[1:]:
            repeated = any(row.cells == rows[i].cells for row in rows[first:])
            if repeated or not (re.search(r"\d|\.\w{3,4}$", rows[i].cell(column)) or below.intersection(rows[i].cells)):
                return i
        return None

    def _checked_width(self) -> int:
        if not self.rows:
            raise InputError(f"{self.path} has no rows below its header.")
        width = len(self.header) or len(self.rows[0].cells)
        if long := next((row for row in self.rows if len(row.cells) > width), None):
            raise InputError(
                f"Row {long.number} of {self.path} has {len(long.cells)} cells, and the table has {width} columns. "
                "Put quotes around a name that holds the separator, or name every column in a header."
            )
        return width

    def _columns(self, matches: list[int], file_col: str | None, label_col: str | None) -> tuple[int, int]:
        """Return the columns of files and of labels: those that are given, or else the only ones that can be meant."""
        has_index = self.header[:1] in ([""], ["Unnamed: 0"])  # pandas writes it, and its numbers may look like ids
        columns = range(int(has_index), self._width)
        labels = None if label_col is None else self._column("--label-col", label_col)
        naming = [c for c in columns if c != labels and 2 * sum(matches[c : c + 1]) > max(matches)]
        naming = naming or [matches.index(max(matches))]
        files = self._file_column(naming) if file_col is None else self._column("--file-col", file_col)
        if labels is None:
            others = [c for c in columns if c != files]
            labels = self._label_column([c for c in others if c not in naming] or others)
        if labels == files:
            raise InputError(f"The column {self.name(files)} of {self.path} cannot hold both files and labels.")
        return files, labels

    def _column(self, flag: str, given: str) -> int:
        for spelt in (str, str.casefold):
            if found := [c for c, name in enumerate(self.header) if spelt(name) == spelt(given.strip())]:
                if found[1:]:
                    raise InputError(f"{self.path} has several columns {given!r}. Give {flag} the number of one.")
                return found[0]
        if given.isdecimal() and 1 <= int(given) <= self._width:
            return int(given) - 1
        raise InputError(f"{flag} {given}: {self.path} has only the columns {self._names(range(self._width))}.")

    def _file_column(self, naming: list[int]) -> int:
        sampled = _sample(self.rows)
        if any(self._find(row.cell(c)) != self._find(row.cell(naming[0])) for c in naming[1:] for row in sampled):
            raise InputError(
                f"The columns {self._names(naming)} of {self.path} all name images. Choose with --file-col."
            )
        return naming[0]

    def _label_column(self, others: list[int]) -> int:
        filled = [c for c in others if any(row.cell(c) for row in self.rows)]
        named = [c for c in filled if self.header and _LABEL_HEADER.fullmatch(self.header[c])]
        if len(chosen := named or filled) != 1:
            columns = self._names(filled or range(self._width))
            raise InputError(f"Which of the columns {columns} of {self.path} has the labels? Choose with --label-col.")
        return chosen[0]

    def _names(self, columns: Sequence[int]) -> str:
        return some([self.name(column) for column in columns], 12)


def _split(text: str, separator: str) -> tuple[list[Row], str | None]:
    """Return the rows that are not empty, without their empty last cells, and why reading stopped early, if it did."""
    rows, number = [], 0
    try:
        for number, raw in enumerate(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1):
            cells = [unicodedata.normalize("NFC", cell.strip()) for cell in raw]
            while cells and not cells[-1]:
                cells.pop()
            rows += [Row(number, cells)] if cells else []
    except csv.Error as error:
        return rows, f"row {number + 1}: {error}"
    return rows, None


def _sample(rows: list[Row]) -> list[Row]:
    return rows[:: 1 + len(rows) // _SAMPLED]


def _matches(rows: list[Row], find: Find) -> list[int]:
    """Return for each column how many different cells name an image, in a sample of the rows with several cells."""
    sampled = _sample([row for row in rows if len(row.cells) > 1])
    width = max((len(row.cells) for row in sampled), default=0)
    return [sum(bool(find(cell)) for cell in {row.cell(c) for row in sampled} - {""}) for c in range(width)]
