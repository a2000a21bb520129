"""The options of a learner's loaders, which a callback may set between epochs."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState

#: By loader.
Options = list[dict[str, Any]]
_OF_STOCK_LOADERS = ("bs", "shuffle", "drop_last")


def read(dl_states: Sequence[LoaderState]) -> Options:
    """All options."""
    return [asdict(dl_state.options) for dl_state in dl_states]


def changes(now: Options, since: Options, earlier: Options) -> Options:
    """The present values of the options that differ from `since`, or did in the `earlier` changes."""
    return [
        {name: value for name, value in own.items() if value != old.get(name, value) or name in changed}
        for own, old, changed in zip(now, since, [*earlier, *[{}] * len(now)], strict=False)
    ]


def rescaled(options: Options, old_growth: int, growth: int) -> Options:
    """`options` with the training size that keeps the global batch, which is `growth` times that size."""
    bs = options[0].get("bs") if options else None
    if bs is None or old_growth == growth:
        return options
    if bs * old_growth % growth:
        raise ValueError(
            f"The run had come to a global batch of {bs * old_growth}, which {growth} processes cannot share equally. "
            "Use as many processes as before, or split_batches=True."
        )
    # A derived validation size follows by itself.
    later = [{name: value for name, value in own.items() if name != "bs" or "val_mult" in own} for own in options[1:]]
    return [{**options[0], "bs": bs * old_growth // growth}, *later]


def apply(loaders: Sequence[Any], options: Options) -> None:
    """Set these options."""
    for dl, own in zip(loaders, options, strict=False):
        if type(dl) is PlannedLoader and own:
            dl.configure(replace(dl.dl_state.options, **own))
        elif hasattr(dl, "bs"):
            for name in own.keys() & _OF_STOCK_LOADERS:
                setattr(dl, name, own[name])
