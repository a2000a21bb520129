"""Cases that time a loader, with no model."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from fastai.data.core import DataLoaders

from bench import baselines, data
from bench.timing import Result, Row, Spread, Variant, measure, rate, rows
from fastbatch import rebatch

STOCK, PILLOW, TENSORS = "stock fastai", "torch loader, Pillow", "torch loader, tensor decode and resize"
DEFAULT, WRAPPED = "fastbatch", "fastbatch on the Pillow dataset"
FAST, CACHED = "fastbatch, `fast_images`", "fastbatch, `fast_images` and `cache`"
PERSISTENT = ", persistent workers"
_OPTIONS = {DEFAULT: {}, FAST: {"fast_images": True}, CACHED: {"fast_images": True, "cache": True}}
_MOST_GROWTH = 1.2  # the growth in time per item that still counts as linear scaling
_FLAT_MB = 2  # the growth in a worker's memory that still counts as flat


def _epoch(dl: Any) -> int:
    """Iterate over `dl`, convert its inputs to floats, and return the number of items."""
    items = 0
    for x, *_ in dl:
        items += len(x.float().div_(255) if x.dtype == torch.uint8 else x)
    return items


def _timed_epoch(dl: Any) -> float:
    start = time.perf_counter()
    return _epoch(dl) / (time.perf_counter() - start)


def epochs(make: Callable[[], Any]) -> Variant:
    """Return a variant that measures the items a second of each epoch over the loader from `make`."""

    def measurements() -> Iterator[float]:
        dl = make()
        while True:
            yield _timed_epoch(dl)

    return measurements


def rebatched(make: Callable[[], Any], index: int = 0, **options: Any) -> Variant:
    """Return such a variant for one loader of `rebatch(make(), **options)`."""

    def loader() -> Any:
        warnings.filterwarnings("error", ".*has no effect")
        return rebatch(make(), **options)[index]

    return epochs(loader)


def _images(case: str, files: list[Path]) -> dict[str, Row]:
    stock, trained = partial(data.image_dls, files), files[:-2]
    ours = partial(rebatched, num_workers=data.WORKERS)
    results = measure(
        {
            STOCK: epochs(lambda: stock().train),
            PILLOW: epochs(lambda: baselines.torch_loader(baselines.PillowFiles(trained))),
            TENSORS: epochs(lambda: baselines.torch_loader(baselines.TensorFiles(trained))),
            WRAPPED: ours(lambda: DataLoaders(baselines.torch_loader(baselines.PillowFiles(trained)))),
            **{
                name + PERSISTENT * persistent: ours(stock, persistent_workers=persistent, **options)
                for name, options in _OPTIONS.items()
                for persistent in (False, True)
            },
        }
    )
    table = rows(case, results)
    table[DEFAULT] = table[DEFAULT].with_min_ratio(1)
    table[WRAPPED] = table[WRAPPED].with_torch_ratio(results[WRAPPED].over(results[PILLOW]), least=0.95)
    for name, least in ((FAST, None), (FAST + PERSISTENT, 1)):
        table[name] = table[name].with_torch_ratio(results[name].over(results[TENSORS]), least)
    return table


def photos(folder: Path) -> list[Row]:
    table = _images("photos, training", data.photos(folder, 1280 + 2))
    table[FAST + PERSISTENT] = table[FAST + PERSISTENT].with_min_ratio(2.5)
    table[CACHED + PERSISTENT] = table[CACHED + PERSISTENT].with_min_ratio(5)
    return list(table.values())


def many_photos(folder: Path) -> list[Row]:
    """A pass of the length of a small real dataset, in which starting the workers counts for less."""
    files = data.photos(folder, 5000 + 2)
    stock = partial(data.image_dls, files)
    ours = {name: rebatched(stock, num_workers=data.WORKERS, **_OPTIONS[name]) for name in (FAST, CACHED)}
    ours[CACHED + PERSISTENT] = rebatched(stock, num_workers=data.WORKERS, persistent_workers=True, **_OPTIONS[CACHED])
    by_hand = epochs(lambda: baselines.torch_loader(baselines.TensorFiles(files[:-2])))
    results = measure({STOCK: epochs(lambda: stock().train), TENSORS: by_hand, **ours})
    table = rows("5,000 photos, training", results)
    table[FAST] = table[FAST].with_torch_ratio(results[FAST].over(results[TENSORS]), least=1)
    share = results[CACHED].over(results[CACHED + PERSISTENT]).median
    table[CACHED] = table[CACHED].with_target("≥ 0.85 × persistent workers", share >= 0.85)
    return list(table.values())


def photos_valid(folder: Path) -> list[Row]:
    stock = partial(data.image_dls, data.photos(folder, 1280 + data.BS), n_valid=1280)
    cached = rebatched(stock, 1, num_workers=data.WORKERS, fast_images=True, cache=True)
    table = rows("photos, validation", measure({STOCK: epochs(lambda: stock().valid), CACHED: cached}))
    return [table[STOCK], table[CACHED].with_min_ratio(12)]


def small(folder: Path) -> list[Row]:
    table = _images("small images, training", data.small(folder, 8192 + 2))
    table[CACHED] = table[CACHED].with_min_ratio(25)
    return list(table.values())


def _against_stock(case: str, make: Callable[[], Any], least: float) -> list[Row]:
    table = rows(case, measure({STOCK: epochs(lambda: make().train), DEFAULT: rebatched(make)}), unit="rows/s")
    return [table[STOCK], table[DEFAULT].with_min_ratio(least)]


def tabular(folder: Path) -> list[Row]:
    return _against_stock("tabular", partial(data.tabular_dls, 32_000), 30)


def language(folder: Path) -> list[Row]:
    return _against_stock("language model", partial(data.language_dls, 1000), 30)


def decoding(folder: Path) -> list[Row]:
    contents = [file.read_bytes() for file in data.photos(folder, 256)]

    def variant(decode: Callable[[bytes], Any]) -> Iterator[float]:
        warnings.filterwarnings("ignore", ".*deprecated")
        while True:
            yield rate(len(contents), lambda: all(decode(content) is not None for content in contents))

    results = measure({name: partial(variant, decode) for name, decode in baselines.decoders().items()})
    return list(rows("decoding photos on one core", results).values())


def scaling(folder: Path) -> list[Row]:
    files, case = data.small(folder, 1024), "10 × the items"

    def variant(times: int) -> Iterator[tuple[float, float]]:
        many = [Path(str(file)) for file in files * times + files[:2]]  # distinct objects, as real items are
        dl = rebatch(data.image_dls(many), num_workers=data.WORKERS, fast_images=True, persistent_workers=True).train
        while True:
            speed = _timed_epoch(dl)
            yield speed, max(worker.memory_full_info().uss for worker in psutil.Process().children()) / 1e6

    results = measure({f"{len(files) * times:,} small images": partial(variant, times) for times in (1, 10)})
    speeds = {name: Result([speed for speed, _ in r.values], r.peak_mb) for name, r in results.items()}
    few, many = rows(case, speeds).values()
    private = [memory for _, memory in results[many.name].values]
    growth = private[-1] - private[0]
    memory = Row(case, "a worker's private memory, epochs 2 to 6", Spread.of(private), "MB")
    assert many.ratio is not None
    return [
        few,
        many.with_target("linear", many.ratio.median >= 1 / _MOST_GROWTH),
        memory.with_target(f"flat: {growth:+.1f} MB", growth < _FLAT_MB),
    ]
