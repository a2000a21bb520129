"""Cases on one GPU. This process never touches CUDA, or the contenders could not be forked from it."""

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
from fastai.tabular.learner import tabular_learner
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import resnet18, resnet50

from bench import data, peers
from bench.loading import CACHED, DEFAULT, FAST, STOCK, TENSORS
from bench.race import Contender, Result, Row, race, rate, rows
from bench.training import fit, learner
from fastbatch import MicroBatchCallback, dls_from_dsets, rebatch, resources

PHOTOS, REPEATS, BS = 1024, 6, 128
ROUNDS = 3
WORKERS = min(16, resources.cpu_count())  # fastai's default


def _rows(case: str, results: dict[str, Result], unit: str = "items/s") -> list[Row]:
    """Without the host's memory, most of which is CUDA's own."""
    return [replace(row, peak_mb=None) for row in rows(case, results, unit).values()]


def _race(case: str, contenders: dict[str, Contender], unit: str = "items/s") -> list[Row]:
    return _rows(case, race(contenders, ROUNDS), unit)


def _finished(items: int, work: Callable[[], Any]) -> float:
    """Items a second, until the GPU has done all that `work` has queued."""
    return rate(items, lambda: (work(), torch.cuda.synchronize()))


# Photos


def _photo_loaders(folder: Path) -> dict[str, Callable[[], Any]]:
    files = data.photos(folder, PHOTOS) * REPEATS
    stock = partial(data.image_dls, files + files[:2], bs=BS, num_workers=WORKERS, device="cuda")

    def by_hand() -> Any:
        torch.set_num_threads(1)
        options = {"num_workers": WORKERS, "persistent_workers": True, "pin_memory": True}
        dl = DataLoader(peers.TensorFiles(files), BS, shuffle=True, **options)
        dl.device = torch.device("cuda")  # where fastai looks for the model's
        return DataLoaders(dl, [])

    def ours(**options: Any) -> Any:
        warnings.filterwarnings("error", ".*has no effect")
        return rebatch(stock(), **options)

    fast = partial(ours, fast_images=True)
    return {STOCK: stock, TENSORS: by_hand, DEFAULT: ours, FAST: fast, CACHED: partial(fast, cache=True)}


def _as_floats(x: torch.Tensor) -> torch.Tensor:
    return x.to("cuda", non_blocking=True).float().div_(255) if x.dtype == torch.uint8 else x


def _drop_batches_built_ahead(dl: Any) -> None:
    if hasattr(dl, "dl_state"):
        dl.dl_state.epoch_seed.advance()


def photos(folder: Path) -> list[Row]:
    def contender(make: Callable[[], Any]) -> Iterator[float]:
        dl = make().train
        while True:
            _drop_batches_built_ahead(dl)
            yield _finished(PHOTOS * REPEATS, lambda: sum(len(_as_floats(x)) for x, _ in dl))

    return _race("photos to the GPU", {name: partial(contender, make) for name, make in _photo_loaders(folder).items()})


class _Floats(Callback):
    def before_batch(self) -> None:
        self.learn.xb = (_as_floats(self.x),)


def photos_fit(folder: Path) -> list[Row]:
    def contender(make: Callable[[], Any]) -> Iterator[float]:
        dls = make()
        dls.loaders[1] = []
        learn = learner(dls, _model(resnet50), cbs=_Floats()).to_bf16()
        while True:
            _drop_batches_built_ahead(dls.train)
            yield _finished(PHOTOS * REPEATS, partial(fit, learn))

    loaders = {name: make for name, make in _photo_loaders(folder).items() if name != FAST}
    return _race("ResNet-50 on photos, an epoch", {name: partial(contender, make) for name, make in loaders.items()})


def tabular_fit(folder: Path) -> list[Row]:
    def contender(wrap: Callable[[Any], Any], n: int = 12_800) -> Iterator[float]:
        learn = tabular_learner(wrap(data.tabular_dls(n, device="cuda")))
        while True:
            yield _finished(n, partial(fit, learn))

    contenders = {STOCK: partial(contender, lambda dls: dls), DEFAULT: partial(contender, rebatch)}
    return _race("tabular `fit`", contenders, "rows/s")


# Items that lie on the GPU, so that loading costs nothing


def _model(architecture: Callable[..., torch.nn.Module]) -> torch.nn.Module:
    return architecture(num_classes=2).to("cuda", memory_format=torch.channels_last)


def _resident(architecture: Any, n: int, side: int, *cbs: Callback, **options: Any) -> Any:
    items = TensorDataset(torch.randn(n, 3, side, side, device="cuda"), torch.arange(n, device="cuda") % 2)
    return learner(dls_from_dsets(items, items, **options), _model(architecture), cbs=list(cbs)).to_bf16()


def _training(learn: Any) -> float:
    """Items a second in one epoch without validation."""
    learn.dls.loaders[1] = []
    return _finished(len(learn.dls.train) * learn.dls.bs, partial(fit, learn))


def doubling(folder: Path) -> list[Row]:
    def contender(val_bs: int, n: int = 8192) -> Iterator[float]:
        learn = _resident(resnet50, n, 224, val_bs=val_bs)
        while True:
            with learn.no_bar():
                yield _finished(n, learn.validate)

    return _race("validating ResNet-50", {f"`val_bs={size}`": partial(contender, size) for size in (64, 128)})


def micro_batches(folder: Path) -> list[Row]:
    def contender(*make: Callable[[], Callback]) -> Iterator[float]:
        learn = _resident(resnet50, 3072, 224, *(cb() for cb in make), bs=256)
        while True:
            yield _training(learn)

    contenders = {
        "no callback": contender,
        "`MicroBatchCallback()`, and the batch fits": partial(contender, MicroBatchCallback),
        "`MicroBatchCallback(128)`": partial(contender, partial(MicroBatchCallback, 128)),
    }
    return _race("ResNet-50 at `bs=256`", contenders)


def finders(folder: Path) -> list[Row]:
    """What `diagnose` reports and `bs_find` suggests, against ordinary fits."""
    sizes, n = (128, 256, 512, 1024, 2048), 8192

    def contender() -> Iterator[dict[str, float]]:
        learn = _resident(resnet18, n, 128, bs=sizes[0])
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

    rounds = race({"": contender}, ROUNDS)[""].values
    return _rows("ResNet-18 at 128 px", {name: Result([own[name] for own in rounds], 0) for name in rounds[0]})
