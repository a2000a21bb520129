"""What loading costs, transform by transform."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any, NamedTuple

import fasttransform.transform
from fasttransform import Transform

from fastbatch.data.bad_items import BadItemLog
from fastbatch.data.build import Builder
from fastbatch.data.cache.determinism import NotDeterministicError
from fastbatch.data.images import fast
from fastbatch.data.loader_state import LoaderState, SharedLoaderState
from fastbatch.data.steps import BatchRequest
from fastbatch.tune.trial.stopwatch import Stopwatch
from fastbatch.utils import nested
from fastbatch.utils.patches import patched

_SCHEDULER = Path("/proc/thread-self/schedstat")
_REST = "the rest"  # seeding, reading from a cache, and building a batch in one go
_FIRST, _ENOUGH = 2, 256  # items in the warm-up, and in all


@dataclass(frozen=True)
class Loading:
    """Seconds for one item, loaded in this process."""

    stages: dict[str, float]  # by name, the slowest first
    computing: float  # the part of the whole that needs a core, and is not a wait for a disk or a network
    with_option: dict[str, float]  # the whole, with each loader option that applies and is not yet on

    @property
    def seconds(self) -> float:
        """The whole."""
        return sum(self.stages.values())


def profile_loading(dl_state: LoaderState, seconds: float) -> Loading:
    """Load items for at most about `seconds`."""
    if not dl_state.source.in_workers:  # it makes its batches itself, and must do that here to be timed
        dl_state = replace(dl_state, options=replace(dl_state.options, num_workers=0))
    laps = _timed_batches(dl_state, perf_counter() + seconds / 2)
    items = sum(lap.rows for lap in laps)
    stages = {name: sum(lap.stages.get(name, 0.0) for lap in laps) / items for lap in laps for name in lap.stages}
    whole = sum(stages.values())
    # Trying an option takes 10 loads for the cache's own checks and for warming up, and two for each item timed.
    count = min(_ENOUGH // 8, int((seconds / 4 / whole - 10) / 2))
    options = [name for name in ("fast_images", "cache") if count > 1 and not getattr(dl_state.options, name)]
    return Loading(
        stages=dict(sorted(stages.items(), key=lambda stage: -stage[1])),
        computing=min(whole, sum(lap.computing for lap in laps) / items),
        with_option={name: own for name in options if (own := _with_option(dl_state, name, count, whole)) is not None},
    )


class _Lap(NamedTuple):
    rows: int
    stages: dict[str, float]
    computing: float


def _timed_batches(dl_state: LoaderState, deadline: float) -> list[_Lap]:
    """A small batch to warm up, which is left out, and then batches as large as time allows."""
    source, builder, watch = dl_state.source, dl_state.builder(), Stopwatch()
    laps: list[_Lap] = []
    with _named_steps(builder, watch), _named_transforms(dl_state, watch):
        most, busy = _FIRST, _core_time()
        watch.switch(_REST)
        for request in chain.from_iterable(_requests(dl_state, seed) for seed in range(3)):
            built = builder(request._replace(keys=request.keys[:most]))
            rows = len(request.keys[:most]) if source.in_workers else nested.count_rows(built.batch) or 1
            laps.append(_Lap(rows, watch.lap(), _core_time() - busy))
            left = (deadline - perf_counter()) / sum(laps[-1].stages.values()) * rows  # items for which there is time
            if len(laps) > 1 and (left < 1 or sum(lap.rows for lap in laps[1:]) >= _ENOUGH):
                break
            most, busy = max(1, int(left)), _core_time()
            watch.switch(_REST)
    return laps[1:] or laps


def _with_option(dl_state: LoaderState, name: str, count: int, now: float) -> float | None:
    """The seconds for an item that has been loaded before, with an option on. None if the option does not apply."""
    options: dict[str, Any] = {"cache": False, name: True}
    dl_state = replace(
        dl_state, options=replace(dl_state.options, **options), bad_item_log=BadItemLog(), shared=SharedLoaderState()
    )
    request = next(_requests(dl_state, 0))
    request = request._replace(keys=request.keys[:count])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the option has no effect
            builder = dl_state.builder()
        if (builder.dataset_cache if name == "cache" else builder.pipeline) is None:
            return None
        builder(request)
    except NotDeterministicError:
        return None
    began = perf_counter()
    builder(request)
    seconds = (perf_counter() - began) / len(request.keys)
    if builder.dataset_cache is None:
        return seconds
    store = builder.dataset_cache.store
    held = min(1.0, store.limit * len(request.keys) / (store.n * max(1, int(store.budget.spent.sum()))))
    return held * seconds + (1 - held) * now


@contextmanager
def _named_steps(builder: Builder, watch: Stopwatch) -> Iterator[None]:
    """Time the dataset, collation, and the steps that `cache` and `fast_images` take in place of the pipelines."""
    source, pipeline = builder.source, builder.pipeline
    dataset = f"{type(source.dl.dataset).__name__}.__getitem__"

    def timed(step: Any) -> Callable[..., Any]:
        name = "fast_images" if type(step).__module__ == fast.__name__ else _name(getattr(step, "tfm", step))
        return partial(watch.run, name, step)

    with ExitStack() as stack:
        stack.enter_context(patched(source, item=partial(watch.run, dataset, source.item)))
        stack.enter_context(patched(source, collate=partial(watch.run, "collation", source.collate)))
        if pipeline is not None:
            steps = {name: [timed(step) for step in getattr(pipeline, name)] for name in ("fixed", "fresh")}
            stack.enter_context(patched(pipeline, get=partial(watch.run, dataset, pipeline.get), **steps))
        yield


def _core_time() -> float:
    """The seconds for which this thread has had a core, or has queued for one. On a busy machine that is no I/O."""
    with suppress(OSError, ValueError, IndexError):  # Linux only
        return thread_time() + int(_SCHEDULER.read_text().split()[1]) / 1e9
    return thread_time()


def _requests(dl_state: LoaderState, seed: int) -> Iterator[BatchRequest]:
    return (
        step_info.request
        for step_info in dl_state.source.steps(dl_state.layout, seed)[1]
        if len(step_info.request.keys)
    )


def _name(tfm: Any) -> str:
    """A transform's class, or the function that it wraps."""
    named = Transform.name.fget(tfm) if isinstance(tfm, Transform) else getattr(tfm, "__qualname__", type(tfm).__name__)
    return str(named).rpartition("<locals>.")[2]


@contextmanager
def _named_transforms(dl_state: LoaderState, watch: Stopwatch) -> Iterator[None]:
    """Time each transform in fastai's pipelines, and in those that a torch dataset holds, as torchvision's do."""
    compose = fasttransform.transform.compose_tfms

    def timed(tfm: Any) -> Callable[..., Any]:
        return tfm if _name(tfm) == "noop" else partial(watch.run, _name(tfm), tfm)

    def timed_compose(x: Any, tfms: Any, is_enc: bool = True, **kwargs: Any) -> Any:
        return compose(x, [timed(tfm) for tfm in tfms] if is_enc else tfms, is_enc, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patched(fasttransform.transform, compose_tfms=timed_compose))
        dataset = dl_state.source.dl.dataset
        while held := getattr(dataset, "__dict__", None):
            for name in held.keys() & {"transform", "transforms", "target_transform"}:
                parts = getattr(held[name], "__dict__", {}).get("transforms")
                if isinstance(parts, list) and type(held[name]).__module__.startswith("torchvision"):
                    stack.enter_context(patched(held[name], transforms=[timed(tfm) for tfm in parts]))
                elif callable(held[name]):
                    stack.enter_context(patched(dataset, **{name: timed(held[name])}))
            dataset = held.get("dataset")  # inside a Subset
        yield
