"""What `fast_images` runs in place of fastai's image pipeline."""
