"""Run the benchmark, and write its table and chart into the manual."""

import argparse
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from bench import fits, gpu, hugging_face, loading, pipelines, report, training
from bench.timing import Row

CASES: dict[str, Callable[[Path], list[Row]]] = {
    "tabular-fit": fits.tabular,
    "photos-fit": fits.photos,
    "transformers": hugging_face.fine_tune,
    "ddp": training.ddp,
    "many-photos": loading.many_photos,
    "photos": loading.photos,
    "photos-valid": loading.photos_valid,
    "flips": pipelines.flips,
    "segmentation": pipelines.segmentation,
    "phone": pipelines.phone,
    "small": loading.small,
    "decoding": loading.decoding,
    "tabular": loading.tabular,
    "language": loading.language,
    "scaling": loading.scaling,
    "shape-log": training.shape_log,
    "doubling": training.doubling,
    "gpu-photos": gpu.photos,
    "gpu-photos-fit": gpu.photos_fit,
    "gpu-pets": gpu.pets,
    "gpu-tabular-fit": gpu.tabular_fit,
    "gpu-doubling": gpu.doubling,
    "gpu-micro-batches": gpu.micro_batches,
    "gpu-finders": gpu.finders,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all that can run here"
    )
    parser.add_argument("--no-write", action="store_true", help="only print the figures")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}. Choose from {', '.join(CASES)}.")
    possible = [name for name in CASES if torch.cuda.device_count() or not report.needs_gpu(name)]
    if impossible := [name for name in arguments.cases if name not in possible]:
        parser.error(f"{impossible[0]} needs a GPU, and none can be seen.")
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # from stock tabular loaders
    with tempfile.TemporaryDirectory(prefix="fastbatch-bench-") as folder:
        for name in arguments.cases or possible:
            start = time.monotonic()
            with mock.patch.dict(os.environ, {} if report.needs_gpu(name) else {"CUDA_VISIBLE_DEVICES": ""}):
                rows = CASES[name](Path(folder))
            print(f"\n{name} ({time.monotonic() - start:.0f} s)\n{report.table(rows)}", flush=True)
            for row in rows:
                if not row.met:
                    print(f"Missed a target: {row.name} should be {row.target}.", flush=True)
            if not arguments.no_write:
                report.record(name, rows, order=list(CASES))


if __name__ == "__main__":
    main()
