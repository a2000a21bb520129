"""Awkward training scripts, and what fastbatch must do with each. test_conformance.py runs them.

To add one, write a function that returns `script(...)`. Unless `@recipe` says otherwise for a mode, the result must be
that of stock fastai in one process, with no warning. `make conformance` runs a recipe in the modes that it names as its
concern, and `make conformance-all` in every mode.
"""

import itertools
import multiprocessing
import os
import random
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import datasets
import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_functional
from fastai.callback.core import Callback, CancelTrainException
from fastai.callback.mixup import MixUp
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.data.core import DataLoaders, TfmdDL
from fastai.data.load import SkipItemException
from fastai.learner import Metric
from fastai.losses import CrossEntropyLossFlat
from fastai.metrics import accuracy
from fastai.optimizer import Adam
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, default_collate, get_worker_info
from torchmetrics.classification import MulticlassAccuracy, MulticlassConfusionMatrix

from fastbatch import BatchSizeCallback, FastStepCallback, LossWeightCallback
from tests.helpers.processes import rank, world
from tests.helpers.support import Stream, learner, mlp, points

BS, N = 12, 50  # the last batch has 2 items, so some ranks have none
TRAIN, VALID = points(N), points(30, seed=1)
MODES = ["rebatch", "workers", "cache", "2 ranks", "3 ranks", "micro", "resume"]
_GROUPS = {"ranks": MODES[3:5], "divided": MODES[3:6], "every": MODES}
#: What a recipe may concern: how items are loaded, how a step is divided, or that and what is kept between steps.
LOADING = ["rebatch", "workers", "cache", "2 ranks", "resume"]
STEP = ["rebatch", "3 ranks", "micro"]
STATE = [*STEP, "resume"]
RECIPES = {}


@dataclass(frozen=True)
class Outcome:
    """What a mode does with a recipe."""

    warns: str | None = None
    raises: str | None = None
    exception: str | None = None  # the result differs, and this is its entry in the manual's list of exceptions


@dataclass(frozen=True)
class Recipe:
    make: object
    concerns: list
    outcomes: dict
    seeded: bool  # it draws random numbers from the plan's seed, so the answer is `rebatch` without workers
    stock: object = None  # makes the script for stock fastai, if that takes other code than `make`
    tolerance: float = 1e-6


def recipe(concerns=MODES, seeded=False, **outcomes):
    """Register a recipe. Keywords are modes, or the groups of modes in `_GROUPS`; a later one wins."""
    by_mode = {mode: outcome for name, outcome in outcomes.items() for mode in _GROUPS.get(name, [name])}
    return lambda make: RECIPES.setdefault(make.__name__, Recipe(make, concerns, by_mode, seeded))


def script(train=TRAIN, valid=VALID, model=None, ours=(), **kwargs):
    """Return a stock learner, and the fastbatch callbacks that the script adds when it uses fastbatch."""
    loaders = (data if isinstance(data, DataLoader | TfmdDL) else DataLoader(data, BS) for data in (train, valid))
    return learner(DataLoaders(*loaders), model, **kwargs), list(ours)


class Scaled:
    """The training items, each times `scale(self)`."""

    def __init__(self, scale):
        self.scale = scale

    def __len__(self):
        return N

    def __getitem__(self, i):
        return TRAIN[i][0] * self.scale(self), TRAIN[i][1]


NO_CACHE = Outcome(warns="cache has no effect")
RANDOM_DATASET = Outcome(raises="cache=False")


# Loading


@recipe()
def nothing_awkward():
    return script(metrics=accuracy, opt_func=Adam, lr=0.01)


@recipe(LOADING)
def file_opened_on_first_use():
    class Records(Scaled):
        file = None

        def __getitem__(self, i):
            self.file = self.file or open(path, "rb", buffering=0)  # noqa: SIM115
            self.file.seek(48 * i)
            return torch.frombuffer(bytearray(self.file.read(48)), dtype=torch.float64), TRAIN[i][1]

    path = Path(f"records-{rank()}")
    path.write_bytes(torch.stack([x for x, _ in TRAIN]).numpy().tobytes())
    return script(DataLoader(Records(None), BS, num_workers=2))


@recipe(LOADING)
def dataset_set_up_by_worker_init_fn():
    def start(worker):
        get_worker_info().dataset.factor = 2

    return script(DataLoader(Scaled(lambda self: self.factor), BS, num_workers=1, worker_init_fn=start))


@recipe(LOADING)
def epoch_in_an_attribute():
    train = Scaled(lambda self: getattr(self, "epoch", 0) + 1)
    return script(train, cbs=Callback(before_epoch=lambda cb: setattr(train, "epoch", cb.epoch)))


@recipe(LOADING)
def epoch_in_shared_memory():
    epoch = multiprocessing.Value("i", 0)
    tell = Callback(before_epoch=lambda cb: setattr(epoch, "value", cb.epoch))
    return script(Scaled(lambda self: epoch.value + 1), cbs=tell)


@recipe(LOADING)
def epoch_in_a_file():
    (path := Path(f"epoch-{rank()}")).write_text("0")
    tell = Callback(before_epoch=lambda cb: path.write_text(str(cb.epoch)))
    return script(Scaled(lambda self: int(path.read_text()) + 1), cbs=tell)


@recipe(LOADING)
def hugging_face_dataset():
    def collate(rows):
        return torch.tensor([row["x"] for row in rows], dtype=torch.float64), torch.tensor([row["y"] for row in rows])

    rows = datasets.Dataset.from_list([{"x": x.tolist(), "y": int(y)} for x, y in TRAIN])
    return script(DataLoader(rows, BS, collate_fn=collate))


def _end_at_length(cb):
    if cb.training and cb.iter == cb.n_iter - 1:
        raise CancelTrainException


@recipe(LOADING)
def endless_sampler():
    class Endless:
        def __len__(self):
            return 5 * BS

        def __iter__(self):
            return itertools.cycle(range(N))

    return script(DataLoader(TRAIN, BS, sampler=Endless()), cbs=Callback(after_batch=_end_at_length))


@recipe(LOADING)
def batch_count_that_varies_by_epoch():
    class Buckets:
        done = 0

        def __len__(self):
            return 48 // (12, 6, 8)[self.done % 3]

        def __iter__(self):
            yield from np.arange(48).reshape(len(self), -1).tolist()
            self.done += 1

    return script(DataLoader(TRAIN, batch_sampler=Buckets()))


@recipe(LOADING)
def sampler_with_a_generator_of_its_own():
    class Shuffling:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __len__(self):
            return N

        def __iter__(self):
            return iter(self.rng.permutation(N).tolist())

    return script(DataLoader(TRAIN, BS, sampler=Shuffling()))


@recipe(LOADING, workers=Outcome(exception="State that changes within an epoch"), resume=Outcome(raises="state_dict"))
def dataset_changed_after_each_step():
    train = Scaled(lambda self: 1 + getattr(self, "steps", 0) / 10)
    return script(train, cbs=Callback(after_batch=lambda cb: setattr(train, "steps", cb.train_iter)))


@recipe(LOADING, cache=NO_CACHE)
def loader_that_reads_its_own_bs():
    class Sliced(TfmdDL):
        def do_item(self, i):
            return i or 0

        def do_batch(self, keys):
            return tuple(default_collate(self.dataset[keys[0] : keys[0] + self.bs]))

    return script(*(Sliced(items, bs=BS, num_workers=0) for items in (TRAIN, VALID)))


@recipe(LOADING)
def batch_size_changed_between_epochs():
    def grow(cb):
        cb.dls.train.bs += 6

    return script(TfmdDL(TRAIN, bs=BS, num_workers=0), cbs=Callback(after_epoch=grow))


@recipe(cache=NO_CACHE)
def stream():
    return script(Stream(TRAIN))


@recipe(LOADING, cache=NO_CACHE, ranks=Outcome(raises="shard"))
def stream_that_shards_itself_after_its_first_item():
    items = [(x.numpy(), int(y)) for x, y in TRAIN]
    return script(Stream(items[:1] + items[1 + rank() :: world()][: N // world() - 1]))


@recipe(seeded=True)
def skipped_items():
    class Skipping(Scaled):
        def __getitem__(self, i):
            if i in (0, 1, 2, 3, 20):
                raise SkipItemException
            return TRAIN[i]

    return script(TfmdDL(Skipping(None), bs=BS, num_workers=0))


# Random numbers


@recipe(LOADING, seeded=True, cache=RANDOM_DATASET)
def augmentation_from_the_global_generators():
    return script(Scaled(lambda self: random.random() + np.random.rand() + torch.rand(())))


@recipe(LOADING, seeded=True, cache=RANDOM_DATASET)
def augmentation_from_a_generator_of_its_own():
    generator = np.random.default_rng()
    return script(Scaled(lambda self: generator.random()))


@recipe(LOADING, every=Outcome(exception="Randomness that no seed reaches"), cache=RANDOM_DATASET)
def augmentation_from_the_operating_system():
    return script(Scaled(lambda self: int.from_bytes(os.urandom(3), "big") / 2**24))


@recipe(LOADING, seeded=True, ranks=Outcome(exception="Random collators"))
def random_collator():
    def mask(items):
        x, y = default_collate(items)
        return x * (torch.rand(x.shape) > 0.2), y

    return script(DataLoader(TRAIN, BS, collate_fn=mask))


@recipe(STATE, seeded=True, divided=Outcome(exception="Dropout"))
def dropout():
    class Dropout(nn.Dropout):
        def forward(self, x):  # torch's draws row by row, so that micro-batches happen to get the whole batch's mask
            return super().forward(x.T.contiguous()).T

    return script(model=mlp(Dropout(0.3)))


@recipe(STATE, seeded=True, ranks=Outcome(exception="Batch augmentations and MixUp"))
def mixup():
    train, valid = ([(x.float(), y) for x, y in items] for items in (TRAIN, VALID))
    return script(train, valid, mlp().float(), cbs=MixUp())


# What depends on the rest of a batch


@recipe(STATE, micro=Outcome(exception="BatchNorm in micro-batches"))
def batch_norm():
    return script(model=mlp(nn.BatchNorm1d(8)))


_COUNTS = {"2 ranks": Outcome(raises="counts its calls"), "3 ranks": Outcome(exception="A loss that counts its calls")}


@recipe([*STATE, "2 ranks"], **_COUNTS)
def warm_up_by_calls_of_the_loss():
    """There are three validation batches, so only three ranks count alike."""

    class WarmedUp(nn.Module):
        calls = 0

        def forward(self, pred, y):
            self.calls += 1
            return functional.cross_entropy(pred, y) + self.calls / 100 * pred.pow(2).mean()

    return script(valid=DataLoader(VALID, 10), loss_func=WarmedUp())


_BUFFERS = "Buffers that `forward` updates"


@recipe(STATE, ranks=Outcome(warns="updated the buffers", exception=_BUFFERS), micro=Outcome(exception=_BUFFERS))
def running_centre_in_a_buffer():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(8))

        def forward(self, x):
            result = x - self.centre
            self.centre.lerp_(x.detach().mean(0), 0.5 * self.training)
            return result

    return script(model=mlp(Centred()))


@recipe(STEP, ranks=Outcome(exception="Mixing the items of a batch"))
def inputs_centred_by_a_callback():
    def centre(cb):
        if cb.training:
            cb.learn.xb = (cb.x - cb.x.mean(0),)

    return script(cbs=Callback(before_batch=centre))


@recipe(STEP, ranks=Outcome(exception="Padding"))
def padding_that_the_model_sees():
    class Pooled(nn.Module):
        def forward(self, x):
            return x.mean(1)

    def pad(items):
        return nn.utils.rnn.pad_sequence([x for x, _ in items], batch_first=True), torch.stack([y for _, y in items])

    train = DataLoader([(x.expand(1 + i % 12, 6), y) for i, (x, y) in enumerate(TRAIN)], BS, collate_fn=pad)
    return script(train, [(x[None], y) for x, y in VALID], nn.Sequential(Pooled(), mlp()))


@recipe(STEP)
def metric_that_is_no_mean_over_items():
    return script(metrics=lambda pred, y: pred.max())


@recipe(STEP, every=Outcome(exception="A `val_bs` or `val_mult` that you set"))
def such_a_metric_at_a_chosen_size():
    return script(metrics=lambda pred, y: pred.max(), ours=[BatchSizeCallback(val_bs=2 * BS)])


def _contrastive(pred, y):
    return functional.cross_entropy(pred[:, :2] @ pred[:, 1:].T, torch.arange(len(pred)))


@recipe(STEP)
def contrastive_loss():
    return script(loss_func=_contrastive)


@recipe(STEP)
def contrastive_loss_that_gathers():
    def loss(pred, y):
        return _contrastive(torch.cat(dist_functional.all_gather(pred)) if dist.is_initialized() else pred, y)

    return script(loss_func=loss)


@recipe(STATE)
def pooled_dice_with_a_learned_temperature():
    def loss(pred, y):
        found, wanted = (pred * temperature).softmax(1), functional.one_hot(y, 3)
        return 1 - (2 * (found * wanted).sum(0) / (found + wanted).sum(0)).mean()

    model = mlp()
    model.temperature = temperature = nn.Parameter(torch.ones((), dtype=torch.float64))
    return script(model=model, loss_func=loss)


@recipe(STATE)
def hardest_examples_picked_by_a_callback():
    def pick(cb):
        if cb.training:
            keep = functional.cross_entropy(cb.pred, cb.y, reduction="none").topk(len(cb.y) // 2).indices
            cb.learn.pred, cb.learn.yb = cb.pred[keep], (cb.y[keep],)

    return script(cbs=[Callback(after_pred=pick), GradientAccumulation(BS)])


@recipe(STEP)
def penalty_on_the_gradient_of_the_inputs():
    def penalise(cb):
        if cb.training:
            cb.learn.loss_grad += torch.autograd.grad(cb.loss_grad.clone(), cb.x, create_graph=True)[0].norm()

    track = Callback(before_batch=lambda cb: cb.x.requires_grad_(), after_loss=penalise)
    return script(loss_func=nn.CrossEntropyLoss(), cbs=track)


# What a loss divides by


def _few_labels(items):
    """Ignore most labels, so that some slices of a batch have none."""
    return [(x, y if i % 12 in (6, 7, 11) or i % 48 == 1 else torch.tensor(-100)) for i, (x, y) in enumerate(items)]


@recipe(STEP)
def ignored_labels_and_class_weights():
    weight = torch.tensor([1.0, 2, 5], dtype=torch.float64)
    return script(_few_labels(TRAIN), loss_func=nn.CrossEntropyLoss(weight))


@recipe(STEP)
def summed_loss():
    return script(valid=VALID[:4], loss_func=CrossEntropyLossFlat(reduction="sum"), lr=0.01)


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, y):
        return functional.cross_entropy(logits := self.body(x), y), logits


def _loss_in_the_model(**kwargs):
    train, valid = ([(x, y, y) for x, y in items] for items in (_few_labels(TRAIN), VALID))
    return script(train, valid, WithLoss(), loss_func=lambda pred, y: pred[0], **kwargs)


@recipe(STEP, divided=Outcome(raises="LossWeightCallback"))
def loss_computed_by_the_model():
    return _loss_in_the_model()


@recipe(STEP)
def loss_computed_by_the_model_with_its_weight_declared():
    return _loss_in_the_model(ours=[LossWeightCallback(lambda learn: (learn.y != -100).sum())])


@recipe(STEP)
def masked_mean_with_its_weight_declared():
    def loss(pred, y):
        return (pred.square().sum(1) * (y > 0)).sum() / (y > 0).sum().clamp(min=1)

    return script(loss_func=loss, ours=[LossWeightCallback(lambda learn: (learn.y > 0).sum())])


# Callbacks, buffers and metrics


@recipe(STATE)
def accumulation_and_clipping():
    return script(cbs=[GradientAccumulation(30), GradientClip(0.1)])


@recipe(STEP)
def adversarial_second_backward():
    class Adversarial(Callback):
        def after_backward(self):
            weight = self.model[0].weight
            push = 0.1 * weight.grad / weight.grad.norm()
            weight.data += push
            self.loss_func(self.model(self.x), self.y).backward()
            weight.data -= push

    return script(cbs=Adversarial())


@recipe(STATE)
def averaged_model_swapped_in_for_validation():
    class Averaged(Callback):
        def before_fit(self):
            self.average, self.steps = deepcopy(self.model), 0

        def after_step(self):
            self.steps += 1
            for average, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
                average.data.lerp_(weight.data, 1 / self.steps)

        def before_validate(self):
            self.learn.model, self.average = self.average, self.model

        after_validate = before_validate

    return script(cbs=Averaged())


@recipe(STATE)
def learning_rate_driven_by_an_array_in_a_callback():
    class Adaptive(Callback):
        def before_fit(self):
            self.recent = np.ones(3)

        def after_step(self):
            self.recent = np.append(self.recent[1:], self.model[0].weight.abs().mean().item())
            self.opt.set_hyper("lr", 0.2 * float(self.recent.mean()))

    return script(cbs=Adaptive())


@recipe(STATE)
def expanded_sparse_and_int16_buffers():
    model = mlp()
    model.register_buffer("expanded", torch.arange(3).expand(2, 3), persistent=False)
    model.register_buffer("sparse", torch.eye(3).to_sparse())
    model.register_buffer("short", torch.ones(3, dtype=torch.int16))
    return script(model=model)


@recipe(STATE)
def fast_step_with_accumulation_clipping_and_ignored_labels():
    cbs, loss_func = [GradientAccumulation(2 * BS), GradientClip(0.5)], CrossEntropyLossFlat(ignore_index=0)
    ours = [FastStepCallback()]
    return script(ours=ours, cbs=cbs, loss_func=loss_func, opt_func=Adam, lr=0.01, metrics=accuracy)


class Confusions(Metric):
    def __init__(self):
        self.matrix = MulticlassConfusionMatrix(3)

    def reset(self):
        self.matrix.reset()

    def accumulate(self, learn):
        self.matrix.update(learn.pred, learn.y)

    @property
    def value(self):
        return self.matrix.compute().trace()


@recipe(STATE)
def metric_from_torchmetrics():
    return script(metrics=[Confusions(), MulticlassAccuracy(3, average="micro")])
