"""`--labels`: giving the images of a folder the classes that a table has for them."""

from collections import Counter, defaultdict
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from fastbatch.cli import columns
from fastbatch.cli.finding import FileIndex, Folder
from fastbatch.cli.layouts import Labelled, from_folders
from fastbatch.cli.messages import InputError, counted, some
from fastbatch.cli.split_names import TEST, TRAIN, UNLABELLED, VALID, roles
from fastbatch.cli.tables import Table

_SplitOf = dict[Path, str | None]  # for each folder


class _Entry(NamedTuple):
    """What a table says of an image, and the first row that does."""

    label: str
    role: str | None
    row: int


def from_table(
    root: Folder, path: Path, given: tuple[str | None, str | None], ignored: Counter[str], notes: list[str]
) -> tuple[Labelled, list[str]]:
    """Return the labelled images, in an order of their own, and a fault for each row that is of no use.

    A split of which the table names no image takes its labels from class folders.
    """
    if not (index := FileIndex(root)).files:
        raise InputError(f"{root.path} has no images.")
    table, split_of = Table(path, index.find, [name for name in given if name]), _splits(root)
    used = columns.choose(table, *given)
    table.check_line_breaks(used.files, used.labels)
    notes.append(
        f"{path}: files in the column {table.name(used.files)}, labels in {table.name(used.labels)}"
        + ("." if used.splits is None else f", splits in {table.name(used.splits)}.")
    )
    entries, faults = _entries(table, used, index, split_of)
    _refuse_test_names(table, used.files, entries, split_of, index.files)
    named, present = ({split_of[file.parent] for file in files} for files in (entries, index.files))
    is_held_out = named <= {VALID, TEST} and all(entry.role != TRAIN for entry in entries.values())
    if named and is_held_out and (present & {TRAIN, None} or len(named) > 1):
        found = _in_splits(entries, split_of, [VALID, TEST])
        try:
            others = from_folders(_without(root, named, split_of), ignored, notes)
            if len({label for _, label in others[TRAIN]}) < 2:
                raise InputError(f"{root.path} has only one class folder.")
        except InputError as error:
            raise InputError(
                f"{path} labels only held-out images, such as {min(entries)}. Add rows for the training images, "
                f"or put those in class folders. Read without the held-out ones, {error}"
            ) from None
        unnamed = sum(split_of[file.parent] in named for file in index.files) - len(entries)
    elif named and TRAIN in present - named:
        example = next(file for file in index.files if split_of[file.parent] == TRAIN)
        raise InputError(
            f"{path} labels no image of the training folder, such as {example}. "
            "Add rows for them, or give the folder that holds only the table's images."
        )
    else:
        found = _in_splits(entries, split_of, _real_splits(entries, split_of))
        others = _in_class_folders(index.files, {VALID, TEST} - named - found.keys(), found, split_of)
        unnamed = len(index.files) - len(entries) - sum(map(len, others.values()))
    if unnamed:
        ignored[f"images without a label in {path}"] += unnamed
    for role, items in others.items():
        found.setdefault(role, []).extend(items)
        notes.append(f"The labels of {counted(len(items), f'{role} image')} are the names of their folders.")
    return found, faults


def _entries(
    table: Table, used: columns.Columns, index: FileIndex, split_of: _SplitOf
) -> tuple[dict[Path, _Entry], list[str]]:
    """Return what the rows say of each image, and a fault for each row that is of no use."""
    entries, faults = dict[Path, _Entry](), list[str]()
    reused = _folders_that_reuse_names(index.files, split_of)
    for row in table.rows:
        name, label, where = row.cell(used.files), _as_seen(row.cell(used.labels)), f"Row {row.number} of {table.path}"
        split = None if used.splits is None else row.cell(used.splits)
        role, namesakes = used.role_of.get(split or ""), index.find(name)
        if not (files := _meant(name, namesakes, role, split_of, reused)):
            but = f" but for {namesakes[0]}, which is not for training" if namesakes else ""
            faults.append(f"{where} names {name!r}, which is no image in {index.root.path}{but}.")
        elif files[1:]:
            raise InputError(f"{where} names {name!r}, which may be {some(list(map(str, files)), 3)}. Write its path.")
        elif not label:
            faults.append(f"{where} has no label for {name!r}.")
        elif split is not None and role in (None, UNLABELLED):
            faults.append(f"{where} has the split {split!r}, and not train, valid or test.")
        elif (earlier := entries.setdefault(files[0], _Entry(label, role, row.number)))[:2] != (label, role):
            kind, one, other = (
                ("splits", earlier.role, role) if earlier.label == label else ("labels", earlier.label, label)
            )
            raise InputError(
                f"Rows {earlier.row} and {row.number} of {table.path} give {files[0]} two {kind}, "
                f"{one!r} and {other!r}. Keep one."
            )
    return entries, faults


def _without(folder: Folder, left_out: set[str | None], split_of: _SplitOf) -> Folder:
    """Return `folder` without the splits `left_out`, and without the folders that this leaves empty."""
    kept = [_without(inner, left_out, split_of) for inner in folder.subfolders if split_of[inner.path] not in left_out]
    return Folder(folder.path, folder.images, [inner for inner in kept if inner.count()])


def _in_class_folders(files: list[Path], wanted: set[str], found: Labelled, split_of: _SplitOf) -> Labelled:
    """Return those of the `wanted` splits whose images all lie in folders named for classes that training has."""
    classes, others = {label for _, label in found.get(TRAIN, ())}, {}
    for role in sorted(wanted):
        items = [(file, Folder(file.parent).name) for file in files if split_of[file.parent] == role]
        if items and all(label in classes for _, label in items):
            others[role] = items
    return others


def _refuse_test_names(
    table: Table, column: int, entries: dict[Path, _Entry], split_of: _SplitOf, files: list[Path]
) -> None:
    """Stop if the rows were matched to a part of the training images, but name just those of the test split."""
    tested, training = ({file for file in files if split_of[file.parent] == role} for role in (TEST, TRAIN))
    is_suspect = len(entries) == len(tested) > 0 and entries.keys() < training
    if is_suspect and tested <= {file for row in table.rows for file in table.find(row.cell(column))}:
        raise InputError(
            f"{table.path} names every test image, such as {min(tested)}, and only some training images, which have "
            "the same names. Write each image's path in it."
        )


def _folders_that_reuse_names(files: list[Path], split_of: _SplitOf) -> set[Path]:
    """Return the folders of the test splits that have file names which training has too, as Kaggle's often do."""
    apart = {file: role for file in files if (role := split_of[file.parent]) in (TEST, UNLABELLED)}
    names = {file.stem for file in files if file not in apart} if apart else set()
    reusing = {role for file, role in apart.items() if file.stem in names}
    return {folder for folder, role in split_of.items() if role in reusing}


def _meant(name: str, files: list[Path], role: str | None, split_of: _SplitOf, reused: set[Path]) -> list[Path]:
    """Return those of the `files` called `name` that a row means: in its own split, or else not in a test split."""
    if role is not None and (own := [file for file in files if split_of[file.parent] == role]):
        return own
    if for_training := [file for file in files if split_of[file.parent] not in (TEST, UNLABELLED)]:
        return for_training
    # With the training image missing, a test image of its name is meant only if the row spells out the test folder.
    depth = len(PureWindowsPath(name).parts)  # which takes either kind of slash
    return [file for file in files if Path(*file.parts[:-depth]) not in reused]


def _real_splits(entries: dict[Path, _Entry], split_of: _SplitOf) -> list[str]:
    """Return the held-out splits whose folders are not classes, as valid/ beside invalid/ is."""
    labels: dict[str | None, set[str]] = defaultdict(set)
    for file, entry in entries.items():
        labels[split_of[file.parent]].add(entry.label)
    return [role for role in (VALID, TEST) if labels[TRAIN] or labels[role] & labels[None]]


def _in_splits(entries: dict[Path, _Entry], split_of: _SplitOf, splits: list[str]) -> Labelled:
    """Put each image in the split that its row names, or else its folder, if that is one of `splits`."""
    found: Labelled = {}
    for file in sorted(entries, key=lambda file: (entries[file].label, file.parts)):
        by_folder = next((role for role in splits if role == split_of[file.parent]), TRAIN)
        found.setdefault(entries[file].role or by_folder, []).append((file, entries[file].label))
    return found


def _as_seen(label: str) -> str:
    """Return `label` with plain single spaces, and without what cannot be seen, which would make a class of its own."""
    return " ".join(label.translate(dict.fromkeys(map(ord, "\0\u200b\ufeff"))).split())


def _splits(folder: Folder, role: str | None = None) -> _SplitOf:
    """Return for each folder the split that it, or the outermost folder around it, is named for."""
    found, own = {folder.path: role}, roles([subfolder.name for subfolder in folder.subfolders])
    for subfolder, own_role in zip(folder.subfolders, own, strict=True):
        found.update(_splits(subfolder, role or own_role))
    return found
