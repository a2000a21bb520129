"""Cases that time other common image pipelines, with no workers and no model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from fastai.vision.augment import FlipItem, RandomResizedCrop

from bench import baselines, data
from bench.loading import FAST, STOCK, TENSORS, epochs, rebatched
from bench.timing import Row, measure, rows

_PHOTOS, _PHONE_PHOTOS, _PHONE_BS = 640, 20, 10


def _by_hand(dataset: Any, bs: int = data.BS) -> Any:
    return epochs(lambda: baselines.torch_loader(dataset(), bs, workers=0))


def _compared(case: str, stock: Callable[[], Any], dataset: Callable[[], Any]) -> list[Row]:
    results = measure(
        {STOCK: epochs(lambda: stock().train), TENSORS: _by_hand(dataset), FAST: rebatched(stock, fast_images=True)}
    )
    table = rows(case, results)
    table[FAST] = table[FAST].with_min_ratio(1.6).with_torch_ratio(results[FAST].over(results[TENSORS]))
    return list(table.values())


def flips(folder: Path) -> list[Row]:
    files = data.photos(folder, _PHOTOS + 2)
    stock = partial(data.image_dls, files, item_tfms=[RandomResizedCrop(data.SIDE), FlipItem()], num_workers=0)
    return _compared("random crops and flips", stock, partial(baselines.AugmentedFiles, files[:-2]))


def segmentation(folder: Path) -> list[Row]:
    files = data.masked_photos(folder, _PHOTOS + 2)
    return _compared("segmentation", partial(data.segmentation_dls, files), partial(baselines.MaskedFiles, files[:-2]))


def phone(folder: Path) -> list[Row]:
    files = data.phone_photos(folder, _PHONE_PHOTOS + 2)
    stock = partial(data.image_dls, files, bs=_PHONE_BS, num_workers=0)
    fast = partial(rebatched, stock, fast_images=True)
    draft, presized = "torch loader, Pillow's reduced decoding", "fastbatch, `fast_images` and `presize=448`"
    cached = 'fastbatch, the same and `cache="30MB"`'
    results = measure(
        {
            STOCK: epochs(lambda: stock().train),
            draft: _by_hand(partial(baselines.DraftFiles, files[:-2]), _PHONE_BS),
            FAST: fast(),
            presized: fast(presize=448),
            cached: fast(presize=448, cache="30MB"),
        }
    )
    table = rows("12 MP photos", results)
    table[presized] = table[presized].with_min_ratio(5).with_torch_ratio(results[presized].over(results[draft]))
    table[cached] = table[cached].with_min_ratio(80)
    return list(table.values())
