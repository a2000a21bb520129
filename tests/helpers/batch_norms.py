"""Fits in which SyncBatchNorm's collectives could differ between ranks. They run on the CPU and on GPUs alike."""

from functools import partial

import torch
from fastai.callback.core import Callback
from fastai.callback.hook import hook_output
from fastai.optimizer import Adam
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastbatch import DDPCallback, LossWeightCallback, MicroBatchCallback, dls_from_dsets
from tests.helpers.support import float_dls, learner, mlp, point_dls, points


def ddp(**options):
    """Each parameter gets a bucket of its own, as the layers of a large model do."""
    return DDPCallback(split_batches=True, timeout=60, bucket_cap_mb=1e-6, **options)


def block(norm=nn.BatchNorm1d, **options):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), norm(8, **options), nn.ReLU(inplace=True))


def fitted(model, dls=None, cbs=(), epochs=1, sync_bn=None, wd=0.1, **options):
    """27 items at 12 end in a batch of 3, which leaves all ranks but the first idle."""
    learn = learner(point_dls(27, 4) if dls is None else dls, model, cbs=[ddp(sync_bn=sync_bn), *cbs], wd=wd, **options)
    learn.fit(epochs)
    return dict(learn.model.state_dict()), learn.recorder.losses


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.shortcut, self.path = block(), nn.Sequential(block(), block(affine=False))

    def forward(self, x):
        return self.path(x) + self.shortcut(x)


class Recomputed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Reentrant(Recomputed):
    reentrant = True


class TwoHeads(nn.Module):
    def __init__(self, returns_both, norm=nn.BatchNorm1d):
        super().__init__()
        self.body, self.side, self.returns_both = mlp(block(norm), out=8), block(norm).double(), returns_both

    def forward(self, x):
        features = self.body(x)
        side = self.side(features)
        return (features[:, :3], side) if self.returns_both else features[:, :3]


class Routed(nn.Module):
    """Its last parameters are used first and only for rare items, so ranks have their gradients at different times."""

    def __init__(self):
        super().__init__()
        self.body, self.expert = mlp(block()), nn.Linear(6, 6).double()

    def forward(self, x):
        rare = x[:, :1] > 1.2
        return self.body(torch.where(rare, self.expert(x), x) if rare.any() else x)


class Penalised(Routed):
    """Its last parameters are used first, and not for its output."""

    def forward(self, x):
        self.penalty = self.expert(x) ** 2
        return self.body(x)


def residual():
    return fitted(mlp(Residual(), Residual()))


def converted():
    return fitted(mlp(block(nn.SyncBatchNorm), block(nn.SyncBatchNorm)))


def recomputed(kind=Recomputed):
    return fitted(mlp(block(), kind(block(), block())))


def an_output_that_the_loss_ignores():
    return fitted(TwoHeads(True), loss_func=lambda pred, y: functional.cross_entropy(pred[0], y))


def a_branch_that_only_the_loss_uses():
    model = TwoHeads(False)
    with hook_output(model.side, detach=False) as side:
        loss_func = lambda pred, y: functional.cross_entropy(pred + side.stored[:, :3], y)  # noqa: E731
        return fitted(model, cbs=[LossWeightCallback()], loss_func=loss_func)


def a_slice_without_labels(*cbs):
    class FirstHead(nn.CrossEntropyLoss):
        def forward(self, pred, y):
            return super().forward(pred[0], y)

    items = [(x, y if i < 4 else torch.tensor(-100)) for i, (x, y) in enumerate(points(12))]
    dls = dls_from_dsets(items, items, bs=12, shuffle=False, num_workers=0)
    return fitted(TwoHeads(True), dls, [cb() for cb in cbs], loss_func=FirstHead())


def a_layer_that_only_some_ranks_use():
    return fitted(Routed())


def a_penalty_on_an_early_layer():
    model = Penalised()
    loss_func = lambda pred, y: functional.cross_entropy(pred, y) + model.penalty.mean()  # noqa: E731
    return fitted(model, cbs=[LossWeightCallback()], loss_func=loss_func)


def gradients_of_exactly_zero(kind=nn.Sequential):
    """A ResNet starts with such a layer. A rank that took a zero gradient for none would skip the weight decay."""
    model = mlp(kind(block(), nn.Linear(8, 8), nn.BatchNorm1d(8)))
    nn.init.zeros_(model[2][2].weight)
    return fitted(model, point_dls(3, 4), epochs=2, opt_func=partial(Adam, eps=1e-2), wd_bn_bias=True)


FITS = {
    **{
        fit.__name__: fit
        for fit in (
            residual,
            converted,
            recomputed,
            an_output_that_the_loss_ignores,
            a_branch_that_only_the_loss_uses,
            a_slice_without_labels,
            a_layer_that_only_some_ranks_use,
            a_penalty_on_an_early_layer,
            gradients_of_exactly_zero,
        )
    },
    "declared": partial(a_slice_without_labels, partial(LossWeightCallback, lambda learn: (learn.y != -100).sum())),
    "reentrant": partial(recomputed, Reentrant),
    "reentrant_gradients_of_exactly_zero": partial(gradients_of_exactly_zero, Reentrant),
}


def every_fit():
    return {name: fit() for name, fit in FITS.items()}


def micro_batches_of_one_item(norm):
    """In the last batch, rank 0 runs micro-batches of 2 items and of 1, beside idle ranks."""
    model = TwoHeads(True, norm)
    loss_func = lambda pred, y: functional.cross_entropy(pred[0], y)  # noqa: E731
    # fastai would decay the weights of a SyncBatchNorm, and not those of a BatchNorm.
    state, losses = fitted(model, point_dls(3, 4), [MicroBatchCallback(2)], 2, sync_bn=True, wd=0, loss_func=loss_func)
    return {name: t for name, t in state.items() if "num_batches_tracked" not in name}, losses


class Autocast(Callback):
    """Runs the model under autocast, on whichever device it is."""

    def __init__(self, dtype):
        self.dtype = dtype

    def before_batch(self):
        self.context = torch.autocast(self.x.device.type, self.dtype)
        self.context.__enter__()

    def after_pred(self):
        self.learn.pred = self.pred.float()

    def after_loss(self):
        self.context.__exit__(None, None, None)


def in_half_precision(dtype):
    """The weights are so large that fp16 overflows unless every layer normalises."""
    blocks = [block(), block(nn.SyncBatchNorm), block(track_running_stats=False), block()]
    for linear, *_ in blocks:
        linear.weight.data *= 200
    model = mlp(*blocks).float()
    _, losses = fitted(model, float_dls(27), [Autocast(dtype)], lr=0.01)
    return dict(model.named_parameters()), losses


def compilations(norm, backend="eager"):
    """Return how many graphs had been compiled after each of 3 epochs, and the weights."""

    class Count(Callback):
        def after_epoch(self):
            counts.append(counter.frame_count)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.norm, self.last = nn.Linear(6, 8), norm(8), nn.Linear(8, 3)

        def forward(self, x):
            return self.last(self.norm(self.first(x).tanh()).relu())

    torch.compiler.reset()
    torch.manual_seed(0)
    counts, counter, model = [], CompileCounterWithBackend(backend), Net().double()
    learn = learner(point_dls(27, 4), torch.compile(model, backend=counter), cbs=[ddp(), Count()])
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        learn.fit(2)
        learn.fit(1)
    return counts, dict(model.state_dict())
