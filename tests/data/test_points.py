"""The warning of misplaced points, against where a dot in the image ends up."""

import warnings

import numpy as np
import pytest
import torch
from fastai.vision.augment import DihedralItem, FlipItem, RandomResizedCrop, Resize
from fastai.vision.data import ImageBlock, PointBlock
from PIL import Image

from fastbatch import rebatch
from tests.helpers.image_pipelines import batches, scene_dls, write_scenes


def after_scaling(tfm):
    tfm.order = 1
    return tfm


PIPELINES = {
    "FlipItem": (lambda: [FlipItem(1.0)], True),
    "DihedralItem": (lambda: [DihedralItem(1.0), Resize(64, "squish")], True),
    "RandomResizedCrop": (lambda: [RandomResizedCrop(64, min_scale=0.9)], True),
    "FlipItem, later": (lambda: [after_scaling(FlipItem(1.0))], False),
    "DihedralItem, later": (lambda: [after_scaling(DihedralItem(1.0)), Resize(64, "squish")], False),
    "no val_xtra": (lambda: [RandomResizedCrop(64, min_scale=0.9, val_xtra=0)], False),
    "Resize": (lambda: [Resize(64)], False),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_there_is_a_warning_just_where_the_target_misses_the_dot(name, tmp_path):
    (tfms, is_wrong), pixels = PIPELINES[name], np.zeros((160, 160, 3), np.uint8)
    pixels[58:62, 68:72] = 255
    files = write_scenes(tmp_path, [Image.fromarray(pixels)] * 8, "png")
    stock = scene_dls(files, ((ImageBlock, PointBlock), lambda file: np.array([[70.0, 60.0]])), tfms())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x, y = (torch.cat(parts).numpy() for parts in zip(*batches(rebatch(stock, seed=0)), strict=True))
    places = np.linspace(-1, 1, 2 * x.shape[-1] + 1)[1::2]
    dots = [[np.average(places, weights=image[0].sum(axis)) for axis in (0, 1)] for image in x]
    assert (np.abs(y[:, 0] - dots).max() > 0.05) == is_wrong
    assert [name in str(w.message) for w in caught if "wrong place" in str(w.message)] == [True] * is_wrong
