"""Continuing a fit from the step at which its checkpoint was written."""

from collections import deque
from collections.abc import Set
from contextlib import suppress
from itertools import islice

from fastai.callback.core import CancelEpochException
from fastcore.foundation import L

from fastbatch.callback.resume.restoring import ADVICE, Restorer
from fastbatch.checkpoint.identity.settings import optimizer_steps, other_run_error
from fastbatch.checkpoint.inspection import describe_transforms, step_callbacks
from fastbatch.checkpoint.state import csv_logs
from fastbatch.checkpoint.state.owners import is_data_path
from fastbatch.checkpoint.state.tracker import Key
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.fingerprint import fingerprint
from fastbatch.utils import rng
from fastbatch.utils.rollback import rolled_back

_ORDER_ADVICE = "Draw the order from the global generators, or give the sampler `state_dict` and `load_state_dict`."


class InterruptedFit(Restorer):
    """Skips the epochs that a checkpoint has done, and restores it around the planning of the interrupted pass."""

    _changed_by_planning: Set[Key] = frozenset()
    _left_to_the_step: Set[str] = frozenset()  # replaced parts, which `before_batch` may replace again

    def skip_epoch(self) -> None:
        """Fire `before_epoch`, in which a callback may unfreeze or resize, and show the epoch's row again."""
        learn, rows = self.learn, self.saved["recorder"]["values"]
        with suppress(CancelEpochException):
            learn("before_epoch")
        if learn.epoch < len(rows):
            with csv_logs.not_appending(learn):
                learn.logger(L(learn.epoch, *rows[learn.epoch], *["-"] * learn.recorder.add_time))

    def before_planning(self) -> None:
        """Load the checkpoint, with the data as it was at the start of the interrupted pass."""
        with self._undone_if_refused():
            self._load_model_state()
            self._refuse_replaced_parts()
        self._load_training_state()
        self._find_what_planning_changes()

    def after_planning(self, iterator: EpochIterator | None) -> None:
        """Restore what the run had changed in the data since the start of the pass, and compare the items."""
        saved, planned = self.saved, self._changed_by_planning
        if self.attributes is not None and self.attributes["pass_start"] is not None:
            self.tracker.restore(self.attributes, lambda key: is_data_path(key[0]) and key not in planned)
        with self._undone_if_refused():
            self.saver.refuse(self._changed_items(), ADVICE)
            is_mid_pass = iterator is not None and self.same_world and 0 < saved["step"] < iterator.length
            if is_mid_pass and iterator is not None and iterator.digest != saved.get("plan", iterator.digest):
                self.saver.refuse(["the order of the epoch in which it stopped"], _ORDER_ADVICE)
        if self.saver.rank == 0:
            csv_logs.rewind(self.learn, saved.get("logs", {}))

    def after_first_step(self) -> None:
        """Raise if the step's callbacks have not replaced the loss or a layer again either."""
        if still := [what for path, what in self._replaced_parts().items() if path in self._left_to_the_step]:
            with self._undone_if_refused():
                self.saver.refuse(still[:3], ADVICE)

    def not_reached_error(self) -> ValueError:
        """Return the error for a fit that has passed the checkpoint's epoch, or ended, without being restored."""
        return ValueError(
            f"A callback cancelled epoch {self.saved['epoch']} or the fit before {self.saver.files.newest} could be "
            "restored, which the run that wrote it did not. The checkpoint has not been touched. Leave that callback "
            "out, or give another run another path."
        )

    def _refuse_replaced_parts(self) -> None:
        """Raise if the run had replaced a part of the learner or of its data, and `before_epoch` has not again."""
        saved, loaders = self.saved, self.learn.dls.loaders
        if (steps := optimizer_steps(self.learn)) != saved.get("optimizer_steps", steps):
            raise other_run_error(self.saver.files.newest, ["the optimizer, which that run had replaced"], [ADVICE])
        found = [
            f"the dataset of loader {i}, which that run had replaced"
            for i, then in saved.get("new_datasets", {}).items()
            if fingerprint(self.hooks.loaders.dl_state(loaders[i])) != then
        ]
        if (now := describe_transforms(loaders[0])) != saved["transforms"]:
            found.append(f"the transforms (it had come to {saved['transforms']}, and this one has {now})")
        if step_callbacks(self.learn):
            self._left_to_the_step = self._replaced_parts().keys()
        else:
            found += list(self._replaced_parts().values())[:3]
        self.saver.refuse(found, ADVICE)

    def _find_what_planning_changes(self) -> None:
        """Find a sampler's counters and generators. Drawing the pass again updates them, so they are not restored."""
        dl_state = self.hooks.loaders.for_pass(self.learn.dls.loaders[0], training=True).dl_state
        source = dl_state.source
        if self.attributes is None or source.can_plan_ahead() or not len(source.sample_keys()):
            return
        keys = {key for key in self._stored_keys() if is_data_path(key[0])}
        before = self.tracker.present_values(keys)
        with rolled_back(*source.order_state()), rng.fork_rng():
            past_the_end = len(dl_state) + 1
            deque(islice(source.steps(dl_state.layout, dl_state.epoch_seed.peek())[1], past_the_end), maxlen=0)
            after = self.tracker.present_values(keys)["values"]
        self.tracker.restore(before)  # arrays too large for `rolled_back`
        self._changed_by_planning = {key for key, node in after.items() if node != before["values"].get(key)}
