"""Turning the nodes of `encoding.py` back into values, in place wherever the script has made the object again.

No code is imported or unpickled. A class is looked up among those that the process already has, and only one whose
objects are nothing but their attributes is instantiated, without calling it.
"""

import io
import pickle
import random
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastbatch import compat
from fastbatch.checkpoint import stored_names
from fastbatch.checkpoint.state import encoding
from fastbatch.checkpoint.state.encoding import SCALARS, Node, class_name
from fastbatch.utils import rng
from fastbatch.utils.log import logger
from fastbatch.utils.tensors import detach_plain

#: The value of an attribute that does not exist.
ABSENT: Any = object()
_BASES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, deque, dict)}
_FACTORIES: dict[str, Any] = {**_BASES, "int": int, "float": float, "str": str}


class NotRebuiltError(Exception):
    """A stored value has a part that this process does not have, and that cannot be made from plain data."""


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Set an attribute, or remove it for `ABSENT`, without passing through the class's `__setattr__`."""
    if name == stored_names.EPOCH_SEED_ATTRIBUTE:
        obj, name = obj.dl_state, "epoch_seed"
    if not hasattr(obj, "__dict__") or type(getattr(type(obj), name, None)) is MemberDescriptorType:  # a slot
        object.__delattr__(obj, name) if value is ABSENT else object.__setattr__(obj, name, value)
    elif value is ABSENT:
        vars(obj).pop(name, None)
    else:
        vars(obj)[name] = value


class Decoder:
    """Decodes values that may share objects.

    In its methods, `path` is where a value belongs and `present` is what is there now, or `ABSENT`.
    """

    def __init__(
        self,
        live: encoding.Encoder,  # one that has encoded what the process holds now
        tensors: Mapping[str, Tensor],
        device: torch.device,  # for tensors that were not on the CPU
        replaced: Collection[str] = (),  # the paths at which the run had put in another tensor, not changed it
    ) -> None:
        self.live, self.objects = live, dict(live.objects)
        self.tensors, self.device, self.replaced = tensors, device, replaced
        self._classes: dict[str, Any] = {}

    def decode(self, node: Node, path: str, present: Any = ABSENT) -> Any:
        """Return the value of `node`. It is `present` itself if that could be updated in place."""
        if type(node) in SCALARS:
            return node
        if node[0] not in ("constant", "opaque") and self.live.paths.get(id(present)) != path:
            present = present if isinstance(present, tuple) else ABSENT  # it belongs to another place as well
        value = self.objects[path] = self._decode(node, path, present)
        return value

    def _decode(self, node: Node, path: str, present: Any) -> Any:
        match node:
            case "same", first_path:
                return self._referred_to(first_path)
            case "id", first_path:
                return id(self._referred_to(first_path))
            case "view", first_path:
                tensor = self._referred_to(first_path)
                alike = isinstance(present, Tensor) and encoding.view_of(present) == encoding.view_of(tensor)
                return present if alike else tensor.detach()
            case "weak reference", target:
                return weakref.ref(set() if target is None else self.decode(target, f"{path}()"))
            # These were not stored. A generator without state is a global one, which is restored with the others.
            case ("constant" | "opaque", name, *_) | ("generator", name, _, None):
                if present is ABSENT or present is None:
                    raise NotRebuiltError(name)
                return present
            case "number", dtype, content:
                return np.frombuffer(bytes.fromhex(content), dtype)[0]
            case "enum", name, member:
                if member not in getattr(kind := self._class(name, Enum), "__members__", ()):
                    raise NotRebuiltError(name)
                return kind[member]
            case "path", text:
                return Path(text)
            case "bytes", text:
                return text.encode("latin-1")
            case "complex", real, imaginary:
                return complex(real, imaginary)
            case "device", device_type:
                return torch.device("cpu") if device_type == "cpu" else self.device
            case "range", parts:
                return range(*parts)
            case "slice", parts:
                return slice(*(self.decode(part, path) for part in parts))
            case "generator", name, device_type, state:
                return self._generator(present, name, device_type, self.decode(state, f"{path} state"))
            case "tensor", digest, name, on_cpu, trainable, grad:
                return self._tensor(path, present, digest, name, on_cpu, trainable, grad)
            case "array", digest, dtype, shape:
                return self._array(path, present, digest, dtype, shape)
            case "array of objects", shape, members:
                values = self.decode(members, path)
                return np.fromiter(values, object, len(values)).reshape(shape)
            case "collection", base_name, name, members, attributes, maxlen_or_factory:
                return self._collection(path, present, _BASES[base_name], name, members, attributes, maxlen_or_factory)
            case "object", name, attributes, buildable:
                return self._object(path, present, name, attributes, buildable)
        raise ValueError(f"The checkpoint holds {path} in the unknown form {node[0]!r}. Upgrade fastbatch.")

    def decode_parts(self, node: Node, path: str, fallback: Callable[[], Any]) -> Any:
        """Return a new value. What cannot be rebuilt is taken from `fallback()`, entry by entry if it is a dict."""
        try:
            return self.decode(node, path)
        except NotRebuiltError as error:
            logger.debug("%s is not wholly restored, since this process cannot rebuild %s.", path, error)
        if node[:2] != ("collection", "dict") or node[3][0] != "pairs":
            return fallback()
        values = dict(fallback())
        for i, (key, part) in enumerate(node[3][1]):
            with suppress(NotRebuiltError):
                values[self.decode(key, f"{path} key {i}")] = self.decode(part, encoding.member_path(path, key, i))
        return values

    def _class(self, name: str, base: Any = object) -> Any:
        """Return the subclass of `base` that is stored as `name`, or None if this process has none."""
        if not self._classes:
            pending, seen = [object], {id(object)}
            while pending:
                for kind in type.__subclasses__(pending.pop()):
                    if id(kind) not in seen:
                        seen.add(id(kind))
                        pending.append(kind)
                        self._classes[class_name(kind)] = kind
            self._classes.update({class_name(type(obj)): type(obj) for obj in self.live.objects.values()})
        found = self._classes.get(name)
        return found if found is not None and issubclass(found, base) else None

    def _referred_to(self, path: str) -> Any:
        if path not in self.objects:
            raise NotRebuiltError(path)
        return self.objects[path]

    # Random generators

    def _generator(self, present: Any, name: str, device: str | None, state: Any) -> Any:
        if device not in (None, "cpu", self.device.type):
            raise NotRebuiltError(f"a generator on {device}")
        if class_name(type(present)) != name:
            present = self._new_generator(name, device, state)
        rng.set_generator_state(present, state)
        return present

    def _new_generator(self, name: str, device: str | None, state: Any) -> Any:
        if device is not None:
            return torch.Generator("cpu" if device == "cpu" else self.device)
        if name == class_name(random.Random):
            return random.Random()
        bits = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
        for kind in (np.random.Generator, np.random.RandomState):
            if name == class_name(kind) and state["bit_generator"] in bits:
                return kind(bits[state["bit_generator"]]())
        raise NotRebuiltError(name)

    # Tensors and arrays

    def _stored(self, digest: str) -> Tensor:
        if digest not in self.tensors:
            raise NotRebuiltError("a tensor that was too large to store")
        return self.tensors[digest]

    def _typed(self, tensor: Tensor, name: str) -> Tensor:
        kind = Tensor if name == class_name(Tensor) else self._class(name, Tensor) or Tensor
        if issubclass(kind, nn.Parameter):
            return nn.Parameter(tensor, requires_grad=False)
        return tensor if kind is Tensor else compat.retyped(tensor, kind)

    def _tensor(self, path: str, present: Any, digest: str, name: str, cpu: bool, trainable: bool, grad: Node) -> Any:
        held = present if isinstance(present, Tensor) and present.is_leaf else None
        if held is None or encoding.digest_of(held) != digest:
            stored = self._stored(digest)
            if held is not None and path not in self.replaced and self._can_write(detach_plain(held), stored):
                detach_plain(held).copy_(stored)
            else:
                held = self._typed(stored.to("cpu" if cpu else self.device, copy=True), name)
        if held.requires_grad != trainable:
            held.requires_grad_(trainable)
        if trainable:
            held.grad = None if grad is None else self.decode(grad, f"{path}.grad").to(held.device)
        return held

    def _can_write(self, target: Tensor, stored: Tensor) -> bool:
        view = encoding.view_of(target)
        own = view is not None and view not in self.live.views and 0 not in target.stride()
        alike = (target.shape, target.dtype, target.layout) == (stored.shape, stored.dtype, stored.layout)
        return own and alike and not target.is_inference()

    def _array(self, path: str, present: Any, digest: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        kind = np.lib.format.descr_to_dtype(dtype)
        alike = type(present) is np.ndarray and (present.dtype, present.shape) == (kind, shape)
        if alike and encoding.Encoder({}).encode(present, path).node[1] == digest:
            return present
        array = np.frombuffer(self._stored(digest).numpy().tobytes(), kind).reshape(shape)
        if not alike or path in self.replaced or not present.flags.writeable:
            return array.copy()
        present[...] = array
        return present

    # Collections and objects

    def _collection(
        self, path: str, present: Any, base: Any, name: str, members: Node, held: dict[str, Node], extra: Any
    ) -> Any:
        if base in (tuple, frozenset):
            values = self._members(path, present, members)
            kind = base if name == class_name(base) else self._class(name, base) or base
            # A named tuple of C, such as `torch.max` gives, cannot be made this way.
            return base(values) if hasattr(kind, "n_fields") else base.__new__(kind, values)
        if class_name(type(present)) != name or (base is deque and present.maxlen != extra):
            present = self._new_collection(base, name, extra)
        self.objects[path] = present
        values = self._members(path, present, members)
        present.clear()
        if base is dict:
            for key, value in values.items():
                present[key] = value
        else:
            (present.update if base is set else present.extend)(values)
        self._attributes(path, present, held)
        return present

    def _new_collection(self, base: Any, name: str, extra: Any) -> Any:
        kind = base if name == class_name(base) else self._class(name, base)
        if kind is None or (extra is not None and base is dict and extra not in _FACTORIES):
            raise NotRebuiltError(name)
        if kind is deque or kind is defaultdict:
            return deque(maxlen=extra) if kind is deque else defaultdict(_FACTORIES.get(extra))
        return next(k for k in kind.__mro__ if k.__module__ in ("builtins", "collections")).__new__(kind)

    def _members(self, path: str, present: Any, members: Node) -> Any:
        match members:
            case "pickled", digest:
                return _PlainUnpickler(io.BytesIO(self._stored(digest).numpy().tobytes())).load()
            case "rows", stacked, row_class:
                rows = self.decode(stacked, f"{path} rows")
                return list(rows) if row_class is None else [self._typed(row, row_class) for row in rows]
            case "members", nodes:
                now = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
                return [self.decode(node, f"{path}[{i}]", now.get(i, ABSENT)) for i, node in enumerate(nodes)]
        _, pairs = members
        values = {}
        for i, (key_node, node) in enumerate(pairs):
            key = self.decode(key_node, f"{path} key {i}")
            values[key] = self.decode(node, encoding.member_path(path, key_node, i), dict.get(present, key, ABSENT))
        return values

    def _object(self, path: str, present: Any, name: str, held: dict[str, Node], buildable: bool) -> Any:
        if class_name(type(present)).partition(":")[2] != name.partition(":")[2]:
            kind = self._class(name)
            if not buildable or kind is None or not encoding.is_plain_class(kind) or hasattr(kind, "__del__"):
                raise NotRebuiltError(name.partition(":")[2])
            present = kind.__new__(kind)
            if issubclass(kind, nn.Module):
                nn.Module.__init__(present)
        self.objects[path] = present
        self._attributes(path, present, held)
        return present

    def _attributes(self, path: str, obj: Any, held: dict[str, Node]) -> None:
        now = encoding.attributes_of(obj)
        for name, node in held.items():
            set_attribute(obj, name, self.decode(node, f"{path}.{name}", now.get(name, ABSENT)))


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"A checkpoint may not name {module}.{name}.")
