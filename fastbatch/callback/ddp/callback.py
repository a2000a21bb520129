"""Training on several processes with the results of one."""

# %% ../../../nbs/distributed.ipynb #api
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from fastai.callback.core import FetchPredsCallback
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.training import bn_types

from fastbatch.callback.ddp.rank import RankCallback
from fastbatch.callback.ddp.shared_pass import SharedPass
from fastbatch.callback.ddp.training import SharedFit, SharedTraining
from fastbatch.callback.ddp.validation import SharedValidation
from fastbatch.callback.ddp.validation_forward import on_single_rank
from fastbatch.callback.micro import MicroBatchCallback
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import following
from fastbatch.distributed import buffers, communicator, consistency, gradients, process_group, quiet
from fastbatch.distributed.communicator import Communicator, SingleProcessCommunicator
from fastbatch.distributed.local import is_local, skip_collectives
from fastbatch.distributed.metrics import single_rank_metric_values
from fastbatch.distributed.single_rank import SingleRank
from fastbatch.loop.wrapper import Body, OneBatch
from fastbatch.output import plain_if_redirected, say
from fastbatch.plan import Shard, derive_seed
from fastbatch.step.step import has_accumulated_gradients
from fastbatch.utils import checks, rng
from fastbatch.utils.log import logger
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched


class DDPCallback(RankCallback):
    """`DistributedDataParallel` with exact sharding, metrics and predictions. It does nothing in a single process.

    Other keywords, such as `bucket_cap_mb` and `broadcast_buffers`, mean what they do in `DistributedDataParallel`.
    """

    order = -100  # first, so that ranks have agreed before any other callback hears of a cancellation

    def __init__(
        self,
        split_batches: bool = False,  # Read `bs` as the global batch, and not as each process's
        scale_lr: Literal["linear", "sqrt"] | None = None,  # Multiply learning rates by the ranks, or by their root
        sync_bn: bool | None = None,  # SyncBatchNorm; unless given, on without micro-batches
        timeout: float | timedelta = 1800,  # Seconds that a rank waits for the others
        **ddp_kwargs: Any,
    ) -> None:
        gradients.check_options(ddp_kwargs, ["split_batches", "scale_lr", "sync_bn", "timeout"])
        if scale_lr not in (None, "linear", "sqrt"):
            raise ValueError(f'scale_lr={scale_lr!r} is not a rule. Use "linear", "sqrt" or None.')
        self.split_batches, self.scale_lr = checks.flag("split_batches", split_batches), scale_lr
        if scale_lr and split_batches:
            raise ValueError(
                f"scale_lr={scale_lr!r} makes up for a global batch that grows with the ranks, and with "
                "split_batches=True it does not grow. Use one or the other."
            )
        self.sync_bn = None if sync_bn is None else checks.flag("sync_bn", sync_bn)
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        self.timeout = timedelta(seconds=checks.positive_number("timeout", seconds))
        self.ddp_kwargs = ddp_kwargs
        self._progress = quiet.PlainProgress()
        self._fit: SharedFit | None = None
        self._pass: SharedPass | None = None
        given = [(name, ddp_kwargs[name]) for name in gradients.BUFFER_OPTIONS if ddp_kwargs.get(name) is not None]
        self._broadcast_buffers = checks.flag(*given[0]) if given else None
        if self.active:
            process_group.init_rank(process_group.checked_rank_info())

    @property
    def shard(self) -> Shard:
        """This process's rank, the number of ranks, and whether `bs` is the global batch size."""
        rank_info = process_group.current_rank_info()
        return Shard(rank_info.rank, rank_info.world, self.split_batches) if self.active else Shard()

    @property
    def lr_factor(self) -> float:
        """The factor by which `scale_lr` multiplies learning rates."""
        if self.scale_lr is None:
            return 1.0
        return float(self.shard.world) if self.scale_lr == "linear" else math.sqrt(self.shard.world)

    def adjust_loader(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        options = dl_state.options
        if self.split_batches and not options.training and options.val_mult is not None:
            train = self.learn.dls.loaders[0]
            train_state = replace(self.hooks.loaders.dl_state(train))
            train_state.options = replace(train_state.options, training=True)
            for wrapper in self.hooks.wrappers:
                train_state = wrapper.adjust_loader(train_state, train)
            options = following(options, train_state.options.bs, self.shard)
        return replace(dl_state, options=options, shard=self.shard)

    # The fit

    def before_fit(self) -> None:
        if self.active and self.shard.rank:
            quiet.disable_reporting(self.learn)

    def wrap_fit(self, inner: Body) -> None:
        if not self.active:
            if not is_local():  # an unknown launcher must not get a copy of the fit from each of its processes
                process_group.checked_rank_info()
                self._tell_of_idle_gpus()
            with plain_if_redirected():
                inner()
            return
        learn, where = self.learn, "the start of fit"
        comm = self.join(where)
        sync_bn = self.wants_sync_bn()
        logger.debug("Rank %d of %d starts a fit on %s, with sync_bn=%s.", comm.rank, comm.world, comm.device, sync_bn)
        self._agree_on_setup(comm, where, dict(zip(("training", "validation"), learn.dls.loaders, strict=False)))
        consistency.broadcast_optimizer_state(comm, learn.opt)
        buffers.broadcast_callback_modules(comm, where, learn)
        train = self.hooks.loaders.for_pass(learn.dls.loaders[0], training=True).dl_state
        self._refuse_what_cannot_be_shared(train)
        with rng.fork_rng():  # one process would not draw here
            seed = derive_seed(rng.draw_seed(), train.epoch_seed.peek())
        seed = int(comm.sync(where, [seed]).follow().values[0][0])
        with ExitStack() as stack:
            stack.enter_context(process_group.noting_failure())
            stack.enter_context(plain_if_redirected())
            # Each rank draws its own dropout and batch augmentation. After the fit, the generators are as before it.
            stack.enter_context(rng.fork_rng(derive_seed(seed, comm.rank), cuda=True))
            reducer = gradients.GradientReducer(comm, self.ddp_kwargs)
            fit = SharedFit(reducer, sync_bn, self._broadcast_buffers, self.lr_factor)
            stack.enter_context(self._sharing(comm, fit, self._pass))
            if comm.rank:
                stack.enter_context(quiet.silence_output(learn))
            inner()

    def wrap_do_fit(self, inner: Body) -> None:
        if not self.active:
            inner()
            return
        with self._fetching_preds_alone():
            inner()
        self.hooks.comm.sync("the end of fit").follow()  # one rank may have cancelled the fit after its last epoch

    def _tell_of_idle_gpus(self) -> None:
        if (gpus := torch.cuda.device_count()) > 1 and self.hooks.fitting and "idle GPUs" not in self.hooks.warned:
            self.hooks.warned.add("idle GPUs")
            say(
                f"fastbatch: only one of {gpus} GPUs is in use. For all, call launch(learn.fit, ...), or start the "
                f"script with torchrun --nproc-per-node {gpus}."
            )

    def after_fit(self) -> None:
        if self._fit is not None and self.hooks.comm.world > 1 and self.hooks.stages == ["fit"]:
            if has_accumulated_gradients(self.learn):
                # fastai carries them into the next fit.
                self._fit.reducer.average(list(named_parameters(self.learn).values()), "accumulated gradients")
            self.hooks.comm.broadcast_tensors("the end of fit", self.learn.model.buffers())

    @contextmanager
    def _sharing(self, comm: Communicator, fit: SharedFit | None, shared_pass: SharedPass | None) -> Iterator[None]:
        """Set what is under way, inside the block. Blocks nest, since a callback may validate or fit in mid-pass."""
        outer = self.hooks.comm, self._fit, self._pass
        self.hooks.comm, self._fit, self._pass = comm, fit, shared_pass
        try:
            yield
        finally:
            self.hooks.comm, self._fit, self._pass = outer

    def _refuse_what_cannot_be_shared(self, train: LoaderState) -> None:
        learn, bs = self.learn, train.layout.bs
        mixer = next((kind for kind in (MixUp, CutMix) for cb in learn.cbs if isinstance(cb, kind)), None)
        if train.layout.sliced and bs < 2 * train.shard.world and mixer is not None:
            raise ValueError(
                f"{mixer.__name__} needs two items on each rank, and a global batch of {bs} on {train.shard.world} "
                "processes leaves some with one. Use a larger bs."
            )
        if any(vars(module).get("sparse") is True for module in learn.model.modules()):
            raise ValueError("DDPCallback cannot average sparse gradients. Build the embeddings with sparse=False.")

    @contextmanager
    def _fetching_preds_alone(self) -> Iterator[None]:
        """`WandbCallback` adds a `FetchPredsCallback` on rank 0 only, which must then predict alone."""
        fetchers = [cb for cb in self.learn.cbs if isinstance(cb, FetchPredsCallback)]
        counts = {row[0] for row in self.hooks.comm.sync("the first epoch", [len(fetchers)]).follow().values}
        with ExitStack() as stack:
            for cb in fetchers if len(counts) > 1 else ():
                stack.enter_context(patched(cb, after_validate=partial(self._locally, cb.after_validate)))
            yield

    def wants_sync_bn(self) -> bool:
        micro = next((cb for cb in self.learn.cbs if isinstance(cb, MicroBatchCallback)), None)
        if micro is not None:
            micro.check_sync_bn(bool(self.sync_bn))
        wanted = micro is None if self.sync_bn is None else self.sync_bn
        return wanted and any(isinstance(module, bn_types) for module in self.learn.model.modules())

    def keep_batch_norm_local(self) -> None:
        """Leave BatchNorm unsynchronised from now on, as the run of a checkpoint did, unless `sync_bn` was given."""
        if self.sync_bn is None and self._fit is not None:
            self.sync_bn = self._fit.sync_bn = False

    # A pass

    def wrap_pass(self, inner: Body, training: bool) -> None:
        with plain_if_redirected():  # also outside a fit
            if not self.active:
                inner()
            elif isinstance(self.learn.dl, PlannedLoader):
                self._share_pass(inner, training)
            else:  # a list of batches, as from `show_results`
                with skip_collectives(), self._sharing(SingleProcessCommunicator(), self._fit, None):
                    inner()

    def _share_pass(self, inner: Body, training: bool) -> None:
        learn, hooks = self.learn, self.hooks
        predicting, in_fit = "gather_preds" in vars(learn), hooks.comm.world > 1
        where = "the training pass" if training else "get_preds" if predicting else "validation"
        comm = hooks.comm if in_fit else self.join(where)
        if predicting or not in_fit:
            self._agree_on_setup(comm, where, {"validation": learn.dl})
        elif not training:
            comm.broadcast_tensors(where, learn.model.buffers())
        shared: SharedPass
        if training:
            assert self._fit is not None
            shared = SharedTraining(hooks, comm, where, self._fit)
        else:
            shared = SharedValidation(hooks, comm, where)
        with self._sharing(comm, self._fit, shared), single_rank_metric_values(comm.own_group):
            inner()
        shared.broadcast_logged_values()

    def wrap_all_batches(self, inner: Body, training: bool) -> None:
        if self._pass is not None and self.active:
            self._pass.run(inner)
        else:
            inner()

    def flush_metrics(self) -> None:
        """Add to the metrics what would otherwise wait for the end of the pass. All ranks must call it."""
        if self._pass is not None:
            self._pass.flush_metrics()

    # A step

    def _running_pass(self) -> SharedPass | None:
        """Return the pass that the present batch is part of, unless this rank is working alone."""
        return self._pass if self._pass is not None and self._pass.running and not is_local() else None

    def wrap_one_batch(self, inner: OneBatch, i: int, b: Any) -> None:
        if (shared := self._running_pass()) is not None:
            shared.one_batch(inner, b)
        else:
            inner(i, b)
        self._progress.after_batch(self.learn)
        recorder = vars(self.learn).get("recorder")
        if self.scale_lr and recorder is not None and self.hooks.fitting and self.learn.training and recorder.lrs:
            recorder.lrs[-1] = self.learn.opt.hypers[-1]["lr"] * self.lr_factor  # the rate that was really used

    def wrap_do_one_batch(self, inner: Body) -> None:
        if (shared := self._running_pass()) is not None:
            shared.do_one_batch(inner)
        elif is_local() and (comm := communicator.last_joined()) is not None:  # a loss that gathers would wait for ever
            with on_single_rank(self.learn, SingleRank(comm.own_group)):
                inner()
        else:
            inner()

    # Cancelling

    def _announce(self) -> None:
        """Tell the other ranks of a cancellation that only this one may have raised, and follow a wider one."""
        cancel = sys.exc_info()[1]
        code = communicator.cancel_code(cancel)
        if not code or is_local() or self.hooks.comm.world == 1:
            return
        widest = code
        if not getattr(cancel, "agreed", False):
            if self.hooks.stages[-1] not in ("batch", "backward", "step"):
                widest = self.hooks.comm.sync("a cancellation", cancel=code).cancel
            elif isinstance(self._pass, SharedTraining) and self._pass.step is not None:
                widest = self._pass.step.send_cancel(code)
        if widest > code:
            raise communicator.agreed_cancel(widest)

    after_cancel_backward = after_cancel_step = after_cancel_batch = _announce
    after_cancel_epoch = after_cancel_fit = _announce

    def after_cancel_train(self) -> None:
        self._announce()
        self.flush_metrics()

    after_cancel_validate = after_cancel_train
