"""Cases that time a whole fit, validation included, against stock fastai and a hand-written loop."""

import gc
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.tabular.learner import tabular_learner
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from bench import baselines, data
from bench.loading import STOCK
from bench.timing import Row, Spread, measure, rate, rows
from bench.training import convnet, fit, learner
from fastbatch import FastStepCallback, rebatch

BY_HAND, REBATCHED, FAST_STEP = "hand-written loop", "fastbatch, `rebatch`", "fastbatch, with `FastStepCallback` too"
_MEMORY_MARGIN = 1.2


def one_cycle(learn: Any, epochs: int = 1) -> None:
    with learn.no_bar(), learn.no_logging(), redirect_stdout(io.StringIO()):
        learn.fit_one_cycle(epochs, 1e-3)


def epoch_by_hand(model: Any, train: Iterable[Any], valid: Iterable[Any], optimizer: Any, schedule: Any = None) -> None:
    """Train and validate for an epoch, on batches that end with their labels."""
    model.train()
    for *x, y in train:
        cross_entropy(model(*x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        if schedule is not None:
            schedule.step()
    model.eval()
    with torch.no_grad():
        float(sum(cross_entropy(model(*x), y, reduction="sum") for *x, y in valid))


def _tabular_by_hand(dls: Any) -> Callable[[], None]:
    """Return a one-cycle fit of fastai's model with torch's fused AdamW, on slices of tensors."""
    model = tabular_learner(dls).model.to(dls.device)

    def columns(table: Any) -> list[torch.Tensor]:
        parts = (table.cats, torch.long), (table.conts, torch.float), (table.y, torch.long)
        return [torch.tensor(part.to_numpy(), dtype=dtype, device=dls.device) for part, dtype in parts]

    train, valid = columns(dls.train_ds), columns(dls.valid_ds)

    def fit_once() -> None:
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=len(dls.train))
        order = torch.randperm(len(train[0]), device=dls.device)
        batches = zip(*(column[order].split(data.BS) for column in train), strict=True)
        held_out = zip(*(column.split(2 * data.BS) for column in valid), strict=True)
        epoch_by_hand(model, batches, held_out, optimizer, schedule)

    return fit_once


#: Each takes stock tabular loaders, and returns a function that fits for an epoch.
TABULAR_FITS: dict[str, Callable[[Any], Callable[[], None]]] = {
    STOCK: lambda dls: partial(one_cycle, tabular_learner(dls)),
    BY_HAND: _tabular_by_hand,
    REBATCHED: lambda dls: partial(one_cycle, tabular_learner(rebatch(dls))),
    FAST_STEP: lambda dls: partial(one_cycle, tabular_learner(rebatch(dls), cbs=FastStepCallback())),
}


def tabular(folder: Path) -> list[Row]:
    def variant(prepare: Callable[[Any], Callable[[], None]], n: int = 25_600) -> Iterator[float]:
        fit_once = prepare(data.tabular_dls(n))
        while True:
            yield rate(n, fit_once)

    results = measure({name: partial(variant, prepare) for name, prepare in TABULAR_FITS.items()})
    table, gain = rows("tabular `fit_one_cycle`", results, "rows/s"), results[FAST_STEP].over(results[REBATCHED])
    fast = table[FAST_STEP].with_min_ratio(2.5).with_target("≥ 1.5 × `rebatch`", gain.median >= 1.5)
    table[FAST_STEP] = fast.with_torch_ratio(results[FAST_STEP].over(results[BY_HAND]))
    return list(table.values())


def photos(folder: Path) -> list[Row]:
    n, n_valid, epochs = 640, 128, 5
    files, case = data.photos(folder, n + n_valid), "photos, 5-epoch `fit`"
    model = partial(convnet, (16, 4, 4), (32, 3, 2), (64, 3, 2))

    def by_fastai(dls: Any, epochs: int) -> None:
        fit(learner(dls, model()), epochs)

    def by_hand(dls: Any, epochs: int) -> None:
        train = baselines.torch_loader(baselines.TensorFiles(files[:n]))
        valid = DataLoader(baselines.TensorFiles(files[n:]), data.BS, num_workers=data.WORKERS, persistent_workers=True)
        net = model()
        optimizer = torch.optim.SGD(net.parameters(), 0.01, fused=True)
        for _ in range(epochs):
            epoch_by_hand(net, *(((x.float().div_(255), y) for x, y in dl) for dl in (train, valid)), optimizer)

    def by_fastbatch(dls: Any, epochs: int) -> None:
        dls = rebatch(dls, num_workers=data.WORKERS, fast_images=True, cache=True)
        fit(learner(dls, model(), cbs=FastStepCallback()), epochs)
        for dl in dls.loaders:
            dl.close()

    def variant(cold_fit: Callable[[Any, int], None]) -> Iterator[float]:
        """Every fit starts with no workers and an empty cache."""
        dls = data.image_dls(files, n_valid)
        yield rate(n, partial(cold_fit, dls, 1))
        while True:
            gc.collect()  # the last learner, and its cache with it
            yield rate(n * epochs, partial(cold_fit, dls, epochs))

    ours = "fastbatch, `fast_images`, `cache` and `FastStepCallback`"
    fits = {STOCK: by_fastai, BY_HAND: by_hand, ours: by_fastbatch}
    results = measure({name: partial(variant, cold_fit) for name, cold_fit in fits.items()}, rounds=3)
    table, cache_mb = rows(case, results), 3 * (n * 500 * 375 + n_valid * data.SIDE**2) / 1e6
    allowed = _MEMORY_MARGIN * (results[STOCK].peak_mb + cache_mb)
    row = table[ours].with_min_ratio(2).with_target(f"≤ {allowed:.0f} MB", results[ours].peak_mb <= allowed)
    table[ours] = row.with_torch_ratio(results[ours].over(results[BY_HAND]))
    return [*table.values(), Row(case, "the pixels in that cache", Spread.of([cache_mb]), "MB")]
