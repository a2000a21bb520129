"""The `fast_images` option: a faster replacement for fastai's standard image pipeline."""
