import shutil
from functools import partial

import pytest
import torch
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.load import SkipItemException
from fastai.data.transforms import ColReader, IndexSplitter
from fastai.interpret import Interpretation
from fastai.metrics import accuracy
from fastai.vision.augment import Resize
from fastai.vision.data import ImageBlock
from pandas import DataFrame
from PIL import UnidentifiedImageError
from torch.utils.data import Dataset

from fastbatch import DDPCallback, ItemError, dls_from_dblock, dls_from_dsets
from tests.helpers.processes import on_ranks, same_as_one_process, world
from tests.helpers.support import assert_close, convnet, image_block, learner, points, weights


class Spoiled(Dataset):
    def __init__(self, n, bad):
        self.points, self.bad = points(n), bad

    def __len__(self):
        return len(self.points)

    def __getitem__(self, i):
        if i in self.bad:
            raise KeyError(f"planted {i}")
        return self.points[i]


def causes(error):
    while error := error.__cause__:
        yield error


@pytest.mark.parametrize("workers", [0, 1])
def test_the_error_names_the_file_or_row_and_keeps_the_cause(workers, images, tmp_path):
    folder = shutil.copytree(images, tmp_path / "images")
    frame = DataFrame({"file": sorted(map(str, folder.glob("*/*"))), "label": "a"}, index=range(100, 160))
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=ColReader("file"),
        get_y=ColReader("label"),
        splitter=IndexSplitter([]),
        item_tfms=Resize(8),
    )
    options = {"bs": 4, "num_workers": workers, "drop_last": False}
    by_file = dls_from_dblock(image_block(splitter=IndexSplitter([])), folder, **options)
    by_row = dls_from_dblock(block, frame, **options)
    (folder / "a" / "09.png").write_text("not an image")
    for dls, name in ((by_file, r"item 3 \(.*09.png\)"), (by_row, r"item 3 \(row 103: file=.*09.png")):
        with pytest.raises(
            RuntimeError, match=rf"(?s)training {name}.*UnidentifiedImageError.*max_bad_items"
        ) as caught:
            list(dls.train)
        assert isinstance(caught.value.__cause__, UnidentifiedImageError)
        assert not workers or "load_image" in str(list(causes(caught.value))[-1])


@pytest.mark.parametrize("workers", [0, 1])
def test_distinct_bad_items_are_skipped_listed_and_left_out_of_the_metrics(workers):
    dls = dls_from_dsets(Spoiled(48, {0, 7}), Spoiled(20, {4}), bs=8, num_workers=workers, max_bad_items=3)
    learn = learner(dls, metrics=accuracy)
    with pytest.warns(UserWarning, match="Skipping") as caught:
        learn.fit(3)
    assert sum("Skipping" in str(w.message) for w in caught) == 3 and learn.train_iter == 18
    assert sorted(bad.name for bad in dls.bad_items) == ["training item 0", "training item 7", "validation item 4"]
    clean = learner(dls_from_dsets(points(8), points(20)[:4] + points(20)[5:], bs=8), learn.model, metrics=accuracy)
    assert_close(learn.recorder.values[-1][1:], clean.validate(), 1e-6)
    for predict in (
        learn.get_preds,
        partial(learn.get_preds, reorder=False),
        partial(Interpretation.from_learner, learn),
    ):
        with pytest.raises(ItemError, match="no row for item 4, so later predictions would not line up"):
            predict()
    with pytest.raises(ItemError, match="no row for item 0, item 7"):
        learn.get_preds(0)
    assert len(dls.bad_items) == 3


def test_one_too_many():
    dls = dls_from_dsets(Spoiled(48, {1, 2, 3}), bs=8, shuffle=False, num_workers=0, max_bad_items=2)
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"(?s)item 3.*max_bad_items=2.*item 1.*item 2"):
        list(dls.train)


@pytest.mark.filterwarnings("ignore:Skipping")
def test_under_ddp():
    def run():
        train, valid = Spoiled(48, {0, 1, 2, 3, 20}), Spoiled(20, {4, 5, 6, 7, 19})
        dls = dls_from_dsets(train, valid, bs=6 // world(), val_bs=4, shuffle=False, num_workers=0, max_bad_items=10)
        learn = learner(dls, metrics=accuracy, cbs=DDPCallback())
        learn.fit(2)
        with pytest.raises(ItemError, match="no row for item 4, item 5, item 6, item 7, item 19"):
            learn.get_preds()
        return weights(learn), learn.recorder.values, sorted(bad.name for bad in dls.bad_items)

    assert torch.isfinite(same_as_one_process(run, 3)[0]).all()


@pytest.mark.filterwarnings("ignore:Skipping")
def test_the_limit_counts_the_items_of_all_ranks():
    def run():
        dls = dls_from_dsets(Spoiled(48, {1, 5}), bs=4, shuffle=False, num_workers=0, max_bad_items=1)
        with pytest.raises(RuntimeError, match="max_bad_items=1"):
            learner(dls, cbs=DDPCallback()).fit(1)
        return True

    assert on_ranks(run, 2) == [True, True]


def test_ranks_skip_the_items_of_a_list_that_loads_them_itself():
    class Listed(list):
        def __getitem__(self, i):
            if i == 3:
                raise SkipItemException
            x, y = super().__getitem__(i)
            return x + torch.rand(6, dtype=x.dtype), y

    def run():
        learn = learner(dls_from_dsets(Listed(points(24)), bs=8 // world(), seed=0, num_workers=0), cbs=DDPCallback())
        learn.fit(1)
        return weights(learn)

    same_as_one_process(run, 2)


def test_predict_never_skips_its_only_item(images):
    learn = learner(dls_from_dblock(image_block(), images, bs=8, max_bad_items=3), convnet())
    with pytest.raises((RuntimeError, FileNotFoundError), match=r"absent\.png"):
        learn.predict(images / "a" / "absent.png")
