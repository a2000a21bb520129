"""The collate functions and batch transforms that are known to make each row of a batch from one item alone.

They are matched by exact type, since a subclass may do anything. Any other code sees only batches of the size that the
user has asked for.
"""

import sys
from functools import partial
from typing import Any

from fastai.data.load import DataLoader, fa_collate
from fastai.data.transforms import IntToFloatTensor, Normalize, ToTensor
from fastai.tabular.core import ReadTabBatch, TabDataLoader
from fastai.text.data import Pad_Chunk, Pad_Input
from fastai.vision import augment
from torch.utils.data import default_collate

_STACKING = (DataLoader.do_batch, DataLoader.create_batch, TabDataLoader.create_batch, fa_collate, default_collate)
_TRANSFORMS = (
    *(IntToFloatTensor, Normalize, ReadTabBatch, ToTensor),
    *(augment.Flip, augment.Dihedral, augment.Rotate, augment.Zoom, augment.Warp, augment.AffineCoordTfm),
    *(augment.Brightness, augment.Contrast, augment.Saturation, augment.Hue),
    *(augment.RandomResizedCropGPU, augment.RandomErasing),
)
_PADDING = (Pad_Chunk, Pad_Input)
_OF_TRANSFORMERS = (
    "default_data_collator",
    "DefaultDataCollator",
    "DataCollatorWithPadding",
    "DataCollatorForTokenClassification",
    "DataCollatorForMultipleChoice",
    "DataCollatorForSeq2Seq",
    "DataCollatorForLanguageModeling",
)


def is_row_wise(step: Any, may_pad: bool = False) -> bool:
    """Whether `step` is one of those. If it `may_pad`, so are those that pad rows to the longest in the batch."""
    known: list[Any] = [*_STACKING, *_TRANSFORMS]
    if may_pad:
        collators = sys.modules.get("transformers.data.data_collator")
        known += [*_PADDING, *(getattr(collators, name, None) for name in _OF_TRANSFORMERS)]
    step = step.func if type(step) is partial else step
    function, kind = getattr(step, "__func__", step), type(step)
    return any(each is function or each is kind for each in known)
