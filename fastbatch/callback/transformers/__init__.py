"""Training models that take a mapping and compute their own loss, as those of Hugging Face do.

    callback.py    `TransformersCallback`, which ties the other two to ranks, micro-batches and exports.
    feeder.py      Passes mapping batches to the model, and its logits to fastai's metrics and predictions.
    model_loss.py  Stands in for `loss_func`, and works out what the model's loss divides by.

An export holds copies of the last two, so they import only torch and fastai. No module imports transformers.
"""

from fastbatch.callback.transformers.callback import TransformersCallback

__all__ = ["TransformersCallback"]
