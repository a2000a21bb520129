"""Telling the user's code from that of libraries."""

import sys
import sysconfig
from functools import cache
from types import FunctionType
from typing import Any

_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))
#: The libraries that we know. A name that scripts give to their own modules must not be listed.
_LIBRARIES = sys.stdlib_module_names | {
    *("fastbatch", "fastai", "fastcore", "fastprogress", "fasttransform", "plum", "beartype", "typing_extensions"),
    *("torch", "torchaudio", "torchdata", "torchmetrics", "torchvision"),
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "matplotlib", "h5py", "spacy"),
    *("boto3", "botocore", "dask", "fsspec", "librosa", "numba", "polars", "sympy", "xarray"),
    *("PIL", "albumentations", "cv2", "kornia", "skimage"),
    *("accelerate", "huggingface_hub", "peft", "timm", "tokenizers", "transformers", "tsai"),
    *("clearml", "comet_ml", "loguru", "mlflow", "neptune", "optuna", "rich", "tensorboardX", "tqdm", "wandb"),
}
#: The callbacks whose events never cancel, read gradients or change the loss, and whose state no checkpoint needs.
_KNOWN_CALLBACKS = {
    "ddp",
    "fast_step",
    "loss_weight",
    "micro",
    "resume",
    "shapes",
    "sizes",
    "to_fast",
    "transformers",
    "workers",
}


def package_of(definition: Any) -> str:
    """Return the name of the top-level package or module that defines a class or function.

    A callback of ours that is not in `_KNOWN_CALLBACKS` counts as a package of its own, and so is treated as a user's.
    """
    module = str(getattr(definition, "__module__", ""))
    if module.startswith("fastbatch.callback.") and module.split(".")[2] not in _KNOWN_CALLBACKS:
        return module
    return module.partition(".")[0]


def is_hugging_face_datasets(package: str) -> bool:
    """Whether `package` is that library. Scripts give its name to modules of their own too."""
    return package == "datasets" and "datasets.arrow_dataset" in sys.modules


def is_user_package(package: str) -> bool:
    """Whether `package` is a script, a notebook or any other code than that of the libraries that we know."""
    return package not in _LIBRARIES and not is_hugging_face_datasets(package)


@cache
def may_alter(package: str) -> bool:
    """Whether we may set the attributes of any plain object of `package`, which is so for the user's own modules.

    No list holds every library, and an installed one may keep a token, or the position of a pipe, in such an object.
    """
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = package != "__main__" and (file.startswith(_INSTALLED) or "-packages" in file)
    return is_user_package(package) and not is_installed


def _is_function_of(package: str, function: Any) -> bool:
    # Its globals tell where it was written: `functools.wraps` gives a patch the `__module__` of what it replaces.
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(package)


def is_fastai_function(function: Any) -> bool:
    """Whether `function` is defined in one of fastai's modules."""
    return _is_function_of("fastai.", function)


def is_torch_function(function: Any) -> bool:
    """Whether `function` is defined in one of torch's modules."""
    return _is_function_of("torch.", function)


def keeps_fastai_methods(obj: Any, *names: str) -> bool:
    """Whether these methods of `obj` are fastai's: not overridden, patched or set on the instance."""
    kind = type(obj)
    return all(is_fastai_function(getattr(kind, name, None)) for name in names) and vars(obj).keys().isdisjoint(names)
