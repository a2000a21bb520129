"""Carrying on where a killed run stopped."""

# %% ../../nbs/survival.ipynb #api
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastai.callback.core import CancelEpochException
from fastai.callback.progress import CSVLogger
from fastai.torch_core import default_device
from fastcore.foundation import L

from fastbatch import checks, rng, signals
from fastbatch.callback._hooks import Inner
from fastbatch.callback.base import HookedCallback, say
from fastbatch.callback.ddp import DDPCallback
from fastbatch.checkpoint import files, knobs, settings, state
from fastbatch.checkpoint.script import Script, script_of
from fastbatch.data.feed import Feed
from fastbatch.data.passes import Pass
from fastbatch.distributed.agreement import checksum
from fastbatch.patches import patched


@dataclass
class _Fit:
    """The fit under way."""

    slot: files.Slot
    settings: dict[str, Any]
    saved: dict[str, Any] | None  # the checkpoint that is yet to be restored
    knobs: dict[str, Any]  # as they stood at the start
    fresh: bool  # it has no checkpoint yet
    stop: bool = False  # SIGTERM has come
    before_validation: tuple[dict[str, Any], float] | None = None  # a snapshot, and the checksum of its weights


class ResumeCallback(HookedCallback):
    """Writes checkpoints, and continues from the last one when the same script is run again."""

    depth, reshapes = 10, True  # inside DDPCallback, whose ranks it needs

    def __init__(
        self,
        path: str | os.PathLike[str],  # A folder for the checkpoints of this script
        every: int = 500,  # Training steps between checkpoints
        **unknown: Any,
    ) -> None:
        checks.known_options("ResumeCallback", unknown, ["path", "every"])
        self.path, self.every = path, checks.whole_number("every", every)
        self.folder = Path(path).expanduser().absolute()
        self._fit: _Fit | None = None
        self._seed: int | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "learn":  # `fit(cbs=)` attaches it after the call has begun
            self._seed = rng.chosen_seed()

    def wrap_fit(self, inner: Inner, *args: Any, **kwargs: Any) -> Any:
        self._seed = rng.chosen_seed()  # before DDPCallback gives each rank a seed of its own
        return inner(*args, **kwargs)

    def wrap_stage(self, inner: Inner, body: Inner, name: str, *rest: Any) -> None:
        saved = self._fit.saved if self._fit is not None and self.hooks.fitting else None
        if name == "fit" and self.hooks.fitting:
            self._run_fit(lambda: inner(body, name, *rest))
        elif saved is not None and name == "epoch" and self.learn.epoch < saved["epoch"]:
            self._pass_over_epoch(saved)
        elif saved is not None and name == "train":
            # As late as the body of the pass, so that `before_train` cannot reset what has been restored.
            with patched(self.hooks, first_turn=saved["step"], before_pass=lambda: self._restore(saved)):
                inner(body, name, *rest)
        elif self._fit is not None and self._fit.fresh and self.hooks.fitting and name == "train":
            with patched(self.hooks, before_pass=self._write_start):
                inner(body, name, *rest)
        else:
            inner(body, name, *rest)

    # Starting

    def _on_first_rank(self, action: Callable[[], Any]) -> Any:
        """Only rank 0 touches the folder, which other nodes may not see."""
        return action() if self.hooks.team is None else self.hooks.team.from_first("a checkpoint", action)

    def _run_fit(self, fit: Inner) -> None:
        with ExitStack() as stack:
            self._on_first_rank(lambda: stack.enter_context(files.locked(self.folder)))
            script, current = self._find_checkpoint()
            stack.enter_context(patched(self, _fit=current))
            script.interrupted = True
            if current.saved is not None and current.saved["finished"]:
                self.learn.model.to(getattr(self.learn.dls, "device", default_device()))  # as `before_fit` would
                self._replay_epochs(current.saved["epoch"] + 1)
                self._restore(current.saved)
                say(f"This fit has already finished. Its result was loaded from {self.path}.")
            else:
                stack.enter_context(self._catching_sigterm(current))
                if current.saved is not None:
                    say(f"Resuming at epoch {current.saved['epoch']}, step {current.saved['step']}, from {self.path}.")
                fit()
                self._write(self._snapshot(None))
            script.fit, script.interrupted = script.fit + 1, False
        if current.stop:  # it came too late to cut anything short
            raise signals.terminated()

    def _find_checkpoint(self) -> tuple[Script, _Fit]:
        learn, hooks = self.learn, self.hooks
        train: Feed = hooks.loaders.for_pass(learn.dls.loaders[0], training=True).feed
        with rng.aside(0, cuda=True):  # a stock loader would load an item for this in the first step, resumed or not
            getattr(learn.dls, "n_inp", None)
        loaders = zip(("training", "validation"), learn.dls.loaders, strict=False)
        lr_factor = next((cb.lr_factor for cb in learn.cbs if isinstance(cb, DDPCallback)), 1.0)

        def beginning() -> tuple[int | None, Any]:
            return self._seed, (checksum(learn.model.parameters()), train.clock.peek())

        script = script_of(learn, self.folder, lambda: Script(self.folder, *self._on_first_rank(beginning)))
        fingerprints = {role: hooks.loaders.fingerprint(dl) for role, dl in loaders}
        now = self._on_first_rank(lambda: settings.settings_of(learn, train, fingerprints, lr_factor, script.seed))
        slot, saved = script.find(now, lambda slot: self._on_first_rank(slot.read), train.shard)
        return script, _Fit(slot, now, saved, knobs.read(learn), fresh=saved is None)

    def _pass_over_epoch(self, saved: dict[str, Any]) -> None:
        """Callbacks still hear that the epoch begins, as they may unfreeze or resize then. Its row is shown again."""
        learn = self.learn
        with suppress(CancelEpochException):
            learn("before_epoch")
        rows = saved["recorder"]["values"]
        if learn.epoch < len(rows) and not any(isinstance(cb, CSVLogger) and cb.append for cb in learn.cbs):
            learn.logger(L(learn.epoch, *rows[learn.epoch], *["-"] * learn.recorder.add_time))

    def _replay_epochs(self, count: int) -> None:
        """Of a finished fit, for the user's callbacks that change the data. One with a `before_fit` may need it."""
        for epoch in range(count):
            self.learn.epoch = epoch
            for cb in self.learn.cbs.sorted("order"):
                own = str(getattr(inspect.getattr_static(cb, "before_epoch", None), "__module__", "fastai."))
                if not own.startswith("fastai.") and inspect.getattr_static(cb, "before_fit", None) is None:
                    with suppress(CancelEpochException):
                        cb("before_epoch")

    def _restore(self, saved: dict[str, Any]) -> None:
        assert self._fit is not None
        self._fit.saved, team = None, self.hooks.team
        for dl, clock in zip(self.learn.dls.loaders, saved["clocks"], strict=False):
            self.hooks.loaders.feed(dl).clock.set_state(clock)
        state.restore(self.learn, saved, *((team.rank, team.world) if team else (0, 1)))
        knobs.turn(self.learn, saved["turned"])
        if (
            not saved["finished"]
            and (now := knobs.describe_transforms(self.learn.dls.loaders[0])) != saved["transforms"]
        ):
            raise ValueError(
                f"The run in {self.path} had come to the transforms {saved['transforms']}, and this one has {now}. "
                "Let the callback that replaces them do so in `before_epoch`, or give it `state_dict` and "
                "`load_state_dict`."
            )

    # Saving

    def _write_start(self) -> None:
        """By the first checkpoint, Ctrl-C may have left the model half trained, or the fit have overwritten a file."""
        assert self._fit is not None
        self._fit.fresh = False
        self._write({**self._snapshot(None), "finished": False, "untrained": True})

    def after_turn(self, turn: Pass) -> None:
        fit, team = self._fit, self.hooks.team
        if fit is None or turn.task is None or not self.hooks.fitting or self.hooks.stages[:-1] != ["fit", "epoch"]:
            return
        stop = fit.stop if team is None else team.stopping
        if turn.layout.training:
            step, due = turn.task.index + 1, self.learn.train_iter % self.every == 0
            if stop or due or step == self.learn.n_iter:
                snapshot = self._snapshot(turn)
                if step == self.learn.n_iter:
                    fit.before_validation = snapshot, checksum(self.learn.model.parameters())
                if stop or due:
                    self._write(snapshot)
        elif stop:
            # Validation is redone. If a callback has swapped the weights for it, stopping waits for the next step.
            snapshot, weights = fit.before_validation or ({}, None)
            unchanged = snapshot.get("epoch") == self.learn.epoch and weights == checksum(self.learn.model.parameters())
            if stop := self._on_first_rank(lambda: unchanged):
                self._write(snapshot)
        if stop:
            say(f"Stopped by SIGTERM. Run the same command again to go on from {self.path}.", mid_pass=True)
            raise signals.terminated()

    def _snapshot(self, turn: Pass | None) -> dict[str, Any]:
        """All but the weights and the optimizer, after a turn of training, or between passes."""
        learn, team = self.learn, self.hooks.team
        assert self._fit is not None
        for wrapper in self.hooks.wrappers:
            wrapper.settle()
        clocks = [self.hooks.loaders.feed(dl).clock.get_state() for dl in learn.dls.loaders]
        own = state.rank_state(learn)
        return {
            "settings": self._fit.settings,
            "finished": turn is None,
            "turned": knobs.turned(learn, self._fit.knobs),
            "transforms": knobs.describe_transforms(learn.dls.loaders[0]),
            "epoch": learn.epoch,
            "step": 0 if turn is None or turn.task is None else turn.task.index + 1,
            "clocks": clocks if turn is None else [turn.clock_state, *clocks[1:]],
            "ranks": [own] if team is None else team.exchange("a checkpoint", own),
            **state.shared_state(learn),
        }

    def _write(self, snapshot: dict[str, Any]) -> None:
        assert self._fit is not None
        slot = self._fit.slot
        self._on_first_rank(lambda: slot.write({**snapshot, **state.trained_state(self.learn)}))

    @contextmanager
    def _catching_sigterm(self, fit: _Fit) -> Iterator[None]:
        """Note the signal, and leave it to `after_turn`, where all ranks can act on it together."""
        team = self.hooks.team

        def note() -> None:
            fit.stop = True
            if team is not None:
                team.wants_to_stop = True

        try:
            with signals.on_sigterm(note):
                yield
        finally:
            if team is not None:
                fit.stop = fit.stop or team.stopping
                team.wants_to_stop = team.stopping = False
