"""Small data, models and learners, and a comparison for their results."""

import os
import random

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.callback.fp16 import MixedPrecision
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.core import DataLoaders, Datasets, TfmdDL
from fastai.data.transforms import RandomSplitter, get_image_files, parent_label
from fastai.learner import AvgSmoothLoss, Learner
from fastai.losses import BaseLoss, CrossEntropyLossFlat
from fastai.optimizer import SGD
from fastai.text.data import LMDataLoader, TensorText
from fastai.torch_core import params
from fastai.vision.augment import Resize
from fastai.vision.data import ImageBlock
from PIL import Image
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import fastai.callback.all  # noqa: F401  # isort: skip  (adds lr_find, fine_tune, summary and the progress bar)
from fastbatch import dls_from_dsets


def points(n, seed=0, classes=3):
    """`n` items of 6 float64 features, with labels that can be learned."""
    x = torch.randn(n, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return list(zip(x, x[:, :classes].argmax(1), strict=True))


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __init__(self, n, seed=0):
        self.points = points(n, seed)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, i):
        x, y = self.points[i]
        return x + 0.1 * (random.random() + np.random.rand() + torch.randn(6, dtype=torch.float64)), y


class Counting(Dataset):
    """Item `i` is (i, the id of the process that loaded it)."""

    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        if i >= self.n:
            raise IndexError(i)
        return torch.tensor(i), torch.tensor(os.getpid())


class Stream(IterableDataset):
    def __init__(self, items):
        self.held = items

    def __len__(self):
        return len(self.held)

    def __iter__(self):
        return iter(self.held)


def mlp(*middle, seed=0, out=3):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), *middle, nn.Linear(8, out)).double()


def first_and_rest(model):
    """A splitter into two parameter groups, so that `freeze` and `fine_tune` have something to freeze."""
    return [params(model[0]), params(model[1:])]


def point_dls(n=50, n_valid=21, bs=12, **options):
    options = {"seed": 1, "num_workers": 0, "val_bs": 8, "drop_last": False, **options}
    return dls_from_dsets(points(n), points(n_valid, 1), bs=bs, **options)


def float_dls(n=50, bs=12, **options):
    """In float32, which MixUp and autocast need."""
    train, valid = ([(x.float(), y) for x, y in part] for part in (points(n), points(21, 1)))
    return dls_from_dsets(train, valid, bs=bs, **{"seed": 1, "val_bs": 8, "drop_last": False, **options})


def stock_dls(n=50, n_valid=21, bs=12, val_bs=8, shuffle=True, **kwargs):
    random.seed(3)
    train = TfmdDL(points(n), bs=bs, shuffle=shuffle, num_workers=0, **kwargs)
    return DataLoaders(train, TfmdDL(points(n_valid, 1), bs=val_bs, num_workers=0), device="cpu")


class DoubleSmoothLoss(AvgSmoothLoss):
    """fastai's own losses compute in float32, and its smoothing fails on any that does not."""

    def reset(self):
        self.count, self.val = 0, torch.zeros((), dtype=torch.float64)


def learner(dls=None, model=None, **kwargs):
    kwargs = {"loss_func": CrossEntropyLossFlat(), "opt_func": SGD, "lr": 0.1, **kwargs}
    learn = Learner(point_dls() if dls is None else dls, mlp() if model is None else model, **kwargs)
    if not isinstance(learn.loss_func, BaseLoss) and next(learn.model.parameters()).dtype == torch.float64:
        learn.recorder.smooth_loss = DoubleSmoothLoss()
    return learn


def weights(learn):
    return torch.cat([p.detach().flatten().as_subclass(torch.Tensor) for p in learn.model.parameters()])


def assert_close(actual, expected, tolerance=1e-9):
    """For tensors, numbers and any nesting of them; text and None must be equal."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            try:
                assert_close(actual[key], expected[key], tolerance)
            except AssertionError as error:
                raise AssertionError(f"{key}: {error}") from None
    elif isinstance(expected, torch.Tensor):
        plain = [t.as_subclass(torch.Tensor) for t in (actual, expected)]
        torch.testing.assert_close(*plain, atol=tolerance, rtol=0, equal_nan=True)
    elif expected is None or isinstance(expected, str):
        assert actual == expected
    elif hasattr(expected, "__len__"):
        for a, b in zip(actual, expected, strict=True):
            assert_close(a, b, tolerance)
    else:
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


class Seen(Callback):
    """Keeps the inputs of each training and validation batch."""

    def before_fit(self):
        self.train_batches, self.valid_batches = [], []

    def before_batch(self):
        (self.train_batches if self.training else self.valid_batches).append(self.xb[0])


class CpuPrecision(MixedPrecision):
    """fastai's mixed precision, with the CPU's autocast to bfloat16."""

    def __init__(self):
        super().__init__("bf16")

    def before_fit(self):
        super().before_fit()
        self.autocast = torch.autocast("cpu")


def make_images(folder, n=60):
    generator = np.random.default_rng(0)
    for i in range(n):
        pixels = generator.integers(0, 128, (24 + i % 7, 30 + i % 5, 3), dtype=np.uint8)
        pixels[..., i % 3] += 120
        (folder / "abc"[i % 3]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / "abc"[i % 3] / f"{i:02}.png")
    return folder


def image_block(**kwargs):
    defaults = {"splitter": RandomSplitter(0.25, seed=0), "item_tfms": Resize(16), "get_y": parent_label}
    get_items = lambda path: get_image_files(path).sorted()  # noqa: E731
    return DataBlock((ImageBlock, CategoryBlock), get_items=get_items, **{**defaults, **kwargs})


def convnet(out=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, out))


def table(n=200):
    generator = np.random.default_rng(0)
    frame = pd.DataFrame({"kind": generator.choice(list("xyz"), n), "row": np.arange(n, dtype="float32")})
    frame["size"] = generator.normal(size=n).astype("float32")
    frame["label"] = np.where(frame["size"] > 0, "big", "small")
    return frame


def reviews(n=60):
    generator = np.random.default_rng(0)
    words = {"good": ["fine", "great", "the", "film", "was"], "bad": ["dull", "poor", "the", "film", "was"]}
    labels = ["good", "bad"] * (n // 2)
    texts = [" ".join(generator.choice(words[label], generator.integers(3, 20))) for label in labels]
    return pd.DataFrame({"text": texts, "label": labels, "is_valid": np.arange(n) >= 0.75 * n})


def documents(tokens, count=7):
    """Documents whose tokens count up from 0, so that a token tells its place in the corpus."""
    return [TensorText(part) for part in torch.arange(tokens).tensor_split(count)]


def language_dls(tokens=801, bs=4, seq_len=10):
    train = LMDataLoader(documents(tokens), bs=bs, seq_len=seq_len, shuffle=True)
    return DataLoaders(train, LMDataLoader(documents(tokens), bs=bs, seq_len=seq_len), device="cpu")


def number_sets(n=40, n_valid=10):
    """fastai `Datasets` whose input is the item's own number."""
    items = list(range(n + n_valid))
    return Datasets(items, [[_as_features], [_as_label]], splits=[items[:n], items[n:]])


def _as_features(i):
    return torch.full((6,), float(i), dtype=torch.float64) / 50


def _as_label(i):
    return torch.tensor(i % 3)
