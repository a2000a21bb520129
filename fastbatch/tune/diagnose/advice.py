"""The rules that turn measurements into lines of code to paste, each with its largest gain, and into notes."""

import math
from collections.abc import Iterator
from statistics import fmean

import psutil
import torch
from fastai.callback.fp16 import MixedPrecision, NonNativeMixedPrecision
from fastai.callback.training import GradientAccumulation
from torch.nn.parallel import DistributedDataParallel

from fastbatch import resources
from fastbatch.callback.sizes import BatchSizeCallback
from fastbatch.callback.workers import WorkersCallback
from fastbatch.environment import find_rank_info
from fastbatch.tune.diagnose.measurements import LOCAL_PHASES, Measurements, local_seconds
from fastbatch.tune.diagnose.report import PHASES, RAISE_TIME_LIMIT, Advice
from fastbatch.tune.session import TuningSession

_MIN_GAIN = 1.15  # a smaller gain is hard to tell from noise in so short a trial
_MAX_WORKERS = 32  # unless there are more cores
_ACCUMULATED_STEPS = 8
_CACHED_EPOCHS = 10
_HALF_PRECISION_GAIN = 4  # on forward and backward: assumed, not measured
_CHANGES_LEARNING = "This changes the global batch, and so what the model learns: run lr_find again."


class Adviser:
    """Applies the rules to one learner. Each rule is a method that yields its advice, if it has any."""

    def __init__(self, session: TuningSession, measured: Measurements) -> None:
        self.sandbox, self.learn, self.ddp = session.sandbox, session.sandbox.learn, session.ddp
        self.measured, self.dl_state, self.options = measured, measured.dl_state, measured.dl_state.options
        self.seconds, self.step, self.workers = measured.seconds, measured.step_seconds, measured.workers
        self.load = measured.loading.seconds * fmean(measured.result.items)  # seconds for one process to build a batch
        self.busy = self.step - self.seconds["data"] - self.seconds["peers"]  # seconds in a step without any waiting

    def advice(self) -> list[Advice]:
        """Return the changes worth making, the best first. Duplicated data leads, since it also changes the result."""
        rules = [self._workers, self._loading, self._batch_size, self._accumulation]
        rules += [self._fast_step, self._sync_bn, self._callbacks, self._device]
        changes = [change for rule in rules for change in rule() if change.gain >= _MIN_GAIN]
        return [*self._sharding(), *sorted(changes, key=lambda change: -change.gain)]

    def _has(self, *classes: type) -> bool:
        return any(isinstance(cb, classes) for cb in self.learn.cbs)

    def _gain(self, saved: float) -> float:
        """Return the gain from saving `saved` seconds a step in the main process, which cannot outrun its workers."""
        between_batches = min(self.step, self.load / self.workers) if self.workers else 0.0
        return self.step / max(self.step - saved, between_batches, self.step / 1000)

    def _code_to_set(self, name: str, value: object) -> str:
        """Return the line that sets a loader option: on the callback that would override the loader, if any would."""
        cbs = {type(cb): cb for cb in self.learn.cbs}
        if name == "num_workers" and WorkersCallback in cbs:
            return f"learn.remove_cb(WorkersCallback).add_cb(WorkersCallback({value}))"
        if name == "bs" and BatchSizeCallback in cbs:
            given = ", ".join(f"{key}={size}" for key, size in {**cbs[BatchSizeCallback].given, "bs": value}.items())
            return f"learn.remove_cb(BatchSizeCallback).add_cb(BatchSizeCallback({given}))"
        return f"learn.dls = rebatch(learn.dls, {name}={value})"

    def _sharding(self) -> Iterator[Advice]:
        if self.measured.duplicated:
            unwrap = "learn.model = learn.model.module; " * isinstance(self.learn.model, DistributedDataParallel)
            why = "Nothing shards the items, so each rank does the whole epoch. " + _CHANGES_LEARNING
            yield Advice(f"{unwrap}learn.add_cb(DDPCallback())", len(self.measured.results), why)

    def _workers(self) -> Iterator[Advice]:
        if self.dl_state.source.in_memory():
            return
        result, cores = self.measured.result, resources.cores_per_rank()
        on_cpu = self.measured.loading.cpu_seconds * fmean(result.items)
        shared_memory = resources.free_shared_memory() // (2 * find_rank_info().local_world)
        fitting = shared_memory // max(1, result.batch_bytes * (self.options.prefetch_factor + 1))
        useful = min(1.25 * self.load / self.busy, cores * self.load / max(on_cpu, 1e-9))
        count = min(math.ceil(useful - 0.25), max(_MAX_WORKERS, cores), len(self.dl_state), fitting)
        if count > self.workers:
            waits = " Loading mostly waits, so the workers may outnumber the cores." * (count > cores)
            why = f"A batch takes {1e3 * self.load:.3g} ms to load and {1e3 * self.busy:.3g} ms to use.{waits}"
            shortest_step = max(self.busy, self.load / count, on_cpu / cores)
            yield Advice(self._code_to_set("num_workers", count), self.step / shortest_step, why)

    def _loading(self) -> Iterator[Advice]:
        loading, waited = self.measured.loading, self.seconds["data"]
        for (name, value), seconds in loading.with_option.items():
            share, code = seconds / loading.seconds, self._code_to_set(name, value)
            still_waited = max(0.0, share * (self.busy + waited) - self.busy) if self.workers else share * waited
            gain = self.step / (self.busy + still_waited)
            why = f"An item then loads in {1e3 * seconds:.2g} ms, and not {1e3 * loading.seconds:.2g}."
            if name == "fast_images":
                yield Advice(code, gain, f"{why} Its pixels may differ by a grey level or two.")
            elif name == "presize":
                yield Advice(code, gain, f"{why} Images are shrunk as they are decoded, which changes their pixels.")
            elif not self.sandbox.cold_cache:
                why += f" The first epoch fills the cache, and the gain is averaged over {_CACHED_EPOCHS} epochs."
                yield Advice(code, _CACHED_EPOCHS / (1 + (_CACHED_EPOCHS - 1) / gain), why)

    def _batch_size(self) -> Iterator[Advice]:
        measured, gains = self.measured, {}
        for trial in measured.larger_sizes:
            saved = local_seconds(self.seconds) - local_seconds(measured.seconds_at_size(trial))
            if not self._has(GradientAccumulation):  # then fewer steps also average the gradients less often
                saved += self.seconds["sync"] * (1 - measured.size_trials[0].size / trial.size)
            gains[trial.size] = self._gain(saved)
        if gains:
            size = min(size for size, gain in gains.items() if gain * _MIN_GAIN >= max(gains.values()))
            size = size if gains[size] >= _MIN_GAIN else max(gains, key=gains.__getitem__)
            bs = size * self.dl_state.shard.world if self.dl_state.shard.split else size
            why = f"A larger batch spreads the fixed cost of a step over more items, and it fits. {_CHANGES_LEARNING}"
            yield Advice(self._code_to_set("bs", bs), gains[size], why)

    def _accumulation(self) -> Iterator[Advice]:
        if self.ddp is not None and self.options.bs is not None and not self._has(GradientAccumulation):
            saved = (self.seconds["sync"] + self.seconds["optimizer"]) * (1 - 1 / _ACCUMULATED_STEPS)
            why = f"The ranks average gradients once in {_ACCUMULATED_STEPS} steps. {_CHANGES_LEARNING}"
            code = f"learn.add_cb(GradientAccumulation({_ACCUMULATED_STEPS * self.options.bs}))"
            if self._gain(self.seconds["sync"]) >= _MIN_GAIN:
                yield Advice(code, self._gain(saved), why)

    def _fast_step(self) -> Iterator[Advice]:
        if self.measured.with_fast_step is not None:
            result = self.measured.with_fast_step[self.measured.slowest_rank]
            # Forward and backward gain a little too, but less than two short trials differ by chance.
            before = self.seconds["optimizer"] + self.seconds["callbacks"]
            after = result.seconds("optimizer") + result.seconds("callbacks")
            why = f"The optimizer and callbacks then take {1e3 * after:.2g} ms a step, and not {1e3 * before:.2g}."
            why += " The update is the same."
            yield Advice("learn.add_cb(FastStepCallback())", self._gain(before - after), why)

    def _sync_bn(self) -> Iterator[Advice]:
        if self.ddp is not None and self.measured.without_sync_bn is not None:
            result = self.measured.without_sync_bn[self.measured.slowest_rank]
            before, after = self.step - self.seconds["data"], result.seconds() - result.seconds("data")
            why = f"A step then takes {1e3 * after:.3g} ms, and not {1e3 * before:.3g}. BatchNorm then normalises over "
            why += f"each rank's {self.measured.bs} items, which changes what the model learns: check your metric."
            yield Advice(f"learn.{self.ddp.name}.sync_bn = False", self._gain(before - after), why)

    def _callbacks(self) -> Iterator[Advice]:
        for name in dict.fromkeys(type(cb).__name__ for cb in self.learn.cbs):
            seconds = fmean(step.get(f"callbacks/{name}", 0.0) for step in self.measured.result.steps)
            why = f"{name} takes {1e3 * seconds:.3g} ms in each step. Run it less often, or if you can do without it:"
            yield Advice(f"learn.remove_cb({name})", self._gain(seconds), why)

    def _device(self) -> Iterator[Advice]:
        in_model = self.seconds["forward"] + self.seconds["backward"]
        saturated = self.measured.bottleneck != "overhead"  # otherwise the time is not spent on arithmetic
        if self.sandbox.device.type == "cuda":
            if saturated and not self._has(MixedPrecision, NonNativeMixedPrecision):
                why = f"Forward and backward run in full precision; half may be {_HALF_PRECISION_GAIN} times as fast."
                yield Advice("learn.to_fp16()", self._gain(in_model * (1 - 1 / _HALF_PRECISION_GAIN)), why)
            if not (self.options.pin_memory if self.sandbox.uses_stock_loader else self.dl_state.pinned):
                why = "Batches reach the GPU faster from page-locked memory. Batch transforms take as long as before."
                yield Advice(self._code_to_set("pin_memory", True), self._gain(self.seconds["transfer"]), why)
        elif self.sandbox.device.type == "cpu" and saturated:
            physical = (psutil.cpu_count(logical=False) or 1) // find_rank_info().local_world
            cores, threads = min(physical, resources.cores_per_rank() - self.workers), torch.get_num_threads()
            if cores > threads:
                why = f"The model runs on {threads} of the {cores} cores that are free for it."
                yield Advice(f"torch.set_num_threads({cores})", self._gain(in_model * (1 - threads / cores)), why)


def notes(session: TuningSession, measured: Measurements) -> Iterator[str]:
    """Yield the findings that no single line of code would fix, the most important first."""
    world, seconds, steps = session.comm.world, measured.seconds, len(measured.result.steps)
    if world > 1 and not measured.averages_gradients:
        yield f"There is no DDPCallback, so gradients are never averaged: the {world} ranks train separate models."
    if (rank := measured.straggler) is not None:
        fastest = min(measured.phases, key=local_seconds)
        phase = max(LOCAL_PHASES, key=lambda phase: seconds[phase] - fastest[phase])
        lag = local_seconds(seconds) - local_seconds(fastest)
        yield f'Rank {rank} takes {1e3 * lag:.3g} ms longer for a step than the fastest, mostly in "{PHASES[phase]}".'
    if measured.efficiency is not None and measured.efficiency * world < 1 and not measured.duplicated:
        yield f"One process alone is faster than these {world} together."
    if measured.bottleneck == "data" and seconds["transfer"] > seconds["data"]:
        yield "The batch transforms are the slow part. They run in the main process, where workers cannot help."
    if measured.bottleneck == "overhead" and len(measured.larger_sizes) < len(measured.size_trials) - 1:
        yield f"An epoch has only {len(measured.dl_state)} steps, so the batch cannot grow as far as would be fastest."
    if session.sandbox.cold_cache and measured.bottleneck == "data":
        yield "The cache is not yet filled, so these are the figures of a first epoch. Diagnose again after one."
    if steps < max(5, 2 * measured.workers):
        yield f"Only {steps} steps were measured, so the figures are rough. {RAISE_TIME_LIMIT}"
    yield from session.notes
