"""What the ranks do together at the start and at the end of any pass."""

import warnings
from functools import partial
from typing import Any

from fastbatch import compat
from fastbatch.data.epoch_iterator import EpochIterator
from fastbatch.distributed import consistency
from fastbatch.distributed.communicator import Communicator
from fastbatch.distributed.metrics import MetricGatherer
from fastbatch.loop.hooks import Hooks
from fastbatch.loop.wrapper import Body, OneBatch
from fastbatch.utils import nested


class SharedPass:
    """One pass over a loader, which the ranks of `comm` share. Subclasses share out its batches."""

    training: bool
    iterator: EpochIterator  # these two are there once the pass has `started`
    gatherer: MetricGatherer

    def __init__(self, hooks: Hooks, comm: Communicator, where: str) -> None:
        self.hooks, self.learn, self.comm, self.where = hooks, hooks.learn, comm, where
        self.role = "training" if self.training else "validation"
        self.started = False  # a callback may cancel the pass before it is planned
        self.running = False  # batches belong to the plan, and are not run by a callback before or after it

    def run(self, all_batches: Body) -> None:
        """Run the pass on rank 0's plan."""
        self._plan()
        self.started = self.running = True
        try:
            all_batches()
        finally:
            self.running = False
        self.finish()

    def _plan(self) -> None:
        learn, dl, comm = self.learn, self.learn.dl, self.comm
        pinned = compat.pinned_order(dl.dl_state.source.dl)
        # `train_iter` is sent since a rank that cancels after its optimizer step has counted one step less.
        start = dl.dl_state.epoch_seed.get_state(), pinned, learn.train_iter
        seed_state, order, learn.train_iter = comm.broadcast_object(self.where, lambda: start)
        dl.dl_state.epoch_seed.set_state(seed_state)
        if pinned is not None and order is not None:
            pinned[:] = order  # `get_preds` sorts by this list afterwards
        self.iterator = iterator = dl.plan_pass(self.hooks.loaders.open_passes[-1].first_step)
        layout, cached = iterator.layout, bool(dl.dl_state.options.cache)
        own_facts = {
            (self.role, "batch size"): layout.bs,
            (self.role, "drop_last"): layout.drop_last,
            (self.role, "order"): iterator.digest,
            (self.role, "cache setting"): cached,
            (self.role, "sharded setting"): iterator.sharded is not None,
        }
        everyone = comm.all_gather_object(self.where, (own_facts, iterator.read))
        consistency.require_same_stream(self.role, [read for _, read in everyone])
        consistency.require_same_facts([facts for facts, _ in everyone])
        if iterator.sharded is not None:
            iterator.sharded.ranks = comm
        if cached:
            iterator.share_cache(partial(comm.all_gather_object, self.where))
        self.gatherer = MetricGatherer(learn, self.training, layout.sliced or self.training, comm.own_group)

    def one_batch(self, inner: OneBatch, batch: Any) -> None:
        """Run this rank's part of one step of the plan."""
        raise NotImplementedError

    def do_one_batch(self, inner: Body) -> None:
        """Run the forward pass and the loss of that part, and in training the update."""
        raise NotImplementedError

    def flush_metrics(self) -> None:
        """Add to the metrics the batches that the ranks have not exchanged yet."""

    def finish(self) -> None:
        """Complete the metrics, and tell every rank of the items that any has skipped."""
        iterator, dl_state = self.iterator, self.iterator.dl_state
        self.flush_metrics()
        own = iterator.lost, list(dl_state.bad_item_log.items.values()), iterator.read
        reports = self.comm.all_gather_object(f"the end of {self.where}", own)
        consistency.require_same_stream(self.role, [read for _, _, read in reports])
        iterator.lost = [position for lost, _, _ in reports for position in lost]
        iterator.check_rows()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the rank that met a bad item has already warned
            dl_state.bad_item_log.add((bad for _, found, _ in reports for bad in found), dl_state.options.max_bad_items)

    def broadcast_logged_values(self) -> None:
        """Log rank 0's values on all ranks, so that callbacks decide alike whatever a metric does."""
        recorder = vars(self.learn).get("recorder")
        if recorder is None or not self.started or not self.gatherer.metrics:
            self.comm.sync(f"the end of {self.where}").follow()  # one rank may have cancelled the epoch since
            return
        values = self.comm.all_gather_object(f"the end of {self.where}", nested.detached(list(recorder.log)[1:]))
        if any(repr(own) != repr(values[0]) for own in values):
            warnings.warn(
                f"A metric has different values on different ranks ({values}), so it draws on something other than the "
                "batches it is shown. Rank 0's value is used.",
                stacklevel=2,
            )
            recorder.log = recorder.log[:1] + values[0]
