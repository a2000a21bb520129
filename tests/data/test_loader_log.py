"""The debug log does not grow with a pass, and keeps the errors for which a faster way was given up."""

import pytest
import torch
from fastai.data.core import DataLoaders
from torch.utils.data import DataLoader, TensorDataset

from fastbatch import ItemError, dls_from_dsets, rebatch
from tests.helpers.support import Counting


def test_a_longer_pass_logs_no_more_lines(logged):
    short, long = (logged(dls_from_dsets(Counting(n), bs=4, num_workers=0).train) for n in (8, 80))
    assert len(short) == len(long) > 0


def test_an_error_in_building_a_whole_batch_is_logged_with_its_traceback(logged, caplog):
    with pytest.raises(ItemError):
        logged(rebatch(DataLoaders(DataLoader(TensorDataset(torch.ones(8)), 2, sampler=[0, 99]))).train)
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [IndexError]
