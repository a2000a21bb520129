"""Run the benchmark, and write its table and chart into the manual."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

from bench import loading, report, training
from bench.race import Row

CASES: dict[str, Callable[[Path], list[Row]]] = {
    "photos": loading.photos,
    "photos-valid": loading.photos_valid,
    "small": loading.small,
    "decoding": loading.decoding,
    "tabular": loading.tabular,
    "language": loading.language,
    "scaling": loading.scaling,
    "tabular-fit": training.tabular_fit,
    "photos-fit": training.photos_fit,
    "ddp": training.ddp,
    "shape-log": training.shape_log,
    "doubling": training.doubling,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all unless given")
    parser.add_argument("--no-write", action="store_true", help="only print the figures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # from stock tabular loaders
    with tempfile.TemporaryDirectory(prefix="fastbatch-bench-") as folder:
        for name in arguments.cases or CASES:
            start = time.monotonic()
            rows = CASES[name](Path(folder))
            print(f"\n{name} ({time.monotonic() - start:.0f} s)\n{report.table(rows)}", flush=True)
            if not arguments.no_write:
                report.record(name, rows, order=list(CASES))


if __name__ == "__main__":
    main()
