"""A small learner for each of fastai's applications. `wrap` is applied to its stock loaders."""

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback
from fastai.collab import CollabDataLoaders, collab_learner
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.tabular.core import Categorify, Normalize
from fastai.tabular.data import TabularDataLoaders
from fastai.tabular.learner import tabular_learner
from fastai.text.core import BaseTokenizer
from fastai.text.data import TextDataLoaders
from fastai.text.learner import language_model_learner, text_classifier_learner
from fastai.text.models.awdlstm import AWD_LSTM, awd_lstm_clas_config, awd_lstm_lm_config
from fastai.vision.augment import Resize, aug_transforms
from fastai.vision.data import SegmentationDataLoaders
from fastai.vision.learner import unet_learner, vision_learner
from PIL import Image
from torch import nn
from torchvision.models.resnet import BasicBlock

from fastbatch import DDPCallback, dls_from_dsets
from tests.helpers.support import image_block, learner, reviews, table

SMALL_RNN = {"emb_sz": 8, "n_hid": 8, "n_layers": 2}


def small_resnet(**kwargs):
    stem = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*stem, BasicBlock(8, 8), nn.AdaptiveAvgPool2d(1))


def vision(images, wrap, **options):
    dls = wrap(image_block(batch_tfms=aug_transforms()).dataloaders(images, bs=6, num_workers=0))
    return vision_learner(dls, small_resnet, pretrained=False, metrics=accuracy, **options), images / "a" / "00.png"


def mask_of(path):
    return (np.array(Image.open(path))[..., 0] > 110).astype(np.uint8)


def small_encoder(**kwargs):
    layers = [(nn.Conv2d(a, b, 3, 2, 1), nn.ReLU()) for a, b in ((3, 8), (8, 16), (16, 16))]
    return nn.Sequential(*(layer for pair in layers for layer in pair))


def segmentation(images, wrap, **kwargs):
    files = sorted(images.glob("*/*.png"))[::4]
    masks = {file: mask_of(file) for file in files}
    stock = SegmentationDataLoaders.from_label_func(
        ".", files, masks.get, codes=["dark", "light"], item_tfms=Resize(32), bs=6, seed=0, num_workers=0
    )
    torch.manual_seed(0)
    return unet_learner(wrap(stock), small_encoder, pretrained=False, cut=6, **kwargs), files[0]


def text_dls(**kwargs):
    return TextDataLoaders.from_df(
        reviews(),
        text_col="text",
        valid_col="is_valid",
        tok_tfm=BaseTokenizer(),
        bs=6,
        seq_len=8,
        num_workers=0,
        **kwargs,
    )


def classifier(images, wrap, **kwargs):
    dls, config = wrap(text_dls(label_col="label")), {**awd_lstm_clas_config, **SMALL_RNN}
    torch.manual_seed(0)
    return text_classifier_learner(dls, AWD_LSTM, config=config, pretrained=False, **kwargs), "the film was great"


def language_model(images, wrap, **kwargs):
    dls, config = wrap(text_dls(is_lm=True)), {**awd_lstm_lm_config, **SMALL_RNN}
    torch.manual_seed(0)
    return language_model_learner(dls, AWD_LSTM, config=config, pretrained=False, **kwargs), "the film"


def tabular(images, wrap, **kwargs):
    columns = {"cat_names": ["kind"], "cont_names": ["row", "size"], "y_names": "label"}
    stock = TabularDataLoaders.from_df(
        table(), procs=[Categorify, Normalize], valid_idx=range(150, 200), bs=12, **columns
    )
    dls = wrap(stock)
    torch.manual_seed(0)
    return tabular_learner(dls, layers=[8], **kwargs), table().iloc[0]


def collab(images, wrap, **kwargs):
    generator = np.random.default_rng(0)
    ratings = pd.DataFrame({name: generator.integers(1, 6, 120) for name in ("user", "item", "rating")})
    dls = wrap(CollabDataLoaders.from_df(ratings, bs=12, seed=0))
    torch.manual_seed(0)
    return collab_learner(dls, n_factors=4, y_range=(0, 6), **kwargs), None


def without_batch_effects(learn):
    """Dropout and BatchNorm are the known differences from one process."""
    for module in learn.model.modules():
        for name in ("p", "weight_p", "embed_p"):
            if isinstance(vars(module).get(name), float):
                setattr(module, name, 1e-12)  # fastai's WeightDropout fails at 0

    class FrozenNorm(Callback):
        def before_train(self):
            for module in self.model.modules():
                if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                    module.eval()

    return learn.add_cb(FrozenNorm())


def masks(n, size=6):
    x = torch.randn(n, 2, size, size, dtype=torch.float64, generator=torch.Generator().manual_seed(n))
    return list(zip(x, (x[:, 0] > torch.linspace(-1, 1, n)[:, None, None]).long(), strict=True))


def mask_learner(metrics, size=6):
    torch.manual_seed(0)
    dls = dls_from_dsets(masks(12, size), masks(23, size), bs=6, val_bs=4, seed=0)
    model, loss = nn.Conv2d(2, 2, 1).double(), CrossEntropyLossFlat(axis=1)
    return learner(dls, model, loss_func=loss, metrics=metrics, cbs=DDPCallback(split_batches=True))
