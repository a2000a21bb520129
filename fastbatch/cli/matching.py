"""Finding the image that a cell of a table names."""

import re
import unicodedata
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from fastbatch.cli.finding import Folder

_Index = dict[str, list[Path]]


class FileIndex:
    """The images of a folder, by every end of their paths, with and without the extension."""

    def __init__(self, root: Folder) -> None:
        self.files, own_name, depth = root.all_images(), root.path.resolve().name, len(root.path.parts)
        self._paths = [_normal("/".join((own_name, *file.parts[depth:]))) for file in self.files]
        self._exact = _Lookup(self._paths, self.files, str)

    @cached_property
    def _loose(self) -> "_Lookup":
        return _Lookup(self._paths, self.files, _loosely)

    def __getitem__(self, cell: str) -> list[Path]:
        """Return the images that `cell` may mean. Letter case and leading zeros count only if they have to."""
        name = _normal(cell.replace("\\", "/")).removeprefix("./")
        return self._exact(name) or self._loose(name)


class _Lookup:
    def __init__(self, paths: list[str], files: list[Path], key: Callable[[str], str]) -> None:
        self.key = key
        self.inside: _Index = {}  # by the path within the folder
        self.ends: _Index = {}  # by any end of the path, up to the folder's own name
        self.whole: _Index = {}  # by the path from the folder's own name
        for path, file in zip(paths, files, strict=True):
            for spelling in {key(path), key(path.removesuffix(file.suffix))}:
                self.whole.setdefault(spelling, []).append(file)
                self.inside.setdefault(spelling.partition("/")[2], []).append(file)
                for end in _ends(spelling)[2:]:
                    self.ends.setdefault(end, []).append(file)

    def __call__(self, name: str) -> list[Path]:
        name = self.key(name)
        found = self.inside.get(name) or self.ends.get(name)
        return found or next((self.whole[end] for end in _ends(name) if end in self.whole), [])


def _ends(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _loosely(path: str) -> str:
    """Undo what a spreadsheet or pandas does to an id such as 0007, which comes back as 7 or 7.0."""
    return re.sub(r"(?<![^/])0*(\d+?)(?:\.0+)?$", r"\1", path.casefold())
