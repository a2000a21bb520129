"""Choosing the columns of a table that hold the files, the labels and the splits."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from fastbatch.cli.finding import image_extensions
from fastbatch.cli.messages import InputError, some
from fastbatch.cli.split_names import TRAIN, VALID, roles, words_of
from fastbatch.cli.tables import FILE_HEADER, Table, sample

_LABEL_HEADER = re.compile(r"(label|class|category|target|breed|species)(s|es)?([\W_]?name)?", re.IGNORECASE)
_IMAGE_WORD = re.compile("image|img|photo|picture|file|fname|path", re.IGNORECASE)
_SPLIT_HEADINGS = (["split"], ["set"], ["subset"])
_FLAG_HEADINGS = (["is", "valid"], ["isvalid"])  # the column of fastai's `ColSplitter`
_IS_VALID = {"true": VALID, "1": VALID, "false": TRAIN, "0": TRAIN}
_MOST_SPLITS = 13  # different values in a column of splits, with all their spellings and the empty one


class Columns(NamedTuple):
    """The numbers of the columns that are used."""

    files: int
    labels: int
    splits: int | None
    role_of: Mapping[str, str | None]  # for each value in `splits`


def choose(table: Table, file_col: str | None, label_col: str | None) -> Columns:
    """Return the columns that are given, or else the only ones that can be meant."""
    has_index = table.header[:1] in ([""], ["Unnamed: 0"])  # pandas writes it, and its numbers may look like ids
    columns, matches = range(int(has_index), table.width), table.matches
    not_labels = [0 if _named_for_labels(table, c) else n for c, n in enumerate(matches)]  # labels may be numbers too
    matches = not_labels if any(not_labels) else matches
    labels = None if label_col is None else _given(table, "--label-col", label_col)
    naming = [c for c in columns if c != labels and 2 * sum(matches[c : c + 1]) > max(matches)]
    naming = naming or [matches.index(max(matches))]
    files = _file_column(table, naming) if file_col is None else _given(table, "--file-col", file_col)
    splits = {c: found for c in columns if c not in (files, labels) and (found := _roles_in(table, c))}
    if labels is None:
        others, ids = [c for c in columns if c != files], len(table.values(files))
        unlikely = [*splits, *(c for c in naming if len(table.values(c)) >= ids)]
        labels = _label_column(table, [c for c in others if c not in unlikely] or others)
        if splits.pop(labels, None) and words_of(table.heading(labels)) not in _FLAG_HEADINGS:
            raise InputError(
                f"The column {table.name(labels)} of {table.path} has splits, and no other has labels. "
                "If they are classes, choose it with --label-col."
            )
    if labels == files:
        raise InputError(f"The column {table.name(files)} of {table.path} cannot hold both files and labels.")
    if file_col is None:
        _refuse_row_numbers(table, files, [c for c in columns if c not in (labels, *naming)])
    if len(splits) > 1:
        raise InputError(f"The columns {_names(table, list(splits))} of {table.path} all have splits. Keep one.")
    return Columns(files, labels, *next(iter(splits.items()), (None, {})))


def _given(table: Table, flag: str, given: str) -> int:
    for spelt in (str, str.casefold):
        if found := [c for c, name in enumerate(table.header) if spelt(name) == spelt(given.strip())]:
            if found[1:]:
                raise InputError(f"{table.path} has several columns {given!r}. Give {flag} the number of one.")
            return found[0]
    if given.isdecimal() and 1 <= int(given) <= table.width:
        return int(given) - 1
    raise InputError(f"{flag} {given}: {table.path} has only the columns {_names(table, range(table.width))}.")


def _file_column(table: Table, naming: list[int]) -> int:
    rows = sample(table.rows)
    if any(table.find(row.cell(c)) != table.find(row.cell(naming[0])) for c in naming[1:] for row in rows):
        raise InputError(
            f"The columns {_names(table, naming)} of {table.path} all name images. Choose with --file-col."
        )
    return naming[0]


def _refuse_row_numbers(table: Table, files: int, unused: list[int]) -> None:
    """Stop if numbers match images such as 1.jpg, while a column that looks more like the files' does not."""
    rows = sample(table.rows)
    if not all(row.cell(files).isdecimal() for row in rows if table.find(row.cell(files))):
        return
    for c in unused:
        has_extensions = any(Path(row.cell(c)).suffix.lower() in image_extensions() for row in rows)
        if (has_extensions or _file_likeness(table, c) > _file_likeness(table, files)) and (values := table.values(c)):
            example = min(values, key=lambda cell: (bool(table.find(cell)), cell))
            raise InputError(
                f"The column {table.name(c)} of {table.path} looks like files, but {example!r} is no image in the "
                f"folder. The numbers in {table.name(files)} match images, and may only count the rows. "
                "Correct the names, or choose with --file-col."
            )


def _file_likeness(table: Table, column: int) -> int:
    """Return 2 for a heading such as filename, 1 for one such as id, and else 0."""
    heading = table.heading(column)
    return 1 + bool(_IMAGE_WORD.search(heading)) if FILE_HEADER.fullmatch(heading) else 0


def _named_for_labels(table: Table, column: int) -> bool:
    return bool(_LABEL_HEADER.fullmatch(table.heading(column)))


def _label_column(table: Table, others: list[int]) -> int:
    filled = [c for c in others if table.values(c)]
    if len(chosen := [c for c in filled if _named_for_labels(table, c)] or filled) != 1:
        columns = _names(table, filled or range(table.width))
        raise InputError(f"Which of the columns {columns} of {table.path} has the labels? Choose with --label-col.")
    return chosen[0]


def _roles_in(table: Table, column: int) -> dict[str, str | None]:
    """Return the split that each value of a column stands for, or nothing if it is not a column of splits.

    Under a heading for splits, values that name none are kept, so that their rows are reported and not trained on.
    """
    values = sorted({row.cell(column) for row in table.rows})
    if not 1 < len(values) <= _MOST_SPLITS:
        return {}
    found, heading = dict(zip(values, roles(values), strict=True)), words_of(table.heading(column))
    if heading in _FLAG_HEADINGS:
        return {value: _IS_VALID.get(value.lower().removesuffix(".0"), role) for value, role in found.items()}
    kinds = set(found.values())
    is_evident = TRAIN in kinds and len(kinds - {None}) > 1
    return found if is_evident or (heading in _SPLIT_HEADINGS and len(kinds) > 1) else {}


def _names(table: Table, columns: Sequence[int]) -> str:
    return some([table.name(column) for column in columns], 12)
