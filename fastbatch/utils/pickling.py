"""Pickling for another process of the job. It takes lambdas and what a notebook defines, as cloudpickle does."""

import io
import pickle
import pkgutil
import sys
from typing import Any

import cloudpickle
import torch


class Pickler(cloudpickle.Pickler):
    """Also sends by name the classes that fastai makes with `mk_class`, which name the wrong module as their own.

    cloudpickle would send a copy, and fastai's loop would not catch a copy of `CancelFitException`.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "fastcore.basics":
            own = obj.__name__
            for name, module in list(sys.modules.items()):
                if name.startswith("fastai.") and vars(module).get(own) is obj:
                    return pkgutil.resolve_name, (f"{name}:{own}",)
        return super().reducer_override(obj)


def dumps(obj: Any) -> bytes:
    """What `pickle.loads` takes."""
    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return buffer.getvalue()


def pack(obj: Any) -> bytes:
    """What `unpack` takes. Slower than `dumps`, and for objects that may have tensors on a GPU."""
    buffer = io.BytesIO()
    torch.save(obj, buffer, pickle_module=sys.modules[__name__])
    return buffer.getvalue()


def unpack(data: bytes | memoryview) -> Any:
    """The object, with its tensors on the CPU: the sender's GPU is not the receiver's to use."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def portable(error: BaseException) -> BaseException:
    """A copy of `error` that can be sent, or else a `RuntimeError` with its text. Not every exception can be."""
    try:
        copied: BaseException = pickle.loads(dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copied
