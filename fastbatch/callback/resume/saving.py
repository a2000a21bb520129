"""Writing the checkpoints of one fit."""

import json
from collections.abc import Callable
from typing import Any

from fastbatch.callback.ddp import DDPCallback
from fastbatch.checkpoint import inspection
from fastbatch.checkpoint.files import MIN_FROZEN_BYTES, FitFiles, plain
from fastbatch.checkpoint.identity import columns, data
from fastbatch.checkpoint.identity.settings import optimizer_steps, refuse
from fastbatch.checkpoint.inspection import has_event, is_user_callback
from fastbatch.checkpoint.state import csv_logs, learner, loader_options
from fastbatch.checkpoint.state.encoding import digest_of
from fastbatch.checkpoint.state.owners import is_data_path
from fastbatch.checkpoint.state.tracker import State, Tracker
from fastbatch.checkpoint.stored_names import BS_FACTOR, EPOCH_SEEDS
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.streams.reader import Progress
from fastbatch.loop.hooks import Hooks
from fastbatch.utils import nested
from fastbatch.utils.log import logger


def on_first_rank(hooks: Hooks, action: Callable[[], Any]) -> Any:
    """Return on all ranks what `action()` gives on rank 0, the only one that is sure to see the folder."""
    return hooks.comm.broadcast_object("a checkpoint", action)


def loader_states(hooks: Hooks) -> list[LoaderState]:
    """Return the states of the learner's own loaders, without the adjustments that callbacks make for a pass."""
    return [hooks.loaders.dl_state(dl) for dl in hooks.learn.dls.loaders]


def new_tracker(hooks: Hooks) -> Tracker:
    """Return a tracker that starts from the learner as it is now."""
    return Tracker(hooks.learn, lambda: [dl_state.source for dl_state in loader_states(hooks)])


class Saver:
    """Takes and writes the checkpoints of one fit. It is made before `before_fit`; all ranks call it together."""

    def __init__(
        self,
        hooks: Hooks,
        files: FitFiles,
        settings: dict[str, Any],
        data_record: data.DataRecord,
        bs_factor: int,  # the global batch, as a multiple of the loader's `bs`
        strict: bool,
    ) -> None:
        self.hooks, self.learn, self.files = hooks, hooks.learn, files
        self.rank, self.world = hooks.comm.rank, hooks.comm.world
        self.settings, self.data_record, self.bs_factor, self.strict = settings, data_record, bs_factor, strict
        self.tracker = new_tracker(hooks)
        self.first_options = loader_options.read(loader_states(hooks))
        self.options: loader_options.Options = []  # those that the fit has changed
        self.stream: dict[str, Any] | None = None  # how the first pass began, if its items cannot be sampled
        self._changed_columns: tuple[int, columns.Checksums] = -1, {}  # the epoch of the last look, and its result
        self._datasets = [dl_state.source.dl.dataset for dl_state in loader_states(hooks)]
        self._first_parts = inspection.part_names(hooks.learn).items()
        self._histories, self._frozen = learner.Histories(), learner.FrozenWeights()
        self._before_after_fit: tuple[State, dict[str, Any]] | None = None

    def refuse(self, differences: list[str], advice: str) -> None:
        """Refuse a checkpoint whose run has these `differences` from this one, if there are any."""
        refuse(self.files.newest, differences, [advice], self.strict, warn=not self.rank)

    def note_pass_start(self) -> None:
        """Note the state before a training pass is planned."""
        self.tracker.note_pass_start()
        self._note_options()

    def _note_options(self) -> None:
        now = loader_options.read(loader_states(self.hooks))
        self.options = loader_options.changes(now, self.first_options, self.options)

    def note_batch(self, iterator: EpochIterator, batch: Any) -> None:
        """Record one of the first batches of the first pass, if they come from a stream."""
        if self.stream is None and not any(is_data_path(path) for path, _ in self.tracker.changed):
            self.stream = data.new_stream_record(iterator)
        if self.stream is not None and not (iterator.sharded and iterator.sharded.exchanged):  # a rerun reads alone
            self.stream["batches"].append(data.batch_summary(batch))

    def note_end_of_training(self) -> None:
        """Note the state before `after_fit`, so that a rerun that must fire it again does so on the same state."""
        users = filter(is_user_callback, self.learn.cbs)
        if any(has_event(cb, "before_fit") and has_event(cb, "after_fit") for cb in users):
            attributes = self.tracker.capture(mid_pass=False, warn=False)
            self._before_after_fit = attributes, {} if self.rank else nested.detached(learner.weights(self.learn))

    def snapshot(self, iterator: EpochIterator | None, untrained: bool = False) -> dict[str, Any]:
        """Return all of a checkpoint but weights and optimizer. `iterator` is the pass under way, if any."""
        learn, dl_states = self.learn, loader_states(self.hooks)
        if ddp := next((cb for cb in learn.cbs if isinstance(cb, DDPCallback)), None):
            ddp.flush_metrics()
        self._note_options()
        epoch_seeds = [dl_state.epoch_seed.get_state() for dl_state in dl_states]
        own = learner.rank_state(learn, self.rank)
        own["attributes"] = self.tracker.capture(mid_pass=iterator is not None, warn=self.rank == 0)
        if iterator is not None and iterator.step_info is not None and iterator.step_info.progress is not None:
            own["stream"] = _stored(iterator.step_info.progress)
        tensors = own["attributes"].pop("tensors")
        finished, earlier_weights = iterator is None and not untrained, None
        if finished and self._before_after_fit is not None and callbacks_needing_before_fit(learn, own["attributes"]):
            own["before_after_fit"], weights = self._before_after_fit
            tensors.update(own["before_after_fit"].pop("tensors"))
            earlier_weights = _differing_weights(weights, learner.weights(learn))
        pairs = enumerate(zip(learn.dls.loaders, dl_states, self._datasets, strict=False))
        return {
            "settings": self.settings,
            "data": self.data_record,
            "stream": self.stream,
            "optimizer_steps": optimizer_steps(learn),
            "finished": finished,
            **({"untrained": True} if untrained else {}),
            "epoch": learn.epoch,
            "step": 0 if iterator is None or iterator.step_info is None else iterator.step_info.index + 1,
            "plan": None if iterator is None else iterator.digest,
            EPOCH_SEEDS: epoch_seeds if iterator is None else [iterator.epoch_seed_state, *epoch_seeds[1:]],
            "options": self.options,
            BS_FACTOR: self.bs_factor,
            "transforms": inspection.describe_transforms(learn.dls.loaders[0]),
            "new_parts": dict(sorted(inspection.part_names(learn).items() - self._first_parts)),
            "new_datasets": {
                i: self.hooks.loaders.fingerprint(dl)
                for i, (dl, dl_state, first) in pairs
                if dl_state.source.dl.dataset is not first
            },
            "sync_bn": next((cb.sync_bn for cb in learn.cbs if isinstance(cb, DDPCallback)), None),
            "logs": csv_logs.positions(learn),
            "before_after_fit": earlier_weights,
            **self._gathered(own, tensors),
            **learner.shared_state(learn, self._histories, finished),
        }

    def _gathered(self, own: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
        """Return the state of all ranks. Tensors that rank 0 has too, such as averaged weights, are not sent."""
        on_rank_0 = on_first_rank(self.hooks, lambda: set(tensors))
        missing = {digest: t for digest, t in tensors.items() if digest not in on_rank_0}
        everyone = self.hooks.comm.all_gather_object("a checkpoint", (own, missing))
        for _, more in everyone:
            tensors.update(more)
        return {"ranks": [each for each, _ in everyone], "tensors": tensors}

    def write(self, snapshot: dict[str, Any]) -> str | None:
        """Store a snapshot with the present weights. Return why that has failed, if it has."""
        failure: str | None = on_first_rank(self.hooks, lambda: self._write(snapshot))
        return failure

    def _write(self, snapshot: dict[str, Any]) -> str | None:
        train, has_trained = loader_states(self.hooks)[0], "untrained" not in snapshot
        items = data.sample(train, data.RESAMPLED_ITEMS) if has_trained else []
        # Looking takes up to a second. Only a callback of the user's can have changed a few items in mid-epoch.
        epoch, may_change = self._changed_columns[0], any(map(is_user_callback, self.learn.cbs))
        if has_trained and (may_change or snapshot["epoch"] != epoch):
            now = columns.checksums(train.source)
            paths = columns.differences(self.data_record["training"]["columns"], now)
            self._changed_columns = snapshot["epoch"], {path: now[path] for path in paths}
        trained = learner.trained_state(self.learn)
        frozen = self._frozen.find(self.learn, trained["model"])
        if sum(trained["model"][name].nbytes for name in frozen) < MIN_FROZEN_BYTES:
            frozen = {}
        group = {digest: trained["model"].pop(name) for name, digest in frozen.items()}
        held = {d: t for d, t in snapshot["tensors"].items() if d in self.tracker.initial_digests and d not in group}
        content = {**snapshot, **trained, "frozen": frozen, "changed_columns": self._changed_columns[1]}
        content["items"] = items and json.dumps(items)  # one text is quicker to save
        return self.files.write(content, [group, held])


def callbacks_needing_before_fit(learn: Any, attributes: State | None) -> list[Any]:
    """Return the callbacks that must get `before_fit` when a finished fit is loaded."""
    made = () if attributes is None else attributes["made_by_before_fit"]
    named = inspection.named_callbacks(learn).items()
    return [cb for name, cb in named if has_event(cb, "before_fit") and (name in made or inspection.has_state_dict(cb))]


def _stored(progress: Progress) -> Any:
    try:
        return plain(progress)
    except TypeError as error:
        logger.debug("The stream's state_dict is not stored, so resuming will replay the stream: %s", error)
        return plain(progress.without_states())


def _differing_weights(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    def same(a: Any, b: Any) -> bool:
        return list(map(digest_of, nested.tensors(a))) == list(map(digest_of, nested.tensors(b)))

    return {part: {k: t for k, t in held.items() if not same(t, now[part].get(k))} for part, held in earlier.items()}
