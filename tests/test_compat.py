"""fastbatch/compat.py holds every private name of fastai and torch that we use. These fail first if one changes."""

import ast
import inspect
import zlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fastai.callback.core import Callback
from fastai.callback.schedule import ParamScheduler
from fastai.data.core import TfmdDL
from fastai.learner import Learner, Recorder
from fastai.losses import BaseLoss
from fastai.metrics import accuracy
from fastai.optimizer import Optimizer
from fastai.torch_core import TensorImage
from fastai.vision.core import PILImageBW
from torch.utils.data import DataLoader

import fastbatch
from fastbatch import compat, fastai_patches
from fastbatch.data.sources import stock
from tests.helpers.support import learner, points, stock_dls

CHANGED = "fastai or torch has changed this; update fastbatch/compat.py"
SIGNATURES = {"stage": ["f", "event_type", "ex", "final"], "event": ["event_name"]}


@pytest.mark.parametrize("step", compat.LOOP_METHODS)
def test_the_loop_calls_each_method_through_the_instance(step):
    name, learn, calls = compat.LOOP_METHODS[step], learner(stock_dls()), []
    assert hasattr(Learner, name), f"Learner.{name}: {CHANGED}"
    method = compat.loop_method(learn, step)
    assert list(inspect.signature(method).parameters) == SIGNATURES.get(step, []), f"Learner.{name}: {CHANGED}"
    setattr(learn, name, lambda *args: (calls.append(args), method(*args))[1])
    learn.fit(1)
    assert calls, f"Learner.{name}: {CHANGED}"
    if step == "stage":
        assert {args[1] for args in calls} == {"fit", "epoch", "train", "validate", "batch", "backward", "step"}, (
            CHANGED
        )


def test_a_copy_of_a_fastai_loader_has_its_own_fake_loader():
    dl = TfmdDL(points(8), bs=4, num_workers=0)
    clone = stock.clone(dl)
    clone.bs = 2
    assert (len(list(dl)), len(list(clone))) == (2, 4), CHANGED
    compat.set_stock_workers(clone, 3)
    assert (compat.stock_workers(dl), compat.stock_workers(clone)) == (0, 3), CHANGED


def test_the_type_probe_can_be_skipped():
    empty = TfmdDL([], num_workers=0)
    compat.skip_type_probe(empty)
    assert len(empty.new(points(8), bs=4)) == 2, CHANGED


def test_the_types_of_a_batch_can_be_noted_without_loading_an_item():
    items = [(TensorImage(torch.zeros(2)), 1, 2)] * 4
    probed, told = TfmdDL(items, num_workers=0), TfmdDL(None, num_workers=0)
    assert not compat.knows_types(probed) and probed.n_inp == 2 and compat.knows_types(probed), CHANGED
    compat.note_types(told, probed.one_batch())
    assert told.n_inp == 2 and type(told.decode((torch.zeros(2),) * 3)[0]) is TensorImage, CHANGED


def test_what_a_fastai_loader_notes_on_itself():
    dl = TfmdDL(points(8), bs=4, num_workers=0)
    assert list(dl) and dl.n_inp and vars(dl).keys() >= compat.LOADER_NOTES, CHANGED


def test_get_preds_sorts_by_the_pinned_list_after_the_pass():
    class Reverse(Callback):
        def after_validate(self):
            compat.pinned_order(self.dl).reverse()

    learn = learner(stock_dls())
    assert torch.equal(learn.get_preds(cbs=Reverse())[0], learn.get_preds()[0].flip(0)), CHANGED


def test_a_fastai_loader_keeps_the_order_of_its_last_pass():
    dl = TfmdDL(list(range(9)), bs=4, shuffle=True, num_workers=0)
    assert compat.last_order(dl) is None and torch.cat(list(dl)).tolist() == compat.last_order(dl), CHANGED


def test_the_recorders_metrics():
    learn = learner(metrics=accuracy)
    assert compat.recorder_metrics(learn.recorder, training=False) == [learn.recorder.loss, *learn.metrics], CHANGED
    assert compat.recorder_metrics(learn.recorder, training=True) == [], CHANGED


def test_write_counts_and_the_workers_of_a_torch_loader():
    tensor = torch.zeros(2)
    assert compat.write_count(tensor) < compat.write_count(tensor.add_(1)), CHANGED
    iterator = iter(DataLoader(points(4), num_workers=1, persistent_workers=True))
    assert compat.workers_alive(iterator), CHANGED
    compat.watch_workers(iterator, False), compat.watch_workers(iterator, True)
    compat.stop_workers(iterator)
    assert not compat.workers_alive(iterator) and compat.exit_codes(iterator) == [0], CHANGED


def test_tensor_types_image_modes_and_gradient_hooks():
    image = TensorImage(torch.zeros(2), note=1)
    plain = compat.retyped(image, torch.Tensor)
    assert type(plain) is torch.Tensor and not vars(plain) and plain.data_ptr() == image.data_ptr(), CHANGED
    assert compat.open_arguments(PILImageBW) == {"mode": "L"}, CHANGED
    weight = torch.zeros(2, requires_grad=True)
    weight.register_hook(abs)
    assert [f for hooks in compat.gradient_hooks(weight) for f in hooks.values()] == [abs], CHANGED


def test_the_recorder_reads_values_through_one_function():
    learn = learner(metrics=accuracy)
    with fastai_patches.reading_metrics_with(lambda value_of, metric: (metric.name, value_of(metric))):
        logged = learn.validate()
    assert logged == list(zip(["loss", "accuracy"], learn.validate(), strict=True)), CHANGED


def test_collectives_check_their_group_first():
    def check(group):
        raise LookupError(inspect.currentframe().f_back.f_code.co_name)

    x, old = torch.zeros(1), compat.replace_group_check(check)
    try:
        for name, args in {"all_reduce": [x], "all_gather": [[x], x], "get_world_size": []}.items():
            with pytest.raises(LookupError, match=name):
                getattr(dist, name)(*args, group=dist.ProcessGroup(dist.HashStore(), 0, 1))
    finally:
        compat.replace_group_check(old)


def test_autograd_nodes_are_numbered_as_they_are_made():
    first = compat.next_node_number()
    total = torch.ones(2, 3, requires_grad=True).sum()
    loss = total / 4
    numbers = [compat.node_number(total.grad_fn), compat.node_number(loss.grad_fn), compat.next_node_number()]
    assert numbers == [first, first + 1, first + 2], CHANGED


def test_a_torch_loader_can_forget_its_workers():
    dl = DataLoader(points(4), num_workers=1, persistent_workers=True)
    first = iter(dl)
    compat.forget_workers(dl)
    assert iter(dl) is not first, CHANGED


def test_no_other_module_uses_a_private_name():
    """A private attribute must be defined somewhere in the package, and nothing private comes from another one."""
    trees = {
        p: ast.parse(p.read_text()) for p in Path(fastbatch.__file__).parent.rglob("*.py") if p.name != "compat.py"
    }
    nodes = [(path.name, node) for path, tree in trees.items() for node in ast.walk(tree)]
    ours = {"_replace", "_asdict", "_fields", "_make", "_exit"}  # public in spite of their names
    ours |= {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {
        getattr(n, "attr", None) or n.id
        for _, n in nodes
        if isinstance(n, ast.Attribute | ast.Name) and isinstance(n.ctx, ast.Store)
    }
    used = [(file, node.attr) for file, node in nodes if isinstance(node, ast.Attribute) and node.attr not in ours]
    for file, node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.module.startswith("fastbatch"):
            used += [(file, name) for name in (*node.module.split("."), *(alias.name for alias in node.names))]
    private = [(file, name) for file, name in used if name in ("fake_l", "im") or (name[0] == "_" and name[:2] != "__")]
    assert private == [] and not any("Image.core" in ast.unparse(tree) for tree in trees.values())


def test_the_private_methods_that_a_fast_step_stands_in_for():
    assert hasattr(Learner, compat.BATCH_MOVER) and hasattr(Learner, compat.BATCH_SPLITTER), CHANGED
    assert hasattr(BaseLoss, compat.LOSS_INPUT_CAST) and hasattr(ParamScheduler, compat.SCHEDULE_SETTER), CHANGED
    assert all(hasattr(Optimizer, name) for name in compat.HYPER_SETTERS), CHANGED
    assert isinstance(compat.training_metrics_property(Recorder), property), CHANGED
    assert hasattr(TfmdDL, compat.BATCH_DECODER), CHANGED
    learn = learner(stock_dls())
    assert compat.delegates_only_to(learn.recorder, learn), CHANGED
    with compat.without_subclass_code():
        assert type(compat.retyped(torch.ones(1), TensorImage) + 1) is torch.Tensor, CHANGED


def test_the_class_of_a_parametrized_layer():
    layer = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    old, weight = type(layer), layer.weight
    compat.set_parametrized_class(layer, torch.nn.Linear, ["weight"])
    assert type(layer) is not old and vars(type(layer)).keys() == vars(old).keys(), CHANGED
    assert torch.equal(layer.weight, weight), CHANGED


def test_the_hooks_and_buffers_of_a_module():
    module, weight = torch.nn.CrossEntropyLoss(torch.ones(2)), torch.ones(2)
    module.weight = weight
    assert [t is weight for t in compat.own_buffers(module)] == [True] and not compat.has_hooks(module), CHANGED
    for register in (module.register_forward_hook, torch.nn.modules.module.register_module_forward_pre_hook):
        with register(print):
            assert compat.has_hooks(module), CHANGED


def test_pillows_core_decodes_the_rows_of_a_png():
    rows = zlib.compress(bytes([0, 10, 20, 0, 30, 40]))  # each row starts with the number of its filter
    assert compat.png_pixels(rows, (2, 2), "L", "RGB") == bytes(v for v in (10, 20, 30, 40) for _ in "RGB"), CHANGED
