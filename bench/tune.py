"""Does following `diagnose` help, and how close do the finders come to a sweep? Run as `python -m bench.tune`.

Every speed is that of an ordinary `fit`, counted by a callback that shares no code with `fastbatch.tune`.
"""

import io
import os
import platform
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import nbformat
import numpy as np
import torch
import torch.distributed as dist
from fastai.callback.core import Callback, CancelFitException, CancelTrainException, CancelValidException
from fastai.callback.progress import ProgressCallback
from fastai.callback.training import GradientAccumulation
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter, get_image_files
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.vision.augment import Resize
from fastai.vision.data import ImageBlock
from PIL import Image
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import fastbatch
from fastbatch import DDPCallback, dls_from_dblock, dls_from_dsets, launch, local_only, rebatch, resources
from fastbatch.distributed import gradients

NOTEBOOK = Path(__file__).parent.parent / "nbs" / "tuning.ipynb"
MARK = "<!-- bench.tune -->"
LINK = 100e6 / 8  # 100 Mbit/s
SIZES = (8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
SWEEPS, RETIMINGS = 2, 3


# Learners


class Remote:
    """A dataset that waits 4 ms for each item."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, i: int) -> Any:
        time.sleep(0.004)
        return self.items[i]


class SlowLinkDDP(DistributedDataParallel):
    """DDP whose gradients take as long as they would over a link of `LINK` bytes a second."""

    wire = threading.Lock()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_comm_hook(self.process_group, self.delayed)

    @staticmethod
    def delayed(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        seconds = bucket.buffer().nbytes / LINK

        def arrive(done: torch.futures.Future[torch.Tensor]) -> torch.Tensor:  # overlaps the backward pass
            with SlowLinkDDP.wire:
                time.sleep(seconds)
            return done.value()

        return allreduce_hook(group, bucket).then(arrive)


def noise(*shape: int, n: int = 16384) -> list[Any]:
    generator = torch.Generator().manual_seed(0)
    return list(zip(torch.randn(n, *shape, generator=generator), torch.arange(n) % 2, strict=True))


def mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 2))


def convnet(width: int) -> nn.Module:
    layers = [nn.Conv2d(3, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 2))


def learner(dls: Any, model: nn.Module, *cbs: Callback) -> Learner:
    torch.set_num_threads(1)  # several threads stall each other whenever another process takes a core
    return Learner(dls, model, loss_func=CrossEntropyLossFlat(), cbs=list(cbs)).remove_cb(ProgressCallback)


def in_memory(items: list[Any], bs: int, model: nn.Module, *cbs: Callback) -> Learner:
    return learner(dls_from_dsets(items, items, bs=bs, num_workers=0, seed=0), model, *cbs)


def slow_storage() -> Learner:
    return learner(dls_from_dsets(Remote(noise(64, n=2048)), bs=8, num_workers=0), mlp(512))


def large_photos(folder: Path) -> Learner:
    blocks, split = (ImageBlock, CategoryBlock), IndexSplitter([])
    block = DataBlock(
        blocks, get_items=get_image_files, get_y=lambda f: f.name[0], splitter=split, item_tfms=Resize(32)
    )
    return learner(dls_from_dblock(block, folder, bs=8, num_workers=0), convnet(8))


def write_photos(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for i in range(256):
        Image.fromarray(generator.integers(0, 256, (24, 32, 3), np.uint8)).resize((800, 600)).save(
            folder / f"{i % 2}-{i}.jpg"
        )


def slow_link() -> Learner:
    mock.patch.object(gradients, "DistributedDataParallel", SlowLinkDDP).start()  # ends with this rank's process
    return in_memory(noise(64), 64, mlp(512), DDPCallback())


# Measuring


class ThroughputMeter(Callback):
    """Measure the items a second of training or of validation for `seconds`, after a warm-up, and end the fit."""

    def __init__(self, train: bool, seconds: float, warm_up: float) -> None:
        self.train, self.seconds, self.warm_up = train, seconds, warm_up
        self.first = self.began = self.counted = self.rate = 0.0

    def before_train(self) -> None:
        if not self.train:
            raise CancelTrainException

    def before_validate(self) -> None:
        if self.train:
            raise CancelValidException

    def after_batch(self) -> None:
        now = time.perf_counter()
        self.first = self.first or now
        if self.began:
            self.counted += len(self.yb[0])
            self.rate = self.counted / (now - self.began)
            if now - self.began >= self.seconds:
                raise CancelFitException
        elif now - self.first >= self.warm_up:
            self.began = now


def speed(learn: Learner, seconds: float, warm_up: float, train: bool = True) -> float:
    """Return the items a second of a fit in this process."""
    meter = ThroughputMeter(train, seconds, warm_up)
    with learn.no_logging():
        learn.fit(100_000, lr=1e-5, cbs=meter)
    learn.dls.train.close()
    return meter.rate


def job_speed(learn: Learner) -> float:
    """Return the distinct items a second. Ranks without `DDPCallback` all do the same epoch, so only one counts."""
    shared = any(isinstance(cb, DDPCallback) for cb in learn.cbs)
    with nullcontext() if shared else local_only():
        return speed(learn, 2, 0.5) * (dist.get_world_size() if shared else 1)


def ten_epochs(learn: Learner) -> float:
    """Return the items a second over ten epochs, including the first, which fills a cache."""
    began = time.perf_counter()
    with learn.no_logging():
        learn.fit(10, lr=1e-5)
    return 10 * len(learn.dls.train) * learn.dls.bs / (time.perf_counter() - began)


def advice_row(name: str, make: Callable[[], Learner]) -> str:
    learn = make()
    report, before = learn.diagnose(time_limit=10), job_speed(learn)
    row = f"| {name} | `{report.bottleneck}` | {report.items_per_second:,.0f} | {before:,.0f} |"
    if not report.advice:
        return f"{row} none | | |"
    first = report.advice[0]
    exec(first.code, {**vars(fastbatch), "GradientAccumulation": GradientAccumulation, "torch": torch, "learn": learn})
    after = ten_epochs(learn) if "cache=" in first.code else job_speed(learn)
    return f"{row} `{first.code}` | {first.gain:.1f}× | {after / before:.1f}× |"


def sweep_row(name: str, learn: Learner, option: str, found: int, values: Iterable[int], seconds: float) -> str:
    """Compare `found` with the best value of a sweep. The best was partly lucky, so both are timed again."""
    dls, values = learn.dls, list(values)

    def rate(value: int, seconds: float) -> float:
        learn.dls = rebatch(dls, **{option: value})
        return speed(learn, seconds, seconds / 3, train=option != "val_bs")

    rounds = [{value: rate(value, seconds) for value in values} for _ in range(SWEEPS)]
    best = max(values, key=lambda value: max(rates[value] for rates in rounds))
    share = (
        1.0 if best == found else median(rate(found, 2 * seconds) / rate(best, 2 * seconds) for _ in range(RETIMINGS))
    )
    learn.dls = dls
    return f"| {name} | `{option}` | {found} | {best} of {values[0]} to {values[-1]} | {share:.0%} |"


def size_rows(name: str, learn: Learner, most: int) -> Iterable[str]:
    with redirect_stdout(io.StringIO()):
        found = learn.bs_find(max_bs=most, time_limit=20, show_plot=False)
    for option in ("bs", "val_bs"):
        yield sweep_row(name, learn, option, getattr(found, option), (size for size in SIZES if size <= most), 0.25)


def workers_row(name: str, learn: Learner, most: int) -> str:
    with redirect_stdout(io.StringIO()):
        found = learn.workers_find(max_workers=most, time_limit=20, show_plot=False)
    return sweep_row(name, learn, "num_workers", found.num_workers, range(most + 1), 0.5)


def lines(photos: Path) -> Iterable[str]:
    yield "| Case | Bottleneck | Items a second: reported | In a `fit` | First advice | Reported gain | Speed-up |"
    yield "|---|---|--:|--:|---|--:|--:|"
    yield advice_row("4 ms wait for each item", slow_storage)
    yield advice_row("800 × 600 JPEGs, small model", partial(large_photos, photos))
    yield advice_row("MLP at `bs=4`", lambda: in_memory(noise(64), 4, mlp(128)))
    yield advice_row("Convolutions at `bs=64`", lambda: in_memory(noise(3, 32, 32, n=2048), 64, convnet(32)))
    yield launch(advice_row, "2 ranks, 100 Mbit/s link (simulated)", slow_link, nprocs=2)
    unshared = lambda: in_memory(noise(3, 32, 32, n=2048), 32, convnet(32))  # noqa: E731
    yield launch(advice_row, "2 ranks, no `DDPCallback`", unshared, nprocs=2)
    yield ""
    yield "| Case | Setting | Suggested | Best in the sweep | Speed against the best |"
    yield "|---|---|--:|---|--:|"
    yield from size_rows("MLP", in_memory(noise(64), 64, mlp(1024)), 1024)
    yield from size_rows("Convolutions", in_memory(noise(3, 32, 32, n=2048), 64, convnet(32)), 256)
    yield workers_row("4 ms wait for each item", slow_storage(), 10)
    yield workers_row("800 × 600 JPEGs, small model", large_photos(photos), 4)


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the GPU has cases of its own, in gpu.py
    table = []
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        for line in lines(Path(folder)):
            print(line, flush=True)
            table.append(line)
    footer = f"Measured on {resources.cpu_count()} {platform.machine()} cores, no GPU, torch {torch.__version__}."
    print(footer)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    cell = next(cell for cell in notebook.cells if cell.source.startswith(MARK))
    cell.source = "\n".join([MARK, "", *table, "", footer])
    nbformat.write(notebook, NOTEBOOK)


if __name__ == "__main__":
    main()
