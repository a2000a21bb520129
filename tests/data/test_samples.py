"""Samples of a loader's items, by which ranks and resumed runs compare their data."""

import os

from fastai.tabular.all import Categorify, TabularDataLoaders

from fastbatch import dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.data.samples import load_sample, sample_differences
from tests.helpers.support import Counting, Noisy, image_block, language_dls, table

COLUMNS = {"cat_names": ["kind"], "cont_names": ["size"], "y_names": "label", "valid_idx": [0, 1]}


def test_a_sample_depends_on_the_data_alone(images):
    makers = [
        lambda **options: dls_from_dsets(Noisy(40), **options),
        lambda **options: dls_from_dblock(image_block(), images, **options),
        lambda **options: rebatch(language_dls(), **options),
        lambda **options: rebatch(TabularDataLoaders.from_df(table(), procs=[Categorify], **COLUMNS), **options),
    ]
    for make in makers:
        first, second = make(bs=2, num_workers=0, seed=0).train, make(bs=4, num_workers=1, seed=1).train
        next(iter(second))
        sample = load_sample(first.dl_state, 6)
        assert sample == load_sample(second.dl_state, 6) and len(set(map(repr, sample))) == 6


def test_what_a_loader_does_not_repeat_is_no_difference():
    class Shifted(Counting):
        def __getitem__(self, i):
            return i + 1, os.getpid()

    here, in_worker, other = (
        dls_from_dsets(kind(8), bs=2, num_workers=n).train.dl_state
        for kind, n in [(Counting, 0), (Counting, 1), (Shifted, 1)]
    )
    ours = load_sample(here, 2)
    assert sample_differences(here, ours, load_sample(in_worker, 2)) == []
    assert sample_differences(here, ours, load_sample(other, 2)) == ["item 0 at [0]", "item 7 at [0]"]
