"""Random items are new in each pass and the same at any worker count, whichever generator they are drawn from."""

import os
import random

import numpy as np
import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from torch.utils.data import DataLoader

from fastbatch import BatchSizeCallback, dls_from_dsets, rebatch
from tests.data.helpers import column
from tests.helpers.support import Noisy, learner

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for its newest version
import albumentations

GLOBAL = np.random.default_rng(0)


class Drawing:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 24

    def __getitem__(self, i):
        return np.float64(self.draw()), 0


class MadeOnFirstUse:
    def __call__(self):
        if not hasattr(self, "rng"):
            self.rng = np.random.default_rng(0)
        return self.rng.random()


def from_albumentations():
    augment = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1), albumentations.RandomGamma(p=1)])
    return lambda: augment(image=np.full((2, 2, 3), 0.5, np.float32))["image"].sum()


def deep_beside_much_code():
    code, nest = [[lambda: None for _ in range(200)] for _ in range(60)], [[[[[[random.Random(1)]]]]]]
    return lambda: len(code) * nest[0][0][0][0][0][0].random()


def from_torch():
    generator = torch.Generator()
    return lambda: torch.rand((), dtype=torch.float64, generator=generator).item()


DRAWS = {
    "default_rng": lambda: np.random.default_rng().random,
    "Philox": lambda: np.random.Generator(np.random.Philox(1)).random,
    "RandomState": lambda: np.random.RandomState(1).rand,
    "Random": lambda: random.Random(1).random,
    "torch": from_torch,
    "in a global": lambda: lambda: GLOBAL.random(),
    "made on first use": MadeOnFirstUse,
    "albumentations": from_albumentations,
    "deep beside much code": deep_beside_much_code,
}


def draws(draw, **options):
    dl = dls_from_dsets(Drawing(draw), bs=4, seed=0, **options).train
    return column(dl) + column(dl)


@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
def test_a_generator_that_a_transform_owns_is_seeded_for_each_item(make):
    here = draws(make(), num_workers=0)
    assert len(set(here)) == 48 and here == draws(make(), num_workers=1)


def test_generators_that_were_alike_stay_alike_and_all_are_left_as_they_were():
    image, mask, other = (random.Random(seed) for seed in (1, 1, 2))
    assert set(
        draws(lambda: (image.random() == mask.random()) + 2 * (image.random() == other.random()), num_workers=0)
    ) == {1}
    assert other.random() == random.Random(2).random()


def test_the_rng_of_a_fastai_loader_is_seeded_for_each_item():
    class Own(TfmdDL):
        def create_item(self, i):
            return self.rng.random(), 0

    def run(workers):
        dl = rebatch(DataLoaders(Own(range(8), 2)), num_workers=workers, seed=0).train
        return column(dl) + column(dl)

    assert len(set(run(0))) == 16 and run(0) == run(2)


def test_too_many_generators_get_a_warning_that_says_what_to_do():
    generators = [random.Random(i) for i in range(100)]
    with pytest.warns(UserWarning, match="random generators.*Share one"):
        draws(lambda: generators[0].random(), num_workers=1)


def ours(**kwargs):
    return rebatch(DataLoaders(DataLoader(Noisy(8), 4), DataLoader(Noisy(8), **kwargs)))


CALLS = {
    "valid": lambda learn: learn.get_preds(),
    "train": lambda learn: learn.get_preds(0),
    "unsorted": lambda learn: learn.get_preds(reorder=False),
    "given": lambda learn: learn.get_preds(dl=learn.dls.valid),
    "new": lambda learn: learn.get_preds(dl=learn.dls.train.new(Noisy(8), shuffle=False), reorder=False),
    "torch": lambda learn: learn.get_preds(dl=DataLoader(Noisy(8), 4)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize(
    "kwargs", [{"batch_size": 4}, {"batch_sampler": [[0, 1, 2], [3, 4, 5, 6, 7]]}], ids=["bs", "list"]
)
def test_each_get_preds_draws_afresh(call, kwargs):
    for learn in (learner(ours(**kwargs)), learner(ours(**kwargs), cbs=BatchSizeCallback())):
        assert len({call(learn)[0][0, 0].item() for _ in range(3)}) == 3
