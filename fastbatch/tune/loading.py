"""What loading costs, transform by transform."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from time import perf_counter, thread_time
from typing import Any

import fasttransform.transform
from fasttransform import Transform

from fastbatch import nested
from fastbatch.data.passes import Feed
from fastbatch.data.tasks import Job
from fastbatch.patches import patched
from fastbatch.tune.stopwatch import Stopwatch

_FIRST, _ENOUGH = 2, 256  # items in the warm-up, and in all


@dataclass(frozen=True)
class Loading:
    """Seconds for one item, loaded in this process."""

    stages: dict[str, float]  # by name, the slowest first
    reading: float  # the part up to the dataset's own item, before the loader's item transforms
    computing: float  # the part of the whole in which a core was busy, and not waiting for a disk or a network

    @property
    def seconds(self) -> float:
        """The whole."""
        return sum(self.stages.values())


def profile_loading(feed: Feed, seconds: float) -> Loading:
    """Build batches, small ones first, for at most about `seconds`."""
    source, watch, deadline = feed.source, Stopwatch(), perf_counter() + seconds
    if not source.in_workers:  # it makes its batches itself, and must do that here to be timed
        feed = replace(feed, options=replace(feed.options, num_workers=0))
    dataset, builder = f"{type(source.dl.dataset).__name__}.__getitem__", feed.builder()
    laps: list[tuple[int, dict[str, float], float]] = []
    with ExitStack() as stack:
        stack.enter_context(_named_transforms(feed, watch))
        stack.enter_context(patched(source, item=partial(watch.run, dataset, source.item)))
        stack.enter_context(patched(source, collate=partial(watch.run, "collation", source.collate)))
        most, busy = _FIRST, thread_time()
        watch.switch("batching")
        for job in chain.from_iterable(_jobs(feed, seed) for seed in range(3)):
            built = builder(job._replace(keys=job.keys[:most]))
            rows = len(job.keys[:most]) if source.in_workers else nested.count_rows(built.batch) or 1
            laps.append((rows, watch.lap(), thread_time() - busy))
            left = (deadline - perf_counter()) / sum(laps[-1][1].values()) * rows  # items for which there is time
            if len(laps) > 1 and (left < 1 or sum(lap[0] for lap in laps[1:]) >= _ENOUGH):
                break
            most, busy = max(1, int(left)), thread_time()
            watch.switch("batching")
    laps = laps[1:] or laps
    items = sum(rows for rows, _, _ in laps)
    stages = {name: sum(lap.get(name, 0.0) for _, lap, _ in laps) / items for _, lap, _ in laps for name in lap}
    later = {"batching", "collation", *(_name(tfm) for tfm in getattr(source.dl.after_item, "fs", ()))}
    return Loading(
        stages=dict(sorted(stages.items(), key=lambda stage: -stage[1])),
        reading=sum(spent for name, spent in stages.items() if name not in later),
        computing=min(sum(stages.values()), sum(busy for _, _, busy in laps) / items),
    )


def _jobs(feed: Feed, seed: int) -> Iterator[Job]:
    return (task.job for task in feed.source.tasks(feed.layout, seed)[1] if len(task.job.keys))


def _name(tfm: Any) -> str:
    """A transform's class, or the function that it wraps."""
    named = Transform.name.fget(tfm) if isinstance(tfm, Transform) else getattr(tfm, "__qualname__", type(tfm).__name__)
    return str(named).rpartition("<locals>.")[2]


@contextmanager
def _named_transforms(feed: Feed, watch: Stopwatch) -> Iterator[None]:
    """Time each transform in fastai's pipelines, and in those that a torch dataset holds, as torchvision's do."""
    compose = fasttransform.transform.compose_tfms

    def timed(tfm: Any) -> Callable[..., Any]:
        return tfm if _name(tfm) == "noop" else partial(watch.run, _name(tfm), tfm)

    def timed_compose(x: Any, tfms: Any, is_enc: bool = True, **kwargs: Any) -> Any:
        return compose(x, [timed(tfm) for tfm in tfms] if is_enc else tfms, is_enc, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(patched(fasttransform.transform, compose_tfms=timed_compose))
        dataset = feed.source.dl.dataset
        while held := getattr(dataset, "__dict__", None):
            for name in held.keys() & {"transform", "transforms", "target_transform"}:
                parts = getattr(held[name], "__dict__", {}).get("transforms")
                if isinstance(parts, list) and type(held[name]).__module__.startswith("torchvision"):
                    stack.enter_context(patched(held[name], transforms=[timed(tfm) for tfm in parts]))
                elif callable(held[name]):
                    stack.enter_context(patched(dataset, **{name: timed(held[name])}))
            dataset = held.get("dataset")  # inside a Subset
        yield
