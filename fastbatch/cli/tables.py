"""Reading a table of labels: finding its separator, its header and its rows."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from fastbatch.cli.messages import InputError, some

T = TypeVar("T")
#: From a cell to the images that it may name.
Find = Callable[[str], Sequence[Path]]

FILE_HEADER = re.compile(r"((image|img|photo|picture|file|f)s?|[\W_]|name|path|id|code)+(?<!:)", re.IGNORECASE)
_SEPARATORS = ",;\t| "
_SAMPLED = 500  # rows by which the separator and the column of files are chosen


class Row(NamedTuple):
    """A row that is not empty."""

    number: int  # as a spreadsheet counts them
    cells: list[str]

    def cell(self, column: int) -> str:
        """Return the text in a column, which is empty beyond the row's end."""
        return self.cells[column] if column < len(self.cells) else ""


class Table:
    """The `rows` of a file, and its `header`, which may be empty. `given` are names that the header should have."""

    def __init__(self, path: Path, find: Find, given: Sequence[str]) -> None:
        self.path, self.find = path, find
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from None
        except OSError as error:
            raise InputError(f"Cannot read --labels {path}: {error.strerror}.") from None
        lines = [line for line in text.split("\n") if line.strip(_SEPARATORS)]
        self._separator = max(_SEPARATORS, key=partial(self._images_named, sample(lines)))
        rows = self._rows(text, self._separator)
        self.matches = _matches(rows, find)  # for each column
        if not any(self.matches):
            raise InputError(
                f"No row of {path} has both the name of an image in the folder and a label. It begins with "
                f"{some([repr(line[:60]) for line in lines[:3]]) or 'nothing'}. Give the folder that holds its images."
            )
        best = self.matches.index(max(self.matches))
        at = self._header_index(rows, best, given)
        self.header = [] if at is None else rows[at].cells
        # A title has one cell.
        start = next(i for i, row in enumerate(rows) if sum(map(bool, row.cells)) > 1) if at is None else at
        below = [row for row in rows[start:] if row.cells != self.header]  # tables get pasted together
        self.width = self._checked_width(below)
        self.rows = self._not_titles(rows[:start], below, best) + below

    def name(self, column: int) -> str:
        """Return a column's name in quotes, or else its number."""
        return repr(self.heading(column)) if self.heading(column) else str(column + 1)

    def heading(self, column: int) -> str:
        """Return what the header has for a column, which may be nothing."""
        return "".join(self.header[column : column + 1])

    def values(self, column: int) -> set[str]:
        """Return the different texts in a column's cells that are not empty."""
        return {row.cell(column) for row in self.rows} - {""}

    def check_line_breaks(self, file_column: int, label_column: int) -> None:
        """Stop at a quote that has drawn the next rows into its cell. Other columns may have text of several lines."""
        for row in self.rows:
            lines = [line.split(self._separator) for cell in row.cells for line in cell.split("\n")[1:]]
            names = [cells[file_column].strip(' "') for cells in lines if len(cells) > max(file_column, 1)]
            if "\n" in row.cell(file_column) + row.cell(label_column) or any(map(self.find, names)):
                raise InputError(
                    f"Row {row.number} of {self.path} has a line break in a cell. Look for a quote that is not closed."
                )

    def _images_named(self, lines: list[str], separator: str) -> int:
        """Return how many images a column names. `csv.Sniffer` would be misled by a title, or by spaces in labels."""
        rows = [row for line in lines for row in self._rows(line[: csv.field_size_limit()], separator)]
        return max(_matches(rows, self.find), default=0)

    def _rows(self, text: str, separator: str) -> list[Row]:
        """Return the rows that are not empty, without their empty last cells."""
        rows, number = [], 0
        try:
            for number, raw in enumerate(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1):
                cells = [unicodedata.normalize("NFC", cell.strip()) for cell in raw]
                while cells and not cells[-1]:
                    cells.pop()
                rows += [Row(number, cells)] if cells else []
        except csv.Error as error:
            raise InputError(f"Cannot read row {number + 1} of {self.path}: {error}. Check its quotes.") from None
        return rows

    def _header_index(self, rows: list[Row], column: int, given: Sequence[str]) -> int | None:
        """Return which row is the header. It is at or above the first that names an image, and may be below a title."""
        first = next(i for i, row in enumerate(rows) if len(row.cells) > 1 and self.find(row.cell(column)))
        above = [i for i in range(first, -1, -1) if rows[i].cells[1:] and _fills_another(rows[i], column)]
        for i in above:
            is_given = any(not name.isdecimal() and name in rows[i].cells for name in given)
            if is_given or FILE_HEADER.fullmatch(rows[i].cell(column)) or _numbers_the_columns(rows, i):
                return i
        # A row whose image is missing must not pass for the header: it has a number, an extension or a usual label.
        below = {cell for row in rows[first : first + _SAMPLED] for cell in row.cells if row.cells[column:]} - {""}
        for i in (i for i in above if i < first):
            repeated = any(row.cells == rows[i].cells for row in rows[first:])
            if repeated or not (re.search(r"\d|\.\w{3,4}$", rows[i].cell(column)) or below.intersection(rows[i].cells)):
                return i
        return None

    def _not_titles(self, above: list[Row], below: list[Row], column: int) -> list[Row]:
        """Return the rows `above` the table that alone name an image: they lack a label, or have another separator."""

        def images(row: Row) -> set[Path]:
            cells = [row.cell(column), *([] if row.cells[1:] else re.split(f"[{_SEPARATORS[:-1]}]", row.cells[0]))]
            return {file for cell in cells for file in self.find(cell)}

        if not any(map(images, above)):
            return []
        named = {file for row in below for file in self.find(row.cell(column))}
        return [row for row in above if images(row) - named]

    def _checked_width(self, rows: list[Row]) -> int:
        if not rows:
            raise InputError(f"{self.path} has no rows below its header.")
        width = len(self.header) or len(rows[0].cells)
        if long := next((row for row in rows if len(row.cells) > width), None):
            raise InputError(
                f"Row {long.number} of {self.path} has {len(long.cells)} cells, and the table has {width} columns. "
                "Put quotes around a name that holds the separator, or name every column in a header."
            )
        return width


def _fills_another(row: Row, column: int) -> bool:
    return any(cell for c, cell in enumerate(row.cells) if c != column)


def _numbers_the_columns(rows: list[Row], at: int) -> bool:
    """Whether a row is the header 0,1 that pandas gives unnamed columns, and not the image 0 with the label 1."""
    numbered = [(c, cell) for c, cell in enumerate(rows[at].cells) if cell]
    if len(numbered) < 2 or any(cell != str(i) for i, (_, cell) in enumerate(numbered)):
        return False
    return any(not any(other.cell(c).isdecimal() for other in rows[at + 1 :]) for c, _ in numbered)


def sample(rows: list[T]) -> list[T]:
    """Return a few hundred of `rows`, evenly spread."""
    return rows[:: 1 + len(rows) // _SAMPLED]


def _matches(rows: list[Row], find: Find) -> list[int]:
    """Return for each column how many different cells name an image, in a sample of the rows with several cells."""
    sampled = sample([row for row in rows if len(row.cells) > 1])
    width = max((len(row.cells) for row in sampled), default=0)
    return [sum(bool(find(cell)) for cell in {row.cell(c) for row in sampled} - {""}) for c in range(width)]
