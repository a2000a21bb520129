"""From findings to lines of code. Each rule says how short a step could get at best, if its advice were followed."""

import math
from collections.abc import Iterator

import psutil
import torch
from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.training import GradientAccumulation
from torch.nn.parallel import DistributedDataParallel

from fastbatch import resources
from fastbatch.callback.sizes import BatchSizeCallback
from fastbatch.callback.workers import WorkersCallback
from fastbatch.data.loader import PlannedLoader
from fastbatch.tune.diagnose.findings import Findings, own_work
from fastbatch.tune.diagnose.report import Advice
from fastbatch.tune.session import TuningSession

WORTHWHILE = 1.15  # a smaller gain is hard to tell from noise in so short a trial
_MOST_WORKERS = 32
_ACCUMULATED_STEPS = 8
_CACHED_EPOCHS = 10
_HALF_PRECISION_GAIN = 4  # on forward and backward: assumed, not measured
_CHANGES_LEARNING = "This changes the global batch, and so what the model learns: run lr_find again."


class Adviser:
    """The rules, for one learner."""

    def __init__(self, session: TuningSession, found: Findings) -> None:
        self.learn, self.device, self.ddp = session.sandbox.learn, session.sandbox.device, session.peers.ddp
        self.found, self.times, self.options = found, found.times, found.dl_state.options
        self.load = found.loading.seconds * found.rows  # the seconds that one process takes to build a batch
        self.busy = found.step - self.times["data"] - self.times["peers"]
        self.cold_cache = session.sandbox.cold_cache
        adopted = self.ddp is not None or self._has(WorkersCallback, BatchSizeCallback)
        self.stock = not adopted and not isinstance(self.learn.dls.loaders[0], PlannedLoader)

    def advice(self) -> list[Advice]:
        """What is worth doing, the best first. Duplicated data comes before all else: it is more than slow."""
        rules = (self._workers, self._loading, self._batch_size, self._accumulation, self._callbacks, self._device)
        pieces = [piece for rule in rules for piece in rule() if piece.gain >= WORTHWHILE]
        return [*self._sharding(), *sorted(pieces, key=lambda piece: -piece.gain)]

    def _has(self, *kinds: type) -> bool:
        return any(isinstance(cb, kinds) for cb in self.learn.cbs)

    def _gain(self, saved: float) -> float:
        """From a saving in the main process, which cannot outrun its workers."""
        step, workers = self.found.step, self.found.workers
        return step / max(step - saved, min(step, self.load / workers) if workers else 0.0, step / 1000)

    def _setting(self, name: str, value: object) -> str:
        """The line that sets a loader option, where it will not be overruled."""
        cbs = {type(cb): cb for cb in self.learn.cbs}
        if name == "num_workers" and WorkersCallback in cbs:
            return f"learn.remove_cb(WorkersCallback).add_cb(WorkersCallback({value}))"
        if name == "bs" and BatchSizeCallback in cbs:
            given = ", ".join(f"{key}={own}" for key, own in {**cbs[BatchSizeCallback].given, "bs": value}.items())
            return f"learn.remove_cb(BatchSizeCallback).add_cb(BatchSizeCallback({given}))"
        return f"learn.dls = rebatch(learn.dls, {name}={value})"

    def _sharding(self) -> Iterator[Advice]:
        if self.found.duplicated and self.ddp is None:
            unwrap = "learn.model = learn.model.module; " * isinstance(self.learn.model, DistributedDataParallel)
            why = "Nothing shares out the items, so each rank does the whole epoch. " + _CHANGES_LEARNING
            yield Advice(f"{unwrap}learn.add_cb(DDPCallback())", len(self.found.runs), why)

    def _workers(self) -> Iterator[Advice]:
        found, source = self.found, self.found.dl_state.source
        if source.in_memory():
            return
        cores, computing = resources.cores_per_rank(), found.loading.computing * found.rows
        room = resources.free_shared_memory() // (2 * resources.find_rank_info().local_world)
        queued = found.runs[found.slowest].batch_bytes * (self.options.prefetch_factor + 1)
        useful = min(1.25 * self.load / self.busy, cores * self.load / max(computing, 1e-9))
        count = min(math.ceil(useful - 0.25), max(_MOST_WORKERS, cores), len(found.dl_state), room // max(1, queued))
        if count > found.workers:
            waits = " Loading mostly waits, so they may outnumber the cores." * (count > cores)
            why = f"A batch takes {1e3 * self.load:.3g} ms to load and {1e3 * self.busy:.3g} ms to use.{waits}"
        elif found.workers and self.stock:
            count, why = found.workers, "A stock loader starts its workers anew for each epoch, and this keeps them."
        else:
            return
        shortest = max(self.busy, self.load / count, computing / cores)
        yield Advice(self._setting("num_workers", count), found.step / shortest, why)

    def _loading(self) -> Iterator[Advice]:
        found = self.found
        for name, seconds in found.loading.with_option.items():
            gain = self._gain_from_loading(seconds / found.loading.seconds)
            why = f"An item then loads in {1e3 * seconds:.2g} ms, and not {1e3 * found.loading.seconds:.2g}."
            if name == "fast_images":
                yield Advice(self._setting(name, True), gain, f"{why} Its pixels may differ by a grey level or two.")
            elif not self.cold_cache:
                why += f" The first epoch fills the cache, and the gain is that over {_CACHED_EPOCHS}."
                yield Advice(self._setting(name, True), _CACHED_EPOCHS / (1 + (_CACHED_EPOCHS - 1) / gain), why)

    def _gain_from_loading(self, share: float) -> float:
        """If loading took only `share` of its time."""
        step, waited = self.found.step, self.times["data"]
        left = max(0.0, share * (self.busy + waited) - self.busy) if self.found.workers else share * waited
        return step / (self.busy + left)

    def _batch_size(self) -> Iterator[Advice]:
        found, sync = self.found, self.times["sync"]
        gains = {}
        for rung in found.larger:
            fewer_syncs = 0.0 if self._has(GradientAccumulation) else sync * (1 - found.rungs[0].size / rung.size)
            gains[rung.size] = self._gain(own_work(self.times) - own_work(found.at_size(rung)) + fewer_syncs)
        if gains:
            size = min(size for size, gain in gains.items() if gain * WORTHWHILE >= max(gains.values()))
            size = size if gains[size] >= WORTHWHILE else max(gains, key=gains.__getitem__)
            bs = size * found.dl_state.shard.world if found.dl_state.shard.split else size
            why = f"A larger batch spreads the fixed cost of a step over more items, and it fits. {_CHANGES_LEARNING}"
            yield Advice(self._setting("bs", bs), gains[size], why)

    def _accumulation(self) -> Iterator[Advice]:
        if self.ddp is not None and self.options.bs is not None and not self._has(GradientAccumulation):
            saved = (self.times["sync"] + self.times["optimizer"]) * (1 - 1 / _ACCUMULATED_STEPS)
            why = f"The ranks average gradients once in {_ACCUMULATED_STEPS} steps. {_CHANGES_LEARNING}"
            code = f"learn.add_cb(GradientAccumulation({_ACCUMULATED_STEPS * self.options.bs}))"
            if self._gain(self.times["sync"]) >= WORTHWHILE:
                yield Advice(code, self._gain(saved), why)

    def _callbacks(self) -> Iterator[Advice]:
        laps = self.found.runs[self.found.slowest].laps
        for name in dict.fromkeys(type(cb).__name__ for cb in self.learn.cbs):
            seconds = sum(lap.get(f"callbacks/{name}", 0.0) for lap in laps) / len(laps)
            why = f"{name} takes {1e3 * seconds:.3g} ms in each step. Run it less often, or if you can do without it:"
            if seconds:
                yield Advice(f"learn.remove_cb({name})", self._gain(seconds), why)

    def _device(self) -> Iterator[Advice]:
        model = self.times["forward"] + self.times["backward"]
        filled = self.found.bottleneck != "overhead"  # otherwise the time is not spent on arithmetic
        if self.device.type == "cuda":
            if filled and not self._has(MixedPrecision, NonNativeMixedPrecision):
                why = f"Forward and backward run in full precision; half may be {_HALF_PRECISION_GAIN} times as fast."
                yield Advice("learn.to_fp16()", self._gain(model * (1 - 1 / _HALF_PRECISION_GAIN)), why)
            if not (self.options.pin_memory if self.stock else self.found.dl_state.pinned):
                why = "Batches reach the GPU faster from page-locked memory. Batch transforms take as long as before."
                yield Advice(self._setting("pin_memory", True), self._gain(self.times["transfer"]), why)
        elif self.device.type == "cpu" and filled:
            physical = (psutil.cpu_count(logical=False) or 1) // resources.find_rank_info().local_world
            cores, threads = min(physical, resources.cores_per_rank() - self.found.workers), torch.get_num_threads()
            if cores > threads:
                why = f"The model runs on {threads} of the {cores} cores that are free for it."
                yield Advice(f"torch.set_num_threads({cores})", self._gain(model * (1 - threads / cores)), why)
