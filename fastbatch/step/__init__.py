"""Running one batch in parts, with the same gradient as one pass over all of it.

A global batch is divided into a slice for each rank, and a slice may be divided into micro-batches. Either is a
*part*. The loss of each part is multiplied by its share of the whole, so that the gradients add up to those of the
whole. The share of a mean is the part's *weight* (what its loss divides by: items, tokens, class weights) over the
total weight: with 3 labels in one part and 9 in the other, the shares are 1/4 and 3/4. The share of a sum is 1.

    parts.py             `Part`, and the arithmetic of shares. Read this first.
    weighted_step.py     `Step` follows one batch through fastai's events, and weights its loss.
    distributed_step.py  `DistributedStep` extends that to all ranks, with one sync in each step.
    micro_batches.py     `MicroBatchRunner` runs a batch or a slice in micro-batches.
    losses/              Whether a loss is a mean or a sum, and what it divides by.
    fast/                fastai's step with less work on the host, for `FastStepCallback`.
    handlers.py          Which events the user's callbacks handle. The others need no checks.
    extra_backward.py    Weights the backward passes that callbacks run themselves.
    model_call.py        Calls the model outside the loop, for a learner whose callback changes how it is called.
    retry.py             What must be restored before a batch is run again.
    out_of_memory.py     Recognises a failed allocation, and frees what the attempt held.
    autocast.py          Keeps mixed precision right across micro-batches and errors.
"""
