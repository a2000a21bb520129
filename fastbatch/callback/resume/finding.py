"""Finding the checkpoint from which a fit goes on, and refusing that of another run."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from fastbatch.callback.ddp import DDPCallback
from fastbatch.callback.resume.restoring import ADVICE
from fastbatch.callback.resume.saving import Saver, loader_states, new_tracker, on_first_rank
from fastbatch.checkpoint.files import FitFiles
from fastbatch.checkpoint.identity import data, settings
from fastbatch.checkpoint.identity.script import Checkpoint, Script, script_of
from fastbatch.checkpoint.state import loader_options
from fastbatch.checkpoint.state.tracker import Key, State
from fastbatch.data.loader_state import LoaderState
from fastbatch.distributed.consistency import checksum
from fastbatch.loop.hooks import Hooks
from fastbatch.utils.log import logger

_ROLES = ("training", "validation")
_known_columns: "weakref.WeakKeyDictionary[Any, data.KnownColumns]" = weakref.WeakKeyDictionary()  # by learner


class _Undo(NamedTuple):
    """The attributes that an interrupted fit has changed, and what they and the loaders' options were before it."""

    keys: set[Key]
    attributes: State
    options: loader_options.Options


def find(hooks: Hooks, folder: Path, seed: int | None, strict: bool) -> tuple[Script, Saver, Checkpoint | None]:
    """Return the learner's script, the saver for the fit that is about to start, and its checkpoint, on all ranks."""
    learn = hooks.learn

    def beginning() -> tuple[int | None, dict[str, Any], Any]:
        start = checksum(learn.model.parameters()), _states_for_passes(hooks)["training"].epoch_seed.peek()
        return seed, settings.starting_weights(learn, seed), start

    script = script_of(learn, folder, lambda: Script(folder, *on_first_rank(hooks, beginning)))
    with ExitStack() as unless_resumed:
        if script.interrupted and script.undo is not None:
            redo = _undo_interrupted_fit(hooks, script.undo)
            unless_resumed.callback(redo)
        dl_states, known = _states_for_passes(hooks), _known_columns.setdefault(learn, {})
        train = dl_states["training"]
        # After Ctrl-C the very same datasets may be as the fit has left them.
        trusted = script.interrupted and all(id(dl_state.source.dl.dataset) in known for dl_state in dl_states.values())
        lr_factor = next((cb.lr_factor for cb in learn.cbs if isinstance(cb, DDPCallback)), 1.0)
        facts = {role: hooks.loaders.fingerprint(dl) for role, dl in zip(_ROLES, learn.dls.loaders, strict=False)}
        now = on_first_rank(hooks, lambda: settings.settings_of(learn, train, facts, lr_factor, script.seed))
        now[settings.START] = script.weights
        record = on_first_rank(hooks, lambda: data.record(dl_states, known))

        def data_differences(saved: Checkpoint) -> list[str]:
            if trusted or "data" not in saved:
                logger.debug("Items are not compared: %s.", "the datasets are known" if trusted else "none are stored")
                return []
            found = data.differences(saved["data"], record, dl_states, len(saved["ranks"]) == train.shard.world)
            return found if saved["stream"] is None else found + data.stream_differences(saved["stream"], train)

        files, saved = script.find(
            now,
            read=lambda files: on_first_rank(hooks, files.read),
            shard=train.shard,
            data_differences=lambda saved: on_first_rank(hooks, lambda: data_differences(saved)),
            strict=strict,
        )
        if saved is not None and not saved.get("abandoned"):
            logger.debug("The settings and data in %s are this run's, so it is chosen.", files.newest)
            unless_resumed.pop_all()
            record = record if "differences" in saved else saved.get("data", record)
        elif script.lost_data[0] is train.source.dl.dataset:
            last = FitFiles(folder, script.fit - 1).newest
            settings.refuse(last, list(script.lost_data[1]), [ADVICE], strict, warn=not hooks.comm.rank)
    script.lost_data = None, ()
    return script, Saver(hooks, files, now, record, train.shard.global_bs(1), strict), saved


def _states_for_passes(hooks: Hooks) -> dict[str, LoaderState]:
    own = zip(_ROLES, hooks.learn.dls.loaders, strict=False)
    return {role: hooks.loaders.for_pass(dl, training=role == "training").dl_state for role, dl in own}


def note_interruption(script: Script, saver: Saver) -> None:
    """Remember how to undo what the fit has changed, in case this process runs it again."""
    keys, now = saver.tracker.changed_by_now(), loader_options.read(loader_states(saver.hooks))
    script.undo = _Undo(keys, saver.tracker.start_values(keys), loader_options.changes(saver.first_options, now))


def _undo_interrupted_fit(hooks: Hooks, undo: _Undo) -> Callable[[], None]:
    """Put callbacks, data and loaders as a new process would find them. Return a function that reverses this."""
    tracker, loaders = new_tracker(hooks), hooks.learn.dls.loaders
    attributes, options = tracker.present_values(undo.keys), loader_options.read(loader_states(hooks))
    tracker.restore(undo.attributes)
    loader_options.apply(loaders, undo.options)

    def redo() -> None:
        tracker.restore(attributes)
        loader_options.apply(loaders, loader_options.changes(options, options, undo.options))

    return redo
