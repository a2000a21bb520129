"""Telling classes from splits by the names and the nesting of folders, or saying why that cannot be done."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastbatch.cli.finding import Folder
from fastbatch.cli.messages import InputError, counted, some

TRAIN, VALID, TEST, UNLABELLED = "training", "validation", "test", "unlabelled"
#: For each split, its images and their classes.
Labelled = dict[str, list[tuple[Path, str]]]
_ByRole = dict[str | None, list[Folder]]  # None for folders that are not named like a split

_ROLE_WORDS = {
    TRAIN: "train|training|trn",
    VALID: "val|valid|validate|validating|validation|dev|eval|evaluation",
    TEST: "test|testing|tst|holdout",
    UNLABELLED: "pred|predict|predictions?|inference|unlabell?ed",
}
_FILLER = "(?:sets?|data|datasets?|images?|imgs?|photos|pictures|files|split|single|v)*"
_IMAGE_NAMES = frozenset({"images", "imgs", "jpegimages"})
_MASK_WORDS = frozenset({"masks", "annotations", "labels", "segmentation", "segmentations", "gt"})
_PART_WORDS = frozenset({"fold", "split", "part", "batch", "set", "subset"})
_USE_A_TABLE = "If a table has their labels, pass it with --labels FILE."


def roles(names: Sequence[str]) -> list[str | None]:
    """Return the split that each of some sibling folders is named for, or None."""
    found = [_role("".join(_words(name))) for name in names]
    # "seg_train" and "seg_test" are splits, and "freight train" and "blood test" are not.
    by_affix: dict[tuple[str, ...], dict[int, str]] = {}
    for i, words in enumerate(map(_words, names)):
        for at, word in enumerate(words):
            if role := _role(word):
                by_affix.setdefault((*words[:at], "*", *words[at + 1 :]), {})[i] = role
    for members in by_affix.values():
        if TRAIN in members.values() and len(set(members.values())) > 1:
            found = [members.get(i, role) for i, role in enumerate(found)]
    return found


def from_folders(root: Folder, ignored: Counter[str], notes: list[str]) -> Labelled:
    """Return the images under `root` with the names of their class folders. Add to `ignored` those that have none."""
    top = _unwrapped(root, ignored)
    if not top.subfolders:
        raise InputError(
            f"{top.path} has no images in class subfolders. Arrange them as {top.path / 'CLASS' / 'IMAGE.jpg'}."
            + (f" It has {counted(len(top.images), 'image')} of its own. {_USE_A_TABLE}" if top.images else "")
        )
    _ignore_own_images(top, ignored)
    named = _by_role(top)
    if any(len(_unwrapped(folder, Counter()).subfolders) > 1 for folder in named.get(TRAIN, ())):
        return _splits_of_classes(top, named, ignored)
    if all(_holds_splits(folder) for folder in top.subfolders):
        return _classes_of_splits(top, ignored)
    return _classes(top, named, ignored, notes)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())


def _role(letters: str) -> str | None:
    return next(
        (role for role, words in _ROLE_WORDS.items() if re.fullmatch(f"{_FILLER}(?:{words}){_FILLER}", letters)), None
    )


def _by_role(parent: Folder) -> _ByRole:
    named: _ByRole = {}
    for folder, role in zip(parent.subfolders, roles([folder.name for folder in parent.subfolders]), strict=True):
        named.setdefault(role, []).append(folder)
    return named


def _unwrapped(folder: Folder, ignored: Counter[str], classes: Mapping[str, str] | None = None) -> Folder:
    """Go down through folders that hold just one other, as unpacking an archive leaves them."""
    while len(folder.subfolders) == 1 and (inner := folder.subfolders[0]).name not in (classes or ()):
        if len(inner.subfolders) < (2 if inner.images else 1):
            break
        _ignore_own_images(folder, ignored)
        folder = inner
    return folder


def _ignore_own_images(folder: Folder, ignored: Counter[str]) -> None:
    if folder.images:
        ignored[f"images in {folder.path} itself, and so in no class"] += len(folder.images)


def _holds_splits(folder: Folder) -> bool:
    named = _by_role(folder)
    return TRAIN in named and (VALID in named or TEST in named)


def _is_dataset(folder: Folder) -> bool:
    """Whether `folder` holds splits, or only a training split with classes."""
    inner = _unwrapped(folder, Counter())
    return _holds_splits(inner) or (inner is not folder and roles([inner.name]) == [TRAIN])


def _items(classes: Sequence[Folder], names: Mapping[str, str] | None = None) -> list[tuple[Path, str]]:
    labels = [(names or {}).get(folder.name, folder.name) for folder in classes]
    return [(file, label) for folder, label in zip(classes, labels, strict=True) for file in folder.all_images()]


def _splits_of_classes(top: Folder, named: _ByRole, ignored: Counter[str]) -> Labelled:
    """Read train/cat, valid/cat and the like."""
    if len(named[TRAIN]) > 1:
        raise _ambiguous(top, "more than one is named for training", "Merge them, or give one of them as the folder.")
    train = _unwrapped(named[TRAIN][0], ignored)
    _ignore_own_images(train, ignored)
    _refuse_masks(train)
    if any(_holds_splits(folder) for folder in train.subfolders):
        raise _ambiguous(train, "the classes of a training split hold splits again", "Give one of them as the folder.")
    found = {TRAIN: _items(train.subfolders), **_held_out(top, named, train.subfolders, ignored)}
    if None in named and len(found) == 1:
        problem = f"{named[TRAIN][0].name} may be the training split, or a class with subfolders"
        raise _ambiguous(top, problem, f"Give {train.path} as the folder, or rename the class.")
    for folder in named.get(None, ()):
        ignored[f"images in {folder.path}, which is not a split"] += folder.count()
    return found


def _held_out(top: Folder, named: _ByRole, classes: Sequence[Folder], ignored: Counter[str]) -> Labelled:
    """Read the validation and test folders among `named` that have class folders. Ignore those that have none."""
    found: Labelled = {}
    exact = {folder.name: folder.name for folder in classes}
    by_case = {name.casefold(): name for name in exact}
    for role in (VALID, TEST, UNLABELLED):
        for given in named.get(role, ()):
            folder = _unwrapped(given, passed := Counter[str](), exact)
            names = {f.name: exact.get(f.name) or by_case.get(f.name.casefold(), f.name) for f in folder.subfolders}
            # Other names in validation are an error later. A test folder often has one such as "unknown".
            is_labelled = any(name in exact for name in names.values()) or (role == VALID and len(names) > 1)
            if role == UNLABELLED or not is_labelled:
                ignored[f"images in {given.path}, which has no folders of the classes"] += given.count()
                continue
            if role in found:
                raise _ambiguous(top, f"more than one is named for {role}", "Merge them, or move one away.")
            ignored.update(passed)
            _ignore_own_images(folder, ignored)
            found[role] = _items(folder.subfolders, names)
    return found


def _classes_of_splits(top: Folder, ignored: Counter[str]) -> Labelled:
    """Read cat/train, cat/valid and the like."""
    inside = [{f.name for f in _by_role(folder)[TRAIN][0].subfolders} for folder in top.subfolders]
    if len(set.intersection(*inside)) > 1:
        raise _ambiguous(top, "each seems to be a dataset of its own", "Give one of them as the folder.")
    found: Labelled = {}
    for folder in top.subfolders:
        _ignore_own_images(folder, ignored)
        for role, parts in _by_role(folder).items():
            for part in parts:
                if role is None or role == UNLABELLED:
                    ignored[f"images in {part.path}, which is not a split"] += part.count()
                else:
                    found.setdefault(role, []).extend((file, folder.name) for file in part.all_images())
    return found


def _classes(top: Folder, named: _ByRole, ignored: Counter[str], notes: list[str]) -> Labelled:
    """Read class folders, some of which have the name of a split."""
    _refuse_masks(top)
    if TRAIN in named and (None not in named or named.keys() - {TRAIN, None}):
        way_out = f"{_USE_A_TABLE} If they are classes, rename them."
        raise _ambiguous(top, "they are named like splits, but have no class subfolders", way_out)
    if nested := next((folder for folder in top.subfolders if _is_dataset(folder)), None):
        raise _ambiguous(top, f"{nested.name} holds splits, and others do not", f"Give {nested.path} as the folder.")
    apart: _ByRole = {role: folders for role, folders in named.items() if role in (VALID, TEST, UNLABELLED)}
    if len(top.subfolders) == 2 or any(_words(f.name)[:1] in (["invalid"], ["not"], ["non"]) for f in top.subfolders):
        apart.pop(VALID, None)  # as in valid/ and invalid/
    if any(not folder.subfolders for folder in apart.get(VALID, ())):
        problem = f"{apart[VALID][0].name} may be a class, or a validation split without labels"
        raise _ambiguous(top, problem, "Give it class subfolders, rename it or move it away.")
    splits = {folder.path for folders in apart.values() for folder in folders}
    classes = [folder for folder in top.subfolders if folder.path not in splits]
    if splits and len(classes) < 2:
        problem = "without those named like splits, there are not two classes"
        raise _ambiguous(top, problem, f"If they are classes, rename them. {_USE_A_TABLE}")
    _check_level(top, classes, notes)
    return {TRAIN: _items(classes), **_held_out(top, apart, classes, ignored)}


def _refuse_masks(parent: Folder) -> None:
    names = [_words(folder.name) for folder in parent.subfolders]
    has_images = TRAIN in _by_role(parent) or any("".join(words) in _IMAGE_NAMES for words in names)
    if has_images and any(_MASK_WORDS.intersection(words) for words in names):
        way_out = "This command trains only classifiers. If they are classes, rename them."
        raise _ambiguous(parent, "they seem to be images and their masks", way_out)


def _check_level(top: Folder, classes: Sequence[Folder], notes: list[str]) -> None:
    """Stop or warn if all the `classes` have the same subfolders, which may be the real classes."""
    inside = {tuple(f.name for f in folder.subfolders) for folder in classes}
    if len(classes) < 2 or len(inside) > 1 or len(shared := inside.pop()) < 2:
        return
    problem = f"each has the subfolders {some(shared)}, which may be the real classes"
    way_out = "If they are, name the outer folders train, valid and test, or give one of them as the folder."
    if any(word in _PART_WORDS or _role(word) for folder in classes for word in _words(folder.name)):
        raise _ambiguous(top, problem, f"{way_out} If not, rename the outer ones.")
    notes.append(f"The folders in {top.path} are taken as the classes, but {problem}. {way_out}")


def _ambiguous(top: Folder, problem: str, way_out: str) -> InputError:
    def described(folder: Folder) -> str:
        own = [counted(len(folder.images), "image")] if folder.images else []
        return f"{folder.name}/ ({some([*own, *(f'{f.name}/' for f in folder.subfolders)], 3)})"

    found = some([described(folder) for folder in top.subfolders], 8)
    return InputError(f"{top.path} has the folders {found}: {problem}. {way_out}")
