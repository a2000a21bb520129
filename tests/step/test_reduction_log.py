"""What the logger says about how a loss's reduction was decided."""

import logging
import warnings

import pytest
from torch import nn
from torch.nn import functional

from fastbatch import LossWeightCallback, MicroBatchCallback
from tests.helpers.support import learner, point_dls


def mean(pred, y):
    return functional.cross_entropy(pred, y)


def total(pred, y):
    return functional.cross_entropy(pred, y, reduction="sum")


def root(pred, y):
    return mean(pred, y).sqrt()


def only_four_rows(pred, y):
    return mean(pred.view(4, 3), y)


def records_of_a_fit(caplog, loss_func, *cbs, micro_bs=4):
    learn = learner(point_dls(16, 8, bs=8), loss_func=loss_func, cbs=[MicroBatchCallback(micro_bs), *cbs])
    with caplog.at_level(logging.DEBUG, "fastbatch"):
        learn.fit(2)
    return [record for record in caplog.records if record.getMessage().startswith("Loss ")]


@pytest.mark.parametrize(
    ("loss_func", "expected"),
    [
        (nn.CrossEntropyLoss(), "Loss CrossEntropyLoss: it is a library loss"),
        (mean, "Loss mean: it is no library loss, and was probed: it is weighted as a mean"),
        (total, "Loss total: it is no library loss, and was probed: it is weighted as a sum"),
    ],
)
def test_the_decision_is_logged_once(caplog, loss_func, expected):
    (record,) = records_of_a_fit(caplog, loss_func)
    assert record.getMessage().startswith(expected)


def test_nothing_is_decided_while_batches_stay_whole(caplog):
    assert records_of_a_fit(caplog, mean, micro_bs="auto") == []


def test_a_declared_weight_is_logged_and_so_is_its_failure_before_the_forward_pass(caplog):
    early, declared = records_of_a_fit(caplog, mean, LossWeightCallback(lambda learn: len(learn.pred)))
    assert "asked again later" in early.getMessage() and early.exc_info[0] is TypeError
    assert "declared by LossWeightCallback" in declared.getMessage()


def test_a_loss_that_fails_in_the_probe_is_logged_with_its_error(caplog):
    with pytest.warns(UserWarning, match="not a plain mean"):
        failure, unknown = records_of_a_fit(caplog, only_four_rows)
    assert "cannot be probed" in failure.getMessage() and failure.exc_info[0] is RuntimeError
    assert "unknown (NOT_A_MEAN)" in unknown.getMessage()


def test_the_probe_does_not_swallow_its_warning_when_warnings_are_errors(caplog):
    with warnings.catch_warnings(), pytest.raises(UserWarning, match="not a plain mean"):
        warnings.filterwarnings("error", module="fastbatch")
        records_of_a_fit(caplog, root)
