"""A checkpoint holds the state of callbacks, samplers and loaders. A fit without checkpoints is the reference."""

import io
import itertools
import os
import random
import threading
import time
import warnings
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from copy import deepcopy
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.progress import CSVLogger
from fastai.data.core import DataLoaders
from fastai.optimizer import Adam
from fastai.torch_core import TensorBase, set_seed
from fastcore.foundation import L
from fasttransform import Transform
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, Sampler

from fastbatch import DDPCallback, ResumeCallback, dls_from_dsets, rebatch
from fastbatch.checkpoint.state import learner as learner_state
from fastbatch.checkpoint.state.decoding import Decoder, NotRebuiltError
from fastbatch.checkpoint.state.encoding import Encoder, class_name
from fastbatch.checkpoint.state.learner import Histories
from fastbatch.utils import rng
from tests.helpers.planted import Cut, PowerCut
from tests.helpers.processes import on_ranks, rank, world
from tests.helpers.support import Noisy, Stream, assert_close, learner, mlp, point_dls, points, stock_dls, weights

pytestmark = pytest.mark.filterwarnings("error:ResumeCallback c", "error:The loader does not repeat")


def run(folder, *cbs, dls=point_dls, every=4, model=mlp):
    """Three epochs of 5 training and 3 validation batches."""
    set_seed(0)
    learn = learner(dls(), model(), cbs=[*[ResumeCallback(folder or "", every)] * bool(folder), *cbs], opt_func=Adam)
    learn.fit(3, 0.02)
    return learn


def goes_on_exactly(make, cut=20, result=weights, **options):
    """When resumed, and when the finished fit is run again."""
    expected = result(run(None, *make(), **options))
    with pytest.raises(PowerCut):
        run("run", Cut(cut), *make(), **options)
    for _ in range(2):
        assert_close(result(run("run", *make(), **options)), expected, 0)


class Average(Callback):
    def before_fit(self):
        self.params = list(self.model.parameters())
        self.sums, self.count = {id(p): torch.zeros_like(p) for p in self.params}, 0

    def after_step(self):
        self.count += 1
        for p in self.params:
            self.sums[id(p)] += p.detach()

    def after_fit(self):
        for p in self.params:
            p.data.copy_(self.sums[id(p)] / self.count)


class LateAverage(Callback):
    """Makes its module in mid-fit, so a rerun does not have it."""

    def after_epoch(self):
        if self.epoch == 0:
            self.swa = AveragedModel(self.model)
        self.swa.update_parameters(self.model)

    def after_fit(self):
        self.model.load_state_dict(self.swa.module.state_dict())


class TakeOver(Callback):
    """Validates with its average, and leaves that as the learner's model."""

    def before_fit(self):
        self.average = deepcopy(self.model).requires_grad_(False)

    def after_step(self):
        for average, p in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(p.detach(), 0.1)

    def before_validate(self):
        self.average, self.learn.model = self.model, self.average

    after_validate = after_fit = before_validate


class KeepFirst(Callback):
    """Its attribute is first the model's own memory, and then a copy."""

    def before_fit(self):
        self.kept, self.live = self.model.state_dict(), self.model[0].weight.data

    def after_epoch(self):
        self.live.mul_(0.9)
        if self.epoch == 0:
            self.kept = deepcopy(self.kept)

    def after_fit(self):
        self.model[0].bias.data.add_(self.kept["0.bias"])


class Critic(Callback):
    """Trains a module of its own with an optimizer of its own, on features that a hook takes."""

    def before_fit(self):
        self.head = nn.Linear(8, 1).double()
        self.trainer = torch.optim.Adam(self.head.parameters(), 0.1)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.trainer, 0.9)
        self.handle = self.model[1].register_forward_hook(lambda m, i, out: setattr(self, "features", out))

    def after_loss(self):
        self.learn.loss_grad = self.loss_grad + self.head(self.features).square().mean()

    def after_step(self):
        if self.train_iter % 3 == 0:
            self.trainer.step(), self.trainer.zero_grad(), self.schedule.step()

    def after_fit(self):
        self.handle.remove()


START = torch.ones(())


class Jitter(Callback):
    steps = 0

    def __init__(self):
        self.generators = [np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)]
        self.scale, self.counts, self.recent = START, np.zeros(3, int), deque(maxlen=3)

    def before_fit(self):
        self.learn.level = 1.0

    def after_step(self):
        a, b, c = self.generators
        self.steps, self.scale, self.learn.level = self.steps + 1, self.scale * 0.9, self.learn.level * 1.1
        np.add.at(self.counts, self.y.numpy(), 1)
        self.recent.append(a.normal() + b.random() + torch.rand((), generator=c).item())
        shift = sum(self.recent) * self.scale * self.level / self.steps + self.counts[0] / 99
        self.model[0].bias.data.add_(shift / 10)
        assert START == 1


class Once(Callback):
    def after_epoch(self):
        self.model[0].weight.data.mul_(0.5)
        self.learn.remove_cb(self)


@pytest.mark.parametrize("kind", [Average, LateAverage, TakeOver, KeepFirst, Critic, Jitter, Once])
def test_a_callback_without_state_dict(kind):
    goes_on_exactly(lambda: [kind()], result=lambda learn: (weights(learn), len(learn.model[1]._forward_hooks)))


def test_anonymous_callbacks_are_told_apart_when_one_is_left_out():
    def count(cb):
        cb.steps = vars(cb).get("steps", 0) + 1
        cb.model[0].bias.data.add_(cb.steps / 100)

    with pytest.raises(ZeroDivisionError):
        run("run", Callback(after_batch=lambda cb: 1 / (cb.train_iter - 9)), Callback(after_step=count))
    assert torch.equal(*(weights(run(folder, Callback(after_step=count))) for folder in ("run", None)))


class Swapping(Callback):
    """Says what its state is. Its `after_fit` would do harm if it were called twice on the same state."""

    def before_fit(self):
        self.average, self.seen = [p.detach().clone() for p in self.model.parameters()], np.zeros(2, np.int16)
        self.mutex = threading.Lock()

    def after_step(self):
        self.seen += 1
        for average, p in zip(self.average, self.model.parameters(), strict=True):
            average.lerp_(p.detach(), 0.1)

    def after_epoch(self):
        if self.epoch == self.stop_after:
            raise CancelFitException

    def after_fit(self):
        for average, p in zip(self.average, self.model.parameters(), strict=True):
            old = p.detach().clone()
            p.data.copy_(average), average.copy_(old)
        torch.save(weights(self.learn), "final.pt")

    def state_dict(self):
        return {"average": self.average, "seen": self.seen}

    def load_state_dict(self, state):
        assert state["seen"].dtype == np.int16
        self.seen[:] = state["seen"]
        for average, value in zip(self.average, state["average"], strict=True):
            average.copy_(value)


@pytest.mark.parametrize("stop_after", [None, 1])
def test_a_callback_with_state_dict_has_had_before_fit(stop_after):
    def result(learn):
        return weights(learn), torch.load("final.pt"), learn.cbs[-1].average, learn.cbs[-1].seen

    goes_on_exactly(lambda: [type("Swapping", (Swapping,), {"stop_after": stop_after})()], 11, result)


def test_a_finished_fit_does_not_start_a_logger_again():
    class Diary(Callback):
        def before_fit(self):
            Path("log").write_text("")
            self.kept = []

        def after_epoch(self):
            self.kept.append(self.smooth_loss)
            Path("log").write_text(f"{len(self.kept)} epochs")

    run("run", Diary())
    assert len(run("run", Diary()).diary.kept) == 3 and Path("log").read_text() == "3 epochs"


def test_values_are_restored_as_they_are_unless_a_state_dict_leaves_them_out():
    class Notes(Callback):
        def before_fit(self):
            self.began, self.pid, self.name_of_run = time.time(), os.getpid() + len(notes), str(len(notes))
            notes.append((self.began, self.pid, self.name_of_run))

    class Limit(Notes):
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    notes = []
    with pytest.raises(PowerCut):
        run("run", Notes(), Limit(), Cut(12))
    learn = run("run", Notes(), Limit())
    assert [(cb.began, cb.pid, cb.name_of_run) for cb in (learn.notes, learn.limit)] == [notes[0], notes[3]]


class OwnItems(Callback):
    total = 0.0

    def after_batch(self):
        self.total += self.x.sum().item() if self.training else 0


def test_each_rank_gets_its_own_state_and_another_number_of_ranks_gets_rank_0s():
    def job(folder, *cbs):
        learn = run(folder, DDPCallback(split_batches=True), Average(), OwnItems(), *cbs)
        return weights(learn), learn.own_items.total

    def twice():
        for folder in ("run", "other"):
            with pytest.raises(PowerCut):
                job(folder, Cut(10))
        return job("run"), job(None)

    results = on_ranks(twice, 2)
    assert_close([resumed for resumed, _ in results], [unbroken for _, unbroken in results], 0)
    assert results[0][0][1] != results[1][0][1]
    with pytest.warns(UserWarning, match="OwnItems.total differed between"):
        assert_close(job("other")[0], results[0][1][0], 1e-6)


def test_what_cannot_be_saved_is_named_once():
    class Lossy(Callback):
        def __init__(self):
            self.batches, self.ticks, self.act = (i for i in range(99)), itertools.count(), lambda x: x
            self.where, self.kind = Path("logs"), nn.Linear

        def after_step(self):
            next(self.batches), next(self.ticks)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run("run", Lossy())
    said = " ".join(str(w.message).partition(". A resumed")[0] for w in caught if "cannot save" in str(w.message))
    assert [said.count(name) for name in ("Lossy.batches", "Lossy.ticks", "Lossy")] == [1, 1, 2]


@pytest.mark.parametrize("cut", [3, 12])
def test_a_cell_that_is_run_again_finds_callbacks_data_and_sizes_as_they_were(cut):
    def grow(cb):
        cb.dls.train.bs += 3

    def make(*cbs):
        return learner(point_dls(), cbs=[*cbs, Jitter(), Callback(after_epoch=grow)])

    learn, unbroken = make(ResumeCallback("run", 7)), make()
    with pytest.raises(PowerCut):
        learn.fit(3, cbs=Cut(cut + 2))
    learn.fit(3), unbroken.fit(3)
    assert torch.equal(weights(learn), weights(unbroken))


@pytest.mark.parametrize("dls", [point_dls, stock_dls])
def test_options_that_a_callback_gives_a_loader(dls):
    def change(cb):
        cb.dls.train.bs, cb.dls.train.drop_last, cb.dls.valid.bs = cb.dls.train.bs + 2, True, 5

    def result(learn):
        return weights(learn), learn.recorder.values, learn.dls.train.bs, learn.dls.valid.bs

    goes_on_exactly(lambda: [Callback(after_epoch=change)], 12, result, dls=dls, every=1)


def test_a_size_set_between_epochs_keeps_its_global_batch_on_other_ranks():
    def job(folder, *cbs):
        grow = Callback(after_epoch=lambda cb: setattr(cb.dls.train, "bs", cb.dls.train.bs * 2))
        return weights(run(folder, DDPCallback(), grow, *cbs, dls=lambda: point_dls(bs=12 // world()), every=1))

    with pytest.raises(PowerCut):
        job("run", Cut(10))
    assert_close(on_ranks(lambda: job("run"), 2)[rank()], job(None), 1e-6)


class Counting(Sampler):
    """Counts its own passes, draws item by item, and takes weights from a callback."""

    def __init__(self):
        self.passes, self.generator, self.weights = 0, np.random.default_rng(0), np.ones(50)

    def __len__(self):
        return 50

    def __iter__(self):
        p = self.weights / self.weights.sum()
        for _ in range(50):
            yield (int(self.generator.choice(50, p=p)) + self.passes) % 50
        self.passes += 1


@pytest.mark.parametrize(("cut", "workers"), [(3, 0), (14, 0), (13, 1)])
def test_a_sampler_with_state(cut, workers):
    def dls():
        loaders = DataLoader(Noisy(50), 10, sampler=Counting()), DataLoader(points(21), 8)
        return rebatch(DataLoaders(*loaders, device="cpu"), seed=0, num_workers=workers, val_bs=8)

    def mine(cb):
        cb.dl.dl_state.source.sampler.weights[cb.train_iter] += 9

    goes_on_exactly(lambda: [Callback(after_step=mine)], cut, dls=dls, every=1)


def test_a_sampler_whose_epoch_a_callback_sets():
    class Seeded(Counting):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(random.Random(self.epoch).sample(range(50), 50))

    def dls():
        loaders = DataLoader(points(50), 10, sampler=Seeded()), DataLoader(points(21), 8)
        return DataLoaders(*loaders, device="cpu")

    def job(folder, *cbs):
        tell = Callback(before_epoch=lambda cb: cb.dls.train.sampler.set_epoch(100 + cb.epoch))
        return weights(run(folder, tell, *cbs, dls=dls, every=1))

    with pytest.raises(PowerCut):
        job("run", Cut(20))
    assert torch.equal(job("run"), job("unbroken"))


class Reshuffled(Stream):
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(self.held, len(self.held)))


class Shake(Transform):
    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def encodes(self, x: torch.Tensor):
        return x + torch.rand(x.shape, generator=self.generator) if x.is_floating_point() else x


class Curriculum(Noisy):
    def __init__(self):
        super().__init__(50)
        self.mode, self.labels = "easy", np.zeros(50, int)

    def __getitem__(self, i):
        return super().__getitem__(i)[0] * len(self.mode), torch.tensor(self.labels[i])


class SavedCurriculum(Curriculum):
    def state_dict(self):
        return {"mode": self.mode, "labels": self.labels}

    def load_state_dict(self, state):
        self.mode, self.labels = state["mode"], state["labels"]


def curriculum(kind=SavedCurriculum):
    return dls_from_dsets(kind(), points(21), bs=10, val_bs=8, num_workers=0)


def relabel(cb):
    dataset = cb.dls.train.dataset
    dataset.mode += "!"
    dataset.labels[cb.epoch :: 3] = 1 + cb.epoch % 2


@pytest.mark.parametrize(
    ("dls", "cbs"),
    [
        (lambda: dls_from_dsets(Reshuffled(points(60)), points(21), bs=12, val_bs=8, num_workers=0), list),
        (lambda: rebatch(stock_dls(after_batch=Shake()), val_bs=8), list),
        (curriculum, lambda: [Callback(after_epoch=relabel)]),
    ],
)
def test_data_that_changes_in_each_of_two_fits(dls, cbs):
    def job(folder, *more):
        learn = run(folder, *cbs(), *more, dls=dls)
        learn.fit(2, 0.01)
        return weights(learn)

    with pytest.raises(PowerCut):
        job("run", Cut(37))
    assert torch.equal(job("run"), job(None))


def test_a_dataset_without_state_dict_that_has_changed_stops_the_rerun_or_the_next_fit():
    def job(folder, *cbs):
        return run(folder, Callback(after_epoch=relabel), *cbs, dls=lambda: curriculum(Curriculum))

    with pytest.raises(PowerCut):
        job("run", Cut(14))
    with pytest.raises(ValueError, match=r"training items.*`state_dict`.*strict=False"):
        job("run")
    expected, loaded = weights(job("finished")), job("finished")
    assert torch.equal(weights(loaded), expected)
    with pytest.raises(ValueError, match=r"training items.*`state_dict`"):
        loaded.fit(1)


def test_one_label_that_is_changed_in_mid_epoch_stops_the_rerun_and_a_count_of_loads_does_not():
    class Counted(Curriculum):
        def __init__(self):
            super().__init__()
            self.loads = np.zeros(50)

        def __getitem__(self, i):
            self.loads[i] += 1
            return super().__getitem__(i)

    def correct(cb):
        cb.dls.train.dataset.labels[1] = cb.train_iter > 6

    def dls():
        return dls_from_dsets(Counted(), points(21), bs=10, val_bs=8, num_workers=0)

    with pytest.raises(PowerCut):
        run("other", Callback(after_batch=correct), Cut(13), dls=dls, every=1)
    with pytest.raises(ValueError, match=r"training items \(dataset.labels\)"):
        run("other", Callback(after_batch=correct), dls=dls)
    goes_on_exactly(list, dls=dls)


class Hidden:
    """Keeps its state where only `state_dict` finds it."""

    def __init__(self):
        self.hide = lambda held=[0.0]: held

    def tick(self):
        self.hide()[0] += 0.1
        return self.hide()[0]

    def state_dict(self):
        return {"value": self.hide()[0]}

    def load_state_dict(self, state):
        self.hide()[0] = state["value"]


def test_a_sampler_a_transform_and_a_loss_with_state_dict():
    class Order(Hidden):
        def __len__(self):
            return 50

        def __iter__(self):
            return iter(random.Random(self.tick()).sample(range(50), 50))

    class Shift(Hidden, Transform):
        def encodes(self, x: torch.Tensor):
            return x + self.tick() / 9 if x.is_floating_point() else x

    class Loss(Hidden):
        def __call__(self, pred, y):
            return nn.functional.cross_entropy(pred * self.tick(), y)

    def sampled():
        return rebatch(DataLoaders(DataLoader(points(50), 10, sampler=Order()), DataLoader(points(21), 8)), seed=0)

    def job(folder, dls, *cbs):
        set_seed(0)
        learn = learner(dls(), loss_func=Loss(), cbs=[ResumeCallback(folder, 2), *cbs])
        learn.fit(2), learn.fit(2)
        return weights(learn)

    for i, dls in enumerate([sampled, lambda: rebatch(stock_dls(after_batch=Shift()), val_bs=8)]):
        with pytest.raises(PowerCut):
            job(f"run-{i}", dls, Cut(29))
        assert torch.equal(job(f"run-{i}", dls), job(f"unbroken-{i}", dls))


@pytest.mark.parametrize("cut", [1, 13, 29])
def test_lazy_layers(cut):
    def job(folder, *cbs):
        model = lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)).double()  # noqa: E731
        learn = run(folder, *cbs, model=model)
        learn.fit(1)
        return dict(learn.model.state_dict())

    with pytest.raises(PowerCut):
        job("run", Cut(cut))
    assert_close([job("run"), job("run")], [job(None)] * 2, 0)


def test_the_random_state_is_that_of_the_models_gpu(monkeypatch):
    states = {"cuda": torch.zeros(1), torch.device("cuda:1"): torch.ones(1)}
    monkeypatch.setattr(learner_state, "device_of", lambda model: torch.device("cuda:1"))
    learn = run(None)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_rng_state", states.get)
        patch.setattr(torch.cuda, "set_rng_state", lambda state, device: states.update({device: state + 1}))
        rng.set_state(learner_state.rank_state(learn, 0)["random"], torch.device("cuda:1"))
    assert list(states.values()) == [0, 2]


def test_a_file_that_a_dataset_opens_on_first_use_is_opened_again():
    class Lazy(Noisy):
        def __init__(self):
            super().__init__(50)
            self.is_open, self.file, self.pid = False, None, 0

        def __getitem__(self, i):
            if not self.is_open:
                self.is_open, self.file, self.pid = True, io.BytesIO(b"1"), os.getpid()
            return super().__getitem__(i * int(self.file.getvalue()))

    goes_on_exactly(list, dls=lambda: dls_from_dsets(Lazy(), points(21), bs=10, val_bs=8, num_workers=0))


def test_items_that_a_callback_has_changed_are_restored_by_before_epoch_or_stop_the_rerun():
    def flip(cb):
        items = cb.dls.train.dataset
        items[:] = [(x, (y + 1) % 3) for x, y in items]

    with pytest.raises(PowerCut):
        run("other", Callback(after_epoch=flip), Cut(13))
    with pytest.raises(ValueError, match=r"training items.*which that run had changed.*`state_dict`"):
        run("other", Callback(after_epoch=flip))
    goes_on_exactly(lambda: [Callback(before_epoch=flip)], 13)


def test_a_dataset_that_was_replaced_after_an_epoch_is_not_silently_taken_back():
    def replace(cb):
        cb.dls.loaders[0] = point_dls(48).train

    with pytest.raises(PowerCut):
        run("run", Callback(after_epoch=replace), Cut(13))
    with pytest.raises(ValueError, match=r"had replaced.*`before_epoch`"):
        run("run", Callback(after_epoch=replace))


@pytest.mark.parametrize("every", [3, 500])
def test_an_appended_log_repeats_no_row_and_no_header(every):
    def job(folder, *cbs):
        learn = run(folder, CSVLogger(f"{folder}.csv", append=True), *cbs, every=every)
        learn.fit(1)
        return [line.rpartition(",")[0] for line in Path(f"{folder}.csv").read_text().splitlines()]

    for folder in ("run", None):
        Path(f"{folder}.csv").write_text("epoch,an earlier run,time\n0,1,2\n")
    for step in (5 + 1, 10 + 1, 10 + 2):
        with pytest.raises(ZeroDivisionError):
            job("run", Callback(after_batch=lambda cb, step=step: 1 / (cb.train_iter - step)))
    expected = job(None)
    assert job("run") == expected and job("run") == expected and len(expected) == 8


def test_a_history_is_converted_only_where_it_is_new():
    class Counted(float):
        reads = 0

        def __float__(self):
            Counted.reads += 1
            return self + 0.0

    histories, values = Histories(), list(map(Counted, range(100)))
    histories.packed(values)
    values += map(Counted, range(100, 103))
    assert histories.packed(values).tolist() == list(range(103)) and Counted.reads == 103
    values[:] = [7.0] * 200
    assert histories.packed(values).tolist() == values


def test_histories_are_stored_as_tensors_and_restored_as_lists():
    def fit():
        learn = learner(cbs=ResumeCallback("run"))
        learn.fit_one_cycle(1)
        return learn.recorder.lrs, learn.recorder.losses, learn.recorder.hps

    assert fit() == fit()
    records = torch.load("run/fit-0.pt", weights_only=True)["recorder"]
    assert [len(t.shape) for t in (records["lrs"], records["losses"], records["hps"]["mom"])] == [1, 1, 1]


class OwnLoader(Callback):
    def __init__(self):
        self.extra = point_dls().train

    def after_step(self):
        first, *_ = self.extra
        self.model[0].bias.data.add_(first[0].mean())


def test_the_order_of_a_loader_that_a_callback_holds_is_stored_under_fixed_names():
    goes_on_exactly(lambda: [OwnLoader()])
    values = torch.load("run/fit-0.pt", weights_only=True)["ranks"][0]["attributes"]["values"]
    state = {"seed": OwnLoader().extra.dl_state.epoch_seed.seed, "passes": 15}
    _, name, attributes, _ = values["OwnLoader", "extra"][2]["feed.clock"]
    assert name == "fastbatch.data.clock:Clock" and state.items() <= attributes.items()


Pair = namedtuple("Pair", "a b")
Phase = Enum("Phase", "warm main")


class Slotted:
    __slots__ = ("value",)


@pytest.mark.filterwarnings("ignore:Validating sparse")
def test_values_come_back_as_they_were_through_a_weights_only_file():
    slotted, shared = Slotted(), [1]
    slotted.value = 3
    plain = [
        b"", 2**100, 1j, np.float32(0.1), np.datetime64("2020-01-02"), Path("a/b"), range(1, 9, 2), slice(None, 3),
        Phase.main, Pair(1, [2]), {1, "a"}, frozenset([(1, 2)]), Counter("aab"), OrderedDict(b=1, a=2), L(1, 2),
        defaultdict(list, a=[1]), deque([1], 2), SimpleNamespace(a=1), torch.float16, torch.Size([2]),
        [{"step": i} for i in range(99)], list(np.arange(99.0)), np.array(["ab", "c"]), np.array([None, [1]], object),
        np.zeros(2, [("a", "i2"), ("b", "f4")]), np.array(3, ">i4"), np.ones((0, 2)), np.arange(6).reshape(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse(), TensorBase([1]), torch.tensor(True),
        [torch.tensor(i) for i in range(99)], nn.Parameter(torch.ones(2)), nn.LSTM(2, 2), torch.ones(1).expand(3),
    ]  # fmt: skip
    found = Encoder({}).encode([plain, slotted, shared, shared], "value")
    assert not found.opaque and not found.constants
    torch.save((found.node, {digest: t.clone() for digest, t in found.tensors.items()}), "value.pt")
    node, tensors = torch.load("value.pt", weights_only=True)
    back, slotted, first, second = Decoder(Encoder({}), tensors, torch.device("cpu")).decode(node, "value")
    assert [(type(x), repr(x)) for x in back] == [(type(x), repr(x)) for x in plain]
    assert slotted.value == 3 and first is second


def test_a_checkpoint_cannot_have_just_any_class_instantiated():
    with pytest.raises(NotRebuiltError):
        Decoder(Encoder({}), {}, torch.device("cpu")).decode(("object", class_name(threading.Thread), {}, True), "x")
