"""Loading a checkpoint into a learner. `finished.py` and `interrupted.py` decide when each part is loaded."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fastai.callback.core import CancelFitException

from fastbatch.callback.resume.saving import Saver, loader_states, on_first_rank
from fastbatch.checkpoint.identity.script import Checkpoint
from fastbatch.checkpoint.identity.settings import other_run_error
from fastbatch.checkpoint.inspection import is_user_callback, loss_of, named_callbacks
from fastbatch.checkpoint.state import learner, loader_options
from fastbatch.checkpoint.state.encoding import holds_values
from fastbatch.checkpoint.state.owners import is_data_path, loader_rolled_back
from fastbatch.checkpoint.state.tracker import Key, State
from fastbatch.checkpoint.stored_names import BS_FACTOR, EPOCH_SEEDS
from fastbatch.data.samples import load_sample
from fastbatch.data.sources.stream import ShardedSource, StreamSource
from fastbatch.data.streams.reader import CANNOT_GO_ON, Progress
from fastbatch.utils import nested, rng
from fastbatch.utils.log import logger
from fastbatch.utils.parameters import named_parameters

#: What a callback may raise when it lacks the results of earlier epochs.
_MISSING_STATE = (LookupError, AttributeError, TypeError, ValueError, ArithmeticError, RuntimeError, CancelFitException)
ADVICE = (
    "If a callback makes this change during the fit, let it do so in `before_epoch` from the epoch's number alone, or "
    "give it `state_dict` and `load_state_dict`."
)


class Restorer:
    """Loads the parts of one checkpoint, and refuses it if the probe differs. All ranks call its methods together."""

    def __init__(self, saver: Saver, saved: Checkpoint) -> None:
        self.saver, self.saved = saver, saved
        self.hooks, self.learn, self.tracker = saver.hooks, saver.learn, saver.tracker
        self.same_world = len(saved["ranks"]) == saver.world
        self.rank_state = saved["ranks"][saver.rank if self.same_world else 0]
        self.attributes = self._stored_attributes("attributes")  # None in format 1
        self.skipped_layers = self._layers_with_rows()
        self._has_loaded = False  # any part of the checkpoint
        self._drop_what_is_opened_on_first_use()
        # A loader that has not given a batch yet loads one to answer this, which the unbroken run never did.
        if not isinstance(source := loader_states(self.hooks)[0].source, ShardedSource):  # whose share may be empty
            with rng.fork_rng(0, cuda=True), loader_rolled_back(source):
                getattr(self.learn.dls, "n_inp", None)

    def _stored_attributes(self, name: str) -> State | None:
        return {**self.rank_state[name], "tensors": self.saved["tensors"]} if name in self.rank_state else None

    def _stored_keys(self) -> set[Key]:
        return set() if self.attributes is None else {*self.attributes["values"], *self.attributes["removed"]}

    def _data_keys(self) -> set[Key]:
        return {(path, name) for path, name in self._stored_keys() if is_data_path(path)}

    def _drop_what_is_opened_on_first_use(self) -> None:
        """Leave out a dataset's file descriptors and "is open" flags, which hold only for the process that set them."""
        attributes, keys, opened = self.attributes, self._data_keys(), set()
        if attributes is None or not keys:
            return
        before = self.tracker.present_values(keys)["values"]
        for dl_state in (dl_state for dl_state in loader_states(self.hooks)[:2] if not dl_state.reads_in_workers_only):
            with loader_rolled_back(dl_state.source):
                load_sample(dl_state, 1)
                after = self.tracker.present_values(keys)["values"]
            for key, node in after.items():
                unset = before.get(key) is None or before[key] is False
                if node == os.getpid() or (unset and node != before.get(key) and not holds_values(node)):
                    logger.debug("%s.%s is not restored, since loading an item sets it.", *key)
                    opened.add(key)
        for part in filter(None, (attributes, attributes["pass_start"])):
            part["values"] = {key: node for key, node in part["values"].items() if key not in opened}

    def _layers_with_rows(self) -> set[str]:
        """Return the layers that keep a row for each item of a rank's batch, if the number of ranks has changed."""
        if self.same_world or self.attributes is None:
            return set()
        with_rows = [digest for digest, t in self.saved["tensors"].items() if self.rank_state["rows"] in t.shape[:2]]
        of_layers = ((path, x) for (path, _), x in self.attributes["values"].items() if path.split(".")[0] == "model")
        return {path for path, node in of_layers if any(digest in repr(node) for digest in with_rows)}

    def _other_run_error(self, what: str, advice: str = ADVICE) -> ValueError:
        return other_run_error(self.saver.files.newest, [what], [advice])

    def _warn(self, message: str) -> None:
        if self.saver.rank == 0:
            warnings.warn(message, stacklevel=3)

    def replay(self, fire_events: Callable[[], None]) -> None:
        """Fire events that come before restoring. If a callback fails, load the state of callbacks and try again."""
        try:
            return fire_events()
        except _MISSING_STATE:
            if self._has_loaded or self.attributes is None:
                raise
            logger.debug("A callback failed before restoring, so its state is loaded early.", exc_info=True)
        self._has_loaded = True
        learner.restore_records(self.learn, self.saved)
        paths = {"learn", *named_callbacks(self.learn)}
        self.tracker.restore(self.attributes, only=lambda key: key[0] in paths)
        self.tracker.load_state_dicts(self.attributes)
        return fire_events()

    @contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        """Undo the block if it refuses the checkpoint, so that the learner is not left with another run's weights."""
        self._has_loaded = True
        weights, options = nested.detached(learner.weights(self.learn)), loader_options.read(loader_states(self.hooks))
        attributes = self.tracker.present_values(self._stored_keys())
        try:
            yield
        except ValueError:
            learner.load_weights(self.learn, weights)
            self.tracker.restore(attributes)
            changes = loader_options.changes(options, loader_options.read(loader_states(self.hooks)))
            loader_options.apply(self.learn.dls.loaders, changes)
            raise

    def _load_and_probe(self) -> None:
        """Load all that the model's output may depend on, and then compare the probe."""
        saved, saver = self.saved, self.saver
        self._load_weights(saved)
        learner.restore_records(self.learn, saved)
        saver.options = loader_options.rescaled(saved.get("options", []), saved.get(BS_FACTOR, 1), saver.bs_factor)
        loader_options.apply(self.learn.dls.loaders, saver.options)
        self._load_attributes(self.attributes)
        if saved.get("probe") is None:
            logger.debug("The checkpoint has no probe, so `forward` and the loss are not compared.")
            return
        found = saver.probe.difference(saved["probe"], saver.world)
        if self.skipped_layers:
            logger.debug("The probe does not count, since the rows in %s suit no other ranks.", self.skipped_layers)
            found = None
        if (difference := on_first_rank(self.hooks, lambda: found)) is not None:
            raise self._other_run_error(difference, f"`forward` or the loss has changed. {ADVICE}")

    def _load_training_state(self) -> None:
        """Load what the probe does not need: the loaders' seeds, the optimizer, gradients and random state."""
        for dl_state, seed_state in zip(loader_states(self.hooks), self.saved[EPOCH_SEEDS], strict=False):
            dl_state.epoch_seed.set_state(seed_state)
        learner.restore_training(self.learn, self.saved, self.saver.rank, self.saver.world)
        self.saver.stream = self.saved.get("stream")
        self._load_stream_progress()
        mixer = getattr(self.learn.loss_func, "__self__", None)
        if not getattr(mixer, "run", True):  # MixUp has put in its own loss, and is now switched off
            self.learn.loss_func = loss_of(self.learn)

    def _load_stream_progress(self) -> None:
        """Tell a training stream where the interrupted pass had come to."""
        source, stored = loader_states(self.hooks)[0].source, self.rank_state.get("stream")
        if stored is None or not isinstance(source, StreamSource):
            return
        if self.same_world or not isinstance(source, ShardedSource):
            source.resume_from = Progress.from_stored(stored)
        elif self.saved["step"] < self.saved["settings"]["steps an epoch"]:
            self._warn(CANNOT_GO_ON.format(f"had {len(self.saved['ranks'])} ranks"))

    def _weight_names(self) -> set[str]:
        return {*self.learn.model.state_dict(), *named_parameters(self.learn)}

    def _load_weights(self, saved: Checkpoint) -> None:
        unmatched = self._weight_names() ^ {*saved["model"], *saved.get("frozen", ()), *saved["other_parameters"]}
        try:
            learner.load_weights(self.learn, saved)  # even then, since a model may rename what it loads
        except (RuntimeError, KeyError) as error:
            if not unmatched:
                raise
            raise self._other_run_error(f"model (only one of them has {min(unmatched)})") from error

    def _load_attributes(self, attributes: State | None) -> None:
        if attributes is None:
            learner.restore_format_1(self.learn, self.saved)
            return
        tracker, pass_start, finished = self.tracker, attributes["pass_start"], self.saved["finished"]

        def is_due(key: Key) -> bool:
            """In mid-pass, the data goes back to the start of the pass first, and gets the rest once it is planned."""
            path, _ = key
            return path not in self.skipped_layers and (pass_start is None or not is_data_path(path))

        tracker.undo_all_but(attributes)  # `before_epoch` was called on other state than the run had
        lost = [] if pass_start is None else tracker.restore({**pass_start, "tensors": attributes["tensors"]})
        lost += tracker.restore(attributes, finished, is_due)
        tracker.changed.update(attributes["changed"])
        tracker.load_state_dicts(attributes)
        if not finished:
            callbacks = named_callbacks(self.learn)
            self.learn.remove_cbs([callbacks[name] for name in attributes["taken_off"] if name in callbacks])
            lost += [f"{name}, which the run had added" for name in attributes["added"] if name not in callbacks]
            if not self.same_world:
                self._warn_of_state_by_rank(attributes)
        if lost:
            self._warn(
                f"ResumeCallback could not restore {', '.join(lost)}, so the run may end differently. Make such "
                "objects in `__init__`, `before_fit` or `before_epoch`."
            )

    def _warn_of_state_by_rank(self, first: State) -> None:
        users = {name for name, cb in named_callbacks(self.learn).items() if is_user_callback(cb)}
        others = [rank_state["attributes"] for rank_state in self.saved["ranks"][1:]]

        def differs(part: str, key: Any) -> bool:
            return any(other[part].get(key) != first[part].get(key) for other in others)

        names = [".".join(key) for key in first["changed"] if key[0] in users and differs("values", key)]
        names += [name for name in first["state_dicts"] if differs("state_dicts", name)]
        if names:
            self._warn(
                f"{', '.join(names[:8])} differed between the {len(others) + 1} ranks that wrote the checkpoint. On "
                "another number of ranks, all go on from rank 0's values."
            )
