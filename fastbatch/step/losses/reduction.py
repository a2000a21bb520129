"""How a loss over a batch is made up of the losses over its parts."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastbatch.distributed.single import CollectiveError
from fastbatch.step.doubts import MESSAGES, Doubt
from fastbatch.step.handlers import DeclaredWeight, Handlers
from fastbatch.step.library_losses import is_library_loss, says_sum
from fastbatch.step.out_of_memory import is_out_of_memory
from fastbatch.step.probe import Probe
from fastbatch.utils import nested, rng

T = TypeVar("T")
_EVERY_STEP, _THEN_EVERY = 100, 10  # an ignored target need not turn up in the first batches


class Reduction:
    """What has been found out about a learner's loss. It warns once if a divided batch cannot be vouched for."""

    def __init__(self) -> None:
        self.handlers = Handlers([])
        self.doubt = Doubt.NONE  # the one that has been warned of
        self.warned_of_sizes = False  # of unequal slices for a loss that gathers
        self.terms_by_rows = False  # beside a declared weight, what callbacks add is a mean over rows
        self.has_trained = False  # so graphs have been read, which validation does not have
        self._loss_func: Any = None
        self._forget()

    def _forget(self) -> None:
        self.in_library = False
        self.gathers = False  # the loss is itself a collective of all ranks
        self.may_clamp = True  # where its declared weight is 0, the loss divides by 1
        self.sample: Any = None  # a row of the part that was last probed
        self._is_sum: bool | None = None
        self._steps, self._training = {True: 0, False: 0}, True  # by phase, so that ranks count training steps alike

    def follow(self, loss_func: Any) -> None:
        """Start anew if the learner has another loss."""
        if loss_func is not self._loss_func:
            self._forget()
            self._loss_func, self.in_library = loss_func, is_library_loss(loss_func)

    def start_step(self, learn: Any) -> None:
        """Another batch begins."""
        self.handlers = self.handlers.of(learn)
        self.follow(learn.loss_func)
        self._training = bool(learn.training)
        self._steps[self._training] += 1

    @property
    def due(self) -> bool:
        """Whether this is a step in which to check the loss."""
        steps = self._steps[self._training]
        return not self.doubt and (steps <= _EVERY_STEP or not steps % _THEN_EVERY)

    @property
    def is_sum(self) -> bool:
        """By trial, or else by the loss's `reduction`."""
        return not self.gathers and (says_sum(self._loss_func) if self._is_sum is None else self._is_sum)

    def warn(self, doubt: Doubt) -> None:
        """Only of the first doubt."""
        if doubt and not self.doubt:
            self.doubt = doubt
            warnings.warn(MESSAGES[doubt], stacklevel=2)

    def _trying(self, trial: Callable[[], T]) -> T | None:
        try:
            with rng.fork_rng(0, cuda=True):
                return trial()
        except CollectiveError:
            self.gathers = True
        except Exception as error:  # the real call has worked, so this loss cannot be tried on other rows
            if not is_out_of_memory(error):
                self.warn(Doubt.NOT_A_MEAN)
        return None

    def examine(self, learn: Any, rows: int) -> bool:
        """Probe the loss on the learner's batch if that is due. Returns whether `sample` is now from this batch."""
        if self.gathers and not learn.training:  # it wants the whole batch, and this is a piece
            self.warn(Doubt.NOT_A_MEAN)
        if self.in_library or self.gathers or not (self.due or self._is_sum is None):
            return False
        return bool(self._trying(lambda: self._examine(Probe(learn, rows))))

    def _examine(self, probe: Probe) -> bool:
        learn = probe.learn
        is_sum, plain = probe.reduction()
        self._is_sum = is_sum if self._is_sum is None else self._is_sum
        if self.doubt:
            return False
        if probe.uses_model_terms() if learn.training else not self.has_trained and probe.uses_scalar_outputs():
            self.warn(Doubt.IN_MODEL)
        elif not plain or (self.sample is not None and not probe.combines_with(self.sample)):
            self.warn(Doubt.NOT_A_MEAN)
        elif bool(learn.loss.isfinite()):
            self.sample = probe.sample()
            return True
        return False

    def check_declared(self, learn: Any, rows: int, declared: DeclaredWeight) -> None:
        """Probe, if that is due, whether the loss is a mean over its declared weight."""
        if not self.due:
            return
        try:
            with rng.fork_rng(0, cuda=True):
                agrees = Probe(learn, rows).divides_by(partial(declared.estimate, learn))
        except CollectiveError:
            self.warn(Doubt.WEIGHT_AND_COLLECTIVE)
        except Exception:  # the real call has worked, so this loss cannot be tried on other rows: the user's word holds
            return
        else:
            if not agrees and self.handlers.events.isdisjoint(("after_loss", "before_backward")):  # these may divide
                self.warn(Doubt.OTHER_WEIGHT)

    def compare(self, learn: Any, rows: int, samples: list[Any]) -> None:
        """Probe the loss on the learner's batch together with the `samples` of other ranks."""
        if self._trying(lambda: all(map(Probe(learn, rows).combines_with, samples))) is False:
            self.warn(Doubt.NOT_A_MEAN)

    def lacks_labels(self, learn: Any, rows: int) -> bool:
        """Whether a loss that is not finite is a 0/0 of this part alone. A fault would show in one process too."""
        outputs = (t for t in nested.tensors(learn.pred) if t.shape[:1] == (rows,))
        if not all(t.isfinite().all() for t in nested.tensors(learn.xb)):
            return False
        if any(t.is_floating_point() and (t.isnan() | t.isposinf()).any() for t in outputs):  # -inf is a mask
            return False
        if self.sample is not None and not any(not t.ndim for t in nested.tensors(learn.pred)):
            spoils = self._trying(lambda: Probe(learn, rows).spoils(self.sample))
            if spoils is not None:
                return not spoils
        # NaN may mark a missing label. Then some target is missing in every row.
        gaps = [t.isnan() for t in nested.tensors(learn.yb) if t.is_floating_point()]
        return all(gap.all(0).any() for gap in gaps if gap.any())
