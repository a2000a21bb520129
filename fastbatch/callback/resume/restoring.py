"""Putting a checkpoint into a learner, if it turns out to be this run's."""

import inspect
import os
import warnings
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from fastai.callback.core import CancelEpochException, CancelFitException, TrainEvalCallback
from fastai.torch_core import default_device

from fastbatch.callback.resume.saving import Saver, callbacks_to_start_again, loader_states, on_first_rank
from fastbatch.checkpoint import columns, loaders, logs, mutable_attrs, owners, settings, state
from fastbatch.checkpoint.attributes import Key, State
from fastbatch.checkpoint.encoding import holds_values
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.fingerprint import fingerprint
from fastbatch.data.samples import load_sample, sample_differences
from fastbatch.utils import nested, rng
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.rollback import rolled_back

_FOR_WANT_OF_STATE = (
    LookupError,
    AttributeError,
    TypeError,
    ValueError,
    ArithmeticError,
    RuntimeError,
    CancelFitException,
)
_ADVICE = (
    "If a callback makes this change during the fit, let it do so in `before_epoch` from the epoch's number alone, or "
    "give it `state_dict` and `load_state_dict`."
)


class Restorer:
    """All ranks call its methods together."""

    def __init__(self, saver: Saver, saved: dict[str, Any]) -> None:
        self.saver, self.saved = saver, saved
        self.hooks, self.learn, self.tracker = saver.hooks, saver.learn, saver.tracker
        self.same_ranks = len(saved["ranks"]) == saver.world
        self._own = saved["ranks"][saver.rank if self.same_ranks else 0]
        self.attributes = self._attributes("attributes")  # None in format 1
        self._left_blank = self._layers_with_rows()
        self._drawn: set[Key] = set()
        self._has_loaded = False  # any part of the checkpoint
        self._leave_out_what_is_opened_on_first_use()
        # A loader that has not given a batch yet loads one to answer this, which the unbroken run never did.
        with rng.fork_rng(0, cuda=True), rolled_back(*owners.parts_of(loader_states(self.hooks)[0].source)):
            getattr(self.learn.dls, "n_inp", None)

    def _attributes(self, name: str) -> State | None:
        return {**self._own[name], "tensors": self.saved["tensors"]} if name in self._own else None

    def _leave_out_what_is_opened_on_first_use(self) -> None:
        """A file descriptor, or a flag that says that a file is open, holds only for the process that has set it."""
        attributes, keys, opened = self.attributes, self._data_keys(), set()
        if attributes is None or not keys:
            return
        before = self.tracker.present_values(keys)["values"]
        for dl_state in (dl_state for dl_state in loader_states(self.hooks)[:2] if not dl_state.reads_in_workers_only):
            with rolled_back(*owners.parts_of(dl_state.source)):
                load_sample(dl_state, 1)
                after = self.tracker.present_values(keys)["values"]
            for key, node in after.items():
                unset = before.get(key) is None or before[key] is False
                if node == os.getpid() or (unset and node != before.get(key) and not holds_values(node)):
                    opened.add(key)
        for part in filter(None, (attributes, attributes["pass_start"])):
            part["values"] = {key: node for key, node in part["values"].items() if key not in opened}

    def _layers_with_rows(self) -> set[str]:
        """Those that carry a row for each item of a rank's batch, which suits no other number of ranks."""
        if self.same_ranks or self.attributes is None:
            return set()
        with_rows = [digest for digest, t in self.saved["tensors"].items() if self._own["rows"] in t.shape[:2]]
        return {
            place for (place, _), node in self.attributes["values"].items()
            if place.partition(".")[0] == "model" and any(digest in repr(node) for digest in with_rows)
        }  # fmt: skip

    def _refusal(self, what: str, advice: str = _ADVICE) -> ValueError:
        return settings.another_run(self.saver.slot.newest, [what], [advice])

    def replay(self, events: Callable[[], None]) -> None:
        """Run events that come ahead of restoring. A callback may fail in them for want of the earlier epochs' results.

        They are then run once more, with the histories and the callbacks' state from the checkpoint.
        """
        try:
            return events()
        except _FOR_WANT_OF_STATE:
            if self._has_loaded or self.attributes is None:
                raise
        self._has_loaded = True
        state.restore_records(self.learn, self.saved)
        own = {"learn", *owners.named_callbacks(self.learn)}
        self.tracker.restore(self.attributes, keys=lambda key: key[0] in own)
        self.tracker.load_state_dicts(self.attributes)
        return events()

    # A fit that has finished

    def load_finished(self) -> None:
        """Only the callbacks that cannot do without it hear of the fit."""
        learn, saved = self.learn, self.saved
        learn.model.to(getattr(learn.dls, "device", default_device()))  # as `before_fit` would
        started = callbacks_to_start_again(learn, self.attributes)
        stock = [cb for cb in learn.cbs if started and (isinstance(cb, TrainEvalCallback) or cb is learn.recorder)]
        self._call("before_fit", [*stock, *started])
        self.tracker.note_ready()
        for epoch in range(saved["epoch"] + 1):
            learn.epoch = epoch
            listening = [cb for cb in learn.cbs if cb in started or _follows_epochs(cb)]
            with suppress(CancelEpochException, CancelFitException):
                self.replay(partial(self._call, "before_epoch", listening))
        if ending := [cb for cb in started if owners.has_event(cb, "after_fit")]:
            # It may take hooks off or close files. It must find what it found then, since it may also save a model.
            self._guarded(
                self._load_state_before_after_fit, lambda: self._call("after_fit", ending), self._load_checked
            )
        else:
            self._guarded(self._load_checked)
        self._load_rest()
        learn.loss = None

    def _call(self, event: str, callbacks: list[Any]) -> None:
        for cb in self.learn.cbs.sorted("order"):
            if any(cb is own for own in callbacks):
                cb(event)

    def _load_state_before_after_fit(self) -> None:
        saved, earlier = self.saved, self.saved.get("before_after_fit") or {}
        model = earlier.get("model", {})
        frozen = {name: digest for name, digest in saved.get("frozen", {}).items() if name not in model}
        others = {**saved["other_parameters"], **earlier.get("other_parameters", {})}
        parts = {"model": {**saved["model"], **model}, "frozen": frozen, "other_parameters": others}
        present = {*self.learn.model.state_dict(), *named_parameters(self.learn)}  # `after_fit` may change the layers
        self._load_weights({**saved, **{k: {n: t for n, t in v.items() if n in present} for k, v in parts.items()}})
        state.restore_records(self.learn, saved)
        self._load_attributes(self._attributes("before_after_fit") or self.attributes)

    # A fit in progress

    def before_planning(self) -> None:
        """The pass in which the run stopped is about to be planned again."""
        self._guarded(self._load_checked, self._check_data)
        self._load_rest()
        self._find_what_drawing_changes()
        if not self.saver.rank:
            logs.rewind(self.learn, self.saved.get("logs", {}))

    def _find_what_drawing_changes(self) -> None:
        """The pass is drawn again from its start, which brings a sampler's own counters and generators up to date."""
        dl_state = self.hooks.loaders.for_pass(self.learn.dls.loaders[0], training=True).dl_state
        source = dl_state.source
        if self.attributes is None or source.foreseeable() or not len(source.sample_keys()):
            return
        before = self.tracker.present_values(self._data_keys())
        with rolled_back(*source.ordering()), rng.fork_rng():
            turns = len(dl_state) + 1
            deque(islice(source.steps(dl_state.layout, dl_state.epoch_seed.peek())[1], turns), maxlen=0)
            after = self.tracker.present_values(self._data_keys())["values"]
        self.tracker.restore(before)  # arrays too large for `rolled_back`
        self._drawn = {key for key, node in after.items() if node != before["values"].get(key)}

    def _data_keys(self) -> set[Key]:
        held = [] if self.attributes is None else [*self.attributes["values"], *self.attributes["removed"]]
        return {key for key in held if key[0].startswith("dls[")}

    def after_planning(self, turn: EpochIterator | None) -> None:
        """The data was put back as it had been before the pass, and now takes on what has been changed since."""
        attributes, saved = self.attributes, self.saved
        if attributes is None or attributes["pass_start"] is None:
            return
        other_items = self._items_that_differ()
        if self._data_keys() - self._drawn:
            self.tracker.restore(attributes, keys=lambda key: key[0] not in self._left_blank and key not in self._drawn)
        changed = None if self.saver.rank else saved.get("changed_columns")
        if changed and (lost := columns.differences(changed, columns.checksums(loader_states(self.hooks)[0].source))):
            warnings.warn(
                f"ResumeCallback could not restore {', '.join(lost[:3])}, which the run had changed, and which is too "
                f"large to be saved. The run may end differently. {_ADVICE}",
                stacklevel=2,
            )
        elif other_items:
            warnings.warn(
                f"ResumeCallback could not restore what the run had changed in its training data ({other_items[0]} "
                f"differs), so the run may end differently. {_ADVICE}",
                stacklevel=2,
            )
        steps_left = turn is not None and saved["step"] < turn.length
        if turn is not None and steps_left and self.same_ranks and turn.digest != saved["plan"] and not self.saver.rank:
            warnings.warn(
                "The loader does not repeat the order of the epoch in which the run stopped, so this epoch sees some "
                "items twice and others not at all. Draw the order from the global generators, or from a generator "
                "that is an attribute of the sampler or the stream.",
                stacklevel=2,
            )

    def _items_that_differ(self) -> list[str]:
        ours, theirs, dl_state = self.saver.sample, self.saved.get("sample"), loader_states(self.hooks)[0]
        if not (ours and theirs and self.same_ranks):
            return []
        with rolled_back(*owners.parts_of(dl_state.source)):
            return sample_differences(dl_state, ours, theirs)

    def not_reached(self) -> ValueError:
        """The error for a fit that has passed the checkpoint's place, or ended, without being restored."""
        return ValueError(
            f"A callback cancelled epoch {self.saved['epoch']} or the fit before {self.saver.slot.newest} could be "
            "restored, which the run that wrote it did not. The checkpoint has not been touched. Leave that callback "
            "out, or give another run another path."
        )

    def release(self) -> None:
        """Drop the checkpoint, which holds a copy of the weights. `replay` keeps this object until the epoch ends."""
        self.saved, self._own, self.attributes = {}, {}, None

    def _check_data(self) -> None:
        saved, own = self.saved, self.learn.dls.loaders
        if (now := mutable_attrs.describe_transforms(own[0])) != saved["transforms"]:
            raise ValueError(
                f"The run in {self.saver.slot.folder} had come to the transforms {saved['transforms']}, and this one "
                f"has {now}. {_ADVICE}"
            )
        if (steps := settings.optimizer_steps(self.learn)) != saved.get("optimizer_steps", steps):
            raise self._refusal("the optimizer, which that run had replaced")
        for i, then in saved.get("new_datasets", {}).items():
            if fingerprint(self.hooks.loaders.dl_state(own[i]).source) != then:
                raise self._refusal(f"the dataset of loader {i}, which that run had replaced")

    # Both

    def _guarded(self, *steps: Callable[[], None]) -> None:
        """If a step refuses, the learner must not be left with the weights of another run."""
        self._has_loaded = True
        learn, attributes = self.learn, self.attributes or {"values": {}, "removed": []}
        weights, options = nested.detached(state.weights(learn)), loaders.read(loader_states(self.hooks))
        undo = self.tracker.present_values({*attributes["values"], *attributes["removed"]})
        try:
            for step in steps:
                step()
        except ValueError:
            state.load_weights(learn, weights)
            self.tracker.restore(undo)
            loaders.apply(learn.dls.loaders, loaders.changes(options, loaders.read(loader_states(self.hooks)), []))
            raise

    def _load_weights(self, saved: dict[str, Any]) -> None:
        now = {*self.learn.model.state_dict(), *named_parameters(self.learn)}
        if odd := sorted(now ^ {*saved["model"], *saved.get("frozen", ()), *saved["other_parameters"]}):
            with suppress(RuntimeError, KeyError):  # a model may rename what it loads
                return state.load_weights(self.learn, saved)
            raise self._refusal(f"model (only one of them has {odd[0]})")
        state.load_weights(self.learn, saved)

    def _load_attributes(self, attributes: State | None) -> None:
        if attributes is None:
            state.restore_format_1(self.learn, self.saved)
            return
        tracker, start = self.tracker, attributes["pass_start"]

        def is_due(key: Key) -> bool:
            return key[0] not in self._left_blank and (start is None or not key[0].startswith("dls["))

        tracker.undo_all_but(attributes)  # `before_epoch` was called on other state than the run had
        lost = [] if start is None else tracker.restore({**start, "tensors": attributes["tensors"]})
        lost += tracker.restore(attributes, self.saved["finished"], is_due)
        tracker.changed.update(attributes["changed"])
        tracker.load_state_dicts(attributes)
        callbacks = owners.named_callbacks(self.learn)
        if not self.saved["finished"]:
            self.learn.remove_cbs([callbacks[name] for name in attributes["taken_off"] if name in callbacks])
            lost += [f"{name}, which the run had added" for name in attributes["added"] if name not in callbacks]
        if not self.same_ranks and not self.saver.rank and not self.saved["finished"]:
            self._warn_of_state_by_rank(attributes)
        if lost and not self.saver.rank:
            warnings.warn(
                f"ResumeCallback could not restore {', '.join(lost)}, so the run may end differently. Make such "
                "objects in `__init__`, `before_fit` or `before_epoch`.",
                stacklevel=2,
            )

    def _warn_of_state_by_rank(self, first: State) -> None:
        users = {name for name, cb in owners.named_callbacks(self.learn).items() if owners.is_users_callback(cb)}
        others = [own["attributes"] for own in self.saved["ranks"][1:]]
        keys = [key for key in first["changed"] if key[0] in users]
        names = [".".join(k) for k in keys if any(own["values"].get(k) != first["values"].get(k) for own in others)]
        names += [n for n, node in first["state_dicts"].items() if any(o["state_dicts"].get(n) != node for o in others)]
        if names:
            warnings.warn(
                f"{', '.join(names[:8])} differed between the {len(others) + 1} ranks that wrote the checkpoint. On "
                "another number of ranks, all go on from rank 0's values.",
                stacklevel=2,
            )

    def _load_checked(self) -> None:
        """All that the model's output may depend on, and then the probe."""
        saved, saver = self.saved, self.saver
        self._load_weights(saved)
        state.restore_records(self.learn, saved)
        saver.options = loaders.rescaled(saved.get("options", []), saved.get("growth", 1), saver.growth)
        loaders.apply(self.learn.dls.loaders, saver.options)
        self._load_attributes(self.attributes)
        if saved.get("probe") is not None:
            found = saver.probe.difference(saved["probe"], saver.world)
            if (found := on_first_rank(self.hooks, lambda: None if self._left_blank else found)) is not None:
                raise self._refusal(found, f"`forward` or the loss has changed. {_ADVICE}")

    def _load_rest(self) -> None:
        for dl_state, epoch_seed in zip(loader_states(self.hooks), self.saved["clocks"], strict=False):
            dl_state.epoch_seed.set_state(epoch_seed)
        state.restore_training(self.learn, self.saved, self.saver.rank, self.saver.world)
        self.saver.stream = self.saved.get("stream")
        if not getattr(getattr(self.learn.loss_func, "__self__", None), "run", True):
            self.learn.loss_func = mutable_attrs.loss_of(
                self.learn
            )  # MixUp has put in its own, and is now switched off


def _follows_epochs(cb: Any) -> bool:
    """Whether a callback of the user's may change the data in `before_epoch`, and needs no `before_fit` for that."""
    own = str(getattr(inspect.getattr_static(cb, "before_epoch", None), "__module__", "fastai."))
    return not own.startswith("fastai.") and not owners.has_event(cb, "before_fit")
