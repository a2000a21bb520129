"""Summing up the shapes of a pass as a few runs of equal batches, however many batches and shapes it has."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

MOST_RUNS = 8
_MOST_MEMBERS = 12  # of a list or dict inside a batch

#: (least, most) for each dimension of each array in a batch.
Ranges = tuple[tuple[tuple[int, int], ...], ...]


def describe(x: Any, shapes: list[tuple[int, ...]]) -> str:
    """Return the structure of `x` as a format string, with a `{}` for each shape that is appended to `shapes`.

    Only `.shape` is read, so nothing waits for a GPU.
    """
    shape = getattr(x, "shape", None)
    if isinstance(shape, tuple):
        shapes.append(shape)
        return "{}"
    if isinstance(x, Mapping):
        names = [str(key).replace("{", "{{").replace("}", "}}") for key in x]
        members = [f"{name}: {describe(x[key], shapes)}" for name, key in zip(names[:_MOST_MEMBERS], x, strict=False)]
        return "{{" + ", ".join(members) + (", ..." if len(x) > _MOST_MEMBERS else "") + "}}"
    if isinstance(x, tuple | list):
        if len(x) <= _MOST_MEMBERS and any(hasattr(o, "shape") or isinstance(o, tuple | list | Mapping) for o in x):
            return "(" + ", ".join(describe(o, shapes) for o in x) + ")"
        shapes.append((len(x),))
        return (type(x[0]).__name__ if x else "list") + "{}"
    return type(x).__name__


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}..{high}"


@dataclass
class Run:
    """Batches in a row that have the same shapes, or shapes within the same ranges."""

    form: str
    ranges: Ranges
    sizes: tuple[int, int]  # the least and most items
    note: str
    batches: int = 1

    @property
    def shapes(self) -> str:
        """The shapes as text, such as "[64, 3, 32, 32] -> [64]", or "[64, 20..72]"."""
        return self.form.format(*("[" + ", ".join(_span(*dim) for dim in shape) + "]" for shape in self.ranges))

    @property
    def size(self) -> str:
        """The number of items in a batch, or its range, as text."""
        return _span(*self.sizes)

    def joined(self, other: "Run", level: int) -> "Run | None":
        """Return one run for both, or None. At level 1 lengths may differ, at 2 sizes, and at 3 anything."""
        batches = self.batches + other.batches
        sizes = min(self.sizes[0], other.sizes[0]), max(self.sizes[1], other.sizes[1])
        alike = self.form == other.form and list(map(len, self.ranges)) == list(map(len, other.ranges))
        if not alike:
            return Run("of many forms", (), sizes, "the structure varies", batches) if level >= 3 else None
        if (self.ranges, self.sizes) == (other.ranges, other.sizes):
            return replace(self, batches=batches)
        if level < (1 if self.sizes == other.sizes else 2):
            return None
        ranges = tuple(
            tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(mine, theirs, strict=True))
            for mine, theirs in zip(self.ranges, other.ranges, strict=True)
        )
        varies = "lengths vary from batch to batch" if sizes[0] == sizes[1] else "sizes vary from batch to batch"
        return Run(self.form, ranges, sizes, varies, batches)


class Runs:
    """A list of at most `MOST_RUNS` runs. They are exact until there would be more, and then similar ones merge."""

    def __init__(self) -> None:
        self.runs: list[Run] = []
        self._level = 0

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def add(self, run: Run) -> None:
        """Add the next batches."""
        self._append(run)
        while len(self.runs) > MOST_RUNS:
            self._level += 1
            old, self.runs = self.runs, []
            for each in old:
                self._append(each)

    def _append(self, run: Run) -> None:
        if self.runs and (joined := self.runs[-1].joined(run, self._level)) is not None:
            self.runs[-1] = joined
        else:
            self.runs.append(run)
