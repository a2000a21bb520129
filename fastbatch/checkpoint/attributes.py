"""Saving what a fit has changed in the attributes of callbacks, layers, losses, samplers, datasets and transforms."""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from fastbatch.checkpoint import owners
from fastbatch.checkpoint.decoding import ABSENT, Decoder, NotRebuiltError, read_clocks
from fastbatch.checkpoint.encoding import UNREADABLE, Encoded, Encoder, Node, TooLargeError, hooks_of
from fastbatch.checkpoint.owners import Owner
from fastbatch.data.sources import Source

#: An attribute: the path of its owner, and its name.
Key = tuple[str, str]
#: Plain data: "values" has nodes by key, "removed" lists those that have gone, and "tensors" is by digest.
State = dict[str, Any]

#: The parts and bytes of one attribute. In a dataset, more than the first is taken for its items or a cache.
_LIMITS, _WIDE_LIMITS = (2000, 2**24), (400_000, np.inf)
_MOST_UNCHANGED = 2**28  # bytes that are stored for callbacks though they have not changed, such as a teacher's weights
_SMALL = 2**16  # bytes of an attribute that is copied just in case
_LARGE = ("constant", "large")
_DATA = ("data", "stream")


@dataclass
class _Scan:
    """The attributes of some owners at one moment."""

    encoder: Encoder
    owners: dict[str, Owner]
    values: dict[Key, Encoded]

    @property
    def nodes(self) -> dict[Key, Node]:
        return {key: value.node for key, value in self.values.items()}

    def differing(self, earlier: Mapping[Key, Node]) -> set[Key]:
        """The attributes that have changed, come or gone. Those of an owner that has come or gone do not count."""
        now = self.nodes
        keys = {key for key in {**earlier, **now} if key[0] in self.owners}
        return {key for key in keys if not _equal(now.get(key, ABSENT), earlier.get(key, ABSENT))}


def _equal(a: Node, b: Node) -> bool:
    return type(a) is type(b) and (a is b or a == b)


class Tracker:
    """Follows the attributes through one fit, on one rank. It is made before any callback hears of the fit."""

    def __init__(self, learn: Any, sources: Callable[[], list[Source]]) -> None:
        self.learn, self.sources, self.epoch_seeds = learn, sources, read_clocks()
        self.changed: set[Key] = set()  # at any time in this fit, also before it was resumed
        self.lasting: set[str] = set()  # the digests of the tensors that were there at the start
        self._too_large: dict[Key, Any] = {}
        self._copies: dict[str, Tensor] = {}  # those of the last state, by digest
        self._warned: set[str] = set()
        self._start: dict[Key, Node] = {}
        self._ready_tensors: dict[str, Any] = {}  # weak references, by path, to those that `before_fit` has left
        start = self._scan()
        self._start, self._callbacks = start.nodes, set(owners.named_callbacks(learn))
        self._start_values = self._state(start, [key for key in start.values if start.values[key].size <= _SMALL])
        self._structure = _structure(learn.model)
        self._lengths: dict[str, int] = {}  # of the collections that layers keep outside themselves
        self._outer = self._outer_variables(start)
        self._ready = self._start
        self._settled: set[tuple[str, Node]] | None = None
        self._pass_start: State = {"values": {}, "classes": {}, "removed": [], "replaced": [], "tensors": {}}
        self._note_tensors(start)

    # Looking

    def _scan(self, only_data: bool = False, read_tensors: bool = True) -> _Scan:
        learn = self.learn
        found = owners.of_learner(learn, self.sources())
        scan = _Scan(Encoder(owners.known_objects(learn, found), read_tensors), found, {})
        if only_data:
            scan.owners = {place: owner for place, owner in found.items() if owner.kind in _DATA}
        for place, owner in scan.owners.items():
            for name, value in owner.attributes().items():
                scan.values[place, name] = self._encode(scan.encoder, (place, name), value, owner.kind)
        return scan

    def _encode(self, encoder: Encoder, key: Key, value: Any, kind: str) -> Encoded:
        path, exchanged = ".".join(key), self._start.get(key) == _LARGE
        if self._too_large.get(key, ABSENT) is not value:
            wide = kind not in _DATA or exchanged
            encoder.pickles = kind in ("callback", "learner")
            try:
                return encoder.encode(value, path, *(_WIDE_LIMITS if wide else _LIMITS))
            except TooLargeError:
                self._too_large[key] = value
            except UNREADABLE as error:
                return Encoded(("opaque", type(value).__name__), opaque={path: f"{type(error).__name__}: {error}"})
            if exchanged:
                self.changed.add(key)
        return Encoded(_LARGE, opaque={path: "too large"})

    def _note_tensors(self, scan: _Scan) -> None:
        self.lasting.update(digest for value in scan.values.values() for digest in value.tensors)
        held = scan.encoder.objects.items()
        self._ready_tensors = {at: weakref.ref(x) for at, x in held if issubclass(type(x), Tensor | np.ndarray)}

    def note_ready(self) -> None:
        """`before_fit` is over. A rerun makes again what is there now."""
        scan = self._scan()
        self._ready = scan.nodes
        self._note_tensors(scan)

    def note_settled(self) -> None:
        """The first pass is about to begin. The hooks and functions that are there now will be in a rerun too."""
        if self._settled is None:
            self._settled = {pair for value in self._scan().values.values() for pair in value.constants.items()}

    def note_pass_start(self) -> None:
        """A training pass is about to be planned. Resuming plans it again, from the samplers as they are now."""
        scan = self._scan(only_data=True)
        self.changed |= scan.differing(self._start)
        keys = [key for key, value in scan.values.items() if key in self.changed or value.size <= _SMALL]
        self._pass_start = self._state(scan, keys)

    # Saving

    def _state(self, scan: _Scan, keys: Iterable[Key], without_tensors: Iterable[Key] = ()) -> State:
        wanted, held = set(keys), scan.encoder.objects
        stored = wanted - set(without_tensors)
        tensors = {d: t for key, value in scan.values.items() if key in stored for d, t in value.tensors.items()}
        return {
            "values": {key: value.node for key, value in scan.values.items() if key in wanted},
            "classes": {place: type(scan.owners[place].obj).__name__ for place, _ in wanted if place in scan.owners},
            "removed": [key for key in wanted if key not in scan.values],
            "replaced": [at for at, old in self._ready_tensors.items() if at in held and old() is not held[at]],
            "tensors": {
                d: self._copies[d] if d in self._copies else t.to("cpu", copy=True) for d, t in tensors.items()
            },
        }

    def capture(self, mid_pass: bool, warn: bool) -> State:
        """All that has changed, and the tensors of the user's callbacks, which a rerun may not make the same."""
        scan = self._scan()
        changed_in_training = scan.differing(self._ready)
        self.changed |= changed_in_training
        set_by_before_fit = scan.differing(self._start) - self.changed
        keys = {key for key in self.changed | set_by_before_fit if key[0] in scan.owners}
        room, only_checked = _MOST_UNCHANGED, []
        for key, value in scan.values.items():
            if scan.owners[key[0]].kind == "callback" and value.tensors and key not in keys:
                keys.add(key)
                if value.size > room:
                    only_checked.append(key)
                else:
                    room -= value.size
        if warn:
            self._warn_of_what_is_lost(scan, keys)
        replayed = {key for key in keys if mid_pass and scan.owners[key[0]].kind == "stream"}
        state = self._state(scan, keys - replayed, only_checked)
        callbacks = owners.named_callbacks(self.learn)
        state.update(
            changed=[key for key in keys if key in self.changed],
            only_checked=only_checked,
            state_dicts={
                name: self._state_dict(name, cb, state["tensors"], warn)
                for name, cb in callbacks.items()
                if owners.keeps_own_state(cb)
            },
            taken_off=sorted(self._callbacks - callbacks.keys()),
            added=sorted(name for name in callbacks.keys() - self._callbacks if name in scan.owners),
            pass_start=None,
            made_by_before_fit=[] if mid_pass else self._made_by_before_fit(scan, keys),
        )
        if mid_pass:
            start = _only(self._pass_start, keys)
            state["tensors"].update(start.pop("tensors"))
            new = [
                key
                for key in keys
                if scan.owners[key[0]].kind in _DATA and key not in {**self._start, **start["values"]}
            ]
            state["pass_start"] = {**start, "removed": new}
        self._copies = dict(state["tensors"])
        return state

    def _made_by_before_fit(self, scan: _Scan, saved: set[Key]) -> list[str]:
        """The callbacks that have set up what no checkpoint holds: a hook, a function, parameters in the optimizer."""
        own = {key: value for key, value in scan.values.items() if scan.owners[key[0]].kind == "callback"}
        rebuilt = _structure(self.learn.model) != self._structure  # by one of them, and nothing tells by which
        with_files = {place for (place, _), value in own.items() if value.opaque}  # they might write over a log
        if rebuilt:
            return [at for at, owner in scan.owners.items() if owner.kind == "callback" and at not in with_files]
        return sorted({
            key[0] for key, value in own.items()
            if key in saved and not _equal(value.node, self._start.get(key)) and key[0] not in with_files
            and (any(len(node) == 2 for node in value.constants.values()) or "<optimizer>" in repr(value.node))
        })  # fmt: skip

    def _state_dict(self, name: str, cb: Any, tensors: dict[str, Tensor], warn: bool) -> Node:
        found = Encoder({}).encode(cb.state_dict(), f"{name}.state_dict()")
        tensors.update({digest: t.to("cpu", copy=True) for digest, t in found.tensors.items()})
        if warn:
            self._warn({**{at: node[1] for at, node in found.constants.items()}, **found.opaque})
        return found.node

    def _outer_variables(self, scan: _Scan) -> dict[str, Node]:
        """What callbacks, layers and the loss keep outside themselves. It is the script's: watched, but not saved."""
        encoder, found = Encoder(scan.encoder.objects), dict[str, Node]()
        for place, owner in scan.owners.items():
            layer = owner.kind == "layer"
            if layer or owner.kind == "callback" or place.startswith("loss_func"):
                for name, value in owners.outer_variables(owner.obj).items():
                    at = f"the variable `{name}` of {type(owner.obj).__name__ if layer else place}"
                    sized = layer and isinstance(value, list | dict | set)
                    if at in found or (sized and self._lengths.setdefault(at, len(value)) != len(value)):
                        continue  # one that grows is a log or a cache; if the output depends on it, the probe tells
                    if at not in self._warned and id(value) not in scan.encoder.paths:
                        limits = _WIDE_LIMITS if isinstance(value, nn.Module) else _LIMITS
                        try:
                            found[at] = encoder.encode(value, at, *limits).node
                        except (TooLargeError, *UNREADABLE):
                            found[at] = _LARGE, len(value) if isinstance(value, list | dict) else id(value)
        return found

    def _warn_of_what_is_lost(self, scan: _Scan, saved: set[Key]) -> None:
        lost: dict[str, str] = {}
        for key, value in scan.values.items():
            kind = scan.owners[key[0]].kind
            if kind == "callback" or (
                key in saved and (kind == "learner" or value.node == _LARGE == self._start.get(key))
            ):
                lost.update(value.opaque)
                late = value.constants.items() - self._settled if self._settled is not None and key in saved else ()
                lost.update({at: node[1] for at, node in sorted(late)[:1]})
            elif value.node == _LARGE and kind not in _DATA:
                lost.update(value.opaque)
        now = self._outer_variables(scan)
        lost.update({at: "it changes" for at in now if not _equal(now[at], self._outer.setdefault(at, now[at]))})
        self._warn(lost)

    def _warn(self, lost: Mapping[str, str]) -> None:
        new = {at: why for at, why in lost.items() if at.partition("[")[0] not in self._warned}
        self._warned.update(at.partition("[")[0] for at in new)
        if new:
            names = ", ".join(f"{at} ({why})" for at, why in list(new.items())[:8])
            warnings.warn(
                f"ResumeCallback cannot save {names}. A resumed run starts these afresh, and may end differently. Keep "
                "state in attributes that are tensors, modules, numbers or collections of them, or give the callback "
                "`state_dict` and `load_state_dict` to say what matters; an empty dict will do.",
                stacklevel=2,
            )

    # Restoring

    def restore(
        self, state: State, finished: bool = False, keys: Callable[[Key], bool] = lambda key: True
    ) -> list[str]:
        """Put `state` into the attributes that `keys` accepts. Returns those that could not be put back."""
        scan, lost = self._scan(), []
        # A callback may have put a loss or a transform of another class in its place, and may do so again.
        alike = {at: o for at, o in scan.owners.items() if state["classes"].get(at) in (None, type(o.obj).__name__)}
        device = next(self.learn.model.parameters()).device
        decoder = Decoder(scan.encoder, state["tensors"], device, set(state["replaced"]), self.epoch_seeds)
        changed = set(state["changed" if "changed" in state else "values"])
        for key, node in state["values"].items():
            (place, name), owner = key, alike.get(key[0])
            if owner is None or not keys(key) or (key in scan.values and _equal(scan.values[key].node, node)):
                continue
            if type(node) in (int, str) and key in scan.values and key not in changed and not finished:
                continue  # `before_fit` has set it for this process, as it would a rank or a temporary folder
            try:
                owner.put(name, decoder.decode(node, f"{place}.{name}", owner.attributes().get(name, ABSENT)))
            except NotRebuiltError:
                if key in state.get("only_checked", ()):
                    raise ValueError(
                        f"{place}.{name} holds other values than in the run that wrote the checkpoint. Build it as "
                        "that run did, or give another run another path."
                    ) from None
                if owner.kind in ("callback", "learner") and node[0] not in ("constant", "opaque"):
                    lost.append(f"{place}.{name}")
        for place, name in state["removed"]:
            if (place, name) in scan.values and place in alike and keys((place, name)):
                scan.owners[place].put(name, ABSENT)
        return lost

    def undo_all_but(self, state: State) -> None:
        """Take back what has changed since `before_fit` in layers, loss and data, and had not changed by `state`."""
        scan = self._scan()
        keys = scan.differing(self._ready) - {*state["values"], *state["removed"]}
        keys = {key for key in keys if scan.owners[key[0]].kind in ("layer", "data") or key[0].startswith("loss_func")}
        self.restore(_only(self._start_values, keys))

    def load_state_dicts(self, state: State) -> None:
        """Give the callbacks that keep their own state what they saved."""
        device = next(self.learn.model.parameters()).device
        for name, cb in owners.named_callbacks(self.learn).items():
            if name in state["state_dicts"] and owners.keeps_own_state(cb):
                decoder, node = Decoder(Encoder({}), state["tensors"], device), state["state_dicts"][name]
                cb.load_state_dict(decoder.decode_parts(node, f"{name}.state_dict()", cb.state_dict))

    @property
    def data_has_changed(self) -> bool:
        """Whether a dataset, sampler or transform has, by the start of the last pass."""
        return any(place.startswith("dls[") for place, _ in self.changed)

    def is_unsaved(self, variable: str) -> bool:
        """Whether a variable of the script with this name has been seen to change."""
        return any(at.startswith(f"the variable `{variable}` ") for at in self._warned)

    def start_values(self, keys: set[Key]) -> State:
        """What takes the small ones among these attributes back to the start of the fit."""
        return {**_only(self._start_values, keys), "removed": [key for key in keys if key not in self._start]}

    def present_values(self, keys: set[Key]) -> State:
        """What takes these attributes back to what they are now."""
        return self._state(self._scan(), keys)

    def changed_by_now(self) -> set[Key]:
        """The attributes that may differ from the start. It leaves tensors alone, since a device may have failed."""
        return self._scan(read_tensors=False).differing(self._start)


def _structure(model: nn.Module) -> list[tuple[int, int]]:
    """The layers, and the number of hooks on each."""
    return [(id(module), sum(map(len, hooks_of(module)))) for module in model.modules()]


def _only(state: State, keys: set[Key]) -> State:
    values = {key: node for key, node in state["values"].items() if key in keys}
    text = repr(list(values.values()))
    return {**state, "values": values, "tensors": {d: t for d, t in state["tensors"].items() if d in text}}
