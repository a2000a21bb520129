"""Deciding whether the learner's loss is a mean or a sum, and checking that decision as training goes on."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastbatch.distributed.single_rank import CollectiveError
from fastbatch.step.handlers import DeclaredWeight, Handlers
from fastbatch.step.losses.library import has_sum_reduction, is_library_loss
from fastbatch.step.losses.probe import Probe
from fastbatch.step.losses.problems import LossProblem
from fastbatch.step.out_of_memory import is_out_of_memory
from fastbatch.utils import nested, rng
from fastbatch.utils.log import logger

T = TypeVar("T")
# The loss is checked in every one of the first steps, and then now and again: an ignored target may turn up late.
_FIRST_STEPS, _CHECK_EVERY = 100, 10


class Reduction:
    """What is known of how a learner's loss reduces a batch. It outlives the steps, and warns at most once."""

    def __init__(self) -> None:
        self.handlers = Handlers([])
        self.problem: LossProblem | None = None  # the one that the user has been warned of
        self.warned_of_sizes = False  # of unequal slices, for a loss that gathers
        self.adds_by_rows = False  # what callbacks add to a loss with a declared weight is a mean over items
        self.has_trained = False  # so the checks that need a graph have run, and validation need not guess
        self._logged: set[tuple[str, str]] = set()
        self._reset(None)

    def _reset(self, loss_func: Any) -> None:
        self._loss_func, self.in_library = loss_func, is_library_loss(loss_func)
        self._name: str = getattr(loss_func, "__qualname__", type(loss_func).__name__)
        self.gathers = False  # the loss calls a collective, such as all_gather
        self.may_clamp = True  # where its declared weight is 0, the loss may divide by 1 instead
        self.sample: Any = None  # a row of the part that was probed last
        self._probed_as_sum: bool | None = None
        self._training = True
        self._steps = {True: 0, False: 0}  # by `training`, since ranks run different numbers of validation batches

    def track(self, loss_func: Any) -> None:
        """Forget what was found out if the learner now has another loss function."""
        if loss_func is not self._loss_func:
            self._reset(loss_func)

    def start_step(self, learn: Any) -> None:
        """Count a step, and catch up with changes to the learner's callbacks and loss function."""
        self.handlers = self.handlers.refreshed(learn)
        self.track(learn.loss_func)
        self._training = bool(learn.training)
        self._steps[self._training] += 1

    @property
    def check_due(self) -> bool:
        """Whether to check the loss in this step. Checks end with the first warning."""
        steps = self._steps[self._training]
        return self.problem is None and (steps <= _FIRST_STEPS or not steps % _CHECK_EVERY)

    @property
    def is_sum(self) -> bool:
        """Whether the loss is a sum over items: as probed, or else as its `reduction` argument says."""
        if self.gathers:
            return False
        return has_sum_reduction(self._loss_func) if self._probed_as_sum is None else self._probed_as_sum

    def warn(self, problem: LossProblem) -> None:
        """Warn of `problem`, unless there has been a warning already."""
        if self.problem is None:
            self.problem = problem
            self.log_once(f"its reduction is unknown ({problem.name}), so it is not checked any further")
            warnings.warn(problem.value, stacklevel=2)

    def log_once(self, finding: str, exc_info: bool = False) -> None:
        """Log a `finding` about the loss, the first time that it is made."""
        if (self._name, finding) not in self._logged:
            self._logged.add((self._name, finding))
            logger.debug("Loss %s: %s", self._name, finding, exc_info=exc_info)

    def estimate_weight(self, learn: Any, declared: DeclaredWeight) -> float | None:
        """Return the declared weight ahead of the loss, or None if its function needs what is not computed yet."""
        try:
            return declared.weight_of(learn)
        except Exception:  # a real fault is raised when `PartLoss.review` calls the function again
            self.log_once("LossWeightCallback's function fails this early, so it is asked again later", exc_info=True)
            return None

    def _probing(self, experiment: Callable[[], T]) -> T | None:
        """Return `experiment()`, or None if the loss fails in it. The random state is left as it was."""
        is_declared = self.handlers.declared is not None
        try:
            with rng.fork_rng(0, cuda=True):
                return experiment()
        except CollectiveError:
            if is_declared:
                self.warn(LossProblem.WEIGHT_AND_COLLECTIVE)
            else:
                self.log_once("probing shows that it calls a collective, so all ranks are weighted alike")
                self.gathers = True
        except Exception as error:  # the real call has worked, so this loss only fails on other selections of rows
            self.log_once("it cannot be probed, since it fails on a selection of rows", exc_info=True)
            if not is_declared and not is_out_of_memory(error):  # a declared weight is trusted
                self.warn(LossProblem.NOT_A_MEAN)
        return None

    def check(self, learn: Any, rows: int) -> bool:
        """Probe a loss with no declared weight, if that is due. Return whether `sample` now comes from this part."""
        if self.gathers and not learn.training:  # it needs the whole batch, and this is a micro-batch
            self.warn(LossProblem.NOT_A_MEAN)
        if self.in_library:
            self.log_once("it is a library loss, so its own arguments give its reduction and what it divides by")
        if self.in_library or self.gathers or not (self.check_due or self._probed_as_sum is None):
            return False
        previous_sample = self.sample
        if problem := self._probing(lambda: self._find_problem(Probe(learn, rows))):
            self.warn(problem)
        return self.sample is not previous_sample

    def _find_problem(self, probe: Probe) -> LossProblem | None:
        """Decide between mean and sum, and return what speaks against both. If nothing does, keep a `sample`."""
        learn = probe.learn
        is_sum, adds_up = probe.reduction()
        if self._probed_as_sum is None and is_sum is not None:
            self._probed_as_sum = is_sum
            self.log_once(f"it is no library loss, and was probed: it is weighted as a {'sum' if is_sum else 'mean'}")
        if self.problem is not None:
            return None
        from_model = (
            probe.uses_model_terms() if learn.training else not self.has_trained and probe.uses_scalar_outputs()
        )
        if from_model:
            return LossProblem.IN_MODEL
        if not adds_up or (self.sample is not None and not probe.combines_with(self.sample)):
            return LossProblem.NOT_A_MEAN
        if learn.loss.isfinite():
            self.sample = probe.sample()
        return None

    def check_declared(self, learn: Any, rows: int, declared: DeclaredWeight) -> None:
        """Probe, if that is due, whether the loss is a mean over its declared weight."""
        if (confirmed := declared.is_confirmed()) is not None:
            self.log_once("the model computes it, and its labels are counted")
            if not confirmed:
                self.warn(LossProblem.UNKNOWN_FORMULA)
            return
        self.log_once("what it divides by is declared by LossWeightCallback")
        if not self.check_due:
            return
        agrees = self._probing(lambda: Probe(learn, rows).divides_by(partial(self.estimate_weight, learn, declared)))
        callbacks_may_divide = not self.handlers.events.isdisjoint(("after_loss", "before_backward"))
        if agrees is False and not callbacks_may_divide:
            self.warn(LossProblem.OTHER_WEIGHT)

    def probe_with_samples(self, learn: Any, rows: int, samples: list[Any]) -> None:
        """Probe the loss on the learner's batch together with the `samples` of other ranks."""
        if self._probing(lambda: all(map(Probe(learn, rows).combines_with, samples))) is False:
            self.warn(LossProblem.NOT_A_MEAN)

    def lacks_labels(self, learn: Any, rows: int) -> bool:
        """Whether a NaN loss is a 0/0 of this part alone, and not a fault that the whole batch would show too."""
        outputs = (t for t in nested.tensors(learn.pred) if t.shape[:1] == (rows,))
        if not all(t.isfinite().all() for t in nested.tensors(learn.xb)):
            return False
        if any(t.is_floating_point() and (t.isnan() | t.isposinf()).any() for t in outputs):  # -inf is a mask
            return False
        if self.sample is not None and all(t.ndim for t in nested.tensors(learn.pred)):
            spoils = self._probing(lambda: Probe(learn, rows).spoils(self.sample))
            if spoils is not None:
                return not spoils
        # A NaN target may mark a missing label, but then some target is missing in every row.
        missing = [t.isnan() for t in nested.tensors(learn.yb) if t.is_floating_point()]
        return all(mask.all(0).any() for mask in missing if mask.any())
