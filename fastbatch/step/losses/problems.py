"""The warnings for a loss whose parts may not add up to the whole, each with what the user can do about it."""

from enum import Enum

_DIVIDING = "sharing a batch among ranks or micro-batches can change its gradient"
_DECLARE = "add LossWeightCallback(fn), where fn(learn) returns"


class LossProblem(Enum):
    """A reason why a divided batch may not have the gradient of the whole. Its value is the text of the warning."""

    NOT_A_MEAN = (
        f"The loss is not a plain mean or sum over items, so {_DIVIDING}. If it divides by a count (tokens, boxes, "
        f"class weights), {_DECLARE} that count. If it adds a sum to a mean, as focal + Dice does, make both "
        'means: DiceLoss(reduction="mean"). If it compares items with each other, as a contrastive loss does, collect '
        "the embeddings of all ranks with torch.distributed.nn.functional.all_gather, and use no micro-batches."
    )
    IN_MODEL = (
        f"The model computes the loss, or a term of it, so fastbatch cannot see what it divides by, and {_DIVIDING}. "
        f"To make it exact, {_DECLARE} that number: len(learn.y) for a mean over items, or "
        "(learn.y != -100).sum() for a mean over labels."
    )
    IN_CALLBACK = (
        "A callback computes the loss, scales it by a count, or adds a term that is not a plain mean over items, so "
        f"{_DIVIDING}. To make it exact, write each term as a mean and {_DECLARE} what it divides by."
    )
    MIXED_TERMS = (
        "A callback adds a term to the loss that looks like a mean over items in some parts of the batch and not in "
        f"others, so {_DIVIDING}. Compute the term in `loss_func`, divided by the number that LossWeightCallback gives."
    )
    SECOND_LOSS = (
        "A callback calls backward on a loss that may not divide by the same number as the learner's loss, so "
        f"{_DIVIDING}. If it does, {_DECLARE} that number. If it is a mean over items, add it to learn.loss_grad in "
        "after_loss and leave backward to the learner."
    )
    NO_LABEL = (
        "The loss is not finite on a part of a batch whose inputs and outputs are finite, as when the part has no "
        f"label. That part was left out, and the others count by their items. To make it exact, {_DECLARE} what the "
        "loss divides by."
    )
    OTHER_WEIGHT = (
        f"The loss is not a mean over the number that LossWeightCallback gives, so {_DIVIDING}. Divide every term by "
        "that number, or by max(1, number). Add a term that is a mean over items in a callback's after_loss. A plain "
        "sum needs no LossWeightCallback."
    )
    WEIGHT_AND_COLLECTIVE = (
        "The loss communicates between ranks, and LossWeightCallback weights it too. If it divides by the count of all "
        "ranks, take out its all_reduce. If it gathers embeddings, remove LossWeightCallback and use no micro-batches."
    )
    AUTOGRAD_GRAD = (
        "A callback calls torch.autograd.grad, which gives the gradient of one rank's slice or one micro-batch, so "
        f"{_DIVIDING}. For the parameters, call backward and read `p.grad`. For a penalty on the gradient of the "
        "inputs, differentiate a sum over items, not a mean."
    )
    UNKNOWN_FORMULA = (
        "The model's loss is not seen to be a plain mean of cross-entropy or squared error over its labels, so "
        f"TransformersCallback can only guess what it divides by, and {_DIVIDING}. To make it exact, {_DECLARE} that "
        "number. A term over the whole batch, such as the balance of a mixture of experts, stays that of each part."
    )
