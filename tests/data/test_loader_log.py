"""The debug log says which way a loader has taken, and why it has given up a faster one."""

import logging

import pytest
import torch
from fastai.data.core import DataLoaders
from torch.utils.data import DataLoader, TensorDataset

from fastbatch import dls_from_dsets, rebatch, resources
from fastbatch.errors import ItemError
from tests.helpers.support import Counting, language_dls, points


def made(dataset, **options):
    return dls_from_dsets(dataset, bs=4, **options)


ONES = TensorDataset(torch.ones(8))
CASES = {
    "Adapter for a DataLoader: TorchSource": lambda: rebatch(DataLoaders(DataLoader(points(8), 4))),
    "Adapter for a list: OpaqueSource": lambda: rebatch(DataLoaders([(torch.ones(2), torch.ones(2))])),
    'num_workers="auto" is 0 for a TfmdDL: the items are in memory': lambda: made(points(8)),
    'num_workers="auto" is 2 for a TfmdDL: what the cores': lambda: made(Counting(40)),
    "Building whole batches, by indexing": lambda: made(ONES),
    "Building whole batches, from an array of all tokens": lambda: rebatch(language_dls(), num_workers=0),
    "item by item: they are not just the rows of a": lambda: made(ONES, collate_fn=tuple, num_workers=0),
    "Not using the cache: the items are in memory": lambda: made(points(8), cache=True),
    "Not using the cache: this LMDataLoader does not load": lambda: rebatch(language_dls(), cache=True),
    "Not using fast_images: ": lambda: made(points(8), fast_images=True),
}


@pytest.mark.filterwarnings("ignore:.* has no effect")
@pytest.mark.parametrize("line", CASES)
def test_the_log_gives_the_choice_and_its_reason(line, caplog, monkeypatch):
    monkeypatch.setattr(resources, "cpu_count", lambda: 2)
    with caplog.at_level(logging.DEBUG, "fastbatch"):
        list(CASES[line]().train)
    assert line in caplog.text


def test_a_longer_pass_logs_no_more_lines(caplog):
    def lines(n):
        caplog.clear()
        list(made(Counting(n), num_workers=0).train)
        return len(caplog.records)

    with caplog.at_level(logging.DEBUG, "fastbatch"):
        assert lines(8) == lines(80) > 0


def test_an_error_in_building_a_whole_batch_is_logged_with_its_traceback(caplog):
    dls = rebatch(DataLoaders(DataLoader(ONES, 2, sampler=[0, 99])))
    with caplog.at_level(logging.DEBUG, "fastbatch"), pytest.raises(ItemError):
        list(dls.train)
    assert [record.exc_info[0] for record in caplog.records if "whole has failed" in record.message] == [IndexError]
