"""Loaders whose draws come from generators and samplers of their own, for tests/fixtures/15ffef5-draws.

`python -m tests.helpers.stored_draws FOLDER`, with that release installed, writes what they give. The files are never
written again, so the classes that they name must stay where they are.
"""

import os
import pickle
import random
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders, Datasets
from fasttransform import Transform
from torch.utils.data import DataLoader, default_collate

from fastbatch import ResumeCallback, dls_from_dsets, rebatch
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.support import learner, points, weights

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for its newest version
import albumentations

IN_A_GLOBAL = np.random.default_rng(7)


def from_a_global():
    return IN_A_GLOBAL.random()


def from_an_argument(generator):
    return generator.random()


class Owning:
    """Each feature comes from a generator that is held in another way."""

    in_the_class = random.Random(1)

    def __init__(self):
        self.first, self.second, self.third = np.random.default_rng(2), random.Random(3), np.random.default_rng(4)
        self.nested = {"torch": [torch.Generator().manual_seed(5)], "call": partial(from_an_argument, random.Random(6))}
        self.bound = np.random.RandomState(8).rand

    def __len__(self):
        return 8

    def __getitem__(self, i):
        held = [each.random() for each in (self.first, self.second, self.third, self.in_the_class)]
        nested = [self.nested["call"](), torch.rand((), generator=self.nested["torch"][0]).item()]
        return torch.tensor([*held, *nested, self.bound(), from_a_global(), random.random()]), i


class Augmented:
    def __init__(self):
        either = albumentations.OneOf([albumentations.RandomGamma(p=1), albumentations.GaussNoise(p=1)], p=1)
        self.transform = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1), either], seed=0)

    def __len__(self):
        return 8

    def __getitem__(self, i):
        return self.transform(image=np.full((2, 2, 1), 0.5, np.float32))["image"], i


class Shake(Transform):
    def __init__(self, seed):
        self.generator = random.Random(seed)

    def encodes(self, x):
        return x + self.generator.random()


class ShakingCollate:
    def __init__(self):
        self.generator = random.Random(9)

    def __call__(self, items):
        x, y = default_collate(items)
        return x + self.generator.random(), y


class ByEpoch:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 12

    def __iter__(self):
        return iter(random.Random(self.epoch).sample(range(12), 12))


def _from_torch(dataset, **kwargs):
    return DataLoaders(DataLoader(dataset, 4, **kwargs), DataLoader(points(5), 4))


def _generator():
    return torch.Generator().manual_seed(3)


def _datasets():
    columns = Datasets(list(range(10)), [[Shake(1)], [Shake(2)]], splits=[list(range(8)), [8, 9]])
    return columns.dataloaders(bs=4, after_item=[Shake(3)], num_workers=0)


MAKERS = {
    "owned": lambda: dls_from_dsets(Owning(), bs=4, seed=0, num_workers=1, persistent_workers=True),
    "collate": lambda: rebatch(_from_torch(Owning(), shuffle=True, collate_fn=ShakingCollate()), seed=0),
    "transforms": lambda: rebatch(_datasets(), seed=0, num_workers=1),
    "generator": lambda: rebatch(_from_torch(points(12), shuffle=True, generator=_generator()), seed=0),
    "set_epoch": lambda: rebatch(_from_torch(points(12), sampler=ByEpoch()), seed=0),
    "albumentations": lambda: dls_from_dsets(Augmented(), bs=4, seed=0, num_workers=0),
}
PICKLED = [name for name in MAKERS if name != "albumentations"]  # whose pickles hold for one of its versions only


def two_passes(dls):
    return [[part.tolist() for part in batch] for _ in range(2) for batch in dls.train]


def job(told_by, *cbs):
    """Four epochs of three steps, in which a callback assigns an option and may tell the sampler its epoch."""

    def before_epoch(cb):
        if cb.epoch == 1:
            cb.dls.train.persistent_workers = True
        if told_by == "script":
            cb.dls.train.sampler.set_epoch(10 + cb.epoch // 2)

    learn = learner(MAKERS["set_epoch"](), cbs=[ResumeCallback(told_by, 1), Callback(before_epoch=before_epoch), *cbs])
    learn.fit(4)
    return weights(learn).tolist()


def write():
    results = {}
    for name, make in MAKERS.items():
        results[name] = two_passes(dls := make())
        if name in PICKLED:
            Path(f"{name}.pickle").write_bytes(pickle.dumps(dls))
        results[name] += two_passes(dls)
    for told_by in ("fastbatch", "script"):
        with suppress(PowerCut):
            job(told_by, Cut(14))
        kept = Path(told_by, "fit-0.pt").read_bytes()
        results[told_by] = job(told_by)
        for path in Path(told_by).iterdir():
            path.unlink()
        Path(told_by, "fit-0.pt").write_bytes(kept)
    torch.save(results, "results.pt")


if __name__ == "__main__":
    from tests.helpers import stored_draws  # so that the pickles name this module, and not `__main__`

    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    stored_draws.write()
