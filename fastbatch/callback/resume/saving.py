"""Writing the checkpoints of one fit."""

from collections.abc import Callable
from typing import Any

from fastbatch.checkpoint import columns, files, loaders, logs, mutable_attrs, owners, state, streams
from fastbatch.checkpoint.attributes import State, Tracker
from fastbatch.checkpoint.encoding import digest_of
from fastbatch.checkpoint.histories import Histories
from fastbatch.checkpoint.identity import Identity
from fastbatch.checkpoint.probe import Probe
from fastbatch.checkpoint.settings import optimizer_steps
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.samples import Sample, load_sample
from fastbatch.data.workers.starting import start_method
from fastbatch.loop.hooks import Hooks
from fastbatch.utils import nested
from fastbatch.utils.rollback import rolled_back

_BETWEEN_PASSES = ("after_train", "before_validate", "after_validate", "after_epoch", "before_epoch", "before_train")


def on_first_rank(hooks: Hooks, action: Callable[[], Any]) -> Any:
    """What `action()` gives on rank 0. Only that rank touches the folder, which other nodes may not see."""
    return hooks.comm.broadcast_object("a checkpoint", action)


def loader_states(hooks: Hooks) -> list[LoaderState]:
    """Those of the learner's own loaders, as no callback has adjusted them."""
    return [hooks.loaders.dl_state(dl) for dl in hooks.learn.dls.loaders]


def tracker_of(hooks: Hooks) -> Tracker:
    """A tracker that starts now."""
    return Tracker(hooks.learn, lambda: [dl_state.source for dl_state in loader_states(hooks)])


class Saver:
    """Made on every rank before any callback hears of the fit. All ranks call its methods together."""

    def __init__(self, hooks: Hooks, slot: files.Slot, settings: dict[str, Any], data: Identity, growth: int) -> None:
        self.hooks, self.learn, self.slot = hooks, hooks.learn, slot
        self.rank, self.world = hooks.comm.rank, hooks.comm.world
        self.settings, self.data = settings, data
        self.growth = growth  # the global batch, as a multiple of the loader's `bs`
        self.tracker, self.probe = tracker_of(hooks), Probe(self.learn)
        self.first_options = loaders.read(loader_states(hooks))
        self.options: loaders.Options = []  # those that the fit has changed
        self.stream: dict[str, Any] | None = None  # how the first pass began, if its items cannot be sampled
        self.sample: Sample | None = None  # a few items at the start of this pass, if a callback may have changed them
        self._changed_columns: tuple[int, columns.Checksums] = -1, {}  # in which epoch they were found
        self._first_loss = mutable_attrs.loss_of(self.learn)
        self._datasets = [dl_state.source.dl.dataset for dl_state in loader_states(hooks)]
        self._histories, self._frozen = Histories(), state.FrozenWeights()
        self._before_after_fit: tuple[State, dict[str, Any]] | None = None

    def note_pass_start(self) -> None:
        """A training pass is about to be planned."""
        self.tracker.note_pass_start()
        self.probe.known_loss = mutable_attrs.loss_of(self.learn)
        self._note_options()
        dl_state, cheap = (
            loader_states(self.hooks)[0],
            start_method() == "fork",
        )  # else a new worker imports fastai again
        users = filter(owners.is_users_callback, self.learn.cbs)
        may_differ = self.learn.epoch and any(owners.has_event(cb, name) for cb in users for name in _BETWEEN_PASSES)
        if may_differ and not self.rank and (cheap or self.tracker.data_has_changed):
            with rolled_back(*owners.parts_of(dl_state.source)):
                self.sample = load_sample(dl_state, 4)

    def _note_options(self) -> None:
        """Look whether a callback has set options of the loaders."""
        self.options = loaders.changes(loaders.read(loader_states(self.hooks)), self.first_options, self.options)

    def note_batch(self, turn: EpochIterator, batch: Any) -> None:
        """One of the first batches of the first pass has come."""
        if self.stream is None and not self.tracker.data_has_changed:
            self.stream = streams.start_of(turn)
        if self.stream is not None:
            self.stream["batches"].append(streams.summary(batch))

    def choose_probe(self) -> None:
        """Make the probe of the batch that the learner has just trained on."""
        self.probe.choose(on_first_rank(self.hooks, self.probe.candidates), warn=not self.rank)

    def note_end_of_training(self) -> None:
        """`after_fit` is next. A rerun that must call it again then calls it on the very same state."""
        self.probe.known_loss = self._first_loss
        users = [cb for cb in self.learn.cbs if owners.is_users_callback(cb)]
        if any(owners.has_event(cb, "before_fit") and owners.has_event(cb, "after_fit") for cb in users):
            attributes = self.tracker.capture(mid_pass=False, warn=False)
            self._before_after_fit = attributes, {} if self.rank else nested.detached(state.weights(self.learn))

    def snapshot(self, turn: EpochIterator | None, untrained: bool = False) -> dict[str, Any]:
        """All but the weights and the optimizer, after a turn of training, or between passes."""
        learn, dl_states = self.learn, loader_states(self.hooks)
        for wrapper in self.hooks.wrappers:
            wrapper.flush_metrics()
        self._note_options()
        epoch_seeds = [dl_state.epoch_seed.get_state() for dl_state in dl_states]
        own = {
            **state.rank_state(learn, self.rank),
            "attributes": self.tracker.capture(turn is not None, not self.rank),
        }
        tensors = own["attributes"].pop("tensors")
        finished, earlier_weights = turn is None and not untrained, None
        if finished and self._before_after_fit is not None and callbacks_to_start_again(learn, own["attributes"]):
            own["before_after_fit"], weights = self._before_after_fit
            tensors.update(own["before_after_fit"].pop("tensors"))
            earlier_weights = _differing(weights, state.weights(learn))
        pairs = enumerate(zip(learn.dls.loaders, dl_states, self._datasets, strict=False))
        return {
            "settings": self.settings,
            "data": self.data,
            "stream": self.stream,
            "sample": self.sample,
            "optimizer_steps": optimizer_steps(learn),
            "probe": self.probe.saved(self.world, self.tracker.is_unsaved),
            "finished": finished,
            **({"untrained": True} if untrained else {}),
            "epoch": learn.epoch,
            "step": 0 if turn is None or turn.step_info is None else turn.step_info.index + 1,
            "plan": None if turn is None else turn.digest,
            "clocks": epoch_seeds if turn is None else [turn.clock_state, *epoch_seeds[1:]],
            "options": self.options,
            "growth": self.growth,
            "transforms": mutable_attrs.describe_transforms(learn.dls.loaders[0]),
            "new_datasets": {
                i: self.hooks.loaders.fingerprint(dl)
                for i, (dl, dl_state, first) in pairs
                if dl_state.source.dl.dataset is not first
            },
            "logs": logs.positions(learn),
            "before_after_fit": earlier_weights,
            **self._gathered(own, tensors),
            **state.shared_state(learn, self._histories),
        }

    def _gathered(self, own: dict[str, Any], tensors: dict[str, Any]) -> dict[str, Any]:
        """The state of all ranks. Tensors that rank 0 has too, such as an average of the weights, are not sent."""
        comm = self.hooks.comm
        there = on_first_rank(self.hooks, lambda: set(tensors))
        everyone = comm.all_gather_object("a checkpoint", (own, {d: t for d, t in tensors.items() if d not in there}))
        for _, more in everyone:
            tensors.update(more)
        return {"ranks": [each for each, _ in everyone], "tensors": tensors}

    def write(self, snapshot: dict[str, Any]) -> str | None:
        """Store a snapshot with the present weights. Returns why that has failed, if it has."""
        failure: str | None = on_first_rank(self.hooks, lambda: self._write(snapshot))
        return failure

    def changed_columns(self) -> columns.Checksums:
        """The arrays and lists of the training set that are no longer as they were at the start."""
        now = columns.checksums(loader_states(self.hooks)[0].source)
        return {path: now[path] for path in columns.differences(self.data["training"]["columns"], now)}

    def _write(self, snapshot: dict[str, Any]) -> str | None:
        epoch, changed = self._changed_columns
        if snapshot["step"] and (changed or snapshot["epoch"] != epoch):  # looking takes up to a second
            self._changed_columns = snapshot["epoch"], self.changed_columns()
        trained = state.trained_state(self.learn)
        frozen = self._frozen.find(self.learn, trained["model"])
        if sum(trained["model"][name].nbytes for name in frozen) < files.LEAST_BYTES_APART:
            frozen = {}
        group = {digest: trained["model"].pop(name) for name, digest in frozen.items()}
        held = {d: t for d, t in snapshot["tensors"].items() if d in self.tracker.lasting and d not in group}
        content = {**snapshot, **trained, "frozen": frozen, "changed_columns": self._changed_columns[1]}
        return self.slot.write(content, [group, held])


def callbacks_to_start_again(learn: Any, attributes: State | None) -> list[Any]:
    """Those that need their `before_fit` when a finished fit is loaded. Another might only write over its log."""
    made = () if attributes is None else attributes["made_by_before_fit"]
    named = owners.named_callbacks(learn).items()
    return [
        cb for name, cb in named if owners.has_event(cb, "before_fit") and (name in made or owners.keeps_own_state(cb))
    ]


def _differing(earlier: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    def same(a: Any, b: Any) -> bool:
        return list(map(digest_of, nested.tensors(a))) == list(map(digest_of, nested.tensors(b)))

    return {part: {k: t for k, t in held.items() if not same(t, now[part].get(k))} for part, held in earlier.items()}
