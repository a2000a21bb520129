"""Every private name of fastai, torch and Pillow that fastbatch relies on. tests/test_compat.py checks them."""

import inspect
from collections.abc import Callable, Collection, Iterable, Sized
from contextlib import AbstractContextManager
from copy import copy
from multiprocessing import forkserver
from types import SimpleNamespace
from typing import Any

import psutil
import torch
from fastai.callback.schedule import combine_scheds
from fastai.learner import _ConstantFunc
from fastcore.basics import GetAttr
from fasttransform.cast import explode_types
from PIL import Image
from torch import _C, Tensor
from torch.distributed import distributed_c10d
from torch.nn.utils import parametrize

#: The private methods of `Learner` that fastbatch wraps or calls, under short names.
LOOP_METHODS = {
    "stage": "_with_events",  # runs a body between a `before_` and an `after_` event
    "compute": "_do_one_batch",  # forward, loss and, in training, the update
    "update": "_do_grad_opt",  # backward, optimizer step and zeroing
    "event": "_call_one",
    "backward": "_backward",
    "step": "_step",
}
#: The private attributes that a fastai loader sets on itself as it runs. No item depends on them.
LOADER_NOTES = frozenset({"_DataLoader__idxs", "_device", "_n_inp", "_types"})
#: The attribute in which a fastai loader keeps the stand-in that it hands to torch.
LOADER_ENGINE = "fake_l"
#: The attributes in which fastai's and torch's loaders keep the iterator of a pass, even once it has been left.
LOADER_ITERATORS = frozenset({"it", "_iterator"})
#: The function in `fastai.learner` through which `Recorder` reads the value of a metric.
METRIC_READER = "_maybe_item"
#: The method of a loader through which `Interpretation.plot_top_losses` decodes a batch.
BATCH_DECODER = "_pre_show_batch"
#: The method with which a flattened loss moves the class axis of an input to the end, and makes it a `TensorBase`.
LOSS_INPUT_CAST = "_contiguous"
#: The methods with which `Learner.one_batch` moves a batch to the model's device, and splits it into `xb` and `yb`.
BATCH_MOVER, BATCH_SPLITTER = "_set_device", "_split"
#: The methods through which `ParamScheduler`, and then the optimizer, set a hyperparameter.
SCHEDULE_SETTER, HYPER_SETTERS = "_update_val", ("set_hyper", "_set_hyper")
_FOREACH = ("add_", "addcdiv_", "addcmul_", "div", "mul_", "sqrt", "sqrt_", "zero_")
#: torch's operations on lists of tensors, such as `foreach.add_`.
foreach = SimpleNamespace(**{name: getattr(torch, f"_foreach_{name}") for name in _FOREACH})
_COMBINED_SCHEDULE = combine_scheds([1.0], [float]).__code__


def loop_method(learn: Any, step: str) -> Callable[..., Any]:
    """Return the learner's method for a key of `LOOP_METHODS`, with any wrappers that it has now."""
    method: Callable[..., Any] = getattr(learn, LOOP_METHODS[step])
    return method


def stock_workers(dl: Any) -> int:
    """Return a fastai loader's worker count. Its own `num_workers` attribute is a stride, and always reads 1."""
    return int(dl.fake_l.num_workers)


def set_stock_workers(dl: Any, count: int) -> None:
    """Set a fastai loader's worker count."""
    dl.fake_l.num_workers = count


def detach_engine(dl: Any) -> None:
    """Give a shallow copy of a fastai loader its own `_FakeLoader`. The shared one would read from the original."""
    dl.fake_l = copy(dl.fake_l)
    dl.fake_l.d = dl.fake_l.default = dl
    dl.fake_l.dataset = dl.fake_l
    vars(dl).pop("_DataLoader__idxs", None)


def skip_type_probe(dl: Any) -> None:
    """Stop a fastai loader with no items from loading one to learn its types, as `new` otherwise does."""
    vars(dl).setdefault("_n_inp", 1)
    vars(dl).setdefault("_types", None)


def knows_types(dl: Any) -> bool:
    """Whether a fastai loader already knows the types and the number of inputs of its batches."""
    return "_n_inp" in vars(dl) and "_types" in vars(dl)


def note_types(dl: Any, batch: Any) -> None:
    """Tell a fastai loader the types and number of inputs in `batch`, so that it loads no item to find them out."""
    vars(dl).setdefault("_n_inp", max(1, len(batch) - 1) if isinstance(batch, list | tuple) else 1)
    vars(dl).setdefault("_types", explode_types(batch))


def pinned_order(dl: Any) -> list[Any] | None:
    """Return the list by which `get_preds` will sort its rows after the pass, if `dl` was made for that."""
    get_idxs = inspect.getattr_static(dl, "get_idxs", None)
    return get_idxs.o if isinstance(get_idxs, _ConstantFunc) and isinstance(get_idxs.o, list) else None


def last_order(dl: Any) -> list[Any] | None:
    """Return the indices that a fastai loader drew for its last pass, or None if it has not kept them."""
    order = vars(dl).get("_DataLoader__idxs")
    return list(order) if isinstance(order, Sized) and isinstance(order, Iterable) else None


def recorder_metrics(recorder: Any, training: bool) -> list[Any]:
    """Return the metrics that fastai's `Recorder` accumulates in a phase, without the smoothed training loss."""
    return list(recorder._train_mets[1:] if training else recorder._valid_mets)


def fused_adamw(
    params: Any, grads: Any, grad_averages: Any, square_averages: Any, steps: Any, **hyperparameters: float
) -> None:
    """Run torch's fused AdamW. `steps` count this step already, and are not changed."""
    numbers: dict[str, Any] = {name: float(value) for name, value in hyperparameters.items()}
    torch._fused_adamw_(
        params, grads, grad_averages, square_averages, [], steps, amsgrad=False, maximize=False, **numbers
    )


def training_metrics_property(kind: Any) -> Any:
    """Return the property in which a `Recorder` class lists what it accumulates in training."""
    return kind._train_mets


def combined_schedules(schedule: Any) -> tuple[Tensor, Any] | None:
    """Return the bounds of the phases, and their schedules, if `combine_scheds` has made `schedule`."""
    if getattr(schedule, "__code__", None) is not _COMBINED_SCHEDULE:
        return None
    cells = dict(zip(schedule.__code__.co_freevars, schedule.__closure__, strict=True))
    return (cells["pcts"].cell_contents, cells["scheds"].cell_contents) if cells.keys() >= {"pcts", "scheds"} else None


def delegates_only_to(cb: Any, learn: Any) -> bool:
    """Whether a callback looks for an attribute that it lacks in `learn`, and nowhere else."""
    return type(cb).__getattr__ is GetAttr.__getattr__ and cb._default == "learn" and cb.learn is learn


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs any hook: its own, or one that was registered for all modules."""
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(vars(module)[name] or vars(torch.nn.modules.module)[f"_global{name}"] for name in tables)


def own_buffers(module: torch.nn.Module) -> Iterable[Tensor | None]:
    """Return the buffers of `module` itself, without the search that `buffers` makes."""
    return module._buffers.values()


def without_subclass_code() -> AbstractContextManager[Any]:
    """Inside the block, operations on a subclass of `Tensor` skip its `__torch_function__`."""
    context: AbstractContextManager[Any] = _C.DisableTorchFunctionSubclass()
    return context


def write_count(tensor: Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return 0 if tensor.is_inference() else int(tensor._version)


def stop_workers(iterator: Any) -> None:
    """End the workers of a torch loader's iterator now, though they ignore the SIGTERM that torch sends in the end."""
    for worker in iterator._workers:
        worker.terminate = worker.kill
    iterator._shutdown_workers()  # which does nothing while Python exits
    for worker in iterator._workers:
        del worker.terminate
        worker.kill()
        worker.join()


def keep_workers(loader: Any, iterator: Any) -> None:
    """Make the workers that a torch loader has just started persistent.

    Had it started them so, with pinning, torch up to 2.12 would hold two descriptors for each until Python exits, and
    then wait five seconds for each that is alive.
    """
    vars(loader).update(persistent_workers=True, _iterator=iterator)
    iterator._persistent_workers = True


def preload_in_fork_server(module: str) -> None:
    """Have the fork server import `module` if it has yet to start, besides those that the user has asked for."""
    server: Any = vars(forkserver)["_forkserver"]
    forkserver.set_forkserver_preload(list(dict.fromkeys([*server._preload_modules, module])))


def workers_alive(iterator: Any) -> bool:
    """Whether all the workers of a torch loader's iterator are running."""
    try:  # a killed process counts as alive until the last of its threads has ended
        return all(w.is_alive() and psutil.Process(w.pid).status() != psutil.STATUS_ZOMBIE for w in iterator._workers)
    except psutil.NoSuchProcess:
        return False


def exit_codes(iterator: Any) -> list[int | None]:
    """Return the exit code of each worker of a torch loader's iterator, or None for one that is running."""
    return [worker.exitcode for worker in iterator._workers]


def watch_workers(iterator: Any, on: bool) -> None:
    """Set whether torch raises an error, wherever the main thread is, as soon as one of these workers dies."""
    if on and not iterator._worker_pids_set:
        _C._set_worker_pids(id(iterator), tuple(worker.pid for worker in iterator._workers))
    elif iterator._worker_pids_set and not on:
        _C._remove_worker_pids(id(iterator))
    iterator._worker_pids_set = on


def gradient_hooks(tensor: Tensor) -> list[dict[int, Any]]:
    """Return the dicts in which torch keeps the gradient hooks of a tensor. Changing them changes the hooks."""
    return [table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table]


def forget_workers(dl: Any) -> None:
    """Keep a shallow copy of a torch loader from using the original's persistent workers."""
    dl._iterator = None


def open_arguments(kind: Any) -> dict[str, Any]:
    """Return the arguments that `create` of a fastai image class passes to `load_image`."""
    return dict(kind._open_args)


def png_pixels(compressed: bytes, size: tuple[int, int], own_mode: str, mode: str) -> bytes:
    """Do as `Image.frombytes(...).convert(mode).tobytes()`, whose Python code takes long for a small image."""
    core, whole = vars(Image)["core"], (0, 0, *size)
    image, decoder = core.new(own_mode, size), core.zip_decoder(own_mode, own_mode)
    decoder.setimage(image, whole)
    if decoder.decode(compressed) != (-1, 0):
        raise ValueError("The data is damaged, or ends before the image does.")
    encoder = core.raw_encoder(mode, mode)
    encoder.setimage(image if own_mode == mode else image.convert(mode), whole)
    pixels: bytes = encoder.encode(size[0] * size[1] * len(mode))[2]
    return pixels


def retyped(tensor: Tensor, kind: type) -> Tensor:
    """Return `tensor` as a `kind`, without its attributes. fastai replaces `as_subclass` with one that copies them."""
    result: Tensor = _C.TensorBase.as_subclass(tensor, kind)
    return result


def set_parametrized_class(layer: Any, kind: type, names: Collection[str]) -> None:
    """Give a layer of `kind` the class that torch makes for it when the tensors with these `names` are parametrized."""
    layer.__class__ = kind
    if names:
        parametrize._inject_new_class(layer)
    for name in names:
        parametrize._inject_property(layer, name)


def replace_group_check(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """Set the function that each call of `torch.distributed` first passes its group to, and return the old one."""
    names = vars(distributed_c10d)
    old: Callable[[Any], bool] = names["_rank_not_in_group"]
    names["_rank_not_in_group"] = check
    return old


def default_store() -> Any:
    """Return the key-value store through which the ranks have met."""
    return distributed_c10d._get_default_store()


def function_of(node_class: Any) -> Any:
    """Return the `torch.autograd.Function` whose nodes are of this class."""
    return node_class._forward_cls


def node_number(node: Any) -> int:
    """Return a number that is higher for an autograd node that was made later."""
    return int(node._sequence_nr())


def next_node_number() -> int:
    """Return the `node_number` of the next autograd node that this thread makes."""
    return int(_C._autograd._get_sequence_nr())
