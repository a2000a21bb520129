import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.core import DataLoaders
from fastai.data.load import DataLoader
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dsets
from tests.helpers.planted import Skipping
from tests.helpers.processes import on_ranks
from tests.helpers.support import learner, mlp, point_dls, points, stock_dls


def log_lines(capture):
    """As a terminal would leave them: each carriage return starts the line again."""
    lines = (line.rpartition("\r")[2] for line in capture.readouterr().out.split("\n"))
    return [line for line in lines if line.startswith(("fastbatch", "  train", "  valid", "  epoch"))]


def runs(log, *columns):
    return log.to_df()[list(columns or ("phase", "batches", "bs"))].values.tolist()


def test_64_63_128_95(capsys):
    log = ShapeLogCallback()
    learn = learner(dls_from_dsets(points(5887), points(1503), bs=64, drop_last=False), cbs=log)
    learn.fit(2)
    assert runs(log) == [["train", 91, 64], ["train", 1, 63], ["valid", 11, 128], ["valid", 1, 95]] * 2
    assert runs(log, "epoch", "rank") == [[0, 0]] * 4 + [[1, 0]] * 4
    assert log_lines(capsys) == [
        "fastbatch: batch 64 per process, 64 global on 1 process, 92 steps an epoch, validation batch 128, 0 workers",
        "  train   91 × 64   [64, 6] -> [64]  (full batches)",
        "  train    1 × 63   [63, 6] -> [63]  (short last batch: 63 items left)",
        "  valid   11 × 128  [128, 6] -> [128]  (2 × training: validation keeps no gradients)",
        "  valid    1 × 95   [95, 6] -> [95]  (short last batch: 95 items left)",
    ]
    learn.get_preds(), learn.validate(), learn.summary(), learn.lr_find(num_it=6, suggest_funcs=None, show_plot=False)
    assert log_lines(capsys) == [] and len(log.to_df()) == 8


def test_reasons():
    def notes(dls):
        log = ShapeLogCallback()
        learner(dls, cbs=log).fit(1)
        return runs(log, "bs", "note")

    assert notes(point_dls(65, 0, bs=64)) == [
        [65, "a lone last item joined this batch, since BatchNorm cannot train on one"]
    ]
    assert notes(dls_from_dsets(Skipping(), bs=20, shuffle=False, num_workers=0)) == [[17, "3 of its items skipped"]]
    assert [note for _, note in notes(stock_dls(49, 8))] == [
        "full batches",
        "short last batch: 1 item left",
        "the validation loader's size",
    ]


def test_it_sees_what_callbacks_have_made_of_the_batch_and_speaks_when_an_epoch_differs(capsys):
    class Widen(Callback):
        order = 99

        def before_batch(self):
            self.learn.xb = (self.x[:, None].expand(-1, 1 + self.epoch // 2, -1),)

    learner(point_dls(24, 0), nn.Sequential(mlp(), nn.Flatten()), cbs=[ShapeLogCallback(), Widen()]).fit(4)
    assert [line.split("  (")[0][-18:] for line in log_lines(capsys)[1:]] == [
        "[12, 1, 6] -> [12]",
        "[12, 2, 6] -> [12]",
    ]


class Anything(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, *inputs):
        return self.bias


def log_of(batches, **options):
    log = ShapeLogCallback(**options)
    dls = DataLoaders(
        DataLoader(batches, create_batch=lambda b: b, retain=lambda new, old: new), DataLoader([], bs=1), device="cpu"
    )
    learner(dls, Anything(), loss_func=lambda pred, y: pred.sum(), cbs=log).fit(1)
    return log


def test_several_inputs_dicts_and_things_that_are_not_tensors():
    batch = {"ids": torch.zeros(4, 7), "{odd}": [torch.zeros(4), None]}, ["a", "b", "c", "d"], 3, torch.zeros(4)
    assert runs(log_of([batch] * 3), "batches", "bs", "shapes") == [
        [3, 4, "{ids: [4, 7], {odd}: ([4], NoneType)}, str[4], int -> [4]"]
    ]


def test_variable_lengths_are_summarised(capsys):
    batches = [(torch.zeros(8, 5 + (7 * i) % 60), torch.zeros(8)) for i in range(500)] + [
        (torch.zeros(3, 9), torch.zeros(3))
    ]
    assert runs(log_of(batches), "batches", "shapes") == [[500, "[8, 5..64] -> [8]"], [1, "[3, 9] -> [3]"]]
    assert "lengths vary" in log_lines(capsys)[1]
    wild = [(torch.zeros([2 + i % 5] * (1 + i % 3)), torch.zeros(2 + i % 5)) for i in range(300)]
    assert len(log_of(wild).to_df()) <= 8 and log_of(wild).to_df().batches.sum() == 300


def test_every_batch(capsys):
    learner(point_dls(26, 3), cbs=ShapeLogCallback(every_batch=True)).fit(1)
    assert log_lines(capsys)[1:5] == [
        "  epoch 0 train batch 0: [12, 6] -> [12]",
        "  epoch 0 train batch 1: [12, 6] -> [12]",
        "  epoch 0 train batch 2: [2, 6] -> [2]",
        "  epoch 0 valid batch 0: [3, 6] -> [3]",
    ]


def test_the_shape_that_broke_the_model_is_printed(capsys):
    with pytest.raises(RuntimeError):
        learner(model=nn.Linear(5, 3).double(), cbs=ShapeLogCallback()).fit(1)
    assert "[12, 6]" in log_lines(capsys)[1]


def test_it_runs_no_tensor_operation_and_so_forces_no_sync():
    class Count(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    def operations(*cbs):
        learn = learner(cbs=list(cbs))
        with Count() as count:
            learn.fit(1)
        return count.calls

    assert operations(ShapeLogCallback(every_batch=True)) == operations() > 0


def test_under_ddp_every_rank_has_all_rows_and_only_rank_0_prints(capfd):
    def run():
        log = ShapeLogCallback()
        learner(point_dls(27, 11, bs=6), cbs=[log, DDPCallback()]).fit(1)
        return runs(log, "phase", "rank", "batches", "bs")

    train = [["train", 0, 2, 6], ["train", 0, 1, 3], ["train", 1, 2, 6], ["train", 1, 1, 0]]
    assert on_ranks(run, 2) == [[*train, ["valid", 0, 1, 8], ["valid", 1, 1, 3]]] * 2
    lines = log_lines(capfd)
    assert len(lines) == 6 and "batch 6 per process, 12 global on 2 processes, 3 steps" in lines[0]
