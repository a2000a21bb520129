"""What works on fastai's loaders works on ours, in each application, and exports open without fastbatch."""

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.interpret import ClassificationInterpretation, Interpretation
from fastai.vision.augment import aug_transforms

from fastbatch import (
    BatchSizeCallback,
    DDPCallback,
    MicroBatchCallback,
    ShapeLogCallback,
    WorkersCallback,
    dls_from_dblock,
    rebatch,
)
from tests.helpers.applications import (
    classifier,
    collab,
    language_model,
    segmentation,
    tabular,
    vision,
)
from tests.helpers.processes import run_python
from tests.helpers.support import assert_close, convnet, image_block, learner, point_dls


@pytest.mark.parametrize("application", [vision, segmentation, classifier, language_model, tabular, collab])
def test_the_usual_calls(application, images):
    learn, item = application(images, rebatch)
    stock, _ = application(images, lambda dls: dls)
    dls = learn.dls
    assert dls.valid.bs == 2 * dls.bs and type(dls) is type(stock.dls)
    assert [type(part) for part in dls.one_batch()] == [type(part) for part in stock.dls.one_batch()]
    dls.show_batch(max_n=2)
    learn.fit(1)
    assert "Total params" in str(learn.summary())
    dls.valid.bs = stock.dls.valid.bs
    stock.model.load_state_dict(learn.model.state_dict())
    reorder = application is not language_model
    assert_close(learn.get_preds(reorder=reorder), stock.get_preds(reorder=reorder), 1e-6)
    if application is language_model:
        assert learn.predict(item, 2).startswith("the film")
    elif item is not None:
        assert_close(learn.predict(item)[1:], stock.predict(item)[1:], 1e-6)
        assert_close(Interpretation.from_learner(learn)[[2, 1]], Interpretation.from_learner(stock)[[2, 1]], 1e-6)
    plt.close("all")


def test_vision_extras(images):
    dls = dls_from_dblock(image_block(batch_tfms=aug_transforms()), images, bs=8, num_workers=2)
    learn = learner(dls, convnet())
    assert dls.vocab == ["a", "b", "c"] and dls.c == 3
    assert learn.lr_find(num_it=30, stop_div=False, show_plot=False).valley > 0
    plain, targets = learn.get_preds()
    (augmented, _), tta_targets = learn.tta(n=2, beta=None)
    assert torch.equal(targets, tta_targets) and not torch.equal(augmented, plain)
    assert torch.equal(learn.get_preds()[0], plain)
    assert ClassificationInterpretation.from_learner(learn).confusion_matrix().sum() == 15
    assert_close(learn.get_preds(dl=dls.test_dl(dls.valid.items))[0], plain)
    learn.show_results(max_n=2), dls.show_batch(unique=True, max_n=2)
    assert len(list(dls.train)) == 5
    plt.close("all")


def test_tta_draws_new_item_augmentations_in_each_pass(images):
    learn = learner(dls_from_dblock(image_block(), images, bs=4, num_workers=2), convnet())
    first, second = (learn.tta(n=1, beta=None)[0] for _ in range(2))
    assert not torch.equal(first[0], second[0]) and torch.equal(first[1], second[1])


def test_exports_open_where_fastbatch_cannot_be_imported(images, tmp_path):
    def callbacks():
        return [BatchSizeCallback(4), WorkersCallback(1), ShapeLogCallback(), DDPCallback(), MicroBatchCallback()]

    learners = {
        "bare": (learner(dls_from_dblock(image_block(), images, bs=8), convnet()), images / "a" / "00.png"),
        "callbacks": (
            learner(image_block().dataloaders(images, bs=8), convnet(), cbs=callbacks()),
            images / "a" / "00.png",
        ),
        "tabular": tabular(images, rebatch, cbs=callbacks()),
        "text": classifier(images, rebatch, cbs=ShapeLogCallback()),
        "torch": (learner(point_dls()), None),
    }
    cases = {}
    for name, (learn, item) in learners.items():
        learn.fit(1)
        before = list(learn.cbs), learn.dls
        learn.export(tmp_path / f"{name}.pkl")
        assert (list(learn.cbs), learn.dls) == before and b"fastbatch." not in (tmp_path / f"{name}.pkl").read_bytes()
        if item is None:
            cases[name] = list(learn.dls.valid_ds), learn.get_preds()[0]
        else:
            cases[name] = item, learn.predict(item)[2]
    torch.save(cases, "cases.pt")
    script = """
import sys
sys.modules["fastbatch"] = None
import torch
from fastai.vision.all import load_learner
for name, (item, expected) in torch.load("cases.pt", weights_only=False).items():
    learn = load_learner(f"{name}.pkl")
    got = learn.get_preds(dl=learn.dls.test_dl(item))[0] if name == "torch" else learn.predict(item)[2]
    print(name, torch.allclose(got, expected), learn.dls.valid.bs)
"""
    lines = [line.split()[-3:] for line in run_python("-c", script).splitlines() if "True" in line or "False" in line]
    sizes = {"bare": 16, "callbacks": 8, "tabular": 24, "text": 12, "torch": 8}
    assert lines == [[name, "True", str(bs)] for name, bs in sizes.items()]
