"""SyncBatchNorm on CPU ranks: they must all start the same collectives, and learn what one process does."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from fastai.callback.core import Callback
from torch import nn

from fastbatch import LossWeightCallback
from tests.helpers import batch_norms
from tests.helpers.cpu_sync_bn import Collectives, sync_bn_on_the_cpu
from tests.helpers.processes import on_ranks, rank
from tests.helpers.support import assert_close, mlp, point_dls

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture(params=[nullcontext, sync_bn_on_the_cpu], ids=["cpu", "as on a GPU"])
def kernels(request):
    with request.param():
        yield


def with_the_same_collectives(fit, nprocs):
    """Return each rank's result of `fit()`, after checking that their collectives match in order, dtype and size."""

    def run():
        with Collectives() as collectives:
            return fit(), collectives.calls

    results, calls = zip(*on_ranks(run, nprocs), strict=True)
    assert all(own == calls[0] for own in calls)
    assert any(sent[1] == 2 * 8 + 1 for _, sent in calls[0])  # the statistics
    return results


def test_three_ranks_learn_what_one_process_does():
    assert_close(with_the_same_collectives(batch_norms.every_fit, 3), [batch_norms.every_fit()] * 3, 1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_idle_rank_in_half_precision(dtype):
    fit = partial(batch_norms.in_half_precision, dtype)
    expected = fit()
    assert all(p.isfinite().all() for p in expected[0].values())
    assert_close(with_the_same_collectives(fit, 2), [expected] * 2, 2e-2)


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.SyncBatchNorm])
def test_a_micro_batch_of_one_item_uses_the_running_statistics(norm):
    results = with_the_same_collectives(partial(batch_norms.micro_batches_of_one_item, norm), 2)
    assert_close(results, [batch_norms.micro_batches_of_one_item(nn.BatchNorm1d)] * 2, 1e-6)


def test_averaging_overlaps_backward_unless_a_rank_is_idle():
    class Watch(Callback):
        def before_backward(self):
            collectives.calls.clear()

        def after_backward(self):
            sizes = [sent[1] for name, sent in collectives.calls if name.startswith("allreduce")]
            overlapped.append(sizes[0] not in (2 * 8, 2 * 8 + 1))  # which is BatchNorm's

    def run():
        with collectives:
            batch_norms.fitted(mlp(nn.BatchNorm1d(8)), point_dls(27, 4), [Watch(), LossWeightCallback()], epochs=2)
        return overlapped[3:]  # DDP settles on its buckets in the first steps

    collectives, overlapped = Collectives(), []
    assert on_ranks(run, 3) == [[True, True, False]] * 3


def test_one_rank_alone_may_run_the_model_after_the_step():
    def run():
        peek = Callback(after_step=lambda cb: cb.model(cb.x) if rank() == 0 else None)
        return batch_norms.fitted(mlp(nn.BatchNorm1d(8)), cbs=[peek])[1]

    assert_close(on_ranks(run, 2), [run()] * 2, 1e-6)


def test_torch_compile_is_done_after_one_epoch():
    def run():
        return [batch_norms.compilations(norm) for norm in (nn.BatchNorm1d, nn.SyncBatchNorm)]

    expected = batch_norms.compilations(nn.BatchNorm1d)[1]
    for results in on_ranks(run, 2):
        for counts, state in results:
            assert counts[0] > 0 and counts == [counts[0]] * 3
            assert_close(state, expected, 1e-6)
