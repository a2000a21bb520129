"""Continuing a fit from the step at which its checkpoint was written."""

from collections import deque
from collections.abc import Set
from contextlib import suppress
from itertools import islice

from fastai.callback.core import CancelEpochException
from fastcore.foundation import L

from fastbatch.callback.resume.restoring import ADVICE, Restorer
from fastbatch.callback.resume.saving import loader_states
from fastbatch.checkpoint.identity import columns, data
from fastbatch.checkpoint.identity.settings import optimizer_steps
from fastbatch.checkpoint.inspection import describe_transforms
from fastbatch.checkpoint.state import csv_logs
from fastbatch.checkpoint.state.tracker import Key
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.fingerprint import fingerprint
from fastbatch.utils import rng
from fastbatch.utils.rollback import rolled_back


class InterruptedFit(Restorer):
    """Skips the epochs that a checkpoint has done, and restores it around the planning of the interrupted pass."""

    _changed_by_planning: Set[Key] = frozenset()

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
            self._load_and_probe()
            self._refuse_replaced_parts()
        self._load_training_state()
        self._find_what_planning_changes()
        if self.saver.rank == 0:
            csv_logs.rewind(self.learn, self.saved.get("logs", {}))

    def after_planning(self, iterator: EpochIterator | None) -> None:
        """Restore what the run had changed in the data since the start of the pass, and drop the checkpoint."""
        if self.attributes is not None and self.attributes["pass_start"] is not None:
            other_items, planned = self._items_that_differ(), self._changed_by_planning
            if self._data_keys() - planned:
                self.tracker.restore(
                    self.attributes, only=lambda k: k[0] not in self.skipped_layers and k not in planned
                )
            self._warn_of_other_data(other_items)
            if iterator is not None and self.same_world and self.saved["step"] < iterator.length:
                self._warn_of_other_order(iterator)
        # It holds a copy of the weights, and `replay` keeps this object until the epoch ends.
        self.saved, self.rank_state, self.attributes = {}, {}, None

    def not_reached_error(self) -> ValueError:
        """Return the error for a fit that has passed the checkpoint's epoch, or ended, without being restored."""
        return ValueError(
            f"A callback cancelled epoch {self.saved['epoch']} or the fit before {self.saver.files.newest} could be "
            "restored, which the run that wrote it did not. The checkpoint has not been touched. Leave that callback "
            "out, or give another run another path."
        )

    def _refuse_replaced_parts(self) -> None:
        """Raise if the run had replaced transforms, the optimizer or a dataset, and `before_epoch` has not again."""
        saved, loaders = self.saved, self.learn.dls.loaders
        if (now := describe_transforms(loaders[0])) != saved["transforms"]:
            raise ValueError(
                f"The run in {self.saver.files.folder} had come to the transforms {saved['transforms']}, and this one "
                f"has {now}. {ADVICE}"
            )
        if (steps := optimizer_steps(self.learn)) != saved.get("optimizer_steps", steps):
            raise self._other_run_error("the optimizer, which that run had replaced")
        for i, then in saved.get("new_datasets", {}).items():
            if fingerprint(self.hooks.loaders.dl_state(loaders[i])) != then:
                raise self._other_run_error(f"the dataset of loader {i}, which that run had replaced")

    def _find_what_planning_changes(self) -> None:
        """Find a sampler's counters and generators. Drawing the pass again updates them, so they are not restored."""
        dl_state = self.hooks.loaders.for_pass(self.learn.dls.loaders[0], training=True).dl_state
        source = dl_state.source
        if self.attributes is None or source.can_plan_ahead() or not len(source.sample_keys()):
            return
        before = self.tracker.present_values(self._data_keys())
        with rolled_back(*source.order_state()), rng.fork_rng():
            past_the_end = len(dl_state) + 1
            deque(islice(source.steps(dl_state.layout, dl_state.epoch_seed.peek())[1], past_the_end), maxlen=0)
            after = self.tracker.present_values(self._data_keys())["values"]
        self.tracker.restore(before)  # arrays too large for `rolled_back`
        self._changed_by_planning = {key for key, node in after.items() if node != before["values"].get(key)}

    def _items_that_differ(self) -> list[str]:
        ours, theirs = self.saver.sample, self.saved.get("sample")
        if not (ours and theirs and self.same_world):
            return []
        return data.differing_items(loader_states(self.hooks)[0], ours, theirs)

    def _warn_of_other_data(self, other_items: list[str]) -> None:
        changed = self.saved.get("changed_columns") if self.saver.rank == 0 else None
        if changed and (lost := columns.differences(changed, columns.checksums(loader_states(self.hooks)[0].source))):
            self._warn(
                f"ResumeCallback could not restore {', '.join(lost[:3])}, which the run had changed, and which is too "
                f"large to be saved. The run may end differently. {ADVICE}"
            )
        elif other_items:
            self._warn(
                f"ResumeCallback could not restore what the run had changed in its training data ({other_items[0]} "
                f"differs), so the run may end differently. {ADVICE}"
            )

    def _warn_of_other_order(self, iterator: EpochIterator) -> None:
        if iterator.digest != self.saved["plan"]:
            self._warn(
                "The loader does not repeat the order of the epoch in which the run stopped, so this epoch sees some "
                "items twice and others not at all. Draw the order from the global generators, or from a generator "
                "that is an attribute of the sampler or the stream."
            )
