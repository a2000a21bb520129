"""A step does not wait for the GPU, and whoever reads the loss gets what fastai would have given. See fake_cuda.py."""

import pytest
import torch
from fastai.callback.core import Callback, CancelBatchException
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.losses import CrossEntropyLossFlat
from fastai.optimizer import Adam

from fastbatch import DDPCallback, FastStepCallback, MicroBatchCallback, ResumeCallback
from tests.helpers import fake_cuda
from tests.helpers.planted import PowerCut
from tests.helpers.processes import on_ranks, rank
from tests.helpers.support import assert_close, float_dls, learner, mlp, weights


class CountWaits(Callback):
    """Keeps the waits from the start of the second training step of each pass to the end of the last."""

    order, run_valid = 100, False

    def __init__(self, device):
        self.gpu, self.waits, self.event_waits = device, [], 0

    def before_batch(self):
        self.learn.yb = (self.y.to(torch.device("cpu")),)  # by their `device`, they seem to be on the GPU already

    def after_batch(self):
        if self.iter:
            self.waits += self.gpu.waits
            self.event_waits += self.gpu.event_waits
        self.gpu.waits, self.gpu.event_waits = [], 0


def fit(*cbs, n=96, loss_func=None):
    with fake_cuda.running_behind() as device:
        options = {"opt_func": Adam, "loss_func": loss_func or CrossEntropyLossFlat()}
        learn = learner(float_dls(n, num_workers=0, device="cpu"), mlp().float(), cbs=[*cbs], **options)
        learn.fit_one_cycle(2, 0.01, cbs=(counter := CountWaits(device)))
        assert fake_cuda.on_gpu(list(learn.model.parameters()))
    return learn, counter


def results(learn):
    return weights(learn), learn.recorder.losses, learn.smooth_loss, [list(row) for row in learn.recorder.values]


def described(tensors):
    return [(type(t), t.dtype, t.shape, fake_cuda.on_gpu(t), t.requires_grad) for t in tensors]


@pytest.mark.parametrize("others", [list, lambda: [GradientClip(), GradientAccumulation(24)]], ids=["alone", "others"])
def test_no_step_waits_and_the_record_is_fastais(others):
    (stock, stock_counter), (learn, counter) = fit(*others()), fit(FastStepCallback(), *others())
    assert len(stock_counter.waits) >= 14  # so the stand-in does notice them
    assert (counter.waits, counter.event_waits) == ([], 0)
    assert_close(results(learn), results(stock), 1e-6)
    assert described(learn.recorder.losses) == described(stock.recorder.losses)


READERS = {
    "smooth_loss": lambda cb: cb.smooth_loss,
    "losses": lambda cb: cb.recorder.losses[-1],
    "all losses": lambda cb: torch.stack(cb.recorder.losses).sum(),
    "the average": lambda cb: cb.recorder.smooth_loss.value,
    "a list that was kept": lambda cb: vars(cb).setdefault("kept", cb.recorder.losses)[-1],
    "after a reset": lambda cb: cb.recorder.smooth_loss.reset() or cb.smooth_loss,
    "after emptying the list": lambda cb: setattr(cb.recorder, "losses", []) or cb.smooth_loss,
}


@pytest.mark.parametrize("reader", READERS)
def test_a_callback_that_reads_the_loss_gets_fastais(reader):
    def run(*cbs):
        class Read(Callback):
            order, run_valid = 70, False

            def after_batch(self):
                if self.iter % 5 == 1:
                    kept = vars(self).get("kept")
                    seen.append(READERS[reader](self) if kept is None else kept[-1])

        seen = []
        return seen, fit(Read(), *cbs)[0].recorder.losses

    (seen, losses), (expected, expected_losses) = run(FastStepCallback()), run()
    assert_close([seen, losses], [expected, expected_losses], 1e-5)
    assert len(seen) == 4 and described(seen) == described(expected)


def test_the_bar_shows_a_smoothed_loss_that_has_arrived():
    class Comments(Callback):
        order, run_valid = 70, False

        def after_batch(self):
            shown.append(self.progress.pbar.comment)

    shown = []
    losses = [f"{loss.item():.4f}" for loss in fit(FastStepCallback(), Comments())[0].recorder.losses]
    assert shown[:8] == [""] * fake_cuda.LAG + losses[: 8 - fake_cuda.LAG]


def test_losses_are_complete_after_an_error_and_in_a_checkpoint():
    def stop(cb):
        if cb.training and cb.train_iter == 11:
            learners.append(cb.learn)
            raise PowerCut("stop")

    expected, learners, cut = fit()[0], [], Callback(after_batch=stop)
    cut.order = 60  # after the recorder
    with pytest.raises(PowerCut):
        fit(FastStepCallback(), ResumeCallback("run", every=5), cut)
    assert_close(vars(learners[0].recorder)["losses"], expected.recorder.losses[:11], 1e-6)
    assert_close(results(fit(FastStepCallback(), ResumeCallback("run", every=5))[0]), results(expected), 1e-6)


@pytest.mark.parametrize("weight", [None, [1.0, 2.0, 5.0]], ids=["plain", "class weights"])
def test_ranks_wait_only_for_the_labels_and_report_the_loss_of_the_whole(weight):
    def run(*cbs):
        loss_func = CrossEntropyLossFlat(weight=weight and torch.tensor(weight), ignore_index=0)
        learn, counter = fit(*cbs, n=84, loss_func=loss_func)
        return results(learn), counter.waits, counter.event_waits

    expected = run()[0]
    for result, waits, event_waits in on_ranks(lambda: run(DDPCallback(split_batches=True), FastStepCallback()), 2):
        assert waits == [] and event_waits == 12
        assert_close(result, expected, 1e-5)


@pytest.mark.parametrize("micro", [False, True])
def test_the_loss_of_the_whole_with_idle_ranks_added_terms_and_cancellations(micro):
    class Awkward(Callback):
        def after_loss(self):
            self.learn.loss = self.loss + self.pred.square().mean().detach()

        def before_backward(self):
            if self.iter == 1 and rank() == 0 and not micro:
                raise CancelBatchException

    def run(*cbs):
        return results(fit(Awkward(), *cbs, n=38)[0])

    ours = lambda: [DDPCallback(split_batches=True), FastStepCallback(), *[MicroBatchCallback(3)] * micro]  # noqa: E731
    assert_close(on_ranks(lambda: run(*ours()), 2), [run()] * 2, 1e-5)
