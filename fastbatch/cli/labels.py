"""`--labels`: giving the images of a folder the classes that a table has for them."""

from collections import Counter
from pathlib import Path

from fastbatch.cli.finding import Folder
from fastbatch.cli.layouts import TEST, TRAIN, UNLABELLED, VALID, Labelled, roles
from fastbatch.cli.matching import FileIndex
from fastbatch.cli.messages import InputError, some
from fastbatch.cli.tables import Table


def from_table(
    root: Folder, path: Path, columns: tuple[str | None, str | None], ignored: Counter[str], notes: list[str]
) -> tuple[Labelled, list[str]]:
    """Return the images that the table names, in an order of their own, and a fault for each row that is of no use."""
    if not (index := FileIndex(root)).files:
        raise InputError(f"{root.path} has no images.")
    table, split_of = Table(path, index.__getitem__, *columns), _splits(root)
    file_column, label_column = table.file_column, table.label_column
    notes.append(f"{path}: files in the column {table.name(file_column)}, labels in {table.name(label_column)}.")
    rows: dict[Path, tuple[str, int]] = {}  # the label, and the first row that gives it
    faults = []
    for row in table.rows:
        name, label, where = row.cell(file_column), row.cell(label_column), f"Row {row.number} of {path}"
        if "\n" in name + label:
            raise InputError(f"{where} has a line break in a cell. Look for a quote that is not closed.")
        label = _as_seen(label)
        if not (files := index[name]):
            faults.append(f"{where} names {name!r}, which is no image in {root.path}.")
            continue
        # Kaggle's test/ often has the same file names as its train/.
        file, *others = [f for f in files if split_of.get(f.parent) not in (TEST, UNLABELLED)] or files
        if others:
            raise InputError(f"{where} names {name!r}, which may be {some(list(map(str, files)), 3)}. Write its path.")
        if not label:
            faults.append(f"{where} has no label for {name!r}.")
        elif (earlier := rows.setdefault(file, (label, row.number)))[0] != label:
            raise InputError(
                f"Rows {earlier[1]} and {row.number} of {path} give {file} two labels, {earlier[0]!r} and {label!r}. "
                "Keep one."
            )
    if unnamed := len(index.files) - len(rows):
        ignored[f"images without a label in {path}"] += unnamed
    found: Labelled = {}
    has_splits = any(split_of.get(file.parent) == TRAIN for file in rows)
    for file in sorted(rows, key=lambda file: (rows[file][0], file.parts)):
        role = split_of.get(file.parent) if has_splits else None
        found.setdefault(role if role in (VALID, TEST) else TRAIN, []).append((file, rows[file][0]))
    return found, faults


def _as_seen(label: str) -> str:
    """Return `label` with plain single spaces, and without what cannot be seen, which would make a class of its own."""
    return " ".join(label.translate(dict.fromkeys(map(ord, "\0\u200b\ufeff"))).split())


def _splits(folder: Folder, role: str | None = None) -> dict[Path, str | None]:
    """Return for each folder the split that it, or the outermost folder around it, is named for."""
    found, own = {folder.path: role}, roles([subfolder.name for subfolder in folder.subfolders])
    for subfolder, own_role in zip(folder.subfolders, own, strict=True):
        found.update(_splits(subfolder, role or own_role))
    return found
