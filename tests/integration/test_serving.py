"""Predicting with `test_dl`, also from an exported learner: its sizes and workers, and one row for each item."""

import pickle

import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.learner import load_learner
from fastai.metrics import accuracy
from torch.utils.data import DataLoader, Dataset

from fastbatch import DDPCallback, ItemError, dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.utils.patches import patched
from tests.helpers import applications
from tests.helpers.processes import on_ranks
from tests.helpers.support import (
    Counting,
    Stream,
    assert_close,
    convnet,
    image_block,
    learner,
    point_dls,
    points,
    reviews,
    stock_dls,
    table,
)


def vision(images, wrap):
    dls = wrap(image_block().dataloaders(images, bs=6, num_workers=0))
    return learner(dls, convnet()), sorted(images.glob("*/*.png"))[:23]


def text(images, wrap):
    return applications.classifier(images, wrap)[0], list(reviews(24).text)[:23]


def tabular(images, wrap):
    return applications.tabular(images, wrap)[0], table(23).drop(columns="label")


def datasets(images, wrap):
    return learner(dls_from_dsets(points(30), points(9), bs=6)), points(23, seed=5)


def torch_loaders(images, wrap):
    return learner(rebatch(DataLoaders(DataLoader(points(30), 6), DataLoader(points(9), 6)))), points(23, seed=5)


def streams(images, wrap):
    return learner(dls_from_dsets(Stream(points(30)), Stream(points(9)), bs=6)), points(23, seed=5)


def exported(learn):
    learn.export("model.pkl")
    return load_learner(learn.path / "model.pkl")


@pytest.mark.parametrize(
    ("make", "wrap"),
    [(make, rebatch) for make in (vision, text, tabular, datasets, torch_loaders, streams)]
    + [(make, lambda dls: dls) for make in (vision, text, tabular)],
)
def test_an_export_takes_sizes_and_workers_and_predicts_as_stock_fastai_does(make, wrap, images):
    learn, items = make(images, wrap)
    learn = exported(learn)
    stock, expected = learn.dls, learn.get_preds(dl=learn.dls.test_dl(items, bs=4, num_workers=0))[0]
    assert rebatch(learn.dls, bs=5).test_dl(items).bs == 10
    learn.dls = rebatch(learn.dls, val_bs=4, num_workers=2)
    dl = learn.dls.test_dl(items)
    assert (dl.bs, dl.num_workers, len(dl), len(expected)) == (4, 2, 6, 23)
    assert_close(learn.get_preds(dl=dl)[0], expected, 1e-5)
    dl.close()
    if make in (vision, text, tabular):
        item = items.iloc[3] if make is tabular else items[3]
        with patched(learn, dls=stock):
            alone = learn.predict(item)[2]
        assert_close(learn.predict(item)[2], alone)
    with pytest.raises(ValueError, match=r"no items, as in an exported learner.*test_dl"):
        learn.fit(1)
    again = exported(learn)
    assert b"fastbatch" not in (learn.path / "model.pkl").read_bytes()
    assert_close(again.get_preds(dl=again.dls.test_dl(items, num_workers=0))[0], expected, 1e-5)


def test_an_exported_language_model_writes_the_same_text(images):
    learn = exported(applications.language_model(images, rebatch)[0])
    torch.manual_seed(0)
    expected = learn.predict("the film", 5)
    learn.dls = rebatch(learn.dls, bs=2, seed=0)
    torch.manual_seed(0)
    assert learn.predict("the film", 5) == expected


def test_the_test_set_of_an_export_is_loaded_in_workers_and_may_be_a_stream():
    dls = rebatch(exported(learner()).dls, num_workers=2, val_bs=4)
    numbers, processes = map(torch.cat, zip(*dls.test_dl(Counting(16)), strict=True))
    assert numbers.tolist() == list(range(16)) and len(set(processes.tolist())) == 2
    assert [len(x) for x, _ in dls.test_dl(Stream(points(9)), num_workers=0)] == [4, 4, 1]


def test_ranks_share_the_test_set_of_an_export(images):
    learn, items = vision(images, rebatch)
    learn = exported(learn)
    expected = learn.get_preds(dl=learn.dls.test_dl(items, num_workers=0))[0]

    def run():
        learn.dls = rebatch(learn.dls, val_bs=4, cache=True, fast_images=True)
        return learn.get_preds(dl=learn.dls.test_dl(items), cbs=DDPCallback())[0]

    assert_close(on_ranks(run, 2), [expected] * 2, 1e-3)


def test_an_empty_training_set_that_is_no_export_is_still_refused():
    with pytest.raises(ValueError, match="training set has 0 items"):
        dls_from_dsets([])


# Bad items


class Spoiled(Dataset):
    """Items 5 and 14 raise `error`, or are None."""

    def __init__(self, error):
        self.points, self.error = points(20), error

    def __len__(self):
        return len(self.points)

    def __getitem__(self, i):
        if i not in (5, 14):
            return self.points[i]
        if self.error is not None:
            raise self.error


WAYS_TO_SKIP = [KeyError, SkipItemException, None]


@pytest.mark.filterwarnings("ignore:Skipping")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("error", WAYS_TO_SKIP)
def test_a_missing_row_stops_predictions_and_names_every_such_item(error, workers):
    learn = learner(point_dls(max_bad_items=5, val_bs=4, num_workers=workers))
    dl = learn.dls.test_dl(Spoiled(error))
    for reorder in (True, False):
        with pytest.raises(ItemError, match=r"no row for item 5, item 14, so later.*leave them out"):
            learn.get_preds(dl=dl, reorder=reorder)
    assert [bad.name for bad in dl.bad_items] == (["test item 5", "test item 14"] if error is KeyError else [])
    for loader in (dl, pickle.loads(pickle.dumps(dl))):
        batches = iter(loader)
        assert len(next(batches)[0]) == 4
        with pytest.raises(ItemError, match="no row for item 5, so"):
            next(batches)
    assert len(learn.get_preds(dl=learn.dls.test_dl(points(20)))[0]) == 20 and not learn.dls.bad_items


@pytest.mark.parametrize("n", [6, 15])
def test_a_loop_also_stops_if_a_whole_batch_is_missing(n):
    with pytest.raises(ItemError, match="no row for item 5,"):
        list(point_dls().test_dl(torch.utils.data.Subset(Spoiled(None), range(n)), bs=1))


@pytest.mark.filterwarnings("ignore:Skipping")
def test_missing_rows_stop_every_rank_also_with_stock_loaders():
    def run():
        ours = learner(point_dls(max_bad_items=5, val_bs=4), cbs=DDPCallback())
        stock = learner(stock_dls(val_bs=4), cbs=DDPCallback())
        for learn, error in [*((ours, error) for error in WAYS_TO_SKIP), (stock, SkipItemException)]:
            for reorder in (True, False):
                with pytest.raises(ItemError, match="no row for item 5, item 14, so"):
                    learn.get_preds(dl=learn.dls.test_dl(Spoiled(error)), reorder=reorder)
        return len(ours.get_preds(dl=ours.dls.test_dl(points(21)))[0])

    assert on_ranks(run, 3) == [21] * 3


def test_the_error_names_the_files_and_tta_stops_too(images):
    learn = learner(dls_from_dblock(image_block(), images, bs=8, num_workers=0), convnet())
    files = [images / "a" / "00.png", images / "a" / "absent.png", images / "b" / "01.png"]
    with pytest.raises(ItemError, match=r"(?s)test item 1 \(.*absent.png.*in one pass, set max_bad_items"):
        learn.get_preds(dl=learn.dls.test_dl(files))
    with pytest.warns(UserWarning, match="Skipping"), pytest.raises(ItemError, match=r"no row for item 1 \(.*absent"):
        learn.tta(dl=learn.dls.test_dl(files, max_bad_items=1))


def test_a_score_on_a_test_set_leaves_skipped_items_out_and_says_so():
    learn = learner(metrics=accuracy)
    with pytest.warns(UserWarning, match="leave out 2 skipped items of the test set"):
        score = learn.validate(dl=learn.dls.test_dl(Spoiled(SkipItemException)))
    kept = [item for i, item in enumerate(points(20)) if i not in (5, 14)]
    assert_close(score, learn.validate(dl=TfmdDL(kept, num_workers=0)), 1e-6)


def test_a_test_set_is_whole_and_in_order_whatever_validation_does():
    valid = TfmdDL(points(21), bs=4, shuffle=True, drop_last=True, num_workers=0)
    dls = rebatch(DataLoaders(TfmdDL(points(21), bs=4, num_workers=0), valid))
    assert torch.cat([i for i, _ in dls.test_dl(Counting(10))]).tolist() == list(range(10))
    assert len(dls.test_dl(Counting(10), drop_last=True)) == 2
    with pytest.raises(ItemError, match="no row for item 5"):
        list(dls.valid.new(Spoiled(SkipItemException)))
    other = dls.train.new(Spoiled(SkipItemException), bs=8, drop_last=True)  # not a test set, so it may have gaps
    assert [len(x) for x, _ in other] == [7, 7]
