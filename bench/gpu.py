"""Cases on one GPU. This process never touches CUDA, or the variants could not be forked from it."""

import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.losses import CrossEntropyLossFlat
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18, resnet34, resnet50

from bench import baselines, data
from bench.fits import BY_HAND, TABULAR_FITS, epoch_by_hand, one_cycle
from bench.loading import CACHED, DEFAULT, FAST, STOCK, TENSORS
from bench.timing import Result, Row, Variant, measure, rate, rows
from bench.training import fit, learner
from fastbatch import FastStepCallback, MicroBatchCallback, dls_from_dsets, rebatch, resources

PHOTOS, REPEATS, BS = 1024, 6, 128
PETS = 5887
ROUNDS = 3
WORKERS = min(16, resources.cpu_count())  # fastai's default


def _rows(case: str, results: dict[str, Result], unit: str = "items/s") -> list[Row]:
    """Return the rows without peak host memory, most of which would be CUDA's own."""
    return [replace(row, peak_mb=None) for row in rows(case, results, unit).values()]


def _measure(case: str, variants: dict[str, Variant], unit: str = "items/s") -> list[Row]:
    return _rows(case, measure(variants, ROUNDS), unit)


def _synced_rate(items: int, work: Callable[[], Any]) -> float:
    """Return the items a second of `work`, timed until the GPU has finished all that it queued."""
    return rate(items, lambda: (work(), torch.cuda.synchronize()))


# Photos


def _photo_loaders(folder: Path) -> dict[str, Callable[[], Any]]:
    files = data.photos(folder, PHOTOS) * REPEATS
    stock = partial(data.image_dls, files + files[:2], bs=BS, num_workers=WORKERS, device="cuda")

    def by_hand() -> Any:
        torch.set_num_threads(1)
        options = {"num_workers": WORKERS, "persistent_workers": True, "pin_memory": True}
        dl = DataLoader(baselines.TensorFiles(files), BS, shuffle=True, **options)
        dl.device = torch.device("cuda")  # fastai moves the model to this device
        return DataLoaders(dl, [])

    def ours(**options: Any) -> Any:
        warnings.filterwarnings("error", ".*has no effect")
        return rebatch(stock(), **options)

    fast = partial(ours, fast_images=True)
    return {STOCK: stock, TENSORS: by_hand, DEFAULT: ours, FAST: fast, CACHED: partial(fast, cache=True)}


def _as_floats(x: torch.Tensor) -> torch.Tensor:
    return x.to("cuda", non_blocking=True).float().div_(255) if x.dtype == torch.uint8 else x


def photos(folder: Path) -> list[Row]:
    def variant(make: Callable[[], Any]) -> Iterator[float]:
        dl = make().train
        while True:
            yield _synced_rate(PHOTOS * REPEATS, lambda: sum(len(_as_floats(x)) for x, _ in dl))

    return _measure(
        "photos to the GPU", {name: partial(variant, make) for name, make in _photo_loaders(folder).items()}
    )


class _Floats(Callback):
    def before_batch(self) -> None:
        self.learn.xb = (_as_floats(self.x),)


def photos_fit(folder: Path) -> list[Row]:
    def variant(make: Callable[[], Any]) -> Iterator[float]:
        dls = make()
        dls.loaders[1] = []
        learn = learner(dls, _model(resnet50), cbs=_Floats()).to_bf16()
        while True:
            yield _synced_rate(PHOTOS * REPEATS, partial(fit, learn))

    loaders = {name: make for name, make in _photo_loaders(folder).items() if name != FAST}
    return _measure("ResNet-50 on photos, an epoch", {name: partial(variant, make) for name, make in loaders.items()})


def pets(folder: Path) -> list[Row]:
    """Train on about as many photos as Oxford-IIIT Pets has, with a fifth held out for validation."""
    files = (data.photos(folder, PHOTOS) * 8)[: PETS + PETS // 4]
    stock = partial(data.image_dls, files, PETS // 4, num_workers=WORKERS, device="cuda")

    def by_fastai(dls: Any, *cbs: Callback, memory_format: Any = torch.contiguous_format) -> Callable[[], None]:
        model = resnet34(num_classes=2).to("cuda", memory_format=memory_format)
        return partial(one_cycle, Learner(dls, model, loss_func=CrossEntropyLossFlat(), cbs=list(cbs)).to_bf16())

    def by_fastbatch(**options: Any) -> Callable[[], None]:
        return by_fastai(rebatch(stock(), fast_images=True, cache=True), FastStepCallback(), **options)

    def by_hand() -> Callable[[], None]:
        torch.set_num_threads(1)
        options = {"num_workers": WORKERS, "persistent_workers": True, "pin_memory": True}
        train = DataLoader(baselines.TensorFiles(files[:PETS]), data.BS, shuffle=True, drop_last=True, **options)
        valid = DataLoader(baselines.TensorFiles(files[PETS:]), 2 * data.BS, **options)
        model = _model(resnet34)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def moved(dl: Any) -> Iterator[Any]:
            for x, y in dl:
                yield _as_floats(x).contiguous(memory_format=torch.channels_last), y.to("cuda", non_blocking=True)

        model.forward = torch.autocast("cuda", torch.bfloat16)(model.forward)
        return lambda: epoch_by_hand(model, moved(train), moved(valid), optimizer)

    def variant(prepare: Callable[[], Callable[[], None]]) -> Iterator[float]:
        fit_once = prepare()
        while True:
            yield _synced_rate(PETS, fit_once)

    ours = "fastbatch, `fast_images`, `cache` and `FastStepCallback`"
    fits = {STOCK: lambda: by_fastai(stock()), BY_HAND: by_hand, ours: by_fastbatch}
    fits["the same, channels last"] = partial(by_fastbatch, memory_format=torch.channels_last)
    results = measure({name: partial(variant, prepare) for name, prepare in fits.items()}, ROUNDS)
    table = _rows("ResNet-34 on 5,887 photos, an epoch", results)
    table[2] = table[2].with_min_ratio(2).with_torch_ratio(results[ours].over(results[BY_HAND]), least=0.9)
    return table


def tabular_fit(folder: Path) -> list[Row]:
    def variant(prepare: Callable[[Any], Callable[[], None]], n: int = 12_800) -> Iterator[float]:
        fit_once = prepare(data.tabular_dls(n, device="cuda"))
        while True:
            yield _synced_rate(n, fit_once)

    variants = {name: partial(variant, prepare) for name, prepare in TABULAR_FITS.items()}
    return _measure("tabular `fit_one_cycle`", variants, "rows/s")


# Items that are on the GPU, so that loading costs nothing


def _model(architecture: Callable[..., torch.nn.Module]) -> torch.nn.Module:
    return architecture(num_classes=2).to("cuda", memory_format=torch.channels_last)


def _gpu_learner(architecture: Any, n: int, side: int, *cbs: Callback, **options: Any) -> Any:
    items = TensorDataset(torch.randn(n, 3, side, side, device="cuda"), torch.arange(n, device="cuda") % 2)
    return learner(dls_from_dsets(items, items, **options), _model(architecture), cbs=list(cbs)).to_bf16()


def _training(learn: Any) -> float:
    """Return the items a second in one epoch without validation."""
    learn.dls.loaders[1] = []
    return _synced_rate(len(learn.dls.train) * learn.dls.bs, partial(fit, learn))


def doubling(folder: Path) -> list[Row]:
    def variant(val_bs: int, n: int = 8192) -> Iterator[float]:
        learn = _gpu_learner(resnet50, n, 224, val_bs=val_bs)
        while True:
            with learn.no_bar():
                yield _synced_rate(n, learn.validate)

    return _measure("validating ResNet-50", {f"`val_bs={size}`": partial(variant, size) for size in (64, 128)})


def micro_batches(folder: Path) -> list[Row]:
    def variant(*make: Callable[[], Callback]) -> Iterator[float]:
        learn = _gpu_learner(resnet50, 3072, 224, *(cb() for cb in make), bs=256)
        while True:
            yield _training(learn)

    variants = {
        "no callback": variant,
        "`MicroBatchCallback()`, and the batch fits": partial(variant, MicroBatchCallback),
        "`MicroBatchCallback(128)`": partial(variant, partial(MicroBatchCallback, 128)),
    }
    return _measure("ResNet-50 at `bs=256`", variants)


def finders(folder: Path) -> list[Row]:
    """Compare what `diagnose` reports and `bs_find` suggests with ordinary fits."""
    sizes, n = (128, 256, 512, 1024, 2048), 8192

    def variant() -> Iterator[dict[str, float]]:
        learn = _gpu_learner(resnet18, n, 128, bs=sizes[0])
        dls = learn.dls
        with learn.no_bar(), redirect_stdout(io.StringIO()):
            found = learn.bs_find(min_bs=32, max_bs=sizes[-1], time_limit=20, show_plot=False).bs
        while True:
            learn.dls, speeds = rebatch(dls), {}
            with learn.no_bar():
                reported = learn.diagnose(time_limit=3).items_per_second
            for bs in sorted({*sizes, found}):
                learn.dls = rebatch(dls, bs=bs)
                speeds[f"`fit` at `bs={bs}`" + ", which `bs_find` suggests" * (bs == found)] = _training(learn)
            yield {**speeds, f"`diagnose` at `bs={sizes[0]}`": reported}

    rounds = measure({"": variant}, ROUNDS)[""].values
    return _rows("ResNet-18 at 128 px", {name: Result([speeds[name] for speeds in rounds], 0) for name in rounds[0]})
