"""Running one batch in parts, with the same gradient as one pass over all of it.

A global batch is divided into a slice for each rank, and a slice may be divided into micro-batches. Either is a
*part*, and the batch is the *whole*. `Handlers.why_gather` chooses one of two ways to run them.

    step.py               `Step` leads one batch through either way: sync, backward, cancellations. Read it first.
    weighted.py           Each part has its own loss, which is multiplied by its share of the whole.
    gathered.py           Only the model call is divided, and the loss is computed on the whole.
    way.py                What those two have in common, and the messages for what neither can do.
    handlers.py           Which events the user's callbacks handle, and so which way a batch takes.
    known_losses.py       The losses of torch and fastai whose divisor is known.
    callback_backward.py  Gives a callback's own backward pass the gradient of the whole.
    joining.py            Joins the parts of a batch or of a model's output.
    parts.py              The arithmetic of shares.
    micro_batches.py      Cuts a batch or a slice into micro-batches, and into smaller ones when memory runs out.
    retry.py              What must be restored before a batch is run again.
    out_of_memory.py      Recognises a failed allocation, and frees what the attempt held.
    autocast.py           Keeps mixed precision right across micro-batches and errors.
    fast/                 fastai's step with less work on the host, for `FastStepCallback`.
"""
