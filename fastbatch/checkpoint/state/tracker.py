"""Saving and restoring what a fit has changed in the attributes of callbacks, layers, losses and data."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastbatch.checkpoint.inspection import has_state_dict, named_callbacks
from fastbatch.checkpoint.state import encoding, owners
from fastbatch.checkpoint.state.decoding import ABSENT, Decoder, NotRebuiltError, read_clocks
from fastbatch.checkpoint.state.encoding import Encoded, Encoder, Node, equal
from fastbatch.checkpoint.state.owners import Kind, Owner
from fastbatch.checkpoint.state.unsaved import UnsavedState
from fastbatch.data.sources import Source
from fastbatch.utils.log import logger

#: An attribute: the path of its owner, and its name.
Key = tuple[str, str]
#: Some attributes as plain data. `Tracker._state` lists the entries, and `Tracker.capture` those that it adds.
State = dict[str, Any]

_MAX_UNCHANGED_BYTES = 2**28  # that are stored for callbacks though they have not changed, such as a teacher's weights
_SMALL_BYTES = 2**16  # an attribute up to this size is copied in case it changes later
_TOO_LARGE = ("constant", "large")


@dataclass
class _Scan:
    """The attributes of some owners at one moment."""

    encoder: Encoder
    owners: dict[str, Owner]
    values: dict[Key, Encoded]

    @property
    def nodes(self) -> dict[Key, Node]:
        return {key: value.node for key, value in self.values.items()}

    def owner(self, key: Key) -> Owner:
        return self.owners[key[0]]

    def differing(self, earlier: Mapping[Key, Node]) -> set[Key]:
        """Return the attributes that have changed, come or gone, except those of an owner that has gone."""
        now = self.nodes
        keys = {(path, name) for path, name in {**earlier, **now} if path in self.owners}
        return {key for key in keys if not equal(now.get(key, ABSENT), earlier.get(key, ABSENT))}


class Tracker:
    """Finds which attributes one fit changes on one rank, by comparing scans of them.

    It must be made before `before_fit`. The `note_*` methods tell it how far the fit has come.
    """

    def __init__(self, learn: Any, sources: Callable[[], list[Source]]) -> None:
        self.learn, self.sources, self._start_times = learn, sources, read_clocks()
        self.changed: set[Key] = set()  # at any time in this fit, also before it was resumed
        self.initial_digests: set[str] = set()  # of the tensors that were there when training began
        self._initial_tensors: dict[str, Any] = {}  # weak references to them, by path
        self._too_large: dict[Key, Any] = {}
        self._copies: dict[str, Tensor] = {}  # the tensors of the last capture, by digest
        self._start: dict[Key, Node] = {}  # `_scan` reads it
        scan = self._scan()
        self._start = self._after_before_fit = scan.nodes
        self._start_values = self._state(scan, [key for key, x in scan.values.items() if x.size <= _SMALL_BYTES])
        self._start_callbacks, self._start_structure = set(named_callbacks(learn)), _structure(learn.model)
        self._initial_constants: set[tuple[str, Node]] | None = None
        self._pass_start = self._state(scan, [])
        self.unsaved = UnsavedState(scan.owners, scan.encoder)
        self._note_tensors(scan)

    # Watching

    def _scan(self, only_data: bool = False, read_tensors: bool = True) -> _Scan:
        found = owners.of_learner(self.learn, self.sources())
        encoder = Encoder(owners.known_objects(self.learn, found), read_tensors)
        scan = _Scan(encoder, {path: owner for path, owner in found.items() if owner.is_data or not only_data}, {})
        for path, owner in scan.owners.items():
            for name, value in owner.attributes().items():
                scan.values[path, name] = self._encode(encoder, (path, name), value, owner)
        return scan

    def _encode(self, encoder: Encoder, key: Key, value: Any, owner: Owner) -> Encoded:
        path, was_too_large = ".".join(key), self._start.get(key) == _TOO_LARGE
        if self._too_large.get(key, ABSENT) is not value:
            # A large attribute of a dataset is taken for its items or a cache, unless the fit has replaced it.
            limits = encoding.NARROW if owner.is_data and not was_too_large else encoding.WIDE
            try:
                return encoder.encode(value, path, limits, pickle_unknown=owner.kind in (Kind.CALLBACK, Kind.LEARNER))
            except encoding.TooLargeError:
                logger.debug("%s is too large to be tracked for checkpoints.", path)
                self._too_large[key] = value
            except encoding.UNREADABLE as error:
                logger.debug("%s cannot be read for checkpoints.", path, exc_info=True)
                return Encoded(("opaque", type(value).__name__), opaque={path: f"{type(error).__name__}: {error}"})
            if was_too_large:
                self.changed.add(key)
        return Encoded(_TOO_LARGE, opaque={path: "too large"})

    def _note_tensors(self, scan: _Scan) -> None:
        self.initial_digests.update(digest for value in scan.values.values() for digest in value.tensors)
        held = scan.encoder.objects.items()
        self._initial_tensors = {at: weakref.ref(x) for at, x in held if issubclass(type(x), Tensor | np.ndarray)}

    def note_before_fit_done(self) -> None:
        """Note what `before_fit` has set up, which a rerun will set up again."""
        scan = self._scan()
        self._after_before_fit = scan.nodes
        self._note_tensors(scan)

    def note_constants(self) -> None:
        """Note the hooks and functions that exist before the first pass, which a rerun will have too."""
        if self._initial_constants is None:
            self._initial_constants = {pair for x in self._scan().values.values() for pair in x.constants.items()}

    def note_pass_start(self) -> None:
        """Note the data before a training pass is planned. Resuming plans the pass again from this state."""
        scan = self._scan(only_data=True)
        self.changed |= scan.differing(self._start)
        keys = [key for key, value in scan.values.items() if key in self.changed or value.size <= _SMALL_BYTES]
        self._pass_start = self._state(scan, keys)

    @property
    def data_has_changed(self) -> bool:
        """Whether a dataset, sampler or transform had changed by the start of the last pass."""
        return any(owners.is_data_path(path) for path, _ in self.changed)

    def changed_by_now(self) -> set[Key]:
        """Return the attributes that may differ from the start. It reads no tensor, since a device may have failed."""
        return self._scan(read_tensors=False).differing(self._start)

    # Saving

    def _state(self, scan: _Scan, keys: Iterable[Key], without_tensors: Iterable[Key] = ()) -> State:
        wanted, held = set(keys), scan.encoder.objects
        stored = wanted - set(without_tensors)
        tensors = {d: t for key, value in scan.values.items() if key in stored for d, t in value.tensors.items()}
        copies = {d: self._copies[d] if d in self._copies else t.to("cpu", copy=True) for d, t in tensors.items()}
        return {
            "values": {key: value.node for key, value in scan.values.items() if key in wanted},
            "classes": {path: type(scan.owners[path].obj).__name__ for path, _ in wanted if path in scan.owners},
            "removed": [key for key in wanted if key not in scan.values],
            "replaced": [at for at, old in self._initial_tensors.items() if at in held and old() is not held[at]],
            "tensors": copies,  # by digest
        }

    def start_values(self, keys: set[Key]) -> State:
        """Return a state that takes the small ones among these attributes back to the start of the fit."""
        return {**_subset(self._start_values, keys), "removed": [key for key in keys if key not in self._start]}

    def present_values(self, keys: set[Key]) -> State:
        """Return a state that takes these attributes back to what they are now."""
        return self._state(self._scan(), keys)

    def capture(self, mid_pass: bool, warn: bool) -> State:
        """Return all that has changed, and all tensors of the user's callbacks, which a rerun may draw differently."""
        scan, callbacks = self._scan(), named_callbacks(self.learn)
        self.changed |= scan.differing(self._after_before_fit)
        keys = {(path, name) for path, name in self.changed | scan.differing(self._start) if path in scan.owners}
        room, only_checked = _MAX_UNCHANGED_BYTES, []
        for key, value in scan.values.items():
            if scan.owner(key).kind is Kind.CALLBACK and value.tensors and key not in keys:
                keys.add(key)
                if value.size > room:
                    only_checked.append(key)
                else:
                    room -= value.size
        if warn:
            self.unsaved.warn(self._unsaved(scan, keys))
        read_again = {key for key in keys if mid_pass and scan.owner(key).kind is Kind.STREAM}
        state = self._state(scan, keys - read_again, only_checked)
        with_state_dict = {name: cb for name, cb in callbacks.items() if has_state_dict(cb)}
        state.update(
            changed=[key for key in keys if key in self.changed],  # by training, and not only by `before_fit`
            only_checked=only_checked,  # of these, only the digests are stored
            state_dicts={name: self._state_dict(name, cb, state, warn) for name, cb in with_state_dict.items()},
            taken_off=sorted(self._start_callbacks - callbacks.keys()),
            added=sorted(name for name in callbacks.keys() - self._start_callbacks if name in scan.owners),
            pass_start=None,
            made_by_before_fit=[] if mid_pass else self._needing_before_fit(scan, keys),
        )
        if mid_pass:
            start = _subset(self._pass_start, keys)
            state["tensors"].update(start.pop("tensors"))
            new = keys - self._start.keys() - start["values"].keys()
            state["pass_start"] = {**start, "removed": [key for key in new if scan.owner(key).is_data]}
        self._copies = dict(state["tensors"])
        return state

    def _state_dict(self, name: str, cb: Any, state: State, warn: bool) -> Node:
        """Encode a callback's `state_dict()`, and add its tensors to `state`."""
        found = Encoder({}).encode(cb.state_dict(), f"{name}.state_dict()")
        state["tensors"].update({digest: t.to("cpu", copy=True) for digest, t in found.tensors.items()})
        if warn:
            self.unsaved.warn({**{at: node[1] for at, node in found.constants.items()}, **found.opaque})
        return found.node

    def _needing_before_fit(self, scan: _Scan, saved: set[Key]) -> list[str]:
        """Return the callbacks that have set up what no checkpoint holds: a hook, a function, an optimizer's part."""
        callbacks = [path for path, owner in scan.owners.items() if owner.kind is Kind.CALLBACK]
        with_files = {path for (path, _), value in scan.values.items() if value.opaque}  # they might overwrite a log
        candidates = [path for path in callbacks if path not in with_files]
        if _structure(self.learn.model) != self._start_structure:  # and nothing tells which of them has changed it
            return candidates
        needing = set()
        for (path, name), value in scan.values.items():
            if path in candidates and (path, name) in saved and not equal(value.node, self._start.get((path, name))):
                holds_code = any(len(node) == 2 for node in value.constants.values())  # other objects have a digest
                if holds_code or "<optimizer>" in repr(value.node):
                    needing.add(path)
        return sorted(needing)

    def _unsaved(self, scan: _Scan, saved: set[Key]) -> dict[str, str]:
        """Return, by path, why a checkpoint lacks something that may matter."""
        reasons: dict[str, str] = {}
        for key, value in scan.values.items():
            owner, too_large = scan.owner(key), value.node == _TOO_LARGE
            replaced_large = too_large and self._start.get(key) == _TOO_LARGE
            if owner.kind is Kind.CALLBACK or (key in saved and (owner.kind is Kind.LEARNER or replaced_large)):
                reasons.update(value.opaque)
                if key in saved and self._initial_constants is not None:
                    made_later = sorted(value.constants.items() - self._initial_constants)
                    reasons.update({at: node[1] for at, node in made_later[:1]})
            elif too_large and not owner.is_data:
                reasons.update(value.opaque)
        return {**reasons, **dict.fromkeys(self.unsaved.changed_variables(scan.owners, scan.encoder), "it changes")}

    # Restoring

    def restore(self, state: State, finished: bool = False, only: Callable[[Key], bool] = lambda _: True) -> list[str]:
        """Put `state` into the attributes that `only` accepts, and return those that could not be put back."""
        scan, lost = self._scan(), []
        # A callback may have swapped a loss or a transform for one of another class, and may do so again.
        alike = {at: o for at, o in scan.owners.items() if state["classes"].get(at) in (None, type(o.obj).__name__)}
        device = next(self.learn.model.parameters()).device
        decoder = Decoder(scan.encoder, state["tensors"], device, set(state["replaced"]), self._start_times)
        changed = set(state["changed"] if "changed" in state else state["values"])
        for key, node in state["values"].items():
            path, name = key
            if path not in alike or not only(key) or (key in scan.values and equal(scan.values[key].node, node)):
                continue
            if type(node) in (int, str) and key in scan.values and key not in changed and not finished:
                continue  # `before_fit` has set it for this process, as it would a rank or a temporary folder
            owner = alike[path]
            try:
                owner.set(name, decoder.decode(node, f"{path}.{name}", owner.attributes().get(name, ABSENT)))
            except NotRebuiltError as error:
                logger.debug("%s.%s is not restored, since this process cannot rebuild %s.", path, name, error)
                if key in state.get("only_checked", ()):
                    raise ValueError(
                        f"{path}.{name} holds other values than in the run that wrote the checkpoint. Build it as "
                        "that run did, or give another run another path."
                    ) from None
                if owner.kind in (Kind.CALLBACK, Kind.LEARNER) and node[0] not in ("constant", "opaque"):
                    lost.append(f"{path}.{name}")
        for path, name in state["removed"]:
            if (path, name) in scan.values and path in alike and only((path, name)):
                alike[path].set(name, ABSENT)
        return lost

    def undo_all_but(self, state: State) -> None:
        """Undo what has changed in layers, loss and data since `before_fit`, unless `state` has it too."""
        scan = self._scan()
        keys = scan.differing(self._after_before_fit) - {*state["values"], *state["removed"]}
        keys = {k for k in keys if scan.owner(k).kind in (Kind.LAYER, Kind.DATA) or k[0].startswith("loss_func")}
        self.restore(_subset(self._start_values, keys))

    def load_state_dicts(self, state: State) -> None:
        """Call `load_state_dict` on the callbacks that have one, with what their `state_dict` gave."""
        device = next(self.learn.model.parameters()).device
        for name, cb in named_callbacks(self.learn).items():
            if name in state["state_dicts"] and has_state_dict(cb):
                decoder, node = Decoder(Encoder({}), state["tensors"], device), state["state_dicts"][name]
                cb.load_state_dict(decoder.decode_parts(node, f"{name}.state_dict()", cb.state_dict))


def _structure(model: nn.Module) -> list[tuple[int, int]]:
    """Return the identity of each layer, and the number of hooks on it."""
    return [(id(module), sum(map(len, encoding.hooks_of(module)))) for module in model.modules()]


def _subset(state: State, keys: set[Key]) -> State:
    values = {key: node for key, node in state["values"].items() if key in keys}
    text = repr(list(values.values()))
    return {**state, "values": values, "tensors": {d: t for d, t in state["tensors"].items() if d in text}}
