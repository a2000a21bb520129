"""Loading a checkpoint into a learner. `finished.py` and `interrupted.py` decide when each part is loaded."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.resume.saving import Saver, loader_states, on_first_rank
from fastbatch.checkpoint.identity import data
from fastbatch.checkpoint.identity.script import Checkpoint
from fastbatch.checkpoint.identity.settings import other_run_error
from fastbatch.checkpoint.inspection import is_user_callback, loss_of, named_callbacks, part_names
from fastbatch.checkpoint.state import learner, loader_options
from fastbatch.checkpoint.state.encoding import digests_in, named_in
from fastbatch.checkpoint.state.owners import is_data_path, loader_rolled_back
from fastbatch.checkpoint.state.tracker import Key, State
from fastbatch.checkpoint.stored_names import BS_FACTOR, EPOCH_SEEDS
from fastbatch.data.sources.stream import ShardedSource, StreamSource
from fastbatch.data.streams.reader import CANNOT_GO_ON, Progress
from fastbatch.utils import nested, rng
from fastbatch.utils.parameters import named_parameters

ADVICE = (
    "If a callback makes this change during the fit, let it do so in `before_epoch` from the epoch's number alone, or "
    "give the dataset or the callback `state_dict` and `load_state_dict`."
)


class Restorer:
    """Loads the parts of one checkpoint. All ranks call its methods together."""

    def __init__(self, saver: Saver, saved: Checkpoint) -> None:
        self.saver, self.saved = saver, saved
        self.hooks, self.learn, self.tracker = saver.hooks, saver.learn, saver.tracker
        self.same_world = len(saved["ranks"]) == saver.world
        self.rank_state = saved["ranks"][saver.rank if self.same_world else 0]
        self.attributes = self._stored_attributes("attributes")  # None in format 1
        self.skipped_layers = self._layers_with_rows()
        self._undo: Callable[[], None] | None = None  # takes back what has been loaded into the learner
        if self.attributes is not None:
            self._upgrade(self.attributes)
            self.tracker.changed.update(self.attributes["changed"])
            self.tracker.set_by_before_epoch.update(self.attributes["set_by_before_epoch"])
        # A loader that has not given a batch yet loads one to answer this, which the unbroken run never did.
        if not isinstance(source := loader_states(self.hooks)[0].source, ShardedSource):  # whose share may be empty
            with rng.fork_rng(0, cuda=True), loader_rolled_back(source):
                getattr(self.learn.dls, "n_inp", None)

    def _stored_attributes(self, name: str) -> State | None:
        return {**self.rank_state[name], "tensors": self.saved["tensors"]} if name in self.rank_state else None

    def _stored_keys(self) -> set[Key]:
        return set() if self.attributes is None else {*self.attributes["values"], *self.attributes["removed"]}

    def _upgrade(self, attributes: State) -> None:
        """Bring the attributes of format 2 up to date."""
        if self.saved["version"] > 2:
            return
        values = attributes["values"]
        attributes["changed"] = list({*attributes["changed"], *filter(lambda key: is_data_path(key[0]), values)})
        attributes["set_by_before_epoch"] = [key for key, node in values.items() if type(node) in (bool, int)]
        # A dataset that had opened a file has its flags and descriptors saved too, which held for that process only.
        opened = {path for (path, _), node in values.items() if is_data_path(path) and named_in(node, "opaque")}
        for part in filter(None, (attributes, attributes["pass_start"])):
            kept = part["values"].items()
            part["values"] = {key: x for key, x in kept if key[0] not in opened or type(x) not in (bool, int)}

    def _layers_with_rows(self) -> set[str]:
        """Return the layers that keep a row for each item of a rank's batch, if the number of ranks has changed."""
        if self.same_world or self.attributes is None:
            return set()
        with_rows = {digest for digest, t in self.saved["tensors"].items() if self.rank_state["rows"] in t.shape[:2]}
        of_layers = ((path, x) for (path, _), x in self.attributes["values"].items() if path.split(".")[0] == "model")
        return {path for path, node in of_layers if with_rows & digests_in(node)}

    def _warn(self, message: str) -> None:
        if self.saver.rank == 0:
            warnings.warn(message, stacklevel=3)

    def load_results_so_far(self) -> None:
        """Load what `before_epoch` may read, ahead of firing it for the epochs that are done.

        That is the recorder's history and the state of callbacks, except what the event sets itself.
        """
        if self.attributes is not None and not self.saved.get("untrained"):
            with self._undone_if_refused():
                learner.restore_records(self.learn, self.saved)
                paths, later = {"learn", *named_callbacks(self.learn)}, self.tracker.set_by_before_epoch
                self.tracker.restore(self.attributes, lambda key: key[0] in paths and key not in later)
                self.tracker.load_state_dicts(self.attributes)

    @contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        """Undo all loading if the block refuses the checkpoint, so that the learner keeps no other run's weights."""
        if self._undo is None:
            weights = nested.detached(learner.weights(self.learn))
            attributes = self.tracker.present_values(self._stored_keys())
            options = loader_options.read(loader_states(self.hooks))
            self._undo = partial(_put_back, self.saver, weights, attributes, options)
        try:
            yield
        except ValueError:
            self._undo()
            raise

    def _load_model_state(self) -> None:
        """Load the weights, the histories, the loaders' options and the attributes."""
        saved, saver = self.saved, self.saver
        self._load_weights(saved)
        learner.restore_records(self.learn, saved)
        saver.options = loader_options.rescaled(saved.get("options", []), saved.get(BS_FACTOR, 1), saver.bs_factor)
        loader_options.apply(self.learn.dls.loaders, saver.options)
        self._load_attributes(self.attributes)

    def _replaced_parts(self) -> dict[str, str]:
        """Describe, by path, the loss and the layers that the run had replaced, and this one has not."""
        now, then = part_names(self.learn), self.saved.get("new_parts", {}).items()
        return {at: f"{at}, which that run had replaced by {name}" for at, name in then if now.get(at) != name}

    def _changed_items(self) -> list[str]:
        """Return how the training items differ from those at the time of the checkpoint."""
        train = loader_states(self.hooks)[0]
        found: list[str] = on_first_rank(self.hooks, lambda: data.changes_that_are_lost(self.saved, train))
        return found

    def _load_training_state(self) -> None:
        """Load the loaders' seeds, the optimizer, gradients and random state."""
        for dl_state, seed_state in zip(loader_states(self.hooks), self.saved[EPOCH_SEEDS], strict=False):
            dl_state.epoch_seed.set_state(seed_state)
        learn, differences = self.learn, self.saved.get("differences", ())
        hypers = {name: [h[name] for h in learn.opt.hypers] for name in learn.opt.hypers[0]}
        learner.restore_training(learn, self.saved, self.saver.rank, self.saver.world)
        # What the user has changed on purpose takes the place of what was saved.
        learn.opt.set_hypers(**{name: own for name, own in hypers.items() if f"hyperparameter {name}" in differences})
        if "epochs" in differences:
            learn.pct_train *= self.saved["settings"]["epochs"] / learn.n_epoch
        self.saver.stream = self.saved.get("stream")
        self._load_stream_progress()
        # Before version 3, ranks on the CPU did not synchronise BatchNorm.
        was_on_cpu_ranks = len(self.saved["ranks"]) > 1 and "cuda" not in self.rank_state["random"]
        if self.same_world and self.saved.get("sync_bn", not was_on_cpu_ranks) is False:
            for cb in (cb for cb in learn.cbs if isinstance(cb, DDPCallback)):
                cb.keep_batch_norm_local()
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
            difference = f"model (only one of them has {min(unmatched)})"
            raise other_run_error(self.saver.files.newest, [difference], [ADVICE]) from error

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
        lost += tracker.restore(attributes, is_due)
        tracker.load_state_dicts(attributes)
        callbacks = named_callbacks(self.learn)
        self.learn.remove_cbs([callbacks[name] for name in attributes["taken_off"] if name in callbacks])
        if not finished:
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


def _put_back(saver: Saver, weights: dict[str, Any], attributes: State, options: loader_options.Options) -> None:
    with suppress(RuntimeError):  # lazy layers had no weights, and the others are loaded in spite of that
        learner.load_weights(saver.learn, weights)
    saver.tracker.restore(attributes)
    changes = loader_options.changes(options, loader_options.read(loader_states(saver.hooks)))
    loader_options.apply(saver.learn.dls.loaders, changes)
