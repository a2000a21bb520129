"""A checkpoint is continued by the run that wrote it, however that run holds its data, and by no other."""

import itertools
import linecache
import os
import random
import shutil
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from fastai import optimizer
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.torch_core import set_seed
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Sampler, TensorDataset

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets, rebatch
from fastbatch.checkpoint.identity import columns
from fastbatch.data.sources import source_for
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.processes import in_another_process, on_ranks
from tests.helpers.scripts import stored
from tests.helpers.support import Stream, assert_close, learner, mlp, point_dls, points, weights

N = 4100  # of which neither the sample of items nor the fingerprint has item 1001
X, Y = map(torch.stack, zip(*points(N), strict=True))
ITEMS, NUMBERS = points(60), itertools.count()


def fit(data, *cbs, model=None, folder="run", epochs=1, bs=16, **kwargs):
    dls = data if isinstance(data, DataLoaders) else dls_from_dsets(data, bs=bs, num_workers=0, seed=0)
    learn = learner(dls, model, cbs=[ResumeCallback(folder, 1), *cbs] if folder else list(cbs), **kwargs)
    learn.fit(epochs)
    return weights(learn)


def only_the_same_goes_on(run, *messages):
    """`run(k, *cbs)` is variant `k` of a script. Each is tried on a killed and a finished run of variant 0."""
    with pytest.raises(PowerCut):
        run(0, Cut(3))
    for _ in range(2):
        before = stored()
        for k, message in enumerate(messages, 1):
            with pytest.raises(ValueError, match=message):
                run(k)
            assert stored() == before
        resumed = run(0)
    shutil.rmtree("run")
    assert torch.equal(resumed, run(0))


class Fold:
    def __init__(self, k):
        self.k = k

    def __len__(self):
        return 50

    def __getitem__(self, i):
        return ITEMS[(i + 10 * self.k) % 60]


class Part(Sampler):
    def __init__(self, k):
        self.first = 10 * k

    def __len__(self):
        return 50

    def __iter__(self):
        return iter(random.sample(range(self.first, self.first + 50), 50))


class Later(Stream):
    """Only the second batch differs."""

    def __init__(self, k):
        super().__init__(None)
        self.k = k

    def __len__(self):
        return 60

    def __iter__(self):
        return ((x, (y + self.k * (i == 20)) % 3) for i, (x, y) in enumerate(ITEMS))


def sampled(sampler, **kwargs):
    loaders = DataLoader(ITEMS, 20, sampler=sampler), DataLoader(ITEMS[:5], 5)
    return rebatch(DataLoaders(*loaders, device="cpu"), **{"seed": 0, "num_workers": 0, **kwargs})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Fold, r"training items \(item 0 at"),
        (lambda k: sampled(Part(k)), "the sampler draws"),
        (Later, r"training items \(batch 1 at"),
        (lambda k: dls_from_dsets(ITEMS, Fold(k), bs=20, seed=0, num_workers=1), "validation items"),
    ],
)
def test_other_items_are_refused(data, message):
    only_the_same_goes_on(lambda k, *cbs: fit(data(k), *cbs), message)


class Holding:
    def __init__(self, held, label=None):
        self.inner = {"held": held}
        self.label = label

    def __len__(self):
        return N

    def __getitem__(self, i):
        return X[i], torch.as_tensor(int(self.label(self.inner["held"], i)))


def corrected(k):
    y = Y.clone()
    y[1001] = (y[1001] + k) % 3
    return y


def test_one_corrected_label_is_refused():
    def run(k, *cbs):
        return fit(Holding({"y": corrected(k)}, lambda held, i: held["y"][i]), *cbs, bs=1100)

    only_the_same_goes_on(run, r"training items \(dataset.inner\['held'\]\['y'\]\)")


@dataclass
class Record:
    label: int


def in_a_closure(y):
    class Closed:
        def __len__(self):
            return N

        def __getitem__(self, i):
            return X[i], y[i]

    return Closed()


@pytest.mark.parametrize(
    "hold",
    [
        lambda y: TensorDataset(X, y),
        lambda y: list(zip(X, y, strict=True)),
        in_a_closure,
        lambda y: Holding(y.numpy() + 0.5),
        lambda y: Holding(y.tolist()),
        lambda y: Holding(pd.DataFrame({"label": [["cat", "dog", "owl"][i] for i in y]})),
        lambda y: Holding({f"{i}.jpg": int(label) for i, label in enumerate(y)}),
        lambda y: Holding([{"id": i, "boxes": [int(label)] * (1 + i % 3)} for i, label in enumerate(y)]),
        lambda y: Holding([Record(int(label)) for label in y]),
        lambda y: Holding(pa.table({"label": y.numpy()})),
    ],
)
def test_a_corrected_label_is_seen_wherever_it_is_kept(hold):
    first, again, other = (columns.checksums(source_for(DataLoader(hold(corrected(k))))) for k in (0, 0, 1))
    assert not columns.differences(first, again) and len(columns.differences(first, other)) == 1


def test_a_corrected_label_is_seen_behind_get_y():
    def found(k):
        labels = corrected(k).tolist()
        block = DataBlock((TransformBlock, CategoryBlock([0, 1, 2])), get_y=lambda i: labels[i])
        return columns.checksums(source_for(block.dataloaders(list(range(N)), num_workers=0).train))

    assert any("variable labels" in place for place in columns.differences(found(0), found(1)))


def test_rounding_a_moved_folder_and_a_filled_cache_are_not_other_data():
    def found(*held):
        return columns.checksums(source_for(DataLoader(Holding(held))))

    x = X.float()
    rounded = torch.nextafter(x, torch.randn(x.shape) * 100)
    here = found(x, [Path("/data/a", f"{i % 3}/{i}.jpg") for i in range(N)], dict.fromkeys(range(2000), 1))
    there = found(rounded, [Path("/mnt/b", f"{i % 3}/{i}.jpg") for i in range(N)], {})
    assert sum("held" in path for path in here) == 3 and not columns.differences(here, there)


def test_a_dataset_may_name_its_version():
    def run(k, *cbs):
        dataset = Fold(0)
        dataset.fingerprint = f"v{k}"
        return fit(dataset, *cbs)

    only_the_same_goes_on(run, "dataset.fingerprint")


class Unsteady(Fold):
    """Its items tell which process loaded them, and it keeps each after its first, random, augmentation."""

    def __init__(self):
        self.kept = {}

    def state_dict(self):
        return {"kept": self.kept}

    def load_state_dict(self, state):
        self.kept = state["kept"]

    def __getitem__(self, i):
        x, y = ITEMS[i]
        return self.kept.setdefault(i, x + torch.rand(6)) if i < 9 else x, y, os.getpid()


def test_looking_at_the_items_changes_nothing_and_a_process_id_is_not_data():
    def run(folder, *cbs):
        dls = dls_from_dsets(Unsteady(), bs=20, num_workers=0, seed=0, n_inp=1)
        return fit(dls, *cbs, folder=folder, epochs=2, loss_func=lambda pred, y, pid: cross_entropy(pred, y))

    with pytest.raises(PowerCut):
        run("run", Cut(4))
    assert_close(in_another_process(lambda: run("run")), run(None), 0)


SCRIPT = """
def helper(x):
    return x * 1.0

class Net(nn.Linear):
    "A docstring."
    def forward(self, x):
        return helper(super().forward(x))  # a comment

def loss(pred, y):
    return cross_entropy(pred, y) * 1.0

def decay(p, lr, **kwargs):
    p.data.mul_(0.99)

class Shrink(Callback):
    def __init__(self, every):
        self.every, self.renamed = every, 1.5

    def after_step(self):
        self.model.bias.data.mul_(0.9)

class Report(Callback):
    def after_epoch(self):
        print("done")

def make():
    set_seed(0)
    opt_func = lambda params, lr: Lookahead(Optimizer(params, [sgd_step, decay], lr=lr), k=3)
    cbs = [Shrink(2), Report(), Callback(before_step=lambda cb: cb.model.bias.grad.mul_(0.5))]
    return {"model": Net(6, 3).double(), "loss_func": loss, "opt_func": opt_func, "cbs": cbs}
"""


def scripted(*edit, where="script", folder="run", cbs=(), **options):
    """Run `SCRIPT` after an edit: from a file, from a notebook's cell, or from text of which nothing is kept."""
    source, file = SCRIPT.replace(*edit) if edit else SCRIPT, f"{where}-{next(NUMBERS)}.py"
    assert not edit or source != SCRIPT
    if where == "script":
        Path(file := Path(file).absolute()).write_text(source)
    elif where == "cell":
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    names = {**globals(), **vars(optimizer), "__name__": "__main__"}
    exec(compile(source, str(file), "exec"), names)
    learn = learner(point_dls(), **names["make"]())
    learn.fit(1, cbs=[ResumeCallback(folder, 1, **options), *cbs])
    return weights(learn)


EDITS = [
    (("x * 1.0", "x * 1.000001"), "the code of helper"),
    (("helper(super().forward(x))", "helper(-super().forward(x))"), "the code of Net.forward"),
    (("y) * 1.0", "y) * 2.0"), "the code of loss"),
    (("0.99", "0.98"), "the code of decay"),
    (("mul_(0.9)", "mul_(0.8)"), "the code of Shrink.after_step"),
    (("def after_step", "def after_backward"), "the code of Shrink"),
    (("0.5", "0.4"), "the code of make.<locals>.<lambda>"),
    (("Shrink(2), ", ""), r"callbacks in the step \(was \[Callback.*Shrink\]"),
    (("Shrink(2)", "Shrink(3)"), r"Shrink.every \(was 2, is 3\)"),
    (("1.5", "2.5"), r"Shrink.renamed \(was 1.5, is 2.5\)"),
    (("k=3", "k=4"), r"optimizer.k \(was 3, is 4\)"),
    (("set_seed(0)", "set_seed(0), torch.rand(1)"), r"starting weights \(weight\)"),
]


@pytest.mark.parametrize("where", ["script", "cell"])
def test_other_code_arguments_and_starting_weights_are_refused(where):
    def run(k, *cbs):
        return scripted(*EDITS[k - 1][0] if k else (), where=where, cbs=cbs)

    only_the_same_goes_on(run, *(f"{message}.*strict=False" for _, message in EDITS))


@pytest.mark.parametrize(
    ("edit", "where"),
    [
        (("# a comment", "# another\n\n"), "script"),
        (("A docstring.", "Another."), "cell"),
        (("cross_entropy(pred, y)", "(cross_entropy(\n        pred,\n        y,\n    ))"), "script"),
        (('print("done")', 'print("over")'), "script"),
        (("Report(), ", ""), "script"),
        ((), "text"),
    ],
)
def test_comments_layout_reports_and_source_that_cannot_be_had_do_not_count(edit, where, capsys):
    assert torch.equal(scripted(), scripted(*edit, where=where)) and "already finished" in capsys.readouterr().out


@dataclass
class Config:
    scale: float


class Configured(nn.Linear):
    def __init__(self, config):
        super().__init__(6, 3, dtype=torch.double)
        self.settings = config


class Wrapping(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(label_smoothing=eps)

    def forward(self, pred, y):
        return self.inner(pred, y)


def smoothed(eps):
    return lambda pred, y: cross_entropy(pred, y, label_smoothing=eps)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        *[(lambda k, c=c: {"model": Configured(c(scale=k))}, "settings.scale") for c in (Config, dict, Namespace)],
        (lambda k: {"loss_func": Wrapping(k / 2)}, "loss_func.inner.label_smoothing"),
        (lambda k: {"loss_func": smoothed(k / 2)}, "loss_func.eps"),
    ],
)
def test_a_setting_counts_wherever_it_is_kept(parts, message):
    def run(k, *cbs):
        set_seed(0)
        return fit(ITEMS, *cbs, **parts(k))

    only_the_same_goes_on(run, message)


def test_a_file_that_is_edited_before_the_fit_starts_is_not_taken_for_the_code_that_ran():
    def run(imported):
        names, file = {"__name__": "__main__", "cross_entropy": cross_entropy}, Path("losses.py").absolute()
        file.write_text(source.format(2))
        exec(compile(source.format(imported), str(file), "exec"), names)
        return fit(ITEMS, loss_func=names["loss"])

    source = "def loss(pred, y):\n    return cross_entropy(pred, y) * {}\n"
    run(3)
    with pytest.raises(ValueError, match="the code of loss"):
        run(2)


def test_a_rate_that_the_fit_raises_in_the_dataset_is_restored():
    class Blanking(list):
        rate = 0.0

        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return x * (random.random() >= self.rate), y

    def run(*cbs, **options):
        items = Blanking(ITEMS * 5)
        ramp = Callback(after_epoch=lambda cb: setattr(items, "rate", items.rate + 0.02))
        return fit(items, ramp, *cbs, epochs=3, bs=100, **options)

    with pytest.raises(PowerCut):
        run(Cut(5))
    assert torch.equal(run(), run(folder=None))


def test_without_strict_a_finished_fit_is_not_returned_for_a_longer_one():
    learner().fit(1, cbs=ResumeCallback("run"))
    with pytest.raises(ValueError, match=r"epochs \(was 1, is 2\)[^=]*$"):
        learner().fit(2, cbs=ResumeCallback("run", strict=False))


def test_without_strict_a_mended_script_goes_on_and_the_differences_are_listed():
    with pytest.raises(PowerCut):
        scripted(cbs=[Cut(3)])
    with pytest.warns(UserWarning, match="differs in: the code of decay"):
        mended = scripted("p.data.mul_(0.99)", "p.data.mul_(0.99 + 0)", strict=False)
    assert torch.equal(mended, scripted(folder="unbroken"))
    assert torch.equal(mended, scripted("p.data.mul_(0.99)", "p.data.mul_(0.99 + 0)"))  # now it is that run


def test_without_strict_another_rate_length_and_data_are_used_and_another_model_is_not():
    def run(items, epochs, lr, *cbs, model=None):
        dls = dls_from_dsets(items, bs=20, num_workers=0, shuffle=False)
        learn = learner(dls, model, cbs=[ResumeCallback("run", 1, strict=False), *cbs])
        learn.fit(epochs, lr)
        return weights(learn)

    with pytest.raises(PowerCut):
        run(ITEMS, 2, 0.1, Cut(4))
    with pytest.raises(ValueError, match=r"model \(2.weight[^=]*$"):
        run(ITEMS, 2, 0.1, model=mlp(out=4))
    with pytest.warns(UserWarning, match=r"epochs \(was 2, is 3\); hyperparameter lr.*training items"):
        found = run(ITEMS[::-1], 3, 0.3)
    plain = learner(dls_from_dsets(ITEMS, bs=20, shuffle=False))
    plain.fit(1, 0.1)
    plain.dls = dls_from_dsets(ITEMS[::-1], bs=20, shuffle=False)
    plain.fit(2, 0.3)
    assert_close(found, weights(plain), 1e-12)


def test_without_a_seed_only_the_frozen_starting_weights_count():
    def run(k, *cbs):
        model = mlp(seed=k)
        model[0].requires_grad_(False)
        torch.seed()
        model[2].reset_parameters()
        return fit(ITEMS, *cbs, model=model)

    assert torch.equal(in_another_process(lambda: run(0)), run(0))
    with pytest.raises(ValueError, match=r"starting weights \(0.weight\)"):
        run(1)


def test_the_model_and_the_loss_run_only_for_the_fit():
    def run(folder, *cbs):
        model, calls = mlp(), []
        model.register_forward_hook(lambda *_: calls.append(1))
        fit(point_dls(), *cbs, model=model, folder=folder)
        return len(calls)

    with pytest.raises(PowerCut):
        run("run", Cut(3))
    assert [run(None), run("other"), run("run"), run("run")] == [8, 8, 6, 0]


def test_a_refusal_on_ranks_leaves_each_learner_its_own_weights():
    def flip(cb):
        cb.dls.train.dataset[:] = [(-x, y) for x, y in cb.dls.train.dataset]

    def run():
        def make():
            return learner(point_dls(), cbs=[ResumeCallback("run", 1), DDPCallback(), Callback(after_epoch=flip)])

        with pytest.raises(PowerCut):
            make().fit(2, cbs=Cut(5))
        learn = make()
        before = weights(learn)
        with pytest.raises(ValueError, match="training items"):
            learn.fit(2)
        return torch.equal(weights(learn), before)

    assert on_ranks(run, 2) == [True, True]


class Restless(nn.Module):
    """Each forward pass changes a buffer, a parameter, a counter and a generator, in any mode."""

    def __init__(self):
        super().__init__()
        self.body, self.calls, self.noise = mlp(nn.BatchNorm1d(8), nn.Dropout(0.3)), 0, np.random.default_rng(0)
        self.follower = nn.Parameter(torch.zeros(3, dtype=torch.float64), requires_grad=False)
        self.register_buffer("queue", torch.zeros(3, dtype=torch.float64), persistent=False)

    def forward(self, x):
        out = self.body(x)
        self.calls += 1
        self.follower.data = 0.9 * self.follower.data + 0.1 * out.detach().mean(0)
        self.queue.add_(out.detach()[0] / 10)
        return out * (1 + self.calls / 50) + self.follower + self.queue + self.noise.normal(size=3).mean() * x[:, :3]


def test_what_forward_changes_is_restored():
    def run(folder, *cbs):
        set_seed(0)
        return fit(point_dls(), *cbs, model=Restless(), folder=folder, epochs=2)

    with pytest.raises(PowerCut):
        run("run", Cut(11))
    assert torch.equal(run("run"), run(None))


def test_another_rate_in_a_callback_that_takes_part_in_the_step_is_refused():
    class Shrink(Callback):
        def __init__(self, factor):
            self.factor = factor

        def after_step(self):
            self.model[0].weight.data.mul_(self.factor)

    only_the_same_goes_on(lambda k, *cbs: fit(ITEMS, Shrink(0.9 + k / 20), *cbs), r"Shrink.factor \(was 0.9, is 0.95\)")


def test_a_loss_that_asks_the_learner_and_one_that_a_callback_swaps_are_not_other_code():
    def run(folder, *cbs):
        def swap(cb):
            if cb.train_iter >= 6:
                cb.learn.loss_func = nn.MultiMarginLoss()

        def loss(pred, y):
            return cross_entropy(pred + learn.x[:, :3] * learn.iter, y) * (1 + learn.pct_train)

        cbs = [*[ResumeCallback(folder or "", 1)] * bool(folder), Callback(before_batch=swap), *cbs]
        learn = learner(point_dls(40, bs=8), loss_func=loss, cbs=cbs)
        learn.fit(2)
        return weights(learn)

    for step in (3, 8):
        with pytest.raises(ZeroDivisionError):
            run("run", Callback(after_batch=lambda cb, step=step: 1 / (cb.train_iter - step)))
    assert_close([run("run"), run("run")], [run(None)] * 2, 0)


def test_a_variable_that_a_callback_sets_for_the_model_is_not_other_code():
    def run(folder, *cbs):
        setting = {"scale": 1.0}

        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) * setting["scale"]

        set_seed(0)
        anneal = Callback(before_batch=lambda cb: setting.update(scale=1 + cb.pct_train))
        return fit(ITEMS, anneal, *cbs, model=Net(6, 3).double(), folder=folder)

    with pytest.raises(PowerCut):
        run("run", Cut(3))
    assert torch.equal(run("run"), run(None))


def test_a_hook_that_before_fit_leaves_on_the_model_is_there_after_loading_the_result():
    def run():
        double = Callback(before_fit=lambda cb: cb.model.register_forward_hook(lambda m, i, out: 2 * out))
        learn = learner(cbs=[ResumeCallback("run"), double])
        learn.fit(1)
        return learn.model(X[:3])

    assert torch.equal(run(), run())
