"""`fast_images` against fastai's own transforms, for every kind of target and chains of transforms."""

import pickle
import random

import cloudpickle
import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock
from fastai.learner import load_learner
from fastai.torch_core import TensorImage, set_seed
from fastai.vision.augment import (
    CropPad,
    DihedralItem,
    FlipItem,
    RandomCrop,
    RandomResizedCrop,
    RatioResize,
    Resize,
    aug_transforms,
)
from fastai.vision.core import PILImage, PILMask
from fastai.vision.data import ImageBlock
from fasttransform import Pipeline
from PIL import Image

from fastbatch import rebatch
from fastbatch.data.images.pixels import Pixels
from tests.helpers.image_pipelines import TARGETS, batches, image_differences, scene_dls, write_scenes
from tests.helpers.support import convnet, learner

pytestmark = pytest.mark.filterwarnings("error:fast_images")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    sizes = [(90, 60), (41, 77), (32, 32), (9, 13), (130, 20), (24, 21)]
    noise = [np.random.default_rng(w).integers(0, 256, (h, w, 3), dtype=np.uint8) for w, h in sizes]
    return write_scenes(tmp_path_factory.mktemp("scenes"), list(map(Image.fromarray, noise)))


def random_transform(draw, target):
    size = draw.choice([draw.randint(2, 70), (draw.randint(1, 70), draw.randint(1, 70))])
    pad_mode = draw.choice(["zeros", "border", "reflection"])
    resamples = draw.choice([(Image.Resampling.BILINEAR, 0)] * 4 + [(Image.Resampling.BICUBIC, Image.Resampling.BOX)])
    makers = [
        lambda: Resize(size, draw.choice(["crop", "pad", "squish"]), pad_mode, resamples),
        lambda: RandomResizedCrop(size, min_scale=draw.uniform(0.1, 1), resamples=resamples),
        lambda: CropPad(size, pad_mode),
        lambda: RandomCrop(size),
        lambda: RatioResize(draw.randint(70, 90), resamples),
        lambda: FlipItem(draw.choice([0.5, 1.0])),
        FlipItem if target == "mask" else DihedralItem,  # fastai's fails on a mask
    ]
    tfm = draw.choice(makers)()
    needs_scaler = type(tfm) is CropPad and target in ("points", "boxes")
    tfm.order = 2 if needs_scaler else draw.choice([tfm.order, 2])  # 2 is after `PointScaler`
    return tfm


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("target", TARGETS)
def test_any_chain_of_transforms_gives_fastais_items(files, target, seed):
    draw = random.Random(f"{target} {seed}")
    tfms = [random_transform(draw, target) for _ in range(draw.randint(1, 4))]
    stock = scene_dls(files, target, tfms, bs=1)
    for dl, stock_dl in zip(rebatch(stock, fast_images=True).loaders, stock.loaders, strict=True):
        dl.before_iter(), stock_dl.before_iter()
        pipeline = dl.dl_state.builder().pipeline
        for key in range(len(files)):
            assert type(pipeline.get(key)[0]) is Pixels
            random.seed(seed + key)
            try:
                expected = stock_dl.after_batch(stock_dl.do_batch([stock_dl.do_item(key)]))
            except (ValueError, AttributeError) as error:  # a crop misses the second image; a flipped box has no size
                random.seed(seed + key)
                with pytest.raises(type(error)):
                    pipeline.finish(pipeline.start(key))
                continue
            random.seed(seed + key)
            found = stock_dl.after_batch(stock_dl.do_batch([pipeline.finish(pipeline.start(key))]))
            assert image_differences([found], [expected]).max() <= 2


@pytest.mark.parametrize(
    ("target", "options"), [("mask", {"cache": True}), ("points", {"num_workers": 1}), ("boxes", {})]
)
def test_passes_have_the_draws_that_they_have_without_the_option(files, target, options):
    stock = scene_dls(files, target, [FlipItem(), Resize(40, "squish"), RandomResizedCrop(24)])
    fast, slow = rebatch(stock, seed=0, fast_images=True, **options), rebatch(stock, seed=0)
    for _ in range(2):
        assert image_differences(batches(fast), batches(slow)).max() <= 2


@pytest.mark.parametrize("target", ["class", "mask", "points"])
def test_the_recipe_with_batch_augmentation(files, target):
    stock, found = scene_dls(files, target, Resize(46), batch_tfms=aug_transforms(size=22, max_lighting=0)), []
    for on in (True, False):
        dls = rebatch(stock, seed=0, fast_images=on)
        set_seed(0)
        found.append(batches(dls))
    assert image_differences(*found).max() <= 2


def test_a_mask_turns_with_its_image(tmp_path):
    file = tmp_path / "0.png"
    Image.fromarray(np.arange(36, dtype=np.uint8).reshape(6, 6)).save(file)
    stock = scene_dls([file] * 64, (TARGETS["mask"]()[0], lambda file: file), DihedralItem(), bs=64)
    ((x, y),) = rebatch(stock, seed=0, fast_images=True).train
    assert np.array_equal((x[:, 0].numpy() * 255).round(), y.numpy()) and len(np.unique(y.numpy(), axis=0)) == 8


def test_decoded_masks_have_their_codes(files):
    dls = rebatch(scene_dls(files, "mask", Resize(24)), fast_images=True)
    assert dls.train.show_batch(show=False)[2][0][1].codes == list("abcde")


def test_a_transform_of_tensors_may_be_the_users_own(files):
    def invert(x: TensorImage):
        return 255 - x

    invert.order = 6
    stock = scene_dls(files, "class", [Resize(24), invert])
    assert image_differences(*(batches(rebatch(stock, seed=0, fast_images=on)) for on in (True, False))).max() <= 2


@pytest.mark.parametrize("module", [pickle, cloudpickle])
def test_pickled_loaders_stay_fast(files, module):
    dls = rebatch(scene_dls(files, "mask", [FlipItem(), Resize(24)]), seed=0, fast_images=True)
    copied = dls
    for _ in range(2):
        copied = pickle.loads(module.dumps(copied))
    assert [part.kind for part in copied.train.dl_state.builder().pipeline.get(0)] == [PILImage, PILMask]
    assert image_differences(batches(copied), batches(dls)).max() == 0


def test_workers_that_are_not_forked_give_the_same_batches(files, start_by):
    start_by("forkserver")
    stock = scene_dls(files, "mask", [FlipItem(), RandomResizedCrop(24)])
    found = [list(rebatch(stock, seed=0, fast_images=True, presize=30, num_workers=n).train) for n in (1, 0)]
    assert image_differences(*found).max() == 0


def test_the_test_dl_of_a_loaded_export(files):
    learner(rebatch(scene_dls(files, "class", [FlipItem(), Resize(24)])), convnet()).export("model.pkl")
    stock = load_learner("model.pkl").dls
    fast = rebatch(stock, fast_images=True, val_bs=2, num_workers=0)
    for items in (files, [file.read_bytes() for file in files], list(map(PILImage.create, files))):
        dl = fast.test_dl(items)
        assert isinstance(dl.dl_state.builder().pipeline.get(0)[0], Pixels)
        assert image_differences(dl, stock.test_dl(items, bs=2, num_workers=0)).max() <= 2


def test_a_batch_can_be_changed_without_changing_the_cache(files):
    dls = rebatch(scene_dls(files, "mask", CropPad(8), bs=1), seed=0, fast_images=True, cache=True)
    expected = [tuple(t.clone() for t in batch) for batch in dls.valid]
    for batch in dls.valid:
        list(map(torch.zero_, batch))
    assert image_differences(dls.valid, expected).max() == 0


def drawn_label(file):
    return random.choice("01")


@pytest.mark.parametrize("item_tfms", [Resize(24, "squish"), CropPad(20)])
@pytest.mark.parametrize("target", ["class", "mask", "same image", "drawn"])
def test_whole_batches_equal_those_of_single_items(files, target, item_tfms, tmp_path):
    Image.new("CMYK", (30, 30), (1, 2, 3, 4)).save(odd := tmp_path / "6.jpg")  # it is left to fastai
    Image.new("L", (30, 30)).save(tmp_path / "6-mask.png")
    target = ((ImageBlock, CategoryBlock(["0", "1"])), drawn_label) if target == "drawn" else target
    whole, single = (scene_dls([*files, odd], target, item_tfms, bs=3) for _ in range(2))
    single.train.before_batch = single.valid.before_batch = Pipeline(lambda items: items)
    whole, single = (rebatch(dls, seed=0, fast_images=True) for dls in (whole, single))
    assert [dls.valid.dl_state.builder().pipeline.whole_batch is None for dls in (whole, single)] == [False, True]
    assert image_differences(batches(whole), batches(single)).max() == 0


def opened(file):
    return Image.open(file).convert("RGB")


@pytest.mark.parametrize("presize", [None, 20])
def test_images_that_a_getter_has_opened(files, presize):
    stock = scene_dls(files, "mask", RandomResizedCrop(16), get_x=opened)
    plain, fast = (rebatch(stock, seed=0, presize=presize, fast_images=fast) for fast in (False, True))
    assert type(fast.train.dl_state.builder().pipeline.get(0)[0]).__name__ == "Pixels"
    assert image_differences(batches(fast), batches(plain)).max() <= 3
