"""Finding the images in a folder: all of them, and the one that a cell of a table names."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from PIL import Image

from fastbatch.cli.messages import InputError
from fastbatch.cli.outputs import FIGURE, HISTORY

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"})
#: Pillow knows these formats, but cannot decode them by itself.
_NOT_DECODED = frozenset({"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"})
#: A file with any other extension counts if it begins as one of these does. Other formats have no firm signature.
_SIGNED = ("JPEG", "PNG", "GIF", "WEBP", "BMP", "AVIF", "HEIF")

_Index = dict[str, list[Path]]


@dataclass
class Folder:
    """A folder's images, and those of its subfolders that hold any, at any depth. Both are sorted."""

    path: Path
    images: list[Path] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The name, spelt the same on every system: macOS stores accents in another way."""
        return unicodedata.normalize("NFC", self.path.name)

    def all_images(self) -> list[Path]:
        """Return the images at any depth, sorted."""
        inner = (file for folder in self.subfolders for file in folder.all_images())
        return sorted([*self.images, *inner], key=lambda file: file.parts)

    def count(self) -> int:
        """Return the number of images at any depth."""
        return len(self.images) + sum(folder.count() for folder in self.subfolders)


@cache
def image_extensions() -> frozenset[str]:
    """Return the extensions of all that Pillow opens, and those that it may need a plugin for."""
    known = Image.registered_extensions().items()
    readable = {extension for extension, kind in known if kind in Image.OPEN and kind not in _NOT_DECODED}
    return frozenset(readable | {".avif", ".heic", ".heif", ".mpo"})


def find_images(path: Path, ignored: Counter[str], only: frozenset[str] | None = None) -> Folder:
    """Return the images under `path`, or those with the extensions `only`. `ignored` counts the rest, by reason."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder." if path.exists() else f"{path} does not exist.")
    return _listed(path, ignored, only, (path.resolve(),))


def _listed(path: Path, ignored: Counter[str], only: frozenset[str] | None, real_paths: tuple[Path, ...]) -> Folder:
    folder, others = Folder(path), Counter[str]()
    with os.scandir(path) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        child = path / entry.name
        if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
            ignored["hidden files or folders"] += 1
        elif entry.is_dir():
            real = child.resolve()
            leads_up = any(above.is_relative_to(real) for above in real_paths)
            is_alias = entry.is_symlink() and len(real_paths) > 1 and real.parent == real_paths[-1]
            if leads_up or is_alias:
                ignored["links to a folder that is read anyway"] += 1
            elif (subfolder := _listed(child, ignored, only, (*real_paths, real))).images or subfolder.subfolders:
                folder.subfolders.append(subfolder)
        elif entry.name.endswith(FIGURE) and (path / (entry.name.removesuffix(FIGURE) + HISTORY)).exists():
            ignored["figures that finetune wrote"] += 1
        elif _is_image(child, entry.is_file(), only):
            folder.images.append(child)
        elif entry.is_symlink() and not child.exists():  # perhaps to a class on a drive that is not mounted
            ignored[f"broken link, {child} to {child.readlink()}"] += 1
        else:
            others[child.suffix.lower() or "no extension"] += 1
    # A class in a format that Pillow lacks would otherwise vanish among the stray files.
    where = "" if folder.images or folder.subfolders else f" in {path}, which has none"
    ignored.update({f"not images ({extension}){where}": n for extension, n in others.items()})
    return folder


def _is_image(file: Path, is_regular: bool, only: frozenset[str] | None) -> bool:
    if file.suffix.lower() in (only or image_extensions()):
        return is_regular or not file.exists()  # a broken link is reported; reading a pipe would never end
    if not is_regular or only is not None:
        return False
    # Raw camera files are TIFFs too, of which Pillow would find only the thumbnail.
    formats = [kind for kind in (*_SIGNED, *([] if file.suffix else ["TIFF"])) if kind in Image.OPEN]
    try:
        with suppress(Image.DecompressionBombError):  # it is an image, and is reported later
            Image.open(file, formats=formats).close()
    except (OSError, ValueError):
        return False
    return True


class FileIndex:
    """The images of a folder, by the ways in which a table may name them."""

    def __init__(self, root: Folder) -> None:
        self.root, self.files = root, root.all_images()
        self._indexes: dict[Callable[[str], str], tuple[_Index, _Index, _Index]] = {}

    def find(self, cell: str) -> list[Path]:
        """Return the images that `cell` may mean. Letter case and leading zeros count only if they have to."""
        name = unicodedata.normalize("NFC", cell.replace("\\", "/")).removeprefix("./")
        return self._find(name, str) or self._find(name, _loosely)

    def _find(self, name: str, spelt: Callable[[str], str]) -> list[Path]:
        """Look for a path within the folder, then for the end of one, then for a path that leads through the folder."""
        if spelt not in self._indexes:
            self._indexes[spelt] = self._index(spelt)
        inside, ends, whole = self._indexes[spelt]
        name = spelt(name)
        return inside.get(name) or ends.get(name) or next((whole[end] for end in _ends(name) if end in whole), [])

    def _index(self, spelt: Callable[[str], str]) -> tuple[_Index, _Index, _Index]:
        inside, ends, whole = (defaultdict[str, list[Path]](list) for _ in range(3))
        own_name, depth = self.root.path.resolve().name, len(self.root.path.parts)
        for file in self.files:
            path = unicodedata.normalize("NFC", "/".join((own_name, *file.parts[depth:])))
            for spelling in {spelt(path), spelt(path.removesuffix(file.suffix))}:
                with_folder, within, *shorter = _ends(spelling)
                whole[with_folder].append(file)
                inside[within].append(file)
                for end in shorter:
                    ends[end].append(file)
        return inside, ends, whole


def _ends(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _loosely(path: str) -> str:
    """Undo what a spreadsheet or pandas does to an id such as 0007, which comes back as 7 or 7.0."""
    return re.sub(r"(?<![^/])0*(\d+?)(?:\.0+)?$", r"\1", path.casefold())
