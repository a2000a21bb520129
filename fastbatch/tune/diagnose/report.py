"""The report that `diagnose` returns, and its rendering as text and HTML."""

import textwrap
from dataclasses import asdict, dataclass
from html import escape
from typing import Any, Literal

from matplotlib.axes import Axes

from fastbatch.tune import plots

Bottleneck = Literal["data", "compute", "communication", "overhead", "duplicated-data"]
Table = list[list[str]]

RAISE_TIME_LIMIT = "Raise time_limit."  # ends each note on something that time has cut short
_GOOD_SCALING = 0.8
#: The keys of `Diagnosis.phases`, and their labels in a report.
PHASES = {
    "data": "waiting for data",
    "transfer": "transfer and batch transforms",
    "forward": "forward",
    "gather": "gathering for the loss",
    "backward": "backward",
    "sync": "gradient sync",
    "peers": "waiting for other ranks",
    "optimizer": "optimizer",
    "callbacks": "callbacks",
}
_MEANINGS: dict[Bottleneck, str] = {
    "data": "the model waits for its batches",
    "compute": "the time goes into the model itself",
    "communication": "the ranks spend their time averaging gradients",
    "overhead": "the steps are too small to fill the device",
    "duplicated-data": "several ranks process the same items",
}


@dataclass(frozen=True)
class Advice:
    """One change that would make training faster."""

    code: str  # a line to paste, where the learner is called `learn`
    gain: float  # an estimate of the largest speed-up that it could give, as a factor
    why: str


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """Where the time of a training step goes, and what to change. It is the same on every rank."""

    bottleneck: Bottleneck
    items_per_second: float  # of all ranks together
    steps: int  # that were measured, after the warm-up
    phases: list[dict[str, float]]  # for each rank, the seconds in a step of each of `PHASES`
    transforms: dict[str, float]  # seconds for an item, the slowest first
    bs: int  # per process
    global_bs: int  # the items behind one gradient
    num_workers: int  # per process
    distinct_items: float | None  # as a share of all that the ranks process; None in one process, or if unknown
    scaling_efficiency: float | None  # distinct items a second for each rank, against one rank alone
    straggler: int | None  # a rank that is much slower than the others
    advice: list[Advice]  # the best first
    notes: list[str]

    @property
    def data_differ(self) -> bool | None:
        """Whether the ranks process different items. None in one process, or if unknown."""
        return None if self.distinct_items is None else self.bottleneck != "duplicated-data"

    def to_dict(self) -> dict[str, Any]:
        """Return the whole report as values that `json.dumps` accepts."""
        return {**asdict(self), "data_differ": self.data_differ}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a bar for each rank, divided into the phases of its step."""
        times = [{PHASES[name]: own[name] for name in self._shown_phases()} for own in self.phases]
        return plots.plot_phases(times, list(PHASES.values()), self._headline(), ax)

    def _shown_phases(self) -> list[str]:
        shared = ("gather", "sync", "peers")
        return [name for name in PHASES if name not in shared or any(own[name] for own in self.phases)]

    def _headline(self) -> str:
        return f"Bottleneck: {self.bottleneck} ({_MEANINGS[self.bottleneck]})"

    def _summary_table(self) -> Table:
        world = len(self.phases)
        facts = [
            ["items a second", f"{plots.format_number(self.items_per_second)}, over {self.steps} steps"],
            ["batch", f"{self.bs}" if world == 1 else f"{self.bs} per process, {self.global_bs} global"],
            ["workers", f"{self.num_workers}" + " per process" * (world > 1)],
        ]
        if world > 1:
            differ, efficiency = "differ" if self.data_differ else "repeat", self.scaling_efficiency
            scaling = f"{efficiency or 0:.0%}: {world} ranks do {world * (efficiency or 0):.2f} times the work of one"
            data = "unknown" if self.data_differ is None else f"{differ}: {self.distinct_items:.0%} distinct"
            facts += [
                ["ranks' data", data],
                ["scaling efficiency", "not measured" if efficiency is None else scaling],
                ["straggler", "none" if self.straggler is None else f"rank {self.straggler}"],
            ]
        return facts

    def _phase_table(self) -> Table:
        """Return the table of phases. Of many ranks, it shows the four that wait least and the four that wait most."""
        by_wait = sorted(range(len(self.phases)), key=lambda rank: self.phases[rank]["peers"])
        ranks = sorted({*by_wait[:4], *by_wait[-4:]})
        totals = [sum(own.values()) for own in self.phases]
        table = [["ms in a step", *(f"rank {rank}" if len(totals) > 1 else "" for rank in ranks)]]
        for name in self._shown_phases():
            cells = [f"{1e3 * self.phases[r][name]:.2f} {self.phases[r][name] / totals[r]:4.0%}" for r in ranks]
            table.append([PHASES[name], *cells])
        return [*table, ["whole step", *(f"{1e3 * totals[rank]:.2f} 100%" for rank in ranks)]]

    def _loading_table(self) -> Table:
        rows = [[name, f"{1e3 * seconds:.3f}"] for name, seconds in list(self.transforms.items())[:5]]
        return [["slowest in loading", "ms an item"], *rows]

    def _advice_heading(self) -> str:
        if self.advice:
            return "Advice, the best first:"
        if self.bottleneck == "duplicated-data" or self.straggler is not None:
            return "No setting would help: see the notes."
        if any(note.endswith(RAISE_TIME_LIMIT) for note in self.notes):
            return f"No advice yet: time ran out before everything was measured. {RAISE_TIME_LIMIT}"
        if self.scaling_efficiency is not None and self.scaling_efficiency < _GOOD_SCALING:
            return (
                f"The ranks scale poorly, at {self.scaling_efficiency:.0%}, and no setting that was considered would "
                "help.\nCheck whether they compete for cores, memory or a disk, or have a slow link."
            )
        return "Nothing is worth changing: no setting that was considered would gain much."

    def __repr__(self) -> str:
        advice = [
            f"{_wrapped(f'{i}. Up to {change.gain:.1f}× as fast. {change.why}')}\n       {change.code}"
            for i, change in enumerate(self.advice, 1)
        ]
        tables = [_text(self._summary_table(), "<"), _text(self._phase_table(), ">"), _text(self._loading_table(), ">")]
        notes = "\n".join(_wrapped(f"Note: {note}") for note in self.notes)
        verdict = "\n".join([self._advice_heading(), *advice])
        return "\n\n".join(filter(None, [self._headline(), *tables, verdict, notes]))

    def _repr_html_(self) -> str:
        advice = "".join(
            f"<li><b>Up to {change.gain:.1f}× as fast.</b> {escape(change.why)}<pre>{escape(change.code)}</pre></li>"
            for change in self.advice
        )
        tables = _html(self._summary_table(), head=False) + _html(self._phase_table()) + _html(self._loading_table())
        notes = "".join(f"<p><i>Note:</i> {escape(note)}</p>" for note in self.notes)
        verdict = f"<p>{self._advice_heading()}</p>" + (advice and f"<ol>{advice}</ol>")
        return f"<div><p><b>{escape(self._headline())}</b></p>{tables}{verdict}{notes}</div>"


def _wrapped(paragraph: str) -> str:
    return textwrap.fill(paragraph, 100, subsequent_indent="   ")


def _text(table: Table, align: str) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    lines = (
        [name.ljust(first), *(f"{v:{align}{w}}" for v, w in zip(rest, widths, strict=True))] for name, *rest in table
    )
    return "\n".join("   ".join(line).rstrip() for line in lines)


def _html(table: Table, head: bool = True) -> str:
    def row(cells: list[str], tag: str) -> str:
        styles = ["left", *["right" if head else "left"] * (len(cells) - 1)]
        opening = (f'<{tag} style="text-align:{side};white-space:pre">' for side in styles)
        return "<tr>" + "".join(f"{o}{escape(cell)}</{tag}>" for o, cell in zip(opening, cells, strict=True)) + "</tr>"

    rows = "".join(row(cells, "th" if head and i == 0 else "td") for i, cells in enumerate(table))
    return f"<table>{rows}</table>"
