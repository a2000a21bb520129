"""Telling the libraries that we know from all other code, which counts as the user's wherever it is installed."""

import sys
from types import FunctionType
from typing import Any

#: Their code is not searched for a dataset's generators or compared with a checkpoint's, and their objects may stand
#: for files and threads. A name that scripts give to their own modules, such as `datasets`, must not be listed.
_LIBRARIES = sys.stdlib_module_names | {
    *("fastbatch", "fastai", "fastcore", "fastprogress", "fasttransform", "plum", "beartype", "typing_extensions"),
    *("torch", "torchaudio", "torchdata", "torchmetrics", "torchvision"),
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "matplotlib", "h5py", "spacy"),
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


def is_user_package(package: str) -> bool:
    """Whether `package` is a script, a notebook or any other code than that of the libraries that we know."""
    return package not in _LIBRARIES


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
