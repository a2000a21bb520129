"""`presize`, against fastai on full-size images, and against images that Pillow has shrunk."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock, RegressionBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.transforms import IndexSplitter, IntToFloatTensor, ToTensor
from fastai.learner import load_learner
from fastai.losses import MSELossFlat
from fastai.vision.augment import CropPad, FlipItem, RandomCrop, RatioResize, Resize
from fastai.vision.core import PILImage, PILMask, PointScaler, TensorPoint
from fastai.vision.data import ImageBlock
from fastcore.basics import fastuple
from fasttransform import Pipeline
from PIL import ExifTags, Image, ImageOps
from sklearn.datasets import load_sample_images

from fastbatch import DDPCallback, ItemError, ResumeCallback, dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.data.images import decoding
from tests.data.helpers import darken
from tests.helpers.image_pipelines import (
    batches,
    image_differences,
    label_of,
    mask_of,
    points_of,
    scene_dls,
    write_scenes,
)
from tests.helpers.processes import on_ranks, with_variables
from tests.helpers.support import Stream, assert_close, convnet, learner, points, weights

pytestmark = pytest.mark.filterwarnings("error:fast_images(?!.*darken)", "error:cache")
SHRUNK = [(80, 50), (50, 81), (50, 50), (40, 30)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Real photos, of which JPEG decoding reduces three by different factors. The last is below `presize=50`."""
    temple, flower = map(Image.fromarray, load_sample_images().images)
    photos = [
        temple.crop((0, 0, 640, 400)),
        flower.resize((613, 993)),
        flower.resize((161, 161)),
        temple.resize((40, 30)),
    ]
    return write_scenes(tmp_path_factory.mktemp("photos"), photos, quality=90)


def as_bytes(x):
    return (x.numpy() * 255).round().transpose(1, 2, 0)


@pytest.mark.parametrize("with_simplejpeg", [True, False])
@pytest.mark.parametrize("fast_images", [False, True])
def test_images_and_masks_are_those_that_pillow_shrinks(files, fast_images, with_simplejpeg, monkeypatch):
    if not with_simplejpeg:
        monkeypatch.setattr(decoding, "simplejpeg", None)
    dl = rebatch(scene_dls(files, "mask", None), val_bs=1, presize=50, fast_images=fast_images).valid
    for (x, y), file, size in zip(dl, files, SHRUNK, strict=True):
        expected = np.asarray(PILImage.create(file).resize(size, Image.Resampling.BILINEAR))
        assert np.abs(as_bytes(x[0]) - expected).mean() < (1.5 if min(size) == 50 else 1e-9)
        assert np.array_equal(y[0], PILMask.create(mask_of(file)).resize(size, Image.Resampling.NEAREST))


@pytest.mark.parametrize("target", ["class", "points", "boxes", "same image", "other image"])
def test_after_a_resize_batches_are_close_to_those_of_the_full_decode(files, target):
    stock = scene_dls(files, target, [FlipItem(), Resize(32, "squish")])
    found = [batches(rebatch(stock, seed=0, presize=presize)) for presize in (96, None)]
    assert 0 < image_differences(*found, point_tolerance=1e-5).mean() < 1.5


@pytest.mark.parametrize(
    ("scaler", "given"),
    [
        (PointScaler(), points_of),
        (PointScaler(y_first=True), lambda file: points_of(file)[:, ::-1].copy()),
        (PointScaler(do_scale=False), lambda file: np.array([[-0.5, -0.2], [0.4, 0.2]])),
    ],
)
def test_points_keep_their_place_and_decode_to_pixels_of_the_shrunk_image(files, scaler, given):
    target = (ImageBlock, TransformBlock(TensorPoint.create, scaler)), given
    dl = rebatch(scene_dls(files, target, None), val_bs=1, presize=50).valid
    for batch, size in zip(dl, SHRUNK, strict=True):
        assert np.allclose(batch[1][0], [[-0.5, -0.2], [0.4, 0.2]], atol=1e-5)
        assert np.allclose(dl.decode_batch(batch)[0][1], np.array([[0.25, 0.4], [0.7, 0.6]]) * size, atol=1e-3)


@pytest.mark.parametrize("size", [(2016, 1512), (1512, 2016), (1920, 1080), (1500, 1000)])
def test_a_centre_crop_is_close_to_that_of_the_full_decode(size):
    Image.fromarray(load_sample_images().images[0]).resize(size).save("0.jpg")
    stock = scene_dls([Path("0.jpg")], "class", Resize(224), bs=1)
    expected = list(stock.valid)
    for fast_images in (False, True):
        assert image_differences(rebatch(stock, presize=448, fast_images=fast_images).valid, expected).mean() < 1.5


def test_ratio_resize_gives_the_shapes_that_it_gives_without(tmp_path):
    shapes = [(200, 150), (150, 200), (320, 180), *np.random.default_rng(0).integers(65, 300, (20, 2)).tolist()]
    photos = write_scenes(tmp_path, [Image.new("RGB", tuple(shape)) for shape in shapes])
    for max_sz, presize in [(32, 64), (28, 56), (30, 41)]:
        stock = scene_dls(photos, "mask", RatioResize(max_sz), bs=1)
        ours = [rebatch(stock, val_bs=1, presize=presize, fast_images=on).valid for on in (False, True)]
        assert list(map(sizes, ours)) == [sizes(stock.valid)] * 2


def test_a_replaced_load_image_is_used(files, monkeypatch):
    monkeypatch.setattr("fastai.vision.core.load_image", lambda file, mode: Image.new(mode, (7, 5)))
    stock = scene_dls(files, "class", None)
    assert sizes(rebatch(stock, val_bs=1, presize=30).valid) == [(7, 5)] * 4
    with pytest.warns(UserWarning, match="fast_images has no effect.*load_image has been replaced"):
        assert sizes(rebatch(stock, val_bs=1, fast_images=True).valid) == [(7, 5)] * 4


@pytest.mark.parametrize("options", [{"fast_images": True}, {"presize": 100}])
def test_a_tiff_with_an_orientation_is_opened_as_fastai_opens_it(tmp_path, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey = Image.fromarray(np.arange(240, dtype=np.uint8).reshape(12, 20))
    stock = scene_dls(write_scenes(tmp_path, [grey], "tif", exif=exif), "same image", None, bs=1)
    assert image_differences(rebatch(stock, **options).valid, stock.valid).max() == 0


@pytest.mark.filterwarnings("ignore:fast_images has no effect.*darken")
@pytest.mark.parametrize(("target", "own"), [("mask", [darken]), ("boxes", [])])
def test_the_cache_workers_pickling_and_fast_images_change_nothing(files, target, own):
    stock = scene_dls(files, target, [*own, RandomCrop(28)])
    plain = rebatch(stock, seed=0, presize=50)
    others = [rebatch(plain, cache=True), rebatch(plain, cache=True, fast_images=True, num_workers=1)]
    others.append(pickle.loads(pickle.dumps(plain)))
    for _ in range(2):
        expected = batches(plain)
        assert [image_differences(batches(dls), expected).max() for dls in others] == [0] * 3


def test_the_cache_holds_shrunk_images_and_notices_another_presize(files):
    dl = rebatch(scene_dls(files, "class", RandomCrop(28)), seed=0, presize=40, cache=100_000, fast_images=True).train
    list(dl)
    dl.presize = 50
    expected = list(dl.new(cache=False))
    assert image_differences(dl, expected).max() == 0
    assert not dl.dl_state.builder().dataset_cache.store.missing


def sizes(dl):
    return [(batch[0].shape[3], batch[0].shape[2]) for batch in dl]


def test_it_can_be_changed_and_turned_off_and_leaves_the_original_alone(files):
    stock = scene_dls(files, "class", None, bs=1)
    full, dls = sizes(stock.valid), rebatch(stock, presize=50)
    assert (sizes(dls.valid), sizes(rebatch(dls, bs=1).valid), dls.valid.presize) == (SHRUNK, SHRUNK, 50)
    assert sizes(stock.valid) == sizes(rebatch(dls, presize=False).valid) == full
    assert sizes(dls.test_dl(files, presize=False)) == full
    dls.valid.num_workers, dls.valid.presize = 1, 100
    assert sizes(dls.valid)[0] == (160, 100)
    dls.valid.after_item = Pipeline(ToTensor)
    assert sizes(dls.valid)[0] == (160, 100)
    dls.valid.presize = None
    assert (sizes(dls.valid), dls.valid.presize) == (full, None)


def test_other_files_arrays_and_images_are_shrunk_too(files, tmp_path):
    dls, image = rebatch(scene_dls(files, "class", None), val_bs=1, presize=50), PILImage.create(files[0])
    image.save("a.png"), image.save("a.bmp"), image.convert("CMYK").save("a.tif")
    expected = np.asarray(image.resize(SHRUNK[0], Image.Resampling.BILINEAR))
    for item in (*tmp_path.glob("a.*"), image, np.asarray(image), (tmp_path / "a.png").read_bytes()):
        ((x,),) = dls.test_dl([item])
        assert np.abs(as_bytes(x[0]) - expected).max() <= 2
    assert image.size == (640, 400)


def test_a_dataset_of_the_users_own_with_pairs_of_images(files):
    class Pair(fastuple):
        pass

    items = [(Pair(PILImage.create(file), PILImage.create(file)), 1) for file in files]
    stock = DataLoaders.from_dsets(items, items, bs=1, after_item=ToTensor, num_workers=0)
    pairs = [pair for pair, _ in rebatch(stock, presize=50).valid]
    assert {type(pair) for pair in pairs} == {Pair} and sizes(pair[1:] for pair in pairs) == SHRUNK


def test_predict_and_an_export_without_fastbatch_see_what_training_saw(files):
    learn = learner(rebatch(scene_dls(files, "class", CropPad(28)), presize=50), convnet(2))
    expected = learn.get_preds(with_input=True)
    assert_close(learn.get_preds(dl=learn.dls.test_dl(files))[0], expected[1], 1e-6)
    assert_close(torch.stack([learn.predict(file)[2] for file in files]), expected[1], 1e-6)
    learn.export("model.pkl")

    def predict_without_fastbatch():
        sys.modules.update(dict.fromkeys(name for name in sys.modules if name.partition(".")[0] == "fastbatch"))
        return load_learner("model.pkl").dls.test_dl(files, num_workers=0).one_batch()[0].numpy()

    (x,) = with_variables(predict_without_fastbatch, {})
    assert np.abs(x - expected[0].numpy()).mean() * 255 < 1.5
    served = rebatch(load_learner("model.pkl").dls, num_workers=0)
    assert served.valid.presize == 50
    assert np.array_equal(torch.cat([x for (x,) in served.test_dl(files)]), expected[0])


def test_a_checkpoint_notices_another_presize(files):
    def fit(path, presize):
        dls = rebatch(scene_dls(files, "class", Resize(16)), seed=0, presize=presize)
        learner(dls, convnet(), cbs=ResumeCallback(path)).fit(1)

    fit("with", 50), fit("without", None), fit("with", 50)
    for path, presize in [("with", 60), ("with", None), ("without", 50)]:
        with pytest.raises(ValueError, match=r"differs in.*[Pp]resize"):
            fit(path, presize)


def test_ranks_learn_what_one_process_does(files):
    def fit(bs, *cbs):
        dls = rebatch(scene_dls(files, "class", RandomCrop(16)), bs=bs, seed=0, presize=50, cache=True)
        learn = learner(dls, convnet(), cbs=cbs)
        learn.fit(2)
        return [p.detach() for p in learn.model.parameters()]

    assert_close(on_ranks(lambda: fit(2, DDPCallback()), 2), [fit(4)] * 2, 1e-5)


def test_numbers_that_may_be_coordinates_pass_only_where_the_scale_is_hidden(files):
    target = (ImageBlock, RegressionBlock), lambda file: points_of(file)[0].tolist()
    with pytest.raises(ItemError, match=r"presize=50 .* coordinates that cannot be scaled along, and CropPad"):
        batches(rebatch(scene_dls(files, target, CropPad(28)), presize=50))
    stock = scene_dls(files, target, Resize(16, "squish"))
    assert image_differences(*(batches(rebatch(stock, seed=0, presize=side)) for side in (50, None))).mean() < 1.5
    one_number = (ImageBlock, RegressionBlock), lambda file: 3.0
    assert batches(rebatch(scene_dls(files, one_number, CropPad(28)), presize=50))[0][1].tolist() == [3, 3]
    with pytest.raises(ItemError, match="cannot be scaled along, and darken"):
        batches(rebatch(scene_dls(files, one_number, [darken, Resize(16)]), presize=50))


def upright(image: PILImage):
    return ImageOps.exif_transpose(image)


@pytest.mark.parametrize("options", [{}, {"cache": True}])
def test_a_transform_still_finds_the_exif_data(tmp_path, options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # the phone was held upright
    photos = write_scenes(tmp_path, [Image.new("RGB", (400, 300)), Image.new("RGB", (40, 30))], exif=exif)
    dl = rebatch(scene_dls(photos, "class", upright, bs=1), val_bs=1, presize=60, **options).valid
    assert sizes(dl) == sizes(dl) == [(60, 80), (30, 40)]


def test_a_resize_that_enlarges_again_is_named(files):
    with pytest.warns(UserWarning, match="presize=20 blurs images, since Resize to 32×32"):
        rebatch(scene_dls(files, "class", Resize(32)), presize=20).one_batch()


def test_loaders_without_a_validation_set_can_be_pickled(files):
    block = DataBlock((ImageBlock, CategoryBlock), get_y=label_of, splitter=IndexSplitter([]))
    dls = dls_from_dblock(block, files, bs=1, shuffle=False, num_workers=0, presize=50)
    assert sizes(pickle.loads(pickle.dumps(dls)).train) == SHRUNK


def test_a_fit_on_points_resumes_to_the_same_weights(files):
    class Stop(Callback):
        def after_batch(self):
            if self.train_iter == 3:
                raise ZeroDivisionError("stopped")

    def fit(path, *cbs):
        dls = rebatch(scene_dls(files, "points", RandomCrop(16)), seed=0, presize=50, fast_images=True)
        learn = learner(dls, convnet(4), loss_func=MSELossFlat(), cbs=[ResumeCallback(path, every=1), *cbs])
        learn.fit(3)
        return weights(learn)

    with pytest.raises(ZeroDivisionError):
        fit("stopped", Stop())
    assert torch.equal(fit("stopped"), fit("whole"))


def as_tensor(file):
    return ToTensor()(PILImage.create(file))


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("other image", "the images of an item differ in size"),
        (((ImageBlock, TransformBlock(TensorPoint.create)), points_of), "no PointScaler"),
        (((TransformBlock(as_tensor, None, IntToFloatTensor), CategoryBlock), label_of), "no PILImage"),
    ],
)
def test_items_that_it_cannot_shrink_stop_the_pass(files, target, message):
    with pytest.raises(ItemError, match=f"presize=50 cannot be applied: .*{message}"):
        batches(rebatch(scene_dls(files, target, None, bs=1), presize=50))


@pytest.mark.parametrize("dataset", [points(8), Stream(points(8))])
def test_a_loader_that_it_cannot_reach_is_refused(dataset):
    with pytest.raises(ValueError, match=r"presize=50 cannot be applied: .* ImageBlock"):
        dls_from_dsets(dataset, bs=2, presize=50)


@pytest.mark.parametrize("value", [0, -1, True, 44.5, "448", (448, 448)])
def test_bad_values(value):
    with pytest.raises((TypeError, ValueError), match=r"presize=.* the shorter side in pixels|presize=.*\(the shorter"):
        dls_from_dsets(points(8), bs=2, presize=value)
