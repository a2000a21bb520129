"""Surviving out-of-memory errors without changing the batch size."""

# %% ../../nbs/survival.ipynb #api
from contextlib import ExitStack
from typing import Any, Literal

import torch

from fastbatch.distributed.sync_bn import find_sync_bn_layers, trains_batch_norm
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Body, Position
from fastbatch.output import say
from fastbatch.step.micro_batches import MicroBatching, MicroBatchRunner, is_stateful
from fastbatch.step.step import Step
from fastbatch.utils import checks
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched

_MIN_BS_OF_BATCH_NORM = 16


class MicroBatchCallback(MicroBatching, HookedCallback):
    """Divides each batch into micro-batches that fit in memory. The update is the same, except with BatchNorm."""

    position = Position.MICRO_BATCH

    def __init__(
        self,
        micro_bs: int | Literal["auto"] = "auto",  # Items in a micro-batch; "auto" halves it when memory runs out
        min_bs: int | None = None,  # The least size to which "auto" shrinks in training: 16 with BatchNorm, else 1
        **unknown: Any,
    ) -> None:
        checks.known_options("MicroBatchCallback", unknown, ["micro_bs", "min_bs"])
        self.micro_bs = (
            micro_bs if micro_bs == "auto" else checks.whole_number("micro_bs", micro_bs, also=', or "auto"')
        )
        self.min_bs = None if min_bs is None else checks.whole_number("min_bs", min_bs)
        fixed = None if self.micro_bs == "auto" else int(self.micro_bs)
        self.sizes = {"train": fixed, "valid": fixed}
        self._runner: MicroBatchRunner | None = None
        self._gradients_held = True

    def before_fit(self) -> None:
        self._gradients_held = True  # an earlier fit may have left some

    def check_sync_bn(self, synchronised: bool) -> None:
        """Refuse "auto" together with SyncBatchNorm."""
        if self.micro_bs == "auto" and (synchronised or find_sync_bn_layers(self.learn.model)):
            raise ValueError(
                'micro_bs="auto" cannot be used with SyncBatchNorm: ranks that cut their batches into different '
                "numbers of micro-batches would hang. Give micro_bs a number, or use sync_bn=False."
            )

    def wrap_do_one_batch(self, inner: Body) -> None:
        learn, hooks = self.learn, self.hooks
        if learn.training and self._runner is not None:  # a callback runs the learner's step once more
            with patched(self._runner.step, micro_update=None), patched(self, _runner=None):
                inner()
            return
        with ExitStack() as stack:
            if (step := hooks.step if learn.training else None) is None:  # or else the ranks share it
                step = stack.enter_context(hooks.new_step())
                stack.enter_context(step.computing())
            runner = MicroBatchRunner(step, inner)
            stack.enter_context(patched(self, _runner=runner))
            self._run(runner)

    def _run(self, runner: MicroBatchRunner) -> None:
        step, rows, phase = runner.step, runner.rows, "train" if runner.training else "valid"
        size = self.sizes[phase] or rows
        if size < rows:
            self._require_stateless(f"micro_bs={size} would cut a batch of {rows}")
        held, self._gradients_held = self._gradients_held, self._gradients_held or runner.training
        runner.run(size, self._smaller, held or (runner.training and self._left_by_callbacks(step)))
        if (self.sizes[phase] or rows) < size:
            outcome = f"{phase} batches now run in micro-batches of at most {self.sizes[phase]}"
            say(f"Out of memory with {size} items: {outcome}.", mid_pass=True)
        if runner.training and step.way.divided:
            self._tell_of_batch_norm(step, rows)
        if runner.training and len(self.learn.yb):
            runner.update()
            self._gradients_held = False

    def _tell_of_batch_norm(self, step: Step, rows: int) -> None:
        """Say how many items BatchNorm's statistics cover, once for each size of micro-batch."""
        subject, count = f"BatchNorm at {self.sizes['train']}", step.way.micro_batches
        if subject in step.said or (count == 1 and step.forward_syncs) or not trains_batch_norm(self.learn.model):
            return
        step.said.add(subject)
        covered = -(-rows // count) * (step.comm.world if step.forward_syncs else 1)
        say(
            f"BatchNorm takes its statistics over {covered} items at a time, not over the whole batch, so the update "
            "differs. Few items can cost much accuracy; BnFreeze() keeps the statistics of frozen layers.",
            mid_pass=True,
        )

    def _left_by_callbacks(self, step: Step) -> bool:
        """Whether a callback has called backward since the last step, so that there are gradients to keep."""
        if step.handlers.events.isdisjoint(("before_batch", "after_batch")):
            return False
        grads = [p.grad for p in named_parameters(self.learn).values() if p.grad is not None]
        return bool(grads) and bool(torch.stack([grad.any().to(grads[0].device) for grad in grads]).any())

    def _smaller(self, size: int, error: BaseException) -> int:
        """Return the size to try after `size` has run out of memory, or explain why there is none."""
        phase = "train" if self.learn.training else "valid"
        if size == 1:
            raise torch.OutOfMemoryError(
                f"Not even one item fits in memory ({phase}), so micro-batches cannot help. Use smaller inputs, a "
                "smaller model or mixed precision."
            ) from error
        if self.micro_bs != "auto":
            raise torch.OutOfMemoryError(
                f'{size} items do not fit in memory with micro_bs={self.micro_bs}. Lower it, or use "auto".'
            ) from error
        self._require_stateless(f"A batch of {size} does not fit in memory", torch.OutOfMemoryError, error)
        smaller = -(-size // 2)
        if phase == "train" and self._runner is not None:
            smaller = max(smaller, self._least_size(self._runner.rows, size, error))
        self.sizes[phase] = smaller
        return smaller

    def _least_size(self, rows: int, failed: int, error: BaseException) -> int:
        """Return the least size that cuts `rows` into micro-batches of `min_bs` or more, unless that has `failed`."""
        has_batch_norm = trains_batch_norm(self.learn.model)
        min_bs = self.min_bs or (_MIN_BS_OF_BATCH_NORM if has_batch_norm else 1)
        least = -(-rows // max(1, rows // min_bs))
        if least >= failed:
            why = "BatchNorm would take its statistics over so few items that the model learns worse. " * has_batch_norm
            raise torch.OutOfMemoryError(
                f"{failed} items do not fit in memory, and smaller micro-batches would have fewer than {min_bs}. {why}"
                "Use smaller inputs, a smaller model or mixed precision, or lower MicroBatchCallback(min_bs=)."
            ) from error
        return least

    def _require_stateless(self, what: str, kind: type[Exception] = ValueError, cause: Any = None) -> None:
        if is_stateful(self.learn.model):
            raise kind(
                f"{what}, but this model cannot be split: it is stateful (it has a `reset` method, as an RNN does), so "
                "each row goes on from the batch before. Use a smaller bs, val_bs or seq_len, and GradientAccumulation "
                "to keep the size of the update."
            ) from cause
