"""The packages that are most often used with fastai, each as its own documentation uses it."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import timm
import torch
from fastai.callback.core import Callback
from fastai.learner import Metric, load_learner
from fastai.metrics import accuracy
from fastai.optimizer import SGD
from fastai.vision.augment import Resize
from fastai.vision.core import PILImage
from fastai.vision.learner import vision_learner
from fasttransform import Transform
from sklearn.metrics import f1_score, roc_auc_score
from torch import nn
from torchmetrics.classification import MulticlassAUROC, MulticlassF1Score

from fastbatch import DDPCallback, MicroBatchCallback, ResumeCallback, dls_from_dblock, rebatch
from tests.helpers.applications import without_batch_effects
from tests.helpers.processes import in_another_process, on_ranks, rank, same_as_one_process, world
from tests.helpers.support import Seen, assert_close, convnet, image_block, learner, point_dls, weights

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks the network for its newest version
import albumentations


@pytest.mark.skipif(find_spec("tsai") is None, reason="tsai needs torch 2.12 or later")
def test_tsai():
    """In a process of its own, since importing tsai patches `Learner`."""
    in_another_process(check_tsai)


def check_tsai():
    import tsai.inference  # noqa: F401  (adds get_X_preds)
    from tsai.data import core as data
    from tsai.data import preprocessing
    from tsai.learner import ts_learner

    generator = np.random.default_rng(0)
    series = (generator.normal(size=(70, 2, 10)) * generator.uniform(1, 9, (70, 1, 1))).astype("float32")
    labels = np.where(series[:, 0, 0] > 0, "up", "down")

    def make(tfm, wrap, bs, **options):
        np.random.seed(rank() + int(generator.integers(1000)))  # tsai sets transforms up on a random batch
        splits = list(range(48)), list(range(48, 70))
        tfms = [None, data.TSClassification()]
        dls = data.get_ts_dls(series, labels, splits=splits, tfms=tfms, batch_tfms=[tfm], bs=bs)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(20, 2))
        learn = ts_learner(wrap(dls), model, opt_func=SGD, lr=0.1, metrics=accuracy, **options)
        learn.dls.one_batch()
        return learn

    def train(*cbs):
        by_sample = preprocessing.TSStandardize(by_sample=True)
        learn = make(by_sample, lambda dls: rebatch(dls, seed=0, val_bs=8), 12 // world(), cbs=[DDPCallback(), *cbs])
        learn.fit(2)
        return learn, learn.get_X_preds(series[:11], bs=4)[0]

    def run():
        learn, predictions = train()
        return weights(learn), learn.recorder.values, learn.get_preds(), predictions

    expected = same_as_one_process(run, 2, 1e-5)

    class Stop(Callback):
        def before_epoch(self):
            if self.epoch == 1 and not os.path.exists("stopped"):
                os.mkdir("stopped")
                raise InterruptedError("planted")

    with pytest.raises(InterruptedError):
        train(ResumeCallback("run", every=1), Stop())
    learn, _ = train(ResumeCallback("run", every=1), Stop())
    assert_close(weights(learn), expected[0], 1e-6)

    learn.remove_cbs([ResumeCallback, Stop]).export("model.pkl")
    served = load_learner("model.pkl")
    assert_close(served.get_X_preds(series[:11], bs=4)[0], expected[3], 1e-5)
    served.dls = rebatch(served.dls, num_workers=1)
    assert_close(served.get_X_preds(series[:11], bs=4)[0], expected[3], 1e-5)

    def differ():
        for tfm, cause in ((preprocessing.TSStandardize, "statistics"), (preprocessing.TSNormalize, "transforms")):
            with pytest.raises(ValueError, match=rf"ranks differ in: training .*{cause}.*set_seed"):
                make(tfm(), lambda dls: dls, 6, cbs=DDPCallback()).fit(1)

    on_ranks(differ, 2)


class Augment(Transform):
    """The usual way to put an albumentations pipeline among fastai's item transforms."""

    split_idx, order = 0, 2

    def __init__(self, *augmentations):
        self.pipeline = albumentations.Compose(list(augmentations))

    def encodes(self, image: PILImage):
        return PILImage.create(self.pipeline(image=np.array(image))["image"])


def test_albumentations(images):
    def run(**options):
        augment = Augment(albumentations.RandomBrightnessContrast(p=1), albumentations.GaussNoise(p=0.5))
        block = image_block(item_tfms=[Resize(16, method="squish"), augment])
        dls = dls_from_dblock(block, images, bs=12 // world(), seed=0, shuffle=False, **{"num_workers": 0, **options})
        learn = learner(dls, convnet(), cbs=[DDPCallback(), seen := Seen()])
        learn.fit(2)
        assert not torch.equal(seen.train_batches[0], seen.train_batches[3])  # the same items, an epoch later
        return weights(learn)

    expected = same_as_one_process(run, 2)
    assert torch.equal(run(num_workers=2), expected) and torch.equal(run(num_workers=1, cache=True), expected)


class TorchMetric(Metric):
    """Lets fastai's `Recorder` use a metric from torchmetrics."""

    def __init__(self, metric):
        self.metric = metric

    def reset(self):
        self.metric.reset()

    def accumulate(self, learn):
        self.metric.to(learn.pred.device).update(learn.pred, learn.y)

    @property
    def value(self):
        return self.metric.compute()

    @property
    def name(self):
        return type(self.metric).__name__


def test_torchmetrics():
    def run():
        metrics = [TorchMetric(MulticlassF1Score(3)), TorchMetric(MulticlassAUROC(3))]  # counts, and a list of scores
        learn = learner(point_dls(n_valid=13, bs=12 // world()), metrics=metrics, cbs=DDPCallback())
        learn.fit(2)  # on 3 ranks, the last has no validation batch
        values = learn.recorder.values
        preds, targets = (t.numpy() for t in learn.get_preds())
        right = f1_score(targets, preds.argmax(1), average="macro"), roc_auc_score(targets, preds, multi_class="ovr")
        assert_close(values[-1][2:], right, 1e-6)
        return values

    same_as_one_process(run, 3)


def test_timm(images):
    architecture = "test_efficientnet"  # timm's smallest with its own BatchNorm subclass

    def run(*cbs):
        dls = dls_from_dblock(image_block(item_tfms=Resize(32)), images, bs=12 // world(), seed=0, num_workers=0)
        torch.manual_seed(0)
        options = {"pretrained": False, "opt_func": SGD, "cbs": [DDPCallback(), *cbs]}
        learn = without_batch_effects(vision_learner(dls, architecture, **options))
        before = weights(learn)
        learn.fine_tune(1, 0.1)
        assert (weights(learn) - before).abs().max() > 1e-3
        return weights(learn), learn.get_preds()[0]

    assert timm.is_model(architecture)
    expected = same_as_one_process(run, 2, 1e-5)
    assert_close(run(MicroBatchCallback(4)), expected, 1e-5)
