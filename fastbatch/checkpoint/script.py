"""Which checkpoint in a folder belongs to the fit that is about to start."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fastbatch.checkpoint import files, settings
from fastbatch.plan import Shard

Saved = dict[str, Any] | None


@dataclass
class Script:
    """How far one learner has come in the fits that it keeps in one folder."""

    folder: Path
    seed: int | None  # what `set_seed` was given before the first fit
    start: Any  # a summary of the weights and the order with which that began
    fit: int = 0
    interrupted: bool = False
    last_settings: dict[str, Any] | None = None
    undo: Any = None  # takes back what an interrupted fit has changed in callbacks, data and loaders

    def find(
        self,
        now: dict[str, Any],
        read: Callable[[files.Slot], Saved],
        shard: Shard,
        other_data: Callable[[dict[str, Any]], list[str]],
    ) -> tuple[files.Slot, Saved]:
        """The files of the fit with the settings `now`, and its checkpoint. Refuses those of another run.

        `other_data` says how the loaders differ from those of a checkpoint. One that is marked "abandoned" holds no
        work, and the fit begins afresh.
        """
        slot = files.Slot(self.folder, self.fit)
        saved = read(slot)
        differs = saved is not None and bool(settings.differences(saved["settings"], now))
        if self.interrupted and now != self.last_settings and (differs or saved is None):
            # After Ctrl-C in a notebook, the cell that is run again may begin with an earlier fit, as `fine_tune` does.
            for fit in range(self.fit):
                earlier = read(earlier_slot := files.Slot(self.folder, fit))
                # A one-cycle schedule has left its momentum in the optimizer.
                if earlier and set(settings.differences(earlier["settings"], now)) <= {"hyperparameter mom"}:
                    self.fit, slot, saved, differs = fit, earlier_slot, earlier, False
                    break
        is_new = not self.fit and not self.interrupted
        data = [] if saved is None or differs else other_data(saved)
        if saved is not None and saved.get("untrained") and (differs or data or is_new):
            # The script may have been mended since.
            saved = None if differs or data else {**saved, "abandoned": True}
        elif saved is not None and differs:
            raise settings.refusal(slot.newest, saved["settings"], now, shard)
        elif data:
            advice = "If a split or a sampler is drawn at random, give it a seed."
            raise settings.another_run(slot.newest, data, [advice])
        if saved is not None and saved["finished"] and is_new:
            self._refuse_to_copy_another_learner()
        self.last_settings, _users[self.folder] = now, self
        return slot, saved

    def _refuse_to_copy_another_learner(self) -> None:
        other = _users.get(self.folder)
        if other is not None and not other.interrupted and other.start != self.start:
            raise ValueError(
                f"{self.folder} holds the result of another learner in this process, which began with other weights "
                "or another order. Give each learner, such as each member of an ensemble, a path of its own. To load "
                "that result instead, call set_seed before both are built, or start a new process."
            )


# Kept apart from the callback, since a script may pass a new one to each fit.
_scripts: "weakref.WeakKeyDictionary[Any, dict[Path, Script]]" = weakref.WeakKeyDictionary()
_users: dict[Path, Script] = {}  # the last of each folder


def script_of(learn: Any, folder: Path, begin: Callable[[], Script]) -> Script:
    """The script of `learn` in `folder`, from `begin()` until a fit of it has started."""
    own = _scripts.setdefault(learn, {})
    if folder not in own or own[folder].last_settings is None:
        own[folder] = begin()
    return own[folder]
