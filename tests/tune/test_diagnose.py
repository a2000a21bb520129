"""`diagnose` names each planted bottleneck, and its advice runs as pasted."""

import json
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import fastai.learner
import fastai.optimizer
import matplotlib.pyplot as plt
import pytest
import torch
from fastai.callback.core import Callback, CancelEpochException, CancelFitException, CancelTrainException
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from fastai.optimizer import Adam
from fasttransform import Transform
from PIL import Image
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data
from torchvision.transforms import Compose

import fastbatch
from fastbatch import (
    DDPCallback,
    LossWeightCallback,
    MicroBatchCallback,
    WorkersCallback,
    dls_from_dblock,
    dls_from_dsets,
)
from fastbatch.distributed import gradients, sync_bn
from fastbatch.tune import trial
from tests.helpers.planted import Busy, Waiting, wait
from tests.helpers.processes import on_ranks, rank
from tests.helpers.support import (
    Noisy,
    Stream,
    convnet,
    image_block,
    learner,
    mlp,
    point_dls,
    points,
    stock_dls,
)


def diagnosed(learn):
    return learn.diagnose(time_limit=600)


def about(seconds):
    return pytest.approx(seconds, abs=1e-3)


def follow(advice, learn):
    exec(advice.code, {**vars(fastbatch), "GradientAccumulation": GradientAccumulation, "torch": torch, "learn": learn})


# The five bottlenecks


@pytest.mark.parametrize("cbs", [[], [partial(WorkersCallback, 0)]], ids=["loader", "callback"])
def test_slow_loading_is_named_and_the_advice_adds_workers(cbs, clock):
    dls = dls_from_dsets(Waiting(40, 0.02), bs=4, num_workers=0)
    learn = learner(dls, cbs=[cb() for cb in cbs])
    report = diagnosed(learn)
    assert report.bottleneck == "data"
    assert report.phases[0]["data"] == about(0.08)
    assert next(iter(report.transforms)) == "Waiting.__getitem__"
    follow(report.advice[0], learn)
    assert learn.diagnose(time_limit=1e-6).num_workers > 1


def test_a_cache_is_advised_only_for_items_that_repeat_and_is_used_once_it_is_filled(clock):
    class Fixed(Waiting):
        def __getitem__(self, i):
            wait(self.seconds)
            return self.points[i]

    def caching(learn):
        return [advice for advice in diagnosed(learn).advice if "cache=True" in advice.code]

    learn = learner(dls_from_dsets(Fixed(8, 0.005), points(2), bs=4, num_workers=0))
    assert not caching(learner(dls_from_dsets(Waiting(8, 0.005), bs=4, num_workers=0)))
    follow(caching(learn)[0], learn)
    assert diagnosed(learn).phases[0]["data"] == about(0.02)
    learn.fit(1)
    assert "Fixed.__getitem__" not in diagnosed(learn).transforms
    assert learn.dls.train.dl_state.builder().dataset_cache.store.missing == 0


@pytest.mark.parametrize(("side", "advised"), [(1500, ["presize=32"]), (48, [])])
def test_presize_is_advised_only_for_images_that_are_much_larger_than_the_resize(side, advised, one_larger_size):
    for name in "ab":
        Path(name).mkdir()
        for i in range(3):
            Image.new("RGB", (side, side), (i, 0, 0)).save(f"{name}/{i}.jpg")
    learn = learner(dls_from_dblock(image_block(), ".", bs=2, num_workers=0), convnet())
    before = list(learn.dls.train.after_item.fs)
    found = [advice for advice in diagnosed(learn).advice if "presize" in advice.code]
    assert [advice.code for advice in found] == [f"learn.dls = rebatch(learn.dls, {code})" for code in advised]
    assert list(learn.dls.train.after_item.fs) == before and learn.dls.train.presize is None


def test_a_slow_model_is_named_and_nothing_is_advised(monkeypatch, clock):
    monkeypatch.setattr(fastbatch.resources, "cpu_count", lambda: 1)
    report = diagnosed(learner(point_dls(400, bs=8), mlp(Busy(item=0.012))))
    assert report.bottleneck == "compute"
    assert report.phases[0]["forward"] == about(0.096)
    assert report.items_per_second == pytest.approx(1 / 0.012, rel=0.01)
    assert report.advice == []
    assert "Nothing is worth changing" in str(report)
    poor = str(replace(report, scaling_efficiency=0.62))
    assert "scale poorly, at 62%" in poor and "Nothing is worth" not in poor


def test_a_report_that_ran_out_of_time_does_not_say_that_all_is_well():
    report = str(replace(learner().diagnose(time_limit=1e-6), advice=[]))
    assert "time ran out" in report and "Nothing is worth" not in report


@pytest.mark.parametrize("in_notebook", [False, True])
def test_the_report_is_printed_once_in_a_script(in_notebook, monkeypatch, capfd):
    monkeypatch.setattr("fastbatch.tune.diagnose.method.IN_NOTEBOOK", in_notebook)
    on_ranks(lambda: learner(cbs=DDPCallback(timeout=60)).diagnose(time_limit=1e-6), 2)
    assert capfd.readouterr().out.count("Bottleneck: ") == (not in_notebook)


def test_slow_sync_bn_is_advised_away_until_it_is_off(monkeypatch, clock):
    normalise = sync_bn._normalise
    monkeypatch.setattr(sync_bn, "_normalise", lambda *args: wait(0.1) or normalise(*args))

    def run():
        ddp = DDPCallback(timeout=60)
        learn = learner(point_dls(32, bs=8), mlp(nn.BatchNorm1d(8, dtype=torch.float64)), cbs=ddp)
        (advice,) = (advice for advice in diagnosed(learn).advice if "sync_bn" in advice.code)
        assert ddp.sync_bn is None and "changes what the model learns" in advice.why
        follow(advice, learn)
        assert ddp.sync_bn is False and "sync_bn" not in str(diagnosed(learn))

    on_ranks(run, 2)


def test_small_steps_are_named_and_the_advice_grows_the_batch(clock):
    learn = learner(point_dls(400, bs=2), mlp(Busy(step=0.01)))
    report = diagnosed(learn)
    assert report.bottleneck == "overhead"
    assert [advice.gain for advice in report.advice] == sorted((advice.gain for advice in report.advice), reverse=True)
    follow(report.advice[0], learn)
    assert learn.dls.bs == 32  # the last doubling that leaves an epoch ten steps


def test_a_step_that_goes_into_the_optimizer_is_advised_the_fast_step_until_it_has_it(monkeypatch, clock):
    debias = fastai.optimizer.debias  # called for each parameter, but with the callback for all of them at once
    monkeypatch.setattr(fastai.optimizer, "debias", lambda *args: wait(0.002) or debias(*args))

    def fast_step(learn):
        return [advice for advice in diagnosed(learn).advice if "FastStep" in advice.code]

    learn = learner(point_dls(16, bs=8), mlp(*(nn.PReLU(dtype=torch.float64) for _ in range(8))), opt_func=Adam)
    cbs, attributes = list(learn.cbs), set(vars(learn))
    (advice,) = fast_step(learn)
    assert (list(learn.cbs), set(vars(learn))) == (cbs, attributes)
    follow(advice, learn)
    assert not fast_step(learn)


def test_a_slow_network_is_named(clock):
    class Distant(DistributedDataParallel):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.register_comm_hook(self.process_group, lambda g, bucket: wait(0.1) or allreduce_hook(g, bucket))

    def run():
        gradients.DistributedDataParallel = Distant
        learn = learner(point_dls(400, bs=8), cbs=DDPCallback(timeout=60))
        report = diagnosed(learn)
        follow(next(advice for advice in report.advice if "GradientAccumulation" in advice.code), learn)
        return report.to_dict(), learn.gradient_accumulation.n_acc

    (report, n_acc), other = on_ranks(run, 2)
    assert other == (report, n_acc)
    assert report["bottleneck"] == "communication"
    assert all((own["sync"], own["backward"]) == about((0.1, 0)) for own in report["phases"])
    assert (report["bs"], report["global_bs"], report["data_differ"], n_acc) == (8, 16, True, 64)
    assert report["scaling_efficiency"] < 0.5


def differently_shuffled():
    return point_dls(400, bs=8, seed=rank())


def unseeded_split():
    part = data.random_split(points(400), [320, 80], torch.Generator().manual_seed(rank()))[0]
    return DataLoaders(data.DataLoader(part, 8), device="cpu")


def sharded_by_sampler():
    items = points(400)
    return DataLoaders(data.DataLoader(items, 8, sampler=data.DistributedSampler(items)), device="cpu")


def test_ranks_without_the_callback_repeat_each_other_unless_something_shards_the_data():
    cases = {
        "stock": (partial(stock_dls, 400), False),
        "shuffled": (differently_shuffled, False),
        "split": (unseeded_split, False),
        "stream": (lambda: dls_from_dsets(Stream(points(400)), bs=8, num_workers=0), False),
        "own streams": (lambda: dls_from_dsets(Stream(points(400, seed=rank())), bs=8, num_workers=0), None),
        "batches": (lambda: DataLoaders(list(data.DataLoader(points(16), 8)), device="cpu"), False),
        "sampler": (sharded_by_sampler, True),
        "own files": (lambda: dls_from_dsets(points(400, seed=rank()), bs=8), True),
    }

    def run():
        warnings.filterwarnings("error", ".*a fit had no DDPCallback")  # a trial is not the user's fit
        return {name: learner(dls()).diagnose(time_limit=1e-6) for name, (dls, _) in cases.items()}

    for name, report in on_ranks(run, 2)[0].items():
        assert report.data_differ == cases[name][1], name
        assert (report.bottleneck == "duplicated-data") == (cases[name][1] is False), name
        assert "no DDPCallback" in report.notes[0]
        if report.data_differ is False:
            assert report.advice[0].code == "learn.add_cb(DDPCallback())"


def test_under_ddp_repetitive_data_is_not_taken_for_duplicated_work():
    def run():
        learn = learner(dls_from_dsets(points(1) * 400, bs=8, seed=0), cbs=DDPCallback(timeout=60))
        return learn.diagnose(time_limit=1e-6).data_differ

    assert on_ranks(run, 2) == [True, True]


def test_a_straggler_is_named_and_waiting_for_it_is_not_communication():
    def run():
        model = mlp(Busy(item=0.05 * rank()))
        learn = learner(point_dls(400, bs=16), model, cbs=DDPCallback(split_batches=True, timeout=60))
        return learn.diagnose(time_limit=1e-6)

    report = on_ranks(run, 2)[0]
    assert (report.straggler, report.bottleneck, report.bs, report.global_bs) == (1, "compute", 8, 16)
    assert report.phases[0]["peers"] > 0.2 > report.phases[0]["sync"]
    assert any("Rank 1" in note and "forward" in note for note in report.notes)


def test_the_users_own_ddp_without_a_sampler_is_timed_and_unwrapped():
    def run():
        learn = learner(stock_dls(48), DistributedDataParallel(mlp()))
        report = learn.diagnose(time_limit=1e-6)
        follow(report.advice[0], learn)
        learn.fit(1)
        return report

    report = on_ranks(run, 2)[0]
    assert (report.bottleneck, report.global_bs) == ("duplicated-data", 24)
    assert report.phases[0]["sync"] > 0


# Where the time goes


def test_transforms_and_callbacks_are_timed_by_name_in_their_own_phase(clock):
    def slow_item(x):
        wait(0.004)
        return x

    def slow_batch(x):
        wait(0.015)
        return x

    class SlowCallback(Callback):
        def after_loss(self):
            wait(0.06)

    class Holder(Noisy):
        def __getitem__(self, i):
            return self.transform(super().__getitem__(i))

    stock = DataLoaders(TfmdDL(points(80), bs=2, num_workers=0, after_item=slow_item, after_batch=slow_batch))
    for dls in (stock, fastbatch.rebatch(stock)):
        report = diagnosed(learner(dls, cbs=SlowCallback()))
        times = report.phases[0]
        assert (times["data"], times["transfer"], times["callbacks"]) == about((0.016, 0.03, 0.06))
        assert next(iter(report.transforms)) == "slow_item"
        assert "learn.remove_cb(SlowCallback)" in [advice.code for advice in report.advice]
    held = Holder(80)
    held.transform = Compose([tuple, slow_item])
    assert next(iter(diagnosed(learner(dls_from_dsets(held, bs=2, num_workers=0))).transforms)) == "slow_item"


@pytest.mark.parametrize(
    ("cbs", "forwards"),
    [([], 1), ([partial(MicroBatchCallback, 4), LossWeightCallback], 3), ([fastbatch.FastStepCallback], 1)],
    ids=["plain", "micro-batches", "fast step"],
)
def test_each_part_of_a_step_counts_for_its_own_phase(cbs, forwards, clock, monkeypatch):
    class Slow(nn.Module):
        def forward(self, x):
            wait(0.1)
            x.register_hook(lambda _: wait(0.2))
            return x

    class SlowSGD(torch.optim.SGD):
        def step(self):
            wait(0.4)

    to_device = fastai.learner.to_device
    monkeypatch.setattr(fastai.learner, "to_device", lambda *args: wait(0.05) or to_device(*args))
    dls = DataLoaders(data.DataLoader(Waiting(24, 0.001), 12), device="cpu")
    opt_func = partial(fastai.optimizer.OptimWrapper, opt=SlowSGD)
    times = learner(dls, mlp(Slow()), opt_func=opt_func, cbs=[cb() for cb in cbs]).diagnose(time_limit=1e-6).phases[0]
    expected = {"data": 0.012, "transfer": 0.05, "forward": 0.1 * forwards, "backward": 0.2 * forwards}
    assert times == about({**dict.fromkeys(times, 0), **expected, "optimizer": 0.4})


@pytest.mark.parametrize("cbs", [[], [partial(WorkersCallback, 0)]], ids=["stock", "adjusted"])
def test_a_loader_that_a_callback_has_chosen_is_timed_in_every_pass(cbs, clock):
    class Choosing(Callback):
        def before_train(self):
            self.learn.dl = TfmdDL(Waiting(4, 0.01), bs=2, num_workers=0)

    report = diagnosed(learner(stock_dls(), cbs=[Choosing(), *(cb() for cb in cbs)]))
    assert report.phases[0]["data"] == about(0.02) and report.items_per_second == pytest.approx(100, rel=0.05)


def test_warm_up_is_left_out_and_queued_work_counts_where_it_was_queued(monkeypatch, clock):
    queue, first = [], [0.4]

    class Queuing(nn.Module):
        def forward(self, x):
            queue.append(first.pop() if first else 0.05)
            return x

    monkeypatch.setattr(trial, "device_wait", lambda device: lambda: queue and wait(queue.pop()))
    report = diagnosed(learner(point_dls(36), mlp(Queuing())))
    assert report.phases[0]["forward"] == about(0.05)


def test_the_report_prints_renders_plots_and_escapes_names(clock):
    hostile = type("<script>", (Transform,), {})()
    noisy = type("<b>&", (Callback,), {"after_loss": lambda self: wait(0.03)})()
    dls = DataLoaders(TfmdDL(points(80), bs=8, num_workers=0, after_item=hostile))
    report = learner(dls, cbs=noisy).diagnose(time_limit=1e-6)
    assert "<script>" in str(report) and "waiting for data" in str(report)
    html = report._repr_html_()
    assert "&lt;script&gt;" in html and "&lt;b&gt;&amp;" in html and "<script>" not in html and "<b>&" not in html
    assert json.loads(json.dumps(report.to_dict()))["bottleneck"] == report.bottleneck
    bars = report.plot().patches
    assert sum(bar.get_width() for bar in bars) == pytest.approx(1e3 * sum(report.phases[0].values()))
    plt.close("all")


# Bad input


def test_bad_input_is_refused_with_the_way_out():
    with pytest.raises(ValueError, match="time_limit=0 is out of range"):
        learner().diagnose(time_limit=0)
    with pytest.raises(TypeError, match="Did you mean 'time_limit'"):
        learner().diagnose(timelimit=5)
    with pytest.raises(ValueError, match="lazy layers"):
        Learner(point_dls(), nn.LazyLinear(3), loss_func=nn.CrossEntropyLoss()).diagnose()
    with pytest.raises(ValueError, match="no batches"):
        learner(stock_dls(5, drop_last=True)).diagnose()


@pytest.mark.parametrize("cancel", [CancelFitException, CancelEpochException, CancelTrainException])
def test_a_callback_that_cancels_ends_the_trial(cancel):
    class Cancelling(Callback):
        def __init__(self, steps):
            self.steps = steps

        def before_batch(self):
            if self.train_iter == self.steps:
                raise cancel

    assert diagnosed(learner(point_dls(24), cbs=Cancelling(3))).steps == 2  # and one to warm up
    with pytest.raises(RuntimeError, match="A callback cancelled the trial"):
        diagnosed(learner(cbs=Cancelling(0)))


def test_a_model_made_for_one_batch_size_still_gets_a_report(caplog):
    learn = learner(point_dls(400, bs=8, drop_last=True), mlp(nn.Flatten(0), nn.Unflatten(0, (8, 8))))
    with caplog.at_level("DEBUG", "fastbatch"):
        report = diagnosed(learn)
    assert any("Another batch size failed" in note for note in report.notes)
    assert any("gives up larger batches" in record.message and record.exc_info for record in caplog.records)
