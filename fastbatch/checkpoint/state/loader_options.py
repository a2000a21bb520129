"""Saving and restoring the options of a learner's loaders, which a callback may set between epochs."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import from_stored

#: For each loader, some of its options by name.
Options = list[dict[str, Any]]
_STOCK_OPTIONS = ("bs", "shuffle", "drop_last")


def read(dl_states: Sequence[LoaderState]) -> Options:
    """Return all options of these loaders."""
    return [asdict(dl_state.options) for dl_state in dl_states]


def changes(now: Options, since: Options, earlier: Sequence[dict[str, Any]] = ()) -> Options:
    """Return the options in `now` that differ from `since`, or are among the `earlier` changes."""
    return [
        {name: value for name, value in own.items() if value != old.get(name, value) or name in changed}
        for own, old, changed in zip(now, since, [*earlier, *[{}] * len(now)], strict=False)
    ]


def rescaled(options: Options, old_bs_factor: int, bs_factor: int) -> Options:
    """Return `options` with the training `bs` that keeps the global batch, which is `bs_factor` times `bs`."""
    bs = options[0].get("bs") if options else None
    if bs is None or old_bs_factor == bs_factor:
        return options
    global_bs = bs * old_bs_factor
    if global_bs % bs_factor:
        raise ValueError(
            f"The run had come to a global batch of {global_bs}, which {bs_factor} processes cannot share equally. "
            "Use as many processes as before, or split_batches=True."
        )
    # A derived validation size follows by itself.
    later = [{name: value for name, value in own.items() if name != "bs" or "val_mult" in own} for own in options[1:]]
    return [{**options[0], "bs": global_bs // bs_factor}, *later]


def apply(loaders: Sequence[Any], options: Options) -> None:
    """Set these options on the loaders."""
    for dl, own in zip(loaders, options, strict=False):
        if type(dl) is PlannedLoader and own:
            dl.configure(replace(dl.dl_state.options, **from_stored(own)))
        elif hasattr(dl, "bs"):
            for name in own.keys() & _STOCK_OPTIONS:
                setattr(dl, name, own[name])
