"""A loader's settings, and how those of the validation loaders follow from the training loader's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from fastbatch.plan import Shard
from fastbatch.utils import checks

DEFAULT_VAL_MULT = 2.0


@dataclass(frozen=True)
class Options:
    """The settings of one loader. Checkpoints and pickles store the fields by name."""

    bs: int | None  # None: the source makes its own batches
    shuffle: bool = False
    drop_last: bool = False
    num_workers: checks.Workers = 0
    persistent_workers: bool = False
    prefetch_factor: int = 2
    pin_memory: bool | None = None  # None: on with CUDA
    cache: bool | int = False
    fast_images: bool = False
    max_bad_items: int = 0
    training: bool = False
    val_mult: float | None = None  # set while `bs` is derived from the training loader's
    own_workers: bool = False  # `num_workers` was chosen apart from the training loader's
    had_workers: bool = False  # the stock loader has some, so the user's code may rely on working on a copy
    default_mult: bool = False  # `val_mult` is ours and not the user's, so it gives way where it would do harm
    presize: int | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(from_stored(state))


def from_stored(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored fields as today's. With `asked_to_persist`, workers persisted only if both fields said so."""
    current = dict(stored)
    if "asked_to_persist" in current:
        current["persistent_workers"] = current.pop("asked_to_persist") and current.get("persistent_workers", True)
    return current


def _cache_budget(name: str, value: Any) -> bool | int:
    return value if isinstance(value, bool) else checks.byte_count(name, value, also=", True or False")


def _presize(name: str, value: Any) -> int:
    return value if value is False else checks.whole_number(name, value, also=" (the shorter side in pixels), or False")


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "bs": checks.whole_number,
    "val_bs": checks.whole_number,
    "val_mult": checks.positive_number,
    "num_workers": checks.worker_count,
    "val_num_workers": checks.worker_count,
    "persistent_workers": checks.flag,
    "prefetch_factor": checks.whole_number,
    "pin_memory": checks.flag,
    "shuffle": checks.flag,
    "drop_last": checks.flag,
    "seed": partial(checks.whole_number, least=0),
    "cache": _cache_budget,
    "fast_images": checks.flag,
    "presize": _presize,
    "max_bad_items": partial(checks.whole_number, least=0),
    "n": checks.whole_number,
    "val_n": checks.whole_number,
    "sharded": checks.flag,
    "device": lambda name, value: value,
}
#: The options that the factories take, and those of them that can be read and assigned on a single loader.
FACTORY_OPTIONS = frozenset(_CHECKS)
LOADER_OPTIONS = FACTORY_OPTIONS & {field.name for field in fields(Options)} - {"val_mult"}


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the options in `given`, and return those that are not None."""
    return {name: _CHECKS[name](name, value) for name, value in given.items() if value is not None}


def with_given(options: Options, given: Mapping[str, Any], names: frozenset[str]) -> Options:
    """Return `options`, updated with those of `names` that the user has `given`."""
    options = replace(options, **{name: given[name] for name in names & given.keys()})
    return replace(options, presize=options.presize or None)  # False turns it off, since None would keep it


def for_training(options: Options, given: Mapping[str, Any]) -> Options:
    """Return the training loader's `options`, updated with what the user has `given`."""
    return with_given(replace(options, training=True), given, LOADER_OPTIONS)


def for_validation(options: Options, given: Mapping[str, Any], train_bs: int | None) -> Options:
    """Return the `options` of a loader after the first, updated with what the user has `given`."""
    shared = LOADER_OPTIONS - {"bs", "shuffle", "drop_last", "num_workers"}
    options = with_given(replace(options, training=False), given, shared)
    if "val_num_workers" in given:
        options = replace(options, num_workers=given["val_num_workers"], own_workers=True)
    elif "num_workers" in given and not options.own_workers:
        options = replace(options, num_workers=given["num_workers"])
    if "val_bs" in given:
        return replace(options, bs=given["val_bs"], val_mult=None)
    if "val_mult" in given:
        options = replace(options, val_mult=given["val_mult"], default_mult=False)
    return following(options, train_bs)


def doubled_by_default(options: Options, train_bs: int | None) -> Options:
    """Make a stock validation loader's size twice the training size, unless the user had given it another size."""
    if train_bs is None or options.bs != train_bs:
        return options
    return replace(options, val_mult=DEFAULT_VAL_MULT, default_mult=True)


def is_doubled(options: Options) -> bool:
    """Whether `bs` is twice the training size without the user having asked for that."""
    return options.default_mult and options.val_mult is not None and not options.drop_last and options.bs != 1


def following(options: Options, train_bs: int | None, shard: Shard | None = None) -> Options:
    """Return `options` with `bs` derived anew from `train_bs`, if it follows the training size."""
    if options.val_mult is None or train_bs is None:
        return options
    # Code for batches of one seldom takes two, and with `drop_last` the size decides which items are validated.
    mult = 1 if options.default_mult and (train_bs == 1 or options.drop_last) else options.val_mult
    local_bs = (shard or Shard()).local_bs(train_bs)
    # With `split_batches`, ranks validate one process's batches, since a loss or metric may depend on their size.
    if options.default_mult and local_bs != train_bs:
        return replace(options, bs=train_bs, val_mult=train_bs / local_bs, default_mult=False)
    return replace(options, bs=max(1, round(mult * local_bs)))
