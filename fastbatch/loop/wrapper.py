"""The hook points: the places in a learner's loop at which fastbatch can run code around fastai's own.

fastai's events are not always enough. None fires after an exception, none can run a forward pass twice, and to a
callback `predict` looks like any `get_preds`. These are the hook points as they nest during a fit:

    wrap_fit_call                         Learner.fit
      wrap_fit                            before_fit ... after_fit
        wrap_epoch                        before_epoch ... after_epoch
          wrap_train, wrap_validate       before_train ... after_train, and the same for validation
            wrap_all_batches              the loop over `learn.dl`
              wrap_one_batch              moves the batch to the device, and splits it into `xb` and `yb`
                wrap_batch                before_batch ... after_batch
                  wrap_do_one_batch       the forward pass and the loss, and then, in training:
                    wrap_do_grad_opt      the next two between their events, and `zero_grad`
                      wrap_backward       `loss_grad.backward()`
                      wrap_opt_step       `opt.step()`
"""

from collections.abc import Callable
from typing import Any, ClassVar

from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.loader_state import LoaderState
from fastbatch.loop.order import Position

#: A part of the loop that takes no arguments.
Body = Callable[[], None]
#: Fires a `before_` event, runs the body that it is given, and fires the `after_` event.
WithEvents = Callable[[Body], None]
#: `Learner.one_batch`, which takes the number of a batch and the batch.
OneBatch = Callable[[int, Any], None]
#: A public method of the learner.
Method = Callable[..., Any]


def chain(*bodies: Body) -> Body:
    """Return a function that calls `bodies` in order."""

    def chained() -> None:
        for body in bodies:
            body()

    return chained


class Wrapper:
    """Base class for objects that wrap methods of a `Learner`, where fastai has no event.

    A subclass names its row of `Position`, and overrides the hook points that it needs. The others cost nothing.
    `inner` and `with_events` lead to the next wrapper of the same hook point, and in the end to fastai.
    """

    position: ClassVar[Position]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        known = [name for name in vars(Wrapper) if name.startswith("wrap_")]
        if unknown := [name for name in vars(cls) if name.startswith("wrap_") and name not in known]:
            raise TypeError(f"{cls.__name__}.{unknown[0]} is not a hook point. Use one of {', '.join(known)}.")

    # Stages. `with_events(body)` fires `before_x`, runs `body` and fires `after_x`. To run code outside the two events,
    # put it around that call. To run it between them, pass another body, as in `with_events(chain(mine, body))`.
    # The next wrapper wraps that body in turn, so its addition runs before `mine`.

    def wrap_fit(self, with_events: WithEvents, body: Body) -> None:
        """Wrap all the epochs of a fit. `get_preds` and `validate` fire `before_fit` too, but do not come here."""
        with_events(body)

    def wrap_epoch(self, with_events: WithEvents, body: Body) -> None:
        """Wrap an epoch: a training pass and a validation pass."""
        with_events(body)

    def wrap_train(self, with_events: WithEvents, body: Body) -> None:
        """Wrap a training pass."""
        with_events(body)

    def wrap_validate(self, with_events: WithEvents, body: Body) -> None:
        """Wrap a validation pass, in a fit or for `validate` and `get_preds`."""
        with_events(body)

    def wrap_batch(self, with_events: WithEvents, body: Body) -> None:
        """Wrap a batch of training or validation."""
        with_events(body)

    # Methods of the loop

    def wrap_all_batches(self, inner: Body) -> None:
        """Wrap the loop over `learn.dl`."""
        inner()

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        """Wrap a whole step on batch number `i`, with all its events."""
        inner(i, b)

    def wrap_do_one_batch(self, inner: Body) -> None:
        """Wrap the forward pass, the loss and, in training, the update."""
        inner()

    def wrap_do_grad_opt(self, inner: Body) -> None:
        """Wrap the update: the backward pass, the optimizer's step and `zero_grad`."""
        inner()

    def wrap_backward(self, inner: Body) -> None:
        """Wrap the backward pass, between `before_backward` and `after_backward`."""
        inner()

    def wrap_opt_step(self, inner: Body) -> None:
        """Wrap the optimizer's step, between `before_step` and `after_step`. The ranks' gradients are averaged by now.

        To skip the step, raise `CancelStepException`. Below `Position.DDP` all ranks must do so alike, so decide from
        the gradients or after a `hooks.comm.sync`.
        """
        inner()

    def wrap_with_events(self, inner: Method, body: Body, stage: str, *rest: Any) -> None:
        """Wrap the method that runs any stage between its events. It is inside all the hook points for stages."""
        inner(body, stage, *rest)

    def wrap_event(self, inner: Callable[[str], None], name: str) -> None:
        """Wrap the firing of an event to all callbacks."""
        inner(name)

    # Public methods of the learner

    def wrap_fit_call(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Wrap `Learner.fit`. A callback that is passed in `fit(cbs=)` is attached too late to get here."""
        return inner(*args, **kwargs)

    def wrap_predict(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Wrap `Learner.predict`."""
        return inner(*args, **kwargs)

    def wrap_show_results(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Wrap `Learner.show_results`."""
        return inner(*args, **kwargs)

    def wrap_summary(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Wrap `Learner.summary`."""
        return inner(*args, **kwargs)

    def wrap_save(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Wrap `Learner.save`."""
        return inner(*args, **kwargs)

    def wrap_load(self, inner: Method, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap `Learner.load`."""
        return inner(file, *args, **kwargs)

    def wrap_export(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Wrap `Learner.export`."""
        return inner(*args, **kwargs)

    def wrap_add_cbs(self, inner: Method, cbs: Any) -> Any:
        """Wrap `Learner.add_cbs`."""
        return inner(cbs)

    # The loader of a pass

    @property
    def adjusts_loaders(self) -> bool:
        """Whether passes go through `adjust_loader`. If so, a stock loader is iterated by one of ours."""
        return type(self).adjust_loader is not Wrapper.adjust_loader

    def adjust_loader(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        """Return the state for a pass over `dl`: `dl_state`, or a copy with other options."""
        return dl_state

    def before_planning(self) -> None:
        """Called after `before_train`, before the batches of the training pass are planned."""

    def first_step(self) -> int:
        """Return the step of the plan at which the coming training pass starts."""
        return 0

    def after_planned_batch(self, iterator: EpochIterator) -> None:
        """Called after a batch of one of our loaders, and after all its events. An idle rank is called too."""

    def flush_metrics(self) -> None:
        """Add to the metrics what would otherwise wait for the end of the pass. All ranks must call it."""
