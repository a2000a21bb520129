"""Batch sizes, workers, a shape log and exact multi-GPU training for fastai."""

# isort: off
from fastbatch.utils import import_warnings  # noqa: F401  (ahead of any import of fastai)
from fastbatch import tune  # noqa: F401  (adds diagnose, bs_find and workers_find to Learner)

# isort: on
from fastbatch import old_names  # noqa: F401  (lets pickles of earlier releases load)
from fastbatch.callback import to_fast  # noqa: F401  (adds to_fast to Learner)
from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.ddp.launching import launch
from fastbatch.callback.fast_step import FastStepCallback
from fastbatch.callback.loss_weight import LossWeightCallback
from fastbatch.callback.micro import MicroBatchCallback
from fastbatch.callback.resume import ResumeCallback
from fastbatch.callback.shapes import ShapeLogCallback
from fastbatch.callback.sizes import BatchSizeCallback
from fastbatch.callback.transformers import TransformersCallback
from fastbatch.callback.workers import WorkersCallback
from fastbatch.data.factories import dls_from_dblock, dls_from_dsets, rebatch
from fastbatch.distributed.local import local_only
from fastbatch.errors import ItemError, RankError
from fastbatch.loop import guards  # noqa: F401  (guards passes over our loaders)
from fastbatch.loop.gather import gather_batches
from fastbatch.sampler import DistributedBatchSampler

__all__ = [
    "BatchSizeCallback",
    "DDPCallback",
    "DistributedBatchSampler",
    "FastStepCallback",
    "ItemError",
    "LossWeightCallback",
    "MicroBatchCallback",
    "RankError",
    "ResumeCallback",
    "ShapeLogCallback",
    "TransformersCallback",
    "WorkersCallback",
    "dls_from_dblock",
    "dls_from_dsets",
    "gather_batches",
    "launch",
    "local_only",
    "rebatch",
]
