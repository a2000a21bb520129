"""Names that are defined in `fastbatch.fastai_patches`."""

from fastbatch import fastai_patches
from fastbatch.fastai_patches import in_distrib_ctx, replace_barrier
from fastbatch.fastai_patches import without_gathers as no_gathers

__all__ = ["in_distrib_ctx", "no_gathers", "replace_barrier"]

fastai_patches.patch_lr_find_on_ranks()
