"""Turning any Python value into plain data that `torch.load(weights_only=True)` opens. `decoding.py` turns it back.

A value becomes a *node*: a number or text stands for itself, and all else is a tuple that begins with its kind.
`Decoder._decode` lists the kinds and their fields. Nodes name their tensors by digest, so equal nodes mean equal
values, and equal tensors are stored once.
"""

import hashlib
import io
import logging
import pickle
import sys
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from inspect import isroutine
from pathlib import PurePath
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from fastai.data.core import DataLoaders, FilteredBase
from fastai.data.load import DataLoader
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils import data
from torch.utils.hooks import RemovableHandle

from fastbatch.checkpoint import stored_names
from fastbatch.data.epoch_seed import EpochSeed
from fastbatch.data.loader import PlannedLoader
from fastbatch.utils import nested, packages, rng
from fastbatch.utils.introspection import slot_names
from fastbatch.utils.tensors import detach_plain

Node = Any
SCALARS = (type(None), bool, int, float, str, torch.dtype, torch.Size)
#: What an unusual tensor, array or collection raises when it is read like an ordinary one.
UNREADABLE = (TypeError, ValueError, RuntimeError, AttributeError, LookupError)
_LONG = 64  # a collection with more members is stored as one tensor, if they allow it
_MAX_DEPTH = 64
_PARTS_PER_TENSOR = 50  # reading one takes as long as that many numbers
#: What a script makes anew each time it runs, and training does not alter.
_CONSTANTS = (
    type, ModuleType, partial, RemovableHandle, logging.Logger, np.memmap, DataLoaders, FilteredBase,
    data.Dataset,
)  # fmt: skip
#: Packages whose objects keep caches or native state, and cannot be put together from their attributes.
_OPAQUE_PACKAGES = {"pandas", "numpy", "pyarrow", "PIL", "matplotlib", "scipy", "fastprogress", "tqdm", "fastbatch"}
#: Classes of those packages, and of the standard library, that can.
_PLAIN_ANYWAY = {"Namespace", "UserDict", "UserList", EpochSeed.__name__}
MODULE_HOOKS = frozenset(name for name in vars(nn.Module()) if "hook" in name)


class Limits(NamedTuple):
    """The most that one value may hold. A part is a number, a text, an object or a collection."""

    parts: float = np.inf
    bytes: float = np.inf


UNLIMITED, NARROW, WIDE = Limits(), Limits(2000, 2**24), Limits(400_000)


class TooLargeError(Exception):
    """A value has more parts or bytes than its `Limits` allow."""


@dataclass
class Encoded:
    """The node of one value, with the tensors that it names and the parts that it leaves out."""

    node: Node = None
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by digest; they are not copied
    constants: dict[str, Node] = field(default_factory=dict)  # by path: what the script makes, such as a function
    opaque: dict[str, str] = field(default_factory=dict)  # by path, the class of what cannot be stored
    parts: int = 0
    size: int = 0


def equal(a: Node, b: Node) -> bool:
    """Whether two nodes stand for equal values. Unlike `==`, it tells 1 from 1.0 and True."""
    return type(a) is type(b) and (a is b or a == b)


def digest_of(tensor: Tensor) -> str:
    """Return a short text that is equal for tensors of equal type, shape and bytes."""
    flat = detach_plain(tensor).to_dense().cpu().resolve_conj().resolve_neg().reshape(-1)
    content = hashlib.sha1(f"{tensor.dtype} {tuple(tensor.shape)}".encode(), usedforsecurity=False)
    if flat.numel():
        dense = flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)
        content.update(dense.view(torch.uint8).numpy().data)
    return content.hexdigest()[:24]


def class_name(kind: type) -> str:
    """Return the name under which a class is stored, and a rerun finds it."""
    return stored_names.EPOCH_SEED_CLASS if kind is EpochSeed else f"{kind.__module__}:{kind.__qualname__}"


def view_of(tensor: Tensor) -> tuple[Any, ...] | None:
    """Return a key that is equal for tensors that are the same memory, as a parameter and its `.data` are."""
    if is_lazy(tensor):
        return None
    t = detach_plain(tensor)
    ordinary = t.layout == torch.strided and not (t.is_nested or t.is_meta) and t.numel()
    return (t.device, t.data_ptr(), t.dtype, t.shape, t.stride()) if ordinary else None


def attributes_of(obj: Any) -> dict[str, Any]:
    """Return an object's attributes and slots, except a module's hooks. A loader has only what decides its order."""
    kind: Any = type(obj)
    if kind is PlannedLoader:
        return {stored_names.EPOCH_SEED_ATTRIBUTE: obj.dl_state.epoch_seed}
    if issubclass(kind, DataLoader | data.DataLoader):
        return {name: value for name, value in vars(obj).items() if name in ("rng", "generator")}
    held = {name: getattr(obj, name) for name in slot_names(kind) if hasattr(obj, name)} | getattr(obj, "__dict__", {})
    return {name: held[name] for name in held if name not in MODULE_HOOKS} if issubclass(kind, nn.Module) else held


def hooks_of(module: nn.Module) -> list[dict[Any, Any]]:
    """Return the dicts in which a module keeps its hooks."""
    return [table for name in MODULE_HOOKS if isinstance(table := vars(module).get(name), dict)]


def is_plain_class(kind: Any) -> bool:
    """Whether an object of this class is nothing but its attributes."""
    package = packages.package_of(kind)
    foreign = (package in sys.stdlib_module_names or package in _OPAQUE_PACKAGES) and kind.__name__ not in _PLAIN_ANYWAY
    return kind is SimpleNamespace or (kind.__new__ is object.__new__ and not foreign)


def _can_be_built(obj: Any) -> bool:
    """Whether setting its attributes on a blank object gives the same object again."""
    if issubclass(type(obj), DataLoader | data.DataLoader | PlannedLoader) or hasattr(type(obj), "__del__"):
        return False
    return not (isinstance(obj, nn.Module) and any(hooks_of(obj)))


def named_in(node: Node, *kinds: str) -> set[str]:
    """Return the digests, paths or names that the nodes of these `kinds` hold, anywhere in `node`."""
    if type(node) is tuple and len(node) > 1 and node[0] in kinds and type(node[1]) is str:
        return {node[1]} | named_in(node[2:], *kinds)
    parts = node.values() if type(node) is dict else node if type(node) in (tuple, list) else ()
    return {name for part in parts if type(part) in (tuple, list, dict) for name in named_in(part, *kinds)}


def digests_in(node: Node) -> set[str]:
    """Return the digests of the tensors that `node` needs."""
    return named_in(node, "tensor", "array", "pickled")


def member_path(path: str, key: Node, position: int) -> str:
    """Return the path of the value under `key` in the dict at `path`."""
    return f"{path}[{key!r}]" if type(key) in (str, int) else f"{path}[key {position}]"


class Encoder:
    """Encodes values that may share objects. An object seen again becomes a reference to its first path."""

    def __init__(self, known: Mapping[str, Any], read_tensors: bool = True) -> None:
        """`known` are the objects, by path, that are stored elsewhere or not at all, such as the model's parameters."""
        self.objects: dict[str, Any] = dict(known)
        self.paths = {id(obj): path for path, obj in reversed(self.objects.items())}
        self.views = {view_of(t): path for path, t in known.items() if issubclass(type(t), Tensor) and view_of(t)}
        self.read_tensors = read_tensors  # without it, all digests are empty
        self._found, self._limits, self._depth = Encoded(), UNLIMITED, 0

    def encode(self, value: Any, path: str, limits: Limits = UNLIMITED) -> Encoded:
        """Encode the value at `path`, or raise `TooLargeError`."""
        if type(value) in SCALARS:
            return Encoded(value)
        self._found, self._limits, self._depth = Encoded(), limits, 0
        count = len(self.objects)
        try:
            self._found.node = self._node(value, path)
        except BaseException:
            self._forget_all_but(count)
            raise
        return self._found

    def _forget_all_but(self, count: int) -> None:
        while len(self.objects) > count:
            self.paths.pop(id(self.objects.popitem()[1]), None)

    def _count(self, parts: int = 0, size: int = 0) -> None:
        self._found.parts += parts
        self._found.size += size
        if self._found.parts > self._limits.parts or self._found.size > self._limits.bytes or self._depth > _MAX_DEPTH:
            raise TooLargeError

    def _node(self, x: Any, path: str) -> Node:
        kind = type(x)  # `isinstance` would believe a stand-in's `__class__`
        self._count(parts=1)
        if kind in SCALARS:
            return x
        if id(x) in self.paths:
            return "same", self.paths[id(x)]
        if issubclass(kind, np.generic):
            return "number", str(x.dtype), x.tobytes().hex()
        if issubclass(kind, Enum):
            return "enum", class_name(kind), x.name
        if issubclass(kind, PurePath):
            return "path", str(x)
        if kind is bytes:
            self._count(size=len(x))
            return "bytes", x.decode("latin-1")
        if kind is complex:
            return "complex", x.real, x.imag
        if kind is torch.device:
            return "device", x.type
        if kind in (range, slice):
            return kind.__name__, [self._node(part, path) for part in (x.start, x.stop, x.step)]
        if not issubclass(kind, tuple | frozenset):
            self.objects[path], self.paths[id(x)] = x, path
        self._depth += 1
        node = self._compound(x, path)
        self._depth -= 1
        return node

    def _compound(self, x: Any, path: str) -> Node:
        kind = type(x)
        if issubclass(kind, Tensor):
            return self._tensor(x, path)
        if kind is np.ndarray:
            return self._array(x, path)
        if issubclass(kind, list | tuple | set | frozenset | deque | dict):
            return self._collection(x, path)
        if rng.is_generator(x):
            device = x.device.type if kind is torch.Generator else None
            state = None if rng.is_global(x) else self._node(rng.generator_state(x), f"{path} state")
            return "generator", class_name(kind), device, state
        if kind is weakref.ref:
            return "weak reference", self._node(x(), f"{path}()")
        of_fastai = packages.package_of(kind) in ("fastai", "fasttransform", "plum")
        is_transform = of_fastai and callable(x) and not issubclass(kind, nn.Module)
        if isroutine(x) or issubclass(kind, _CONSTANTS) or is_transform or x is sys.stdout or x is sys.stderr:
            named = x.func if kind is partial else x if isroutine(x) or issubclass(kind, type) else kind
            self._found.constants[path] = node = "constant", str(getattr(named, "__qualname__", kind.__name__))
            return node
        return self._object(x, path) if kind is PlannedLoader or is_plain_class(kind) else self._unknown(x, path)

    def _keep(self, tensor: Tensor) -> str:
        self._count(parts=_PARTS_PER_TENSOR, size=tensor.numel() * tensor.element_size())
        digest = digest_of(tensor) if self.read_tensors else ""
        self._found.tensors[digest] = tensor
        return digest

    def _tensor(self, x: Tensor, path: str) -> Node:
        if is_lazy(x):
            return self._unknown(x, path)
        t = detach_plain(x)
        if (owner := self.views.get(view_of(t))) is not None:
            return "view", owner
        if t.is_meta or t.is_quantized or t.is_nested:
            return self._unknown(x, path)
        trainable = x.is_leaf and x.requires_grad
        grad = self._node(x.grad, f"{path}.grad") if trainable else None
        return "tensor", self._keep(t), class_name(type(x)), t.is_cpu, trainable, grad

    def _array(self, x: Any, path: str) -> Node:
        if x.dtype == object:
            self._count(parts=x.size // _LONG)
            return "array of objects", x.shape, self._collection(x.ravel().tolist(), path)
        if x.dtype.hasobject:
            return self._unknown(x, path)
        if x.nbytes > self._limits.bytes:
            raise TooLargeError
        content = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        digest = self._keep(torch.from_numpy(content if content.flags.writeable else content.copy()))
        return "array", digest, np.lib.format.dtype_to_descr(x.dtype), x.shape

    def _collection(self, x: Any, path: str) -> Node:
        if 8 * len(x) > self._limits.bytes:
            raise TooLargeError
        is_dict = isinstance(x, dict)
        members = self._as_one_tensor(x, path) if len(x) > _LONG else None
        if members is None and is_dict:
            keys = [self._key(key, f"{path} key {i}") for i, key in enumerate(x)]
            pairs = enumerate(zip(keys, x.values(), strict=True))
            members = "pairs", [(key, self._node(value, member_path(path, key, i))) for i, (key, value) in pairs]
        elif members is None:
            if self._limits.parts < np.inf and len(x) > 8:  # see at once what a long list of items would come to
                each = _PARTS_PER_TENSOR * sum(id(t) not in self.paths for t in nested.tensors(next(iter(x))))
                if each * len(x) > self._limits.parts:
                    raise TooLargeError
            members = "members", [self._node(member, f"{path}[{i}]") for i, member in enumerate(x)]
        held = {name: self._node(value, f"{path}.{name}") for name, value in getattr(x, "__dict__", {}).items()}
        factory = getattr(x, "default_factory", None) if is_dict else None
        extra = x.maxlen if isinstance(x, deque) else getattr(factory, "__name__", None)
        base = next(k for k in (list, tuple, set, frozenset, deque, dict) if isinstance(x, k))
        return "collection", base.__name__, class_name(type(x)), members, held, extra

    def _key(self, key: Any, path: str) -> Node:
        """Encode a dict's key. One that is `id(parameter)` is stored as a path, since ids differ in a rerun."""
        return ("id", self.paths[key]) if type(key) is int and key in self.paths else self._node(key, path)

    def _as_one_tensor(self, x: Any, path: str) -> Node | None:
        """Encode a long collection, such as a history, without a node for each member. None if it cannot be."""
        first = next(iter(x))
        if isinstance(x, dict) and type(first) is int and first in self.paths:
            return None
        if not isinstance(x, dict) and isinstance(first, np.number | Tensor) and len(set(map(type, x))) == 1:
            if isinstance(first, np.number):
                return "rows", self._array(np.array(list(x)), path), None
            if not first.ndim and id(first) not in self.paths and not isinstance(first, nn.Parameter):
                try:
                    with torch.no_grad():
                        return "rows", self._tensor(detach_plain(torch.stack(list(x))), path), class_name(type(first))
                except RuntimeError:  # they differ in shape or device
                    return None
        buffer = io.BytesIO()
        try:
            _PlainPickler(buffer, protocol=4).dump(dict(x) if isinstance(x, dict) else list(x))
        except pickle.PicklingError:
            return None
        return "pickled", self._keep(torch.frombuffer(bytearray(buffer.getbuffer()), dtype=torch.uint8))

    def _object(self, x: Any, path: str) -> Node:
        found, count = self._found, len(self.objects)
        before = dict(found.opaque)
        held = {name: self._node(value, f"{path}.{name}") for name, value in attributes_of(x).items()}
        own = packages.may_alter(packages.package_of(type(x))) or isinstance(x, nn.Module)
        if len(found.opaque) > len(before) and not own:
            # A library's object around a file or a thread, such as a log writer. Its numbers belong to this process.
            self._forget_all_but(count)
            found.opaque = {**before, path: type(x).__name__}
            return "opaque", type(x).__name__
        if not (buildable := _can_be_built(x)):
            found.constants[path] = "constant", type(x).__name__
        return "object", class_name(type(x)), held, buildable

    def _unknown(self, x: Any, path: str) -> Node:
        self._found.opaque[path] = type(x).__name__
        return "opaque", type(x).__name__


class _PlainPickler(pickle.Pickler):
    """A pickler that takes only Python's own numbers, text and collections, and so never names a class."""

    def reducer_override(self, obj: Any) -> Any:
        raise pickle.PicklingError
