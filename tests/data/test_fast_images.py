import os
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.transforms import IndexSplitter, IntToFloatTensor, get_image_files
from fastai.learner import load_learner
from fastai.torch_core import TensorImage
from fastai.vision.augment import FlipItem, RandomResizedCrop, Resize
from fastai.vision.core import PILImage, PILImageBW
from fastai.vision.data import ImageBlock
from PIL import Image

from fastbatch import dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.data.images import decoding
from fastbatch.data.workers.shared_buffers import SharedBufferPool
from fastbatch.errors import ItemError
from tests.data.helpers import darken, forbidden
from tests.helpers.support import Counting, convnet, image_block, learner


def noise(width, height, seed=0):
    """Pixels that differ so much from their neighbours that a crop one pixel off fails any comparison."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for i, size in enumerate([(90, 60), (41, 77), (32, 32), (9, 13), (700, 20), (24, 20)] * 2):
        image = noise(*size, seed=i)
        image = [image, image.convert("L"), image, image.convert("P"), image.convert("RGBA")][i % 5]
        image.save(folder / f"{i:02}.{'jpg' if i % 5 < 3 else 'png'}", progressive=i > 5, subsampling=i % 3)
    return folder


def loaders(folder, item_tfms, blocks=(ImageBlock, CategoryBlock), get_y=lambda path: "any", **options):
    """Training and validation both hold every file."""
    files = get_image_files(folder).sorted()
    splitter = IndexSplitter(range(len(files), 2 * len(files)))
    block = DataBlock(blocks, get_y=get_y, splitter=splitter, item_tfms=item_tfms)
    return dls_from_dblock(block, files * 2, **{"bs": 4, "seed": 0, "num_workers": 0, "drop_last": False, **options})


def grey_levels_apart(fast, slow):
    worst = 0
    for fast_dl, slow_dl in zip(fast.loaders, slow.loaders, strict=True):
        for (x, y), (expected_x, expected_y) in zip(fast_dl, slow_dl, strict=True):
            assert (type(x), x.shape, x.stride()) == (type(expected_x), expected_x.shape, expected_x.stride())
            assert type(y) is type(expected_y) and y.tolist() == expected_y.tolist()
            worst = max(worst, round(float((x - expected_x).abs().max()) * 255))
    return worst


RESIZES = {
    "crop": lambda: Resize(24),
    "oblong": lambda: Resize((20, 36)),
    "squish": lambda: Resize((30, 18), "squish"),
    "reflection": lambda: Resize(24, "pad"),
    "zeros": lambda: Resize((24, 40), "pad", "zeros"),
    "border": lambda: Resize(48, "pad", "border"),
    "bicubic": lambda: Resize(24, resamples=(Image.Resampling.BICUBIC, Image.Resampling.NEAREST)),
    "random resized crop": lambda: RandomResizedCrop(24),
    "oblong random resized crop": lambda: RandomResizedCrop((17, 30), min_scale=0.5),
}


@pytest.mark.filterwarnings("error:fast_images")
@pytest.mark.parametrize("kind", [PILImage, PILImageBW])
@pytest.mark.parametrize("resize", RESIZES.values(), ids=RESIZES)
def test_the_same_crops_and_pixels_within_two_grey_levels(photos, resize, kind):
    fast, slow = (loaders(photos, resize(), (ImageBlock(kind), CategoryBlock), fast_images=on) for on in (True, False))
    assert grey_levels_apart(fast, slow) <= 2


def test_an_item_is_fastais_own_for_the_same_seed(photos):
    dl = loaders(photos, RandomResizedCrop(24), fast_images=True).train
    dl.before_iter()
    pipeline = dl.dl_state.builder().pipeline
    for key in range(12):
        random.seed(key)
        expected = dl.do_item(key)[0]
        random.seed(key)
        assert (pipeline.finish(pipeline.start(key))[0].int() - expected.int()).abs().max() <= 2


def test_jpegs_never_reach_pillow(tmp_path, monkeypatch):
    pytest.importorskip("simplejpeg")
    noise(50, 40).save("a.jpg"), noise(40, 50).save("b.jpg")
    dls = loaders(tmp_path, Resize(16), fast_images=True)
    monkeypatch.setattr(Image, "open", forbidden)
    monkeypatch.setattr(Image.Image, "crop", forbidden)
    assert [x.shape for dl in dls.loaders for x, _ in dl] == [(2, 3, 16, 16)] * 2


def test_without_the_decoder_pillow_gives_the_same_pixels(photos, monkeypatch):
    expected = [x for x, _ in loaders(photos, Resize(24), fast_images=True).train]
    monkeypatch.setattr(decoding, "simplejpeg", None)
    assert all(map(torch.equal, [x for x, _ in loaders(photos, Resize(24), fast_images=True).train], expected))


def test_workers_change_nothing(photos):
    fast = [loaders(photos, RandomResizedCrop(24), fast_images=True, num_workers=n) for n in (0, 2)]
    assert grey_levels_apart(*fast) == 0


def test_other_files_give_exactly_fastais_result(tmp_path):
    noise(50, 40).convert("CMYK").save("cmyk.jpg")
    Image.fromarray(np.arange(2000, dtype=np.uint16).reshape(40, 50) % 300).save("deep.png")
    Image.fromarray(np.arange(2000, dtype=np.float32).reshape(40, 50) % 255).save("float.tif")
    assert grey_levels_apart(*(loaders(tmp_path, Resize(23), fast_images=on) for on in (True, False))) == 0


def test_files_that_are_left_to_fastai_do_not_fill_the_log(tmp_path, logged):
    for name in "abc":
        noise(50, 40).convert("CMYK").save(f"{name}.jpg")
    lines = [record.msg for record in logged(loaders(tmp_path, Resize(16), fast_images=True).train)]
    assert len(lines) == len(set(lines)) > 0


def test_a_truncated_file_is_reported_as_without_the_option(tmp_path):
    for name in "abc":
        noise(50, 40).save(f"{name}.jpg")
    (tmp_path / "b.jpg").write_bytes((tmp_path / "b.jpg").read_bytes()[:900])
    with pytest.raises(ItemError, match=r"b\.jpg.*truncated"):
        list(loaders(tmp_path, Resize(16), fast_images=True).train)


class MyResize(Resize):
    pass


def flip_with_own_draws():
    flip = FlipItem()
    flip.before_call = lambda item, split_idx: item[0].getpixel((0, 0))
    return flip


def opened(path):
    return PILImage.create(path)


@pytest.mark.parametrize(
    ("named", "arguments"),
    [
        ("darken", {"item_tfms": [darken, Resize(24)]}),
        ("MyResize", {"item_tfms": MyResize(24)}),
        ("FlipItem", {"item_tfms": [flip_with_own_draws(), Resize(24)]}),
        (
            "opened",
            {"item_tfms": Resize(24), "blocks": (TransformBlock(opened, None, IntToFloatTensor), CategoryBlock)},
        ),
    ],
)
def test_another_pipeline_gives_fastais_result_and_is_named_once(photos, named, arguments):
    fast, slow = (loaders(photos, **arguments, fast_images=on) for on in (True, False))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert grey_levels_apart(fast, slow) == grey_levels_apart(fast, slow) == 0
    assert [named in str(warning.message) for warning in caught if "fast_images" in str(warning.message)] == [True]


def test_a_torch_dataset_is_told_that_the_option_does_nothing():
    with pytest.warns(UserWarning, match="fast_images has no effect.*Counting"):
        assert len(list(dls_from_dsets(Counting(8), bs=2, num_workers=0, fast_images=True).train)) == 4


def test_a_changed_size_is_seen(photos):
    dl = loaders(photos, Resize(24), fast_images=True, num_workers=1).train
    assert {x.shape[-1] for x, _ in dl} == {24}
    dl.after_item.resize.size = Resize(10).size
    assert {x.shape[-1] for x, _ in dl} == {10}


def test_predictions_and_an_export(images):
    learn = learner(dls_from_dblock(image_block(), images, bs=8, num_workers=0, fast_images=True), convnet())
    learn.fit(1)
    files = learn.dls.valid.items
    fast, _ = learn.get_preds(dl=learn.dls.test_dl(files))
    learn.export("model.pkl")
    stock = load_learner("model.pkl")
    assert (fast - stock.get_preds(dl=stock.dls.test_dl(files, num_workers=0))[0]).abs().max() < 1e-3
    assert learn.predict(np.asarray(Image.open(files[0])))[0] == stock.predict(files[0])[0]


def large_dls(photos, **kwargs):
    block = image_block(item_tfms=Resize(400, "squish"), get_y=lambda path: "any", **kwargs)
    return block.dataloaders(photos, bs=3, shuffle=False, num_workers=0)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "prefetch_factor": 1}, {"cache": True}])
@pytest.mark.parametrize("int_to_float", [True, False])
def test_large_batches_are_fastais_and_stay_so_while_they_are_held(photos, options, int_to_float):
    stock = large_dls(photos)
    if not int_to_float:
        stock.train.after_batch.fs.clear()
    dl = rebatch(stock, **options).train
    next(iter(dl))
    held = [x[1:] for _ in range(3) for x, _ in dl]  # a view keeps the memory from being used again
    for x, expected in zip(held, [x[1:] for x, _ in stock.train] * 3, strict=True):
        assert (type(x), x.dtype, x.stride()) == (type(expected), expected.dtype, expected.stride())
        assert torch.equal(x, expected)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="shared buffers need Linux")
def test_workers_hand_large_batches_over_in_the_same_memory(photos, monkeypatch):
    used, copy_out = [], SharedBufferPool.copy_out

    def recording_copy_out(name, index, size):
        used.append(index)
        return copy_out(name, index, size)

    monkeypatch.setattr(SharedBufferPool, "copy_out", recording_copy_out)
    dl = rebatch(large_dls(photos), num_workers=1, prefetch_factor=1).train
    assert sum(1 for _ in range(3) for _ in dl) == len(used) == 9 and set(used) <= {0, 1}


def test_large_batches_do_not_pile_up_behind_batch_transforms(photos):
    seen = []

    def note(x: TensorImage):
        seen.append(weakref.ref(x))
        return x + 0

    note.order = 20
    dl = rebatch(large_dls(photos, batch_tfms=note)).train
    seen.clear()
    for _ in dl:
        assert not any(batch() is not None for batch in seen[:-1])
