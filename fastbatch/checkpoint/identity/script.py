"""Choosing the checkpoint in a folder that belongs to the fit that is about to start.

A script may call `fit` several times. Each call has its own files, which are numbered in the order of the calls.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastbatch.checkpoint.files import FitFiles
from fastbatch.checkpoint.identity import settings
from fastbatch.plan import Shard
from fastbatch.utils.log import logger

Checkpoint = dict[str, Any]
_DATA_ADVICE = (
    "If a split or a sampler is drawn at random, give it a seed. If an earlier fit changes the dataset, give that "
    "`state_dict` and `load_state_dict`."
)
_CELL_ADVICE = (
    "That fit was interrupted in this process. To go on from it, run only that fit again, or build the learner anew "
    "and run all its fits."
)


@dataclass
class Script:
    """How far one learner has come in the fits that it keeps in one folder."""

    folder: Path
    seed: int | None  # what `set_seed` was given before the first fit
    weights: dict[str, Any]  # the `starting_weights` of the first fit
    start: Any  # a checksum of all of them, and the seed of the order
    fit: int = 0  # the number of the fit under way, or of the next
    interrupted: bool = False  # that fit has begun and not finished
    last_settings: dict[str, Any] | None = None
    lost_data: tuple[Any, Sequence[str]] = (
        None,
        (),
    )  # a dataset, and what it lacks of the changes of a loaded fit
    undo: Any = None  # what takes back the changes of an interrupted fit to callbacks, data and loaders

    def find(
        self,
        now: dict[str, Any],
        read: Callable[[FitFiles], Checkpoint | None],
        shard: Shard,
        data_differences: Callable[[Checkpoint], list[str]],
        strict: bool,
    ) -> tuple[FitFiles, Checkpoint | None]:
        """Return the files of the fit with the settings `now`, and its checkpoint. Refuse another run's.

        A checkpoint that comes back marked "abandoned" holds no training, and the fit begins afresh. One
        that is accepted in spite of "differences" has a list of them.
        """
        files = FitFiles(self.folder, self.fit)
        saved = read(files)
        other_settings = [] if saved is None else settings.differences(saved["settings"], now)
        changed_since_interruption = self.interrupted and now != self.last_settings
        if changed_since_interruption and (other_settings or saved is None) and (earlier := self._rewind(now, read)):
            (files, saved), other_settings = earlier, []
        is_new = not self.fit and not self.interrupted
        other_data = [] if saved is None or (other_settings and strict) else data_differences(saved)
        if saved is None:
            logger.debug("There is no %s, so the fit starts afresh.", files.newest)
        elif saved.get("untrained") and (other_settings or other_data or is_new):
            # The script failed before it had trained, and may have been mended since.
            differences = other_settings + other_data
            logger.debug("%s is passed over: it holds no training. Differences: %s.", files.newest, differences)
            saved = None if differences else {**saved, "abandoned": True}
        elif other_settings or other_data:
            old = saved["settings"]
            described = [settings.describe(name, old[name], now.get(name), shard) for name in other_settings]
            parts, advice = [part for part, _ in described] + other_data, [advice for _, advice in described]
            advice += [_DATA_ADVICE] * bool(other_data)
            advice += [_CELL_ADVICE] * (self.interrupted and self.fit > 0)
            cannot_go_on = "epochs" in other_settings and (saved["finished"] or saved["epoch"] >= now["epochs"])
            if cannot_go_on or not settings.ESSENTIAL.isdisjoint(other_settings):
                raise settings.other_run_error(files.newest, parts, advice)
            settings.refuse(files.newest, parts, advice, strict, warn=not shard.rank)
            saved["differences"] = other_settings + other_data
        elif saved["finished"] and is_new:
            self._refuse_to_copy_another_learner()
        self.last_settings, _last_script[self.folder] = now, self
        return files, saved

    def note_failure_elsewhere(self) -> None:
        """Note that ranks have failed, which had a copy of the learner. They may have begun the next fit."""
        if FitFiles(self.folder, self.fit).newest.exists():
            self.interrupted, self.last_settings = True, {}

    def _rewind(
        self, now: dict[str, Any], read: Callable[[FitFiles], Checkpoint | None]
    ) -> tuple[FitFiles, Checkpoint] | None:
        """Go back to an earlier fit with these settings. After Ctrl-C, a cell such as `fine_tune` begins with one."""
        for fit in range(self.fit):
            saved = read(files := FitFiles(self.folder, fit))
            # A one-cycle schedule has left its momentum in the optimizer, and the fits since have changed attributes.
            if saved and set(settings.differences(saved["settings"], now)) <= {"hyperparameter mom", "attributes"}:
                logger.debug("%s is chosen: it has this fit's settings, and fit %d does not.", files.newest, self.fit)
                self.fit = fit
                return files, saved
        return None

    def _refuse_to_copy_another_learner(self) -> None:
        other = _last_script.get(self.folder)
        if other is not None and not other.interrupted and other.start != self.start:
            raise ValueError(
                f"{self.folder} holds the result of another learner in this process, which began with other weights "
                "or another order. Give each learner, such as each member of an ensemble, a path of its own. To load "
                "that result instead, call set_seed before both are built, or start a new process."
            )


# Kept apart from the callback, since a script may pass a new one to each fit.
_scripts: "weakref.WeakKeyDictionary[Any, dict[Path, Script]]" = weakref.WeakKeyDictionary()
_last_script: dict[Path, Script] = {}  # to have used each folder


def scripts_of(learn: Any) -> dict[Path, Script]:
    """Return the scripts of `learn`, by folder."""
    return _scripts.setdefault(learn, {})


def script_of(learn: Any, folder: Path, new: Callable[[], Script]) -> Script:
    """Return the script of `learn` in `folder`. It is made by `new()` until one of its fits has started."""
    own = scripts_of(learn)
    if folder not in own or own[folder].last_settings is None:
        own[folder] = new()
    return own[folder]
