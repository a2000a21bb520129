"""Write the figures into the manual and the README. results.json stores them by case, so a run may cover only some."""

import json
import platform
import subprocess
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from itertools import compress, groupby
from pathlib import Path
from typing import Any

import nbformat
from matplotlib.figure import Figure

from bench.timing import Row, Spread
from fastbatch import resources

ROOT = Path(__file__).parent.parent
RESULTS, CHART = ROOT / "bench/results.json", ROOT / "nbs/images/speed.png"
PAGE, README = ROOT / "nbs/speed.ipynb", ROOT / "README.md"
MARK, GPU_MARK = "<!-- Written by `make bench`. -->", "<!-- Written by `make bench` on a GPU. -->"
#: The README's rows: for each case, the variant that it shows.
_HEADLINES = {
    "tabular-fit": "fastbatch, with `FastStepCallback` too",
    "photos-fit": "fastbatch, `fast_images`, `cache` and `FastStepCallback`",
    "many-photos": "fastbatch, `fast_images`",
    "ddp": "`DDPCallback`",
}
_CHARTED = (
    "tabular-fit",
    "photos-fit",
    "many-photos",
    "photos",
    "flips",
    "segmentation",
    "phone",
    "small",
    "tabular",
    "language",
)


def _number(x: float) -> str:
    digits = 0 if abs(x) >= 100 else 1 if abs(x) >= 10 else 2
    return f"{float(f'{x:.3g}'):,.{digits}f}"


def _spread(spread: Spread, unit: str) -> str:
    span = f" ({_number(spread.low)} to {_number(spread.high)})" if spread.low < spread.high else ""
    return f"{_number(spread.median)} {unit}{span}"


def needs_gpu(case: str) -> bool:
    """Whether a case runs on a GPU. Those cases have their own table in the manual."""
    return case.startswith("gpu-")


def table(rows: list[Row]) -> str:
    """Return the rows as a Markdown table, without the columns that are empty."""
    head = ["Case", "Variant", "Median (range)", "Against the first row", "Against torch", "Peak MB"]
    body = [
        [
            "" if i else case,
            row.name,
            _spread(row.value, row.unit),
            _spread(row.ratio, "×") if row.ratio else "",
            "" if row.torch_ratio is None else f"{_number(row.torch_ratio)} ×",
            "" if row.peak_mb is None else f"{row.peak_mb:,.0f}",
        ]
        for case, group in groupby(rows, lambda row: row.case)
        for i, row in enumerate(group)
    ]
    rule = ["---"] * 4 + ["--:"] * 2
    filled = [any(column) for column in zip(*body, strict=True)]
    return "\n".join(f"| {' | '.join(compress(cells, filled))} |" for cells in (head, rule, *body))


def machine(with_gpu: bool) -> str:
    """Return a description of the hardware and the versions that the figures are measured on."""
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next(
        (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine()
    )
    packages = ", ".join(map(_installed, ("fastai", "torch", "pillow", "simplejpeg")))
    hardware = f"{resources.cpu_count()} cores of {model}"
    if with_gpu:  # asking torch for the name would initialise CUDA
        names = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
        hardware = f"one {names.splitlines()[0]}, {hardware}"
    return f"{hardware}, {platform.system()}, Python {platform.python_version()}, {packages}"


def _installed(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"no {package}"


def chart(rows: list[Row]) -> Figure:
    """Return a chart with a bar for each row's speed, as a multiple of stock fastai's."""
    figure = Figure(figsize=(9, 0.9 + 0.24 * (len(rows) + len({row.case for row in rows}) / 2)), layout="constrained")
    axes, y, ticks = figure.subplots(), 0.0, {}
    for row in rows:
        y -= 1 if row.ratio else 1.5
        ticks[y] = (row.name if row.ratio else row.case).replace("`", ""), "normal" if row.ratio else "bold"
        if row.ratio:
            median, low, high = row.ratio
            colour = "#1f6fb2" if row.name.startswith("fastbatch") else "#a9b0b7"
            axes.barh(y, median - 1, 0.75, left=1, color=colour, xerr=[[median - low], [high - median]], ecolor="#333")
            axes.annotate(f"{median:.1f} ×", (max(high, 1), y), (5, 0), textcoords="offset points", va="center")
    axes.set_yticks(list(ticks), [text for text, _ in ticks.values()])
    for label, (_, weight) in zip(axes.get_yticklabels(), ticks.values(), strict=True):
        label.set_fontweight(weight)
    most = max(row.ratio.high for row in rows if row.ratio)
    marks = [mark for mark in (1, 2, 5, 10, 20, 50, 100, 200, 500) if mark < 1.6 * most]
    axes.set(xscale="log", xlim=(0.8, 1.6 * most), ylim=(y - 0.8, -0.8))
    axes.set_xticks(marks, [f"{mark} ×" for mark in marks])
    axes.set_xlabel("speed as a multiple of stock fastai's (median and range, log scale)")
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color="#333", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    return figure


def _row(fields: dict[str, Any]) -> Row:
    return Row(**{**fields, "value": Spread(*fields["value"]), "ratio": fields["ratio"] and Spread(*fields["ratio"])})


def record(case: str, rows: list[Row], order: list[str]) -> None:
    """Replace the figures of one case, in the results, the table and the chart."""
    results = json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}
    results[case] = {"machine": machine(needs_gpu(case)), "rows": [asdict(row) for row in rows]}
    results = {name: results[name] for name in order if name in results}
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    RESULTS.write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    publish()


def publish() -> None:
    """Write the tables, the chart and the README's headlines from results.json."""
    results = json.loads(RESULTS.read_text(encoding="utf-8"))
    rows = {name: [_row(fields) for fields in result["rows"]] for name, result in results.items()}
    if charted := [row for name in _CHARTED for row in rows.get(name, ()) if row.unit != "MB"]:
        CHART.parent.mkdir(exist_ok=True)
        chart(charted).savefig(CHART, dpi=110)
    for mark, on_gpu in ((MARK, False), (GPU_MARK, True)):
        if names := [name for name in results if needs_gpu(name) == on_gpu]:
            machines = "; and on ".join(dict.fromkeys(results[name]["machine"] for name in names))
            _write_cell(mark, f"Measured on {machines}.\n\n{table([row for name in names for row in rows[name]])}")
    _write_headlines(rows)


def _write_headlines(rows: dict[str, list[Row]]) -> None:
    """Replace the table that follows `MARK` in the README."""
    lines = ["| Work | With | Against | Speed |", "|---|---|---|--:|"]
    for case in filter(rows.__contains__, _HEADLINES):
        row = {row.name: row for row in rows[case]}[_HEADLINES[case]]
        lines.append(f"| {row.case} | {row.name} | {rows[case][0].name} | {row.ratio.median:.1f} × |")
    before, _, after = README.read_text(encoding="utf-8").partition(f"{MARK}\n\n")
    if not after.startswith("|"):
        raise RuntimeError(f"{README} has no place for the figures. Add {MARK}, an empty line and a table.")
    rest = after.partition("\n\n")[2]
    README.write_text("\n\n".join([before + MARK, "\n".join(lines), rest]), encoding="utf-8")


def _write_cell(mark: str, text: str) -> None:
    page = nbformat.read(PAGE, as_version=4)
    cell = next((cell for cell in page.cells if cell.source.startswith(mark)), None)
    if cell is None:
        raise RuntimeError(f"{PAGE} has no cell for the table. Add a Markdown cell that starts with {mark}")
    cell.source = f"{mark}\n\n{text}"
    nbformat.write(page, PAGE)
