"""Working out how a loss reduces a batch, which decides the weight of each part.

`LossWeightCallback` may declare the weight. Otherwise library.py knows the losses of torch and fastai, and probe.py
tries any other on selections of rows. reduction.py chooses among these, and keeps the result between steps.
part_loss.py applies it to one part, and uses graph.py to read what callbacks have added to the loss. When a loss
cannot be shown to divide exactly, training goes on with one of the warnings in problems.py.
"""

from fastbatch.step.losses.reduction import Reduction

__all__ = ["Reduction"]
