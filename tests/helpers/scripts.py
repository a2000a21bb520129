"""Training scripts, as functions, that are stopped and run again."""

from functools import partial
from pathlib import Path

from fastai.callback.training import GradientAccumulation
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam
from fastai.torch_core import set_seed
from torch import nn

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets
from tests.helpers.planted import Cut
from tests.helpers.processes import world
from tests.helpers.support import Noisy, first_and_rest, learner, mlp, weights


def script(folder="run", cut=None, exact=False, workers=0, every=2, seed=0, cbs=(), train_metrics=False, bs=12):
    """`fine_tune` and one more fit: 5 training and 3 validation batches in each of 4 epochs."""
    set_seed(seed)
    train, valid = Noisy(5 * bs), Noisy(2 * bs - 3, 1)
    dls = dls_from_dsets(train, valid, bs=bs // world(), val_bs=2 * bs // 3, num_workers=workers)
    model = mlp(*[] if exact else [nn.BatchNorm1d(8), nn.Dropout(0.3)])
    cbs = [ResumeCallback(folder, every), DDPCallback(timeout=30), GradientAccumulation(2 * bs // world()), *cbs]
    learn = learner(dls, model, cbs=cbs + [Cut(cut)] * bool(cut), opt_func=Adam, splitter=first_and_rest)
    learn.metrics, learn.recorder.train_metrics = [accuracy, F1Score(average="macro")], train_metrics
    learn.fine_tune(2, 0.05)
    tuned = weights(learn), learn.recorder.values, learn.recorder.losses, learn.recorder.lrs
    learn.fit(1, 0.01)
    return tuned, dict(learn.model.state_dict()), learn.recorder.values


small_script = partial(script, bs=6)


def stored():
    """Return the checkpoints in the folder "run", by name."""
    return {path.name: path.read_bytes() for path in Path("run").glob("fit-*")}
