"""Pickling for another process of the same job, lambdas and what a notebook defines included."""

import io
import pickle
import pkgutil
import sys
from typing import Any

import cloudpickle
import torch

from fastbatch.utils.log import logger


class Pickler(cloudpickle.Pickler):
    """A cloudpickle pickler that sends the classes from fastai's `mk_class` by name, despite their wrong `__module__`.

    cloudpickle would send a copy, and fastai's loop would not catch a copy of `CancelFitException`.
    """

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "fastcore.basics":
            class_name = obj.__name__
            for name, module in list(sys.modules.items()):
                if name.startswith("fastai.") and vars(module).get(class_name) is obj:
                    return pkgutil.resolve_name, (f"{name}:{class_name}",)
        if isinstance(obj, io.TextIOWrapper) and obj.closed:  # as `CSVLogger` keeps after a fit
            return type(None), ()
        return super().reducer_override(obj)


def dumps(obj: Any) -> bytes:
    """Return `obj` as bytes for `pickle.loads`."""
    buffer = io.BytesIO()
    Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(obj)
    return buffer.getvalue()


def pack(obj: Any) -> bytes:
    """Return `obj` as bytes for `unpack`. It is slower than `dumps`, and meant for objects that may be on a GPU."""
    buffer = io.BytesIO()
    # torch's default, protocol 2, stores bytes as text: half as long again, and refused from 4 GiB.
    torch.save(obj, buffer, pickle_module=sys.modules[__name__], pickle_protocol=pickle.HIGHEST_PROTOCOL)
    return buffer.getvalue()


def unpack(data: bytes | memoryview) -> Any:
    """Return the object that was packed, with its tensors on the CPU: the receiver must not use the sender's GPU."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def picklable_error(error: BaseException) -> BaseException:
    """Return a copy of `error` that survives pickling, or else a `RuntimeError` with its type and text."""
    try:
        copied: BaseException = pickle.loads(dumps(error))
    except Exception:  # unpickling calls the constructor of the user's exception, which may raise anything
        logger.debug("A %s cannot be pickled, so it is sent as text.", type(error).__name__, exc_info=True)
        return RuntimeError(f"{type(error).__name__}: {error}")
    return copied
