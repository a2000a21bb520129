"""The hook points, at which fastbatch runs code around fastai's own, and the order of those who use them.

fastai's events are not always enough: none fires after an exception, and none can run a forward pass twice. The hook
points nest like this:

    wrap_fit                          before_fit ... after_fit
      wrap_do_fit                     the epochs, between those two events
        wrap_epoch                    before_epoch ... after_epoch
          wrap_pass                   before_train ... after_train, or the same for validation
            wrap_all_batches          the loop over `learn.dl`, between those two events
              wrap_one_batch          before_batch ... after_batch
                wrap_do_one_batch     the forward pass, the loss and, in training, the update
"""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, ClassVar

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.loader_state import LoaderState

#: A part of the loop that takes no arguments.
Body = Callable[[], None]
#: `Learner.one_batch`, which takes the number of a batch and the batch.
OneBatch = Callable[[int, Any], None]
#: Any method of the learner.
Method = Callable[..., Any]
#: The methods that pass through `wrap_method`.
PUBLIC_METHODS = ("add_cbs", "export", "load", "predict", "show_results", "summary")


class Position(IntEnum):
    """A wrapper's place, from the outermost to the one next to fastai's own method."""

    FAST_LOADERS = auto()  # replaces `learn.dls`, before any other wrapper looks at them
    BUILTIN = auto()  # gives the others the pass's own loader, and repairs the learner after their errors
    DDP = auto()  # opens the communicator and the shared step, and shards the loader once it has its size
    RESUME = auto()  # inside DDP, since all ranks write a checkpoint together
    BATCH_SIZE = auto()  # outside `WorkersCallback`, so that this counts batches at the loader's own size
    DOUBLED = auto()  # outside MICRO_BATCH, so that a half that runs by itself can be divided further
    MICRO_BATCH = auto()  # inside DDP, so that it divides this rank's slice
    DEFAULT = auto()  # sees a batch as the model does: `wrap_do_one_batch` runs for each micro-batch
    TRANSFORMERS = auto()  # inside all that read `learn.model`, which it replaces until fastai calls it


class Wrapper:
    """Base class for objects that run code around parts of a learner's loop.

    A subclass overrides the hook points that it needs, and the others cost nothing. `inner` leads to the next wrapper
    by `position`, and in the end to fastai.
    """

    position: ClassVar[Position] = Position.DEFAULT

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        known = [name for name in vars(Wrapper) if name.startswith("wrap_")]
        if unknown := [name for name in vars(cls) if name.startswith("wrap_") and name not in known]:
            raise TypeError(f"{cls.__name__}.{unknown[0]} is not a hook point. Use one of {', '.join(known)}.")

    def wrap_fit(self, inner: Body) -> None:
        """Wrap a fit. `get_preds` and `validate` fire `before_fit` too, but do not come here."""
        inner()

    def wrap_do_fit(self, inner: Body) -> None:
        """Wrap the epochs of a fit. A `CancelFitException` from here ends it as usual."""
        inner()

    def wrap_epoch(self, inner: Body) -> None:
        """Wrap an epoch: a training pass and a validation pass."""
        inner()

    def wrap_pass(self, inner: Body, training: bool) -> None:
        """Wrap a pass over a loader: in a fit, or for `validate` and `get_preds`."""
        inner()

    def wrap_all_batches(self, inner: Body, training: bool) -> None:
        """Wrap the batches of a pass."""
        inner()

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        """Wrap a whole step on batch number `i`."""
        inner(i, b)

    def wrap_do_one_batch(self, inner: Body) -> None:
        """Wrap the forward pass, the loss and, in training, the update."""
        inner()

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        """Wrap the firing of an event to all callbacks."""
        inner(name)

    def wrap_method(self, inner: Method, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a call of one of the `PUBLIC_METHODS`."""
        return inner(*args, **kwargs)

    def after_planned_batch(self, iterator: EpochIterator) -> None:
        """Called after every `wrap_one_batch` for a batch of one of our loaders, even on an idle rank."""

    def adjust_loader(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        """Return `dl_state`, or a copy with other options, for a pass over `dl`. The outermost has the last word."""
        return dl_state

    @property
    def adjusts_loaders(self) -> bool:
        """Whether passes go through `adjust_loader`. If so, a stock loader is iterated by one of ours."""
        return type(self).adjust_loader is not Wrapper.adjust_loader
