"""Cases that time one callback or option while a model runs."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import SGD
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torchvision.models import resnet18

from bench import data
from bench.timing import Result, Row, Spread, measure, rate, rows
from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dsets, launch

_STEPS, _TURNS = 8, 4  # the steps in a timed DDP epoch, and how many of each kind a round has


def learner(dls: Any, model: nn.Module, **kwargs: Any) -> Any:
    return Learner(dls, model, loss_func=CrossEntropyLossFlat(), opt_func=SGD, **kwargs)


def fit(learn: Any, epochs: int = 1) -> None:
    with learn.no_bar(), learn.no_logging(), redirect_stdout(io.StringIO()):
        learn.fit(epochs, 0.01)


def _random_items(n: int, *shape: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(n, *shape, generator=generator), torch.arange(n) % 2)


def convnet(*layers: tuple[int, int, int]) -> nn.Module:
    """Return a network with one convolution for each `(channels, kernel size, stride)`."""
    widths = [3, *(width for width, _, _ in layers)]
    blocks = [nn.Sequential(nn.Conv2d(n, *layer), nn.ReLU()) for n, layer in zip(widths, layers, strict=False)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 2))


def _by_hand(model: nn.Module, items: TensorDataset) -> Callable[[], None]:
    model = DistributedDataParallel(model)
    sampler: DistributedSampler[Any] = DistributedSampler(items)
    loader, optimizer = DataLoader(items, data.BS, sampler=sampler), torch.optim.SGD(model.parameters(), 0.01)

    def epoch() -> None:
        sampler.set_epoch(sampler.epoch + 1)
        for x, y in loader:
            cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


class _TakingTurns(Callback):
    """Times each epoch of a fit, with a known loss and the user's in turn, and a hand-written one between."""

    def __init__(self, by_hand: Callable[[], None], items: int) -> None:
        self.by_hand, self.items = by_hand, items
        self.losses = CrossEntropyLossFlat(), lambda pred, y: cross_entropy(pred, y)
        self.rates: list[list[float]] = []  # of the hand-written loop, the known loss and the user's

    def before_epoch(self) -> None:
        if not self.epoch % 2:
            self.rates.append([rate(self.items, self.by_hand), 0.0, 0.0])
        self.which = (self.epoch + self.epoch // 2) % 2
        self.learn.loss_func, self.start = self.losses[self.which], time.perf_counter()

    def after_epoch(self) -> None:
        self.rates[-1][1 + self.which] = self.items / (time.perf_counter() - self.start)


def ddp(folder: Path) -> list[Row]:
    """Alternate short epochs on the same ranks, since the differences are smaller than the machine's drift."""

    def on_a_rank() -> list[list[float]]:
        torch.set_num_threads(1)
        layers = (32, 3, 1), (64, 3, 1), (128, 3, 2), (256, 3, 2), (256, 3, 1)
        items = _random_items(_STEPS * data.BS * 2, 3, 32, 32)
        turns = _TakingTurns(_by_hand(convnet(*layers), items), len(items))
        dls = dls_from_dsets(items, bs=data.BS, num_workers=0, seed=0, device="cpu")
        fit(learner(dls, convnet(*layers), cbs=[DDPCallback(), turns]), 2 * (1 + _TURNS))
        return turns.rates[1:]  # the first steps pay for set-up

    def variant() -> Iterator[list[list[float]]]:
        yield []  # every round has fresh ranks, which warm up by themselves
        while True:
            yield launch(on_a_rank, nprocs=2)

    case, names = "DDP on 2 ranks, one thread each", ("hand-written loop", "`DDPCallback`", "with a loss of your own")
    measured = measure({case: variant})[case]
    columns = zip(*(rates for turns in measured.values for rates in turns), strict=True)
    by_hand, known, own = (Result(list(column), measured.peak_mb) for column in columns)
    results = dict(zip(names, (by_hand, known, own), strict=True))
    table = [replace(row, peak_mb=None) for row in rows(case, results).values()]
    of_known = own.over(known).median
    return [
        table[0],
        table[1].with_torch_ratio(known.over(by_hand), least=0.97),
        table[2].with_target(f"≥ 0.9 × the known loss (it is {of_known:.2f})", of_known >= 0.9),
    ]


class StepTimer(Callback):
    """Record the time at which each step ends."""

    def before_fit(self) -> None:
        self.ends: list[float] = []

    def after_batch(self) -> None:
        self.ends.append(time.perf_counter())


def _step_microseconds(learn: Any) -> float:
    fit(learn)
    return 1e6 * median(later - earlier for earlier, later in pairwise(learn.step_timer.ends))


def shape_log(folder: Path) -> list[Row]:
    case = "`ShapeLogCallback`"

    def variant() -> Iterator[tuple[float, float]]:
        """Alternate many short fits in one process, since the difference is far smaller than the machine's drift."""
        torch.set_num_threads(1)
        dls = dls_from_dsets(_random_items(24, 4), bs=2, device="cpu")
        learners = [learner(dls, nn.Linear(4, 2), cbs=[cb, StepTimer()]) for cb in (Callback(), ShapeLogCallback())]
        while True:
            pairs = [[_step_microseconds(learn) for learn in learners] for _ in range(40)]
            yield median(empty for empty, _ in pairs), median(logged - empty for empty, logged in pairs)

    step, extra = map(Spread.of, zip(*measure({case: variant})[case].values, strict=True))
    return [
        Row(case, "a step with an empty callback", step, "µs"),
        Row(case, "more with the log", extra, "µs").with_target("< 50 µs", extra.median < 50),
    ]


def doubling(folder: Path) -> list[Row]:
    def variant(side: int, n: int, bs: int, val_mult: int) -> Iterator[float]:
        items = _random_items(n, 3, side, side)
        learn = learner(dls_from_dsets(items, items, bs=bs, val_mult=val_mult), resnet18(num_classes=2))
        while True:
            with learn.no_bar():
                yield rate(n, learn.validate)

    table: list[Row] = []
    for side, n, bs, rounds in ((32, 512, 64, 5), (224, 32, 16, 3)):
        results = measure({f"`val_bs={mult * bs}`": partial(variant, side, n, bs, mult) for mult in (1, 2)}, rounds)
        table += rows(f"validating ResNet-18 at {side} px", results).values()
    return table
