"""Only code that is known to treat each row by itself gets a doubled validation batch."""

import pytest
import torch
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.transforms import Normalize
from fastai.tabular.data import TabularDataLoaders
from fastai.text.data import Pad_Chunk, pad_input
from fastai.vision.augment import RandTransform, aug_transforms
from torch.nn import functional

from fastbatch import rebatch
from fastbatch.data.sources import source_for
from tests.helpers.support import assert_close, image_block, learner, points, table


def test_a_transform_of_fastais_that_holds_the_users_function_gets_the_batches_that_it_got():
    def stock():
        centre = RandTransform(enc=lambda x: functional.normalize(x, dim=0) if x.ndim == 2 else x)
        centre.split_idx = None
        return DataLoaders(*(TfmdDL(points(16, seed), 4, after_batch=centre, num_workers=0) for seed in (0, 1)))

    assert_close(learner(rebatch(stock())).get_preds(), learner(stock()).get_preds(), 1e-6)


def test_fastais_own_pipelines_are_known(images):
    batch_tfms = [*aug_transforms(size=8, min_scale=0.5), Normalize.from_stats(0.5, 0.5, cuda=False)]
    vision = image_block(batch_tfms=batch_tfms).dataloaders(images, bs=4)
    tabular = TabularDataLoaders.from_df(table(20), cat_names=[], cont_names=["row"], y_names="label", bs=4)
    assert all(source_for(dls.valid).builds_rows_alike(may_pad=False) for dls in (vision, tabular))


@pytest.mark.parametrize("pad", [pad_input, Pad_Chunk()])
def test_fastais_padding_is_known_to_pad(pad):
    source = source_for(TfmdDL([(torch.ones(2), 0)], 1, before_batch=pad))
    assert source.builds_rows_alike(may_pad=True) and not source.builds_rows_alike(may_pad=False)


def test_a_collator_that_joins_its_items_into_one_row_is_not_known():
    from transformers import DataCollatorWithFlattening, DataCollatorWithPadding

    collators = DataCollatorWithPadding(None), DataCollatorWithFlattening()
    sources = [source_for(TfmdDL([{}], 1, create_batch=collate)) for collate in collators]
    assert [source.builds_rows_alike(may_pad=True) for source in sources] == [True, False]
