"""Recognising a failed allocation, and freeing the memory that the failed attempt still holds."""

import gc
import traceback
from typing import Any

import torch
from torch import Tensor

_OUT_OF_MEMORY = (
    "out of memory",  # CUDA, MPS and XPU
    "can't allocate memory",  # torch's CPU allocator
    "not enough memory",  # the same on Windows
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "_ALLOCATION_FAILED",  # cuDNN 9
    "unable to find an engine",  # the same, when no convolution's workspace fits
    "std::bad_alloc",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation, on any device."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _OUT_OF_MEMORY)


def free_attempt(learn: Any, error: BaseException) -> None:
    """Release the tensors of a failed attempt, which the learner and the frames of `error` keep alive."""
    traceback.clear_frames(error.__traceback__)
    learn.pred = learn.loss_grad = None
    learn.loss = learn.loss.detach() if isinstance(getattr(learn, "loss", None), Tensor) else None
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()
