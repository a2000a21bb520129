"""Profiling the loading of items in the main process, transform by transform."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any, NamedTuple

from fasttransform import Transform

from fastbatch import fastai_patches
from fastbatch.data.bad_items import BadItemLog
from fastbatch.data.build import Builder
from fastbatch.data.cache.determinism import NotDeterministicError
from fastbatch.data.images.suggestion import suggested_presize
from fastbatch.data.item_pipeline import ItemPipeline
from fastbatch.data.loader_state import LoaderState, SharedLoaderState
from fastbatch.data.steps import BatchRequest
from fastbatch.tune.stopwatch import Stopwatch
from fastbatch.utils import nested
from fastbatch.utils.log import logger
from fastbatch.utils.patches import patched

_SCHEDSTAT = Path("/proc/thread-self/schedstat")
_REST = "the rest"  # seeding, reading from a cache, and building a batch in one go
_WARMUP_ITEMS, _MAX_ITEMS = 2, 256


@dataclass(frozen=True)
class LoadingProfile:
    """The seconds that one item takes to load."""

    stages: dict[str, float]  # by the name of the transform or other stage, the slowest first
    cpu_seconds: float  # the part that needs a core, and is not a wait for a disk or a network
    with_option: dict[tuple[str, Any], float]  # the total with each option that applies, by its name and value

    @property
    def seconds(self) -> float:
        """The total of all stages."""
        return sum(self.stages.values())


class _TimedBatch(NamedTuple):
    items: int
    stages: dict[str, float]
    cpu_seconds: float


def profile_loading(dl_state: LoaderState, seconds: float) -> LoadingProfile:
    """Load items for at most about `seconds`, and return where the time went."""
    dl_state.source.set_split()
    if not dl_state.source.in_workers:  # it makes its batches itself, and must do that here to be timed
        dl_state = replace(dl_state, options=replace(dl_state.options, num_workers=0))
    batches = _time_batches(dl_state, perf_counter() + seconds / 2)
    if not batches:
        raise ValueError(
            "diagnose times the items of every rank, and one rank's share of the training stream is empty. Run it on "
            "fewer ranks, or split the data into more shards."
        )
    items = sum(batch.items for batch in batches)
    stages = {name: sum(b.stages.get(name, 0.0) for b in batches) / items for batch in batches for name in batch.stages}
    total = sum(stages.values())
    # Trying an option takes 10 loads for the cache's own checks and for warming up, and two for each item timed.
    count = min(_MAX_ITEMS // 8, int((seconds / 4 / total - 10) / 2))
    with_option: dict[tuple[str, Any], float | None] = {}
    if count > 1:
        for name in ("fast_images", "cache"):
            if not getattr(dl_state.options, name):
                with_option[name, True] = _seconds_with_option(dl_state, name, True, count, total)
    # The images that this helps with are slow to load, so it is tried even if there is no time for the others.
    if not dl_state.options.presize and (side := suggested_presize(dl_state.source)) is not None:
        with_option["presize", side] = _seconds_with_option(dl_state, "presize", side, max(2, count), total)
    return LoadingProfile(
        stages=dict(sorted(stages.items(), key=lambda stage: -stage[1])),
        cpu_seconds=min(total, sum(batch.cpu_seconds for batch in batches) / items),
        with_option={option: seconds for option, seconds in with_option.items() if seconds is not None},
    )


def _time_batches(dl_state: LoaderState, deadline: float) -> list[_TimedBatch]:
    """Time a small batch to warm up, which is left out of the result, and then batches as large as time allows."""
    watch, batches, size = Stopwatch(), list[_TimedBatch](), _WARMUP_ITEMS
    builder = _timed_builder(dl_state.builder(), watch)
    with _timed_transforms(dl_state.source.dl.dataset, watch):
        cpu_began = _cpu_time()
        watch.switch(_REST)
        for request in chain.from_iterable(_requests(dl_state, seed) for seed in range(3)):
            built = builder(request._replace(keys=request.keys[:size]))
            items = len(request.keys[:size]) if dl_state.source.in_workers else nested.count_rows(built.batch) or 1
            batches.append(_TimedBatch(items, watch.lap(), _cpu_time() - cpu_began))
            affordable = (deadline - perf_counter()) / sum(batches[-1].stages.values()) * items
            if len(batches) > 1 and (affordable < 1 or sum(batch.items for batch in batches[1:]) >= _MAX_ITEMS):
                break
            size, cpu_began = max(1, int(affordable)), _cpu_time()
            watch.switch(_REST)
    return batches[1:] or batches


def _seconds_with_option(
    dl_state: LoaderState, name: str, value: Any, count: int, seconds_without: float
) -> float | None:
    """Return the seconds that an item takes in a later epoch with an option on, or None if that does not apply."""
    changes: dict[str, Any] = {"cache": False, name: value}
    options = replace(dl_state.options, **changes)
    if name == "presize":  # which adds to the item transforms
        dl_state = replace(dl_state, source=dl_state.source.clone())
    dl_state = replace(dl_state, options=options, bad_item_log=BadItemLog(), shared=SharedLoaderState())
    request = next(_requests(dl_state, 0))
    request = request._replace(keys=request.keys[:count])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the option has no effect
            builder = dl_state.builder()
        if builder.pipeline is None or (options.cache and builder.dataset_cache is None):
            return None
        builder(request)
    except NotDeterministicError as error:
        logger.debug("diagnose does not advise %s: %s", name, error)
        return None
    began = perf_counter()
    builder(request)
    seconds = (perf_counter() - began) / len(request.keys)
    if builder.dataset_cache is None:
        return seconds
    store = builder.dataset_cache.store
    cached_share = min(1.0, store.limit * len(request.keys) / (store.n * max(1, int(store.budget.spent.sum()))))
    return cached_share * seconds + (1 - cached_share) * seconds_without


def _timed_builder(builder: Builder, watch: Stopwatch) -> Builder:
    """Return a copy of `builder` that times the dataset, the collation, and each step of its item pipeline."""

    def timed(step: Any) -> Callable[..., Any]:
        name = _name(getattr(step, "replaced", None) or getattr(step, "tfm", step))
        return partial(watch.run, name, step)

    source: Any = copy(builder.source)
    getitem = f"{type(source.dl.dataset).__name__}.__getitem__"
    source.item = partial(watch.run, getitem, source.item)
    source.collate = partial(watch.run, "collation", source.collate)
    pipeline, cache = builder.pipeline, builder.dataset_cache
    if pipeline is not None:
        first, rest = list(map(timed, pipeline.deterministic_tfms)), list(map(timed, pipeline.remaining_tfms))
        pipeline = ItemPipeline(partial(watch.run, getitem, pipeline.get), first, rest)
        cache = cache and replace(cache, pipeline=pipeline)
    return Builder(source, builder.options, pipeline, cache)


@contextmanager
def _timed_transforms(dataset: Any, watch: Stopwatch) -> Iterator[None]:
    """Time each transform in fastai's pipelines, and those that a torch dataset holds under torchvision's names."""

    def timed(tfm: Any) -> Callable[..., Any]:
        return tfm if _name(tfm) == "noop" else partial(watch.run, _name(tfm), tfm)

    def timed_compose(compose: Callable[..., Any], x: Any, tfms: Any, is_enc: bool = True, **kwargs: Any) -> Any:
        return compose(x, [timed(tfm) for tfm in tfms] if is_enc else tfms, is_enc, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(fastai_patches.wrapping_compose_tfms(lambda compose: partial(timed_compose, compose)))
        while attributes := getattr(dataset, "__dict__", None):
            for name in attributes.keys() & {"transform", "transforms", "target_transform"}:
                tfm = attributes[name]
                parts = getattr(tfm, "__dict__", {}).get("transforms")
                if isinstance(parts, list) and type(tfm).__module__.startswith("torchvision"):  # a Compose
                    stack.enter_context(patched(tfm, transforms=[timed(part) for part in parts]))
                elif callable(tfm):
                    stack.enter_context(patched(dataset, **{name: timed(tfm)}))
            dataset = attributes.get("dataset")  # inside a Subset
        yield


def _cpu_time() -> float:
    """Return the seconds that this thread has run or queued for a core, so that a busy machine is not taken for I/O."""
    with suppress(OSError, ValueError, IndexError):  # Linux only
        return thread_time() + int(_SCHEDSTAT.read_text().split()[1]) / 1e9
    return thread_time()


def _requests(dl_state: LoaderState, seed: int) -> Iterator[BatchRequest]:
    return (step.request for step in dl_state.source.steps(dl_state.layout, seed)[1] if len(step.request.keys))


def _name(tfm: Any) -> str:
    """Return the name of a transform's class, or of the function that it wraps."""
    named = Transform.name.fget(tfm) if isinstance(tfm, Transform) else getattr(tfm, "__qualname__", type(tfm).__name__)
    return str(named).rpartition("<locals>.")[2]
