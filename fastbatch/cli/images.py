"""The images to train on: checking them, splitting them, and saying what was found."""

import random
import unicodedata
from argparse import Namespace
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median_low
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from fastbatch.cli import checking, labels, layouts
from fastbatch.cli.checking import Checked
from fastbatch.cli.finding import find_images
from fastbatch.cli.messages import InputError, aligned, counted, printable, some
from fastbatch.cli.split_names import TEST, TRAIN, VALID
from fastbatch.cli.viewing import USUAL_WHITES, Levels

VALID_PCT = 0.2
_BLANK = 4 / 255  # an image whose values span less than this share of black to white shows nothing

#: An image, as a path or an array, and its class.
Item = tuple[Any, str]


@dataclass
class Split:
    """The training, validation and test items, and what is known of their files."""

    train: list[Item]
    valid: list[Item]
    test: list[Item] = field(default_factory=list)
    shorter_side: int = 0  # the median
    levels: dict[str, Levels] = field(default_factory=dict)  # for `AsViewed`
    ignored: Counter[str] = field(default_factory=Counter)  # files, by reason
    notes: list[str] = field(default_factory=list)

    @property
    def classes(self) -> list[str]:
        """The classes of the training items, sorted."""
        return sorted({label for _, label in self.train})

    def summary(self) -> str:
        """Return the counts of each class, and of the files that are not used."""
        parts = {TRAIN: self.train, VALID: self.valid, **({TEST: self.test} if self.test else {})}
        counts, classes = [Counter(label for _, label in items) for items in parts.values()], self.classes
        lines = [
            f"{len(self.train)} training and {len(self.valid)} validation images in {len(classes)} classes"
            + (f", and {len(self.test)} test images" if self.test else ""),
            aligned([["class", *parts], *([name, *(str(count[name]) for count in counts)] for name in classes)]),
        ]
        if self.ignored:
            lines.append(f"Ignored {counted(self.ignored.total(), 'file')}:")
            reasons = [f"{n:>8,}  {printable(reason)}" for reason, n in self.ignored.most_common()]
            lines += [*reasons[:20], *([f"and those with {len(reasons) - 20} other reasons"] if reasons[20:] else [])]
        return "\n".join([*lines, *map(printable, self.notes)])


def digits(options: Namespace) -> Split:
    """Return scikit-learn's 1,797 handwritten digits as 8×8 images: grey, or in colour for an `--arch`."""
    data = load_digits()
    pixels = np.round(data.images * 255 / 16).astype(np.uint8)
    pixels = pixels[..., None].repeat(3, axis=-1) if options.arch is not None else pixels
    return Split(*_hold_out(list(zip(pixels, map(str, data.target), strict=True)), options))


def from_folder(options: Namespace, only: frozenset[str] | None = None, resuming: bool = False) -> Split:
    """Return the readable images of the folder, or those with the extensions `only`, in their splits."""
    ignored, notes = Counter[str](), list[str]()
    root = find_images(options.folder, ignored, only)
    if options.labels is None:
        found, faults = layouts.from_folders(root, ignored, notes), list[str]()
    else:
        columns = options.file_col, options.label_col
        found, faults = labels.from_table(root, options.labels, columns, ignored, notes)
    if not resuming:  # a checkpoint of an earlier release may have such classes
        _refuse_similar(found)
    classes = {label for _, label in found.get(TRAIN, ())}
    _check_classes(options, found, classes, faults)
    _refuse_shared_folders(found)
    if unknown := Counter(label for _, label in found.get(TEST, ()) if label not in classes):
        ignored[f"test images of classes that training lacks: {some(sorted(unknown))}"] += unknown.total()
        found[TEST] = [item for item in found[TEST] if item[1] in classes]
    readable = _readable([file for items in found.values() for file, _ in items], faults, options.max_bad_items)
    notes += [f"Left out: {fault}" for fault in faults]
    train, valid, test = (
        [item for item in found.get(role, ()) if item[0] in readable] for role in (TRAIN, VALID, TEST)
    )
    if lost := sorted(classes - {label for _, label in train}):
        raise InputError(f"No training image of the class {lost[0]!r} is readable. {faults[-1]}")
    if not valid:
        train, valid = _hold_out(train, options)
    elif options.valid_pct is not None:
        notes.append("--valid-pct has no effect, since the folder has a validation split.")
    if not valid:
        raise InputError(f"{root.path} has too few images to hold some out for validation. Give a class at least two.")
    side = median_low(min(checked.size) for checked in readable.values())
    return Split(train, valid, test, side, _levels(readable, notes), ignored, notes)


def _check_classes(options: Namespace, found: layouts.Labelled, classes: set[str], faults: list[str]) -> None:
    if not classes:
        raise InputError(f"{options.labels} labels no training image. {some(faults, 3, ' ') or 'Add rows for them.'}")
    if len(classes) == 1:
        way_out = "Choose another --label-col." if options.labels else "Give it a subfolder for each of two or more."
        raise InputError(
            f"{options.labels or options.folder} has only the class {min(classes)!r}. {some(faults, 3, ' ') or way_out}"
        )
    if unknown := next((item for item in found.get(VALID, ()) if item[1] not in classes), None):
        raise InputError(
            f"The validation image {unknown[0]} has the class {unknown[1]!r}, and training has no images of it. "
            "Add some, or take the class out of validation."
        )


def _refuse_shared_folders(found: layouts.Labelled) -> None:
    """Stop if a link puts the images of a training folder in a second class, or in validation or the test."""
    real = {folder: folder.resolve() for folder in {file.parent for items in found.values() for file, _ in items}}
    if len(set(real.values())) == len(real):
        return
    trained = {(real[file.parent], file.name): (file, label) for file, label in found[TRAIN]}
    for role, items in found.items():
        for file, label in items:
            twin, twin_label = trained.get((real[file.parent], file.name), (file, label))
            if twin != file and (role != TRAIN or twin_label != label):
                use = "two classes" if role == TRAIN else f"both a training and a {role} split"
                raise InputError(
                    f"{file.parent} and {twin.parent} are one folder, and would be {use}. Remove the link."
                )


def _readable(files: list[Path], faults: list[str], most: int) -> dict[Path, Checked]:
    """Return the files that can be decoded. Add the others to `faults`, and stop if that makes more than `most`."""
    huge = checking.oversized(files)
    stops_early = len(huge) > most  # without a count to advise, since the other files are not decoded
    results = huge if stops_early else dict(zip(files, checking.check_pixels(files), strict=True))
    faults += [f"The image {file} is unreadable: {found.fault}." for file, found in results.items() if found.fault]
    if len(faults) > most:
        them = "them" if faults[1:] else "it"
        advice = "" if stops_early else f", or go on without {them}: --max-bad-items {len(faults)} or more"
        raise InputError(f"{some(faults, 5, ' ')}{'.' if faults[5:] else ''} Repair or remove {them}{advice}.")
    return {file: found for file, found in results.items() if found.fault is None}


def _hold_out(items: list[Item], options: Namespace) -> tuple[list[Item], list[Item]]:
    """Hold out a share of each class for validation, so that no class is missing from training."""
    by_class: dict[str, list[Item]] = {}
    for item in items:
        by_class.setdefault(item[1], []).append(item)
    train, valid, shuffler = [], [], random.Random(options.seed)
    for members in by_class.values():
        shuffler.shuffle(members)
        held = min(max(round((options.valid_pct or VALID_PCT) * len(members)), 1), len(members) - 1)
        valid += members[:held]
        train += members[held:]
    return train, valid


def _levels(files: dict[Path, Checked], notes: list[str]) -> dict[str, Levels]:
    """Choose one black and one white for all images of a kind, so that a dark image stays darker than a light one."""
    by_kind: dict[str, dict[Path, checking.Values]] = {}
    for file, checked in files.items():
        if checked.values is not None:
            by_kind.setdefault(checked.values.kind, {})[file] = checked.values
    found = {}
    for kind, name in (("I", "16-bit or 32-bit"), ("F", "floating-point")):
        if values := by_kind.get(kind):
            lows, highs = zip(*(v.range for v in values.values()), strict=True)
            black, white = found[kind] = _levels_for(kind, min(lows), max(highs))
            notes.append(f"In {counted(len(values), f'{name} image')}, {black:g} is black and {white:g} is white.")
            if blank := [str(file) for file, v in values.items() if 0 < v.spread < _BLANK * (white - black)]:
                notes.append(
                    f"That leaves {some(blank, 3)} nearly blank. Give all the images one range of values, "
                    "without outliers such as a value for no data."
                )
    colour = by_kind.get(checking.COLOUR)
    if colour and max(v.range[1] for v in colour.values()) < 255 / 4:
        notes.append(
            f"The 16-bit colour images, such as {next(iter(colour))}, are very dark, and only their upper 8 bits are "
            "read. Scale them so that 65,535 is white."
        )
    return found


def _levels_for(kind: str, low: float, high: float) -> Levels:
    """Return the usual black and white, or the values' own range if they would be clipped or very dark."""
    white = next((white for white in USUAL_WHITES[kind] if white / 4 < high <= white * 1.05), high)
    black = low if low < -white / 20 else 0.0
    return (black, white) if white > black else (black, black + 1)


def _refuse_similar(found: layouts.Labelled) -> None:
    """Stop at labels that may be one class. Merging them would be wrong for the letters A and a."""
    by_spelling: dict[str, list[str]] = {}
    for name, n in sorted(Counter(label for items in found.values() for _, label in items).items()):
        plain = unicodedata.normalize("NFKC", name).casefold().strip()
        by_spelling.setdefault(plain.rstrip(" .,;:。") or plain, []).append(f"{name!r} ({counted(n, 'image')})")
    if alike := [" and ".join(names) for names in by_spelling.values() if names[1:]]:
        raise InputError(
            f"These labels differ only by case, width or their last punctuation: {some(alike, 10, '; ')}. "
            "Spell each class in one way. If they are separate classes, rename them, as in 'A upper' and 'a lower'."
        )
