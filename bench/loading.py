"""Cases that only go through a loader."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from fastai.data.core import DataLoaders

from bench import data, peers
from bench.race import Contender, Result, Row, Spread, race, rate, rows
from fastbatch import rebatch

STOCK, PILLOW, TENSORS = "stock fastai", "torch loader, Pillow", "torch loader, tensor decode and resize"
DEFAULT, WRAPPED = "fastbatch", "fastbatch on the Pillow dataset"
FAST, CACHED = "fastbatch, `fast_images`", "fastbatch, `fast_images` and `cache`"
_MOST_GROWTH = 1.2  # of the time for each item, that still counts as linear
_FLAT_MB = 2


def _epoch(dl: Any) -> int:
    """Go through `dl` as far as floats, and count the items."""
    items = 0
    for x, *_ in dl:
        items += len(x.float().div_(255) if x.dtype == torch.uint8 else x)
    return items


def _timed_epoch(dl: Any) -> float:
    if hasattr(dl, "dl_state"):
        dl.dl_state.epoch_seed.advance()  # so that batches built ahead, while no clock was running, are thrown away
    items: list[int] = []
    return rate(1, lambda: items.append(_epoch(dl))) * items[0]


def epochs(make: Callable[[], Any]) -> Contender:
    """Items a second of each epoch over a loader."""

    def measurements() -> Iterator[float]:
        dl = make()
        while True:
            yield _timed_epoch(dl)

    return measurements


def _ours(make: Callable[[], Any], index: int = 0, **options: Any) -> Contender:
    def loader() -> Any:
        warnings.filterwarnings("error", ".*has no effect")
        dl = rebatch(make(), **options)[index]
        dl.followers = []  # this loader is timed alone
        return dl

    return epochs(loader)


def _images(case: str, files: list[Path]) -> tuple[dict[str, Result], dict[str, Row]]:
    stock, trained = partial(data.image_dls, files), files[:-2]
    ours = partial(_ours, num_workers=data.WORKERS)
    results = race(
        {
            STOCK: epochs(lambda: stock().train),
            PILLOW: epochs(lambda: peers.torch_loader(peers.PillowFiles(trained))),
            TENSORS: epochs(lambda: peers.torch_loader(peers.TensorFiles(trained))),
            DEFAULT: ours(stock),
            WRAPPED: ours(lambda: DataLoaders(peers.torch_loader(peers.PillowFiles(trained)))),
            FAST: ours(stock, fast_images=True),
            CACHED: ours(stock, fast_images=True, cache=True),
        }
    )
    table = rows(case, results)
    table[DEFAULT] = table[DEFAULT].wants(1)
    table[WRAPPED] = table[WRAPPED].wants(0.95, results[WRAPPED].over(results[PILLOW]), of="torch")
    return results, table


def photos(folder: Path) -> list[Row]:
    results, table = _images("photos, training", data.photos(folder, 1280 + 2))
    table[FAST] = table[FAST].wants(2.5).wants(1, results[FAST].over(results[TENSORS]), of="the fastest peer")
    table[CACHED] = table[CACHED].wants(5)
    return list(table.values())


def photos_valid(folder: Path) -> list[Row]:
    stock = partial(data.image_dls, data.photos(folder, 1280 + data.BS), n_valid=1280)
    cached = _ours(stock, 1, num_workers=data.WORKERS, fast_images=True, cache=True)
    table = rows("photos, validation", race({STOCK: epochs(lambda: stock().valid), CACHED: cached}))
    return [table[STOCK], table[CACHED].wants(12)]


def small(folder: Path) -> list[Row]:
    _, table = _images("small images, training", data.small(folder, 4096 + 2))
    table[CACHED] = table[CACHED].wants(25)
    return list(table.values())


def _against_stock(case: str, make: Callable[[], Any], least: float) -> list[Row]:
    table = rows(case, race({STOCK: epochs(lambda: make().train), DEFAULT: _ours(make)}), unit="rows/s")
    return [table[STOCK], table[DEFAULT].wants(least)]


def tabular(folder: Path) -> list[Row]:
    return _against_stock("tabular", partial(data.tabular_dls, 32_000), 30)


def language(folder: Path) -> list[Row]:
    return _against_stock("language model", partial(data.language_dls, 1000), 20)


def decoding(folder: Path) -> list[Row]:
    contents = [file.read_bytes() for file in data.photos(folder, 256)]

    def contender(decode: Callable[[bytes], Any]) -> Iterator[float]:
        warnings.filterwarnings("ignore", ".*deprecated")
        while True:
            yield rate(len(contents), lambda: all(decode(content) is not None for content in contents))

    results = race({name: partial(contender, decode) for name, decode in peers.decoders().items()})
    return list(rows("decoding photos on one core", results).values())


def scaling(folder: Path) -> list[Row]:
    files, case = data.small(folder, 1024), "10 × the items"

    def contender(times: int) -> Iterator[tuple[float, float]]:
        many = [Path(str(file)) for file in files * times + files[:2]]  # distinct objects, as real items are
        dl = rebatch(data.image_dls(many), num_workers=data.WORKERS, fast_images=True).train
        dl.followers = []
        while True:
            speed = _timed_epoch(dl)
            yield speed, max(worker.memory_full_info().uss for worker in psutil.Process().children()) / 1e6

    results = race({f"{len(files) * times:,} small images": partial(contender, times) for times in (1, 10)})
    few, many = rows(case, {name: Result([v[0] for v in r.values], r.peak_mb) for name, r in results.items()}).values()
    private = [memory for _, memory in results[many.name].values]
    growth = private[-1] - private[0]
    memory = Row(case, "a worker's private memory, epochs 2 to 6", Spread.of(private), "MB")
    assert many.ratio is not None
    return [
        few,
        many.judged("linear", many.ratio.median >= 1 / _MOST_GROWTH),
        memory.judged(f"flat: {growth:+.1f} MB", growth < _FLAT_MB),
    ]
