"""Cases that time one callback or option while a model runs."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist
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
from bench.timing import Row, Spread, measure, rate, rows
from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dsets, launch

_STEPS = 16  # steps in a timed DDP fit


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


def _by_hand(model: nn.Module, items: TensorDataset, world: int) -> Callable[[], None]:
    model = DistributedDataParallel(model) if world > 1 else model
    sampler: DistributedSampler[Any] = DistributedSampler(items, world, dist.get_rank() if world > 1 else 0)
    loader, optimizer = DataLoader(items, data.BS, sampler=sampler), torch.optim.SGD(model.parameters(), 0.01)

    def epoch() -> None:
        sampler.set_epoch(sampler.epoch + 1)
        for x, y in loader:
            cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()

    return epoch


def _by_callback(model: nn.Module, items: TensorDataset, world: int) -> Callable[[], None]:
    dls = dls_from_dsets(items, bs=data.BS, num_workers=0, seed=0, device="cpu")
    return partial(fit, learner(dls, model, cbs=DDPCallback()))


def ddp(folder: Path) -> list[Row]:
    def on_a_rank(prepare: Callable[..., Callable[[], None]], world: int) -> float:
        torch.set_num_threads(1)
        model = convnet((32, 3, 1), (64, 3, 1), (128, 3, 2), (256, 3, 2), (256, 3, 1))
        prepare(model, _random_items(2 * data.BS * world, 3, 32, 32), world)()  # the first steps pay for set-up
        items = _random_items(_STEPS * data.BS * world, 3, 32, 32)
        return rate(len(items), prepare(model, items, world))

    def variant(prepare: Callable[..., Callable[[], None]], world: int) -> Iterator[float]:
        yield 0  # every round has fresh ranks, which warm up by themselves
        while True:
            yield launch(on_a_rank, prepare, world, nprocs=world)

    by_hand, ours = "hand-written DDP, 2 ranks", "`DDPCallback`, 2 ranks"
    results = measure(
        {
            "hand-written loop, 1 process": partial(variant, _by_hand, 1),
            by_hand: partial(variant, _by_hand, 2),
            ours: partial(variant, _by_callback, 2),
        }
    )
    table = rows("DDP, one thread each", results)
    table[ours] = table[ours].with_torch_ratio(results[ours].over(results[by_hand]), least=0.97)
    return list(table.values())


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
