"""Telling classes from splits by the names and the nesting of folders, or saying why that cannot be done."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from fastbatch.cli.finding import Folder
from fastbatch.cli.messages import InputError, counted, some
from fastbatch.cli.split_names import TEST, TRAIN, UNLABELLED, VALID, hints, roles, words_of

#: For each split, its images and their classes.
Labelled = dict[str, list[tuple[Path, str]]]
_ByRole = dict[str | None, list[Folder]]  # None for folders that are not named like a split

_IMAGE_NAMES = frozenset({"images", "imgs", "jpegimages"})
_MASK_WORDS = frozenset({"masks", "annotations", "labels", "segmentation", "segmentations", "gt"})
_PART_WORDS = frozenset({"fold", "split", "part", "batch", "set", "subset"})
_USE_A_TABLE = "If a table has their labels, pass it with --labels FILE."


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
    if len(top.subfolders) == 2 or _has_invalid(top):
        apart.pop(VALID, None)
    if any(not folder.subfolders for folder in apart.get(VALID, ())):
        problem = f"{apart[VALID][0].name} may be a class, or a validation split without labels"
        raise _ambiguous(top, problem, "Give it class subfolders, rename it or move it away.")
    splits = {folder.path for folders in apart.values() for folder in folders}
    classes = [folder for folder in top.subfolders if folder.path not in splits]
    if splits and len(classes) < 2:
        problem = "without those named like splits, there are not two classes"
        raise _ambiguous(top, problem, f"If they are classes, rename them. {_USE_A_TABLE}")
    _check_level(top, classes, notes)
    _check_names(top, classes, notes)
    _check_inner_splits(top, classes, notes)
    return {TRAIN: _items(classes), **_held_out(top, apart, classes, ignored)}


def _has_invalid(parent: Folder) -> bool:
    """Whether a subfolder is named like invalid/, beside which valid/ is no split."""
    return any(words_of(f.name)[:1] in (["invalid"], ["not"], ["non"]) for f in parent.subfolders)


def _refuse_masks(parent: Folder) -> None:
    names = [words_of(folder.name) for folder in parent.subfolders]
    has_images = TRAIN in _by_role(parent) or any("".join(words) in _IMAGE_NAMES for words in names)
    if has_images and any(_MASK_WORDS.intersection(words) for words in names):
        way_out = "This command trains only classifiers. If they are classes, rename them."
        raise _ambiguous(parent, "they seem to be images and their masks", way_out)


def _check_level(top: Folder, classes: Sequence[Folder], notes: list[str]) -> None:
    """Stop or warn if the subfolders that all the `classes` share, or those of the largest, may be the real classes."""
    if len(classes) < 2:
        return
    largest, *others = sorted(classes, key=Folder.count, reverse=True)
    if len(shared := sorted(set.intersection(*({f.name for f in folder.subfolders} for folder in classes)))) > 1:
        problem = f"each has the subfolders {some(shared)}, which may be the real classes"
        way_out = "If they are, name the outer folders train, valid and test, or give one of them as the folder."
        if any(_PART_WORDS.intersection(words_of(folder.name)) or any(hints(folder.name)) for folder in classes):
            raise _ambiguous(top, problem, f"{way_out} If not, rename the outer ones.")
    elif largest.subfolders[1:] and not largest.images and not any(folder.subfolders[1:] for folder in others):
        problem = f"the subfolders of {largest.name} may be the real classes"
        way_out = f"If they are, give {largest.path} as the folder."
        if others[0].count() == 1:
            raise _ambiguous(top, problem, f"{way_out} If not, give another class at least two images.")
    else:
        return
    notes.append(f"The folders in {top.path} are taken as the classes, but {problem}. {way_out}")


def _check_names(top: Folder, classes: Sequence[Folder], notes: list[str]) -> None:
    """Stop or warn if `classes` have the word for a split among others, as train_balanced and blood_test do."""
    training = [folder for folder in classes if TRAIN in hints(folder.name)]
    held_out = [f.name for f in classes if set(hints(f.name)) - {TRAIN, None} and roles([f.name]) != [VALID]]
    all_begin_so = all(any(hints(folder.name)[:1]) for folder in classes)
    if training and held_out and (all_begin_so or any(folder.subfolders[1:] for folder in training)):
        way_out = "If they are splits, name them train, valid and test. If they are classes, rename them."
        raise _ambiguous(top, "they may be splits or classes", way_out)
    if held_out:
        notes.append(f"Named like a split, but taken as a class: {some(held_out)}. Name a split valid or test.")


def _check_inner_splits(top: Folder, classes: Sequence[Folder], notes: list[str]) -> None:
    """Stop or warn if `classes` hold a split, as in cat/test, which would be trained on."""
    inner = []
    for folder in classes:
        named = _by_role(folder)
        inner.append(named.get(TEST) or (None if _has_invalid(folder) else named.get(VALID)))
    way_out = "To keep them out of training, move the other images of each class to a subfolder called train."
    if all(inner):
        raise _ambiguous(top, "each holds a split, but none for training", f"{way_out} Otherwise rename the splits.")
    if paths := [str(folders[0].path) for folders in inner if folders]:
        notes.append(f"The images in {some(paths, 3)} count as any others of their class. {way_out}")


def _ambiguous(top: Folder, problem: str, way_out: str) -> InputError:
    def described(folder: Folder) -> str:
        own = [counted(len(folder.images), "image")] if folder.images else []
        return f"{folder.name}/ ({some([*own, *(f'{f.name}/' for f in folder.subfolders)], 3)})"

    found = some([described(folder) for folder in top.subfolders], 8)
    return InputError(f"{top.path} has the folders {found}: {problem}. {way_out}")
