"""Cases that time one callback or option while a model runs."""

import io
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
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

_STEPS, _TURNS = 16, 3  # the steps in a DDP epoch, and how many timed epochs a round has with each loss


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


def _by_hand(model: nn.Module, items: TensorDataset) -> Iterator[None]:
    """Take one step of a plain DDP loop for each `next`."""
    model = DistributedDataParallel(model)
    sampler: DistributedSampler[Any] = DistributedSampler(items)
    loader, optimizer = DataLoader(items, data.BS, sampler=sampler), torch.optim.SGD(model.parameters(), 0.01)
    while True:
        sampler.set_epoch(sampler.epoch + 1)
        for x, y in loader:
            cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield


class _TakingTurns(Callback):
    """Follows each step of a fit with a hand-written one. Epochs have a known loss and the user's in turn."""

    def __init__(self, by_hand: Iterator[None]) -> None:
        self.by_hand = by_hand
        self.losses_in_turn = CrossEntropyLossFlat(), lambda pred, y: cross_entropy(pred, y)
        self.seconds: list[tuple[float, float]] = []  # of each epoch: the fit's own, and the hand-written loop's

    def before_epoch(self) -> None:
        self.learn.loss_func = self.losses_in_turn[self.epoch % 2]
        self.start, self.theirs = time.perf_counter(), 0.0

    def after_batch(self) -> None:
        start = time.perf_counter()
        next(self.by_hand)
        self.theirs += time.perf_counter() - start

    def after_epoch(self) -> None:
        self.seconds.append((time.perf_counter() - self.start - self.theirs, self.theirs))


def ddp(folder: Path) -> list[Row]:
    """Alternate single steps on the same ranks, since the machine drifts within seconds by more than they differ."""
    epoch_items = _STEPS * data.BS * 2

    def on_a_rank() -> list[float]:
        """Return the items a second with the known loss, by hand beside it, with the user's, and by hand beside it."""
        torch.set_num_threads(1)
        layers = (32, 3, 1), (64, 3, 1), (128, 3, 2), (256, 3, 2), (256, 3, 1)
        items = _random_items(epoch_items, 3, 32, 32)
        turns = _TakingTurns(_by_hand(convnet(*layers), items))
        dls = dls_from_dsets(items, bs=data.BS, num_workers=0, seed=0, device="cpu")
        fit(learner(dls, convnet(*layers), cbs=[DDPCallback(), turns]), 2 * (1 + _TURNS))
        seconds = torch.tensor(turns.seconds).view(-1, 4)[1:]  # the first steps pay for set-up
        return (epoch_items / seconds.mean(0)).tolist()

    def variant() -> Iterator[list[float]]:
        yield []  # every round has fresh ranks, which warm up by themselves
        while True:
            yield launch(on_a_rank, nprocs=2)

    case = "DDP on 2 ranks, one thread each"
    rounds = measure({case: variant})[case].values
    known, by_hand, own, beside_own = (Result(list(column), 0) for column in zip(*rounds, strict=True))
    known_ratio, own_ratio = known.over(by_hand), own.over(beside_own)
    of_known = own_ratio.median / known_ratio.median
    return [
        Row(case, "hand-written loop", Spread.of(by_hand.values)),
        Row(case, "`DDPCallback`", Spread.of(known.values), ratio=known_ratio).with_torch_ratio(known_ratio, 0.97),
        Row(case, "with a loss of your own", Spread.of(own.values), ratio=own_ratio).with_target(
            f"≥ 0.9 × the known loss (it is {of_known:.2f})", of_known >= 0.9
        ),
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
