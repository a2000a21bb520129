"""Finding the checkpoint from which a fit goes on, and refusing that of another run."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.resume.saving import Saver, loader_states, on_first_rank, tracker_of
from fastbatch.checkpoint import identity, loaders, settings, streams
from fastbatch.checkpoint.script import Saved, Script, script_of
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.agreement import checksum
from fastbatch.loop.hooks import Hooks

_ROLES = ("training", "validation")
_columns: "weakref.WeakKeyDictionary[Any, dict[int, Any]]" = weakref.WeakKeyDictionary()  # by learner and dataset


def _states_for_passes(hooks: Hooks) -> dict[str, LoaderState]:
    own = zip(_ROLES, hooks.learn.dls.loaders, strict=False)
    return {role: hooks.loaders.for_pass(dl, training=role == "training").dl_state for role, dl in own}


def find(hooks: Hooks, folder: Path, seed: int | None) -> tuple[Script, Saver, Saved]:
    """The learner's script, what saves the fit that is about to start, and its checkpoint. All ranks call it."""
    learn = hooks.learn

    def beginning() -> tuple[int | None, Any]:
        return seed, (checksum(learn.model.parameters()), _states_for_passes(hooks)["training"].epoch_seed.peek())

    script = script_of(learn, folder, lambda: Script(folder, *on_first_rank(hooks, beginning)))
    with _as_before_the_interruption(hooks, script) as keep:
        dl_states, known = _states_for_passes(hooks), _columns.setdefault(learn, {})
        train = dl_states["training"]
        # After Ctrl-C the very same datasets may be as the fit has left them.
        trusted = script.interrupted and all(id(dl_state.source.dl.dataset) in known for dl_state in dl_states.values())
        lr_factor = next((cb.lr_factor for cb in learn.cbs if isinstance(cb, DDPCallback)), 1.0)
        facts = {role: hooks.loaders.fingerprint(dl) for role, dl in zip(_ROLES, learn.dls.loaders, strict=False)}
        now = on_first_rank(hooks, lambda: settings.settings_of(learn, train, facts, lr_factor, script.seed))
        data = on_first_rank(hooks, lambda: identity.identity_of(dl_states, known))

        def other_data(saved: dict[str, Any]) -> list[str]:
            if trusted or "data" not in saved:
                return []
            found = identity.differences(saved["data"], data, dl_states, len(saved["ranks"]) == train.shard.world)
            places = [] if saved["stream"] is None else streams.differences(saved["stream"], train)
            return found + [f"training items ({place})" for place in places]

        slot, saved = script.find(
            now,
            lambda slot: on_first_rank(hooks, slot.read),
            train.shard,
            lambda saved: on_first_rank(hooks, lambda: other_data(saved)),
        )
        if saved is not None and not saved.get("abandoned"):
            keep.append(True)
            data = saved.get("data", data)
    return script, Saver(hooks, slot, now, data, train.shard.global_bs(1)), saved


def note_interruption(script: Script, saver: Saver) -> None:
    """Remember how to take back what the fit has changed, in case this process runs it again."""
    keys = saver.tracker.changed_by_now()
    now = [asdict(dl_state.options) for dl_state in loader_states(saver.hooks)]
    script.undo = keys, saver.tracker.start_values(keys), loaders.changes(saver.first_options, now, [])


@contextmanager
def _as_before_the_interruption(hooks: Hooks, script: Script) -> Iterator[list[bool]]:
    """Take callbacks, data and loaders back to the start of an interrupted fit, as a new process would find them.

    Unless the block appends to the list, they are afterwards as the interruption has left them.
    """
    keep: list[bool] = []
    if not script.interrupted or script.undo is None:
        yield keep
        return
    (keys, attributes, options), tracker = script.undo, tracker_of(hooks)
    redo, present = tracker.present_values(keys), loaders.read(loader_states(hooks))
    tracker.restore(attributes)
    loaders.apply(hooks.learn.dls.loaders, options)
    try:
        yield keep
    finally:
        if not keep:
            tracker.restore(redo)
            loaders.apply(hooks.learn.dls.loaders, loaders.changes(present, present, options))
