"""Training on several processes with the results of one."""

# %% ../../../nbs/distributed.ipynb #api
import math
import sys
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, Literal

import torch
from fastai.callback.core import FetchPredsCallback
from fastai.callback.mixup import MixUp
from fastai.callback.training import bn_types

from fastbatch.callback.ddp.passes import SharedTraining, SharedValidation
from fastbatch.callback.ddp.rank import RankCallback
from fastbatch.callback.ddp.validation_forward import on_single_rank
from fastbatch.callback.micro import MicroBatchCallback
from fastbatch.data.loader import PlannedLoader
from fastbatch.data.loader_state import LoaderState
from fastbatch.data.options import following
from fastbatch.distributed import agreement, buffers, communicator, gradients, process_group, quiet
from fastbatch.distributed.local import alone, is_local
from fastbatch.distributed.metrics import values_from_one_rank
from fastbatch.distributed.single import SingleRank
from fastbatch.loop.hooks import Inner, in_turn
from fastbatch.plan import Shard, derive_seed
from fastbatch.step.distributed_step import holds_gradients
from fastbatch.utils import checks, rng
from fastbatch.utils.parameters import named_parameters
from fastbatch.utils.patches import patched


class DDPCallback(RankCallback):
    """`DistributedDataParallel` with exact sharding, metrics and predictions. It does nothing in a single process.

    Other keywords, such as `bucket_cap_mb` and `broadcast_buffers`, mean what they do in `DistributedDataParallel`.
    """

    order = -100  # first, so that ranks have agreed before any other callback hears of a cancellation
    depth = 0

    def __init__(
        self,
        split_batches: bool = False,  # Read `bs` as the global batch, and not as each process's
        scale_lr: Literal["linear", "sqrt"] | None = None,  # Multiply learning rates by the ranks, or by their root
        sync_bn: bool | None = None,  # SyncBatchNorm; unless given, on with CUDA and without micro-batches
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
        self._pass: SharedTraining | SharedValidation | None = None
        self._reducer: gradients.GradientReducer | None = None
        given = [(name, ddp_kwargs[name]) for name in gradients.BUFFER_OPTIONS if ddp_kwargs.get(name) is not None]
        self._broadcast_buffers = checks.flag(*given[0]) if given else None
        self._synchronised = False
        if self.active:
            process_group.claim(process_group.current_rank_info())

    @property
    def shard(self) -> Shard:
        """This rank's place, and how it reads `bs`."""
        place = process_group.current_rank_info()
        return Shard(place.rank, place.world, self.split_batches) if self.active else Shard()

    @property
    def lr_factor(self) -> float:
        """What `scale_lr` multiplies by."""
        return {None: 1.0, "linear": float(self.shard.world), "sqrt": math.sqrt(self.shard.world)}[self.scale_lr]

    def adjust(self, dl_state: LoaderState, dl: Any) -> LoaderState:
        options = dl_state.options
        if self.split_batches and not options.training and options.val_mult is not None:
            train = self.learn.dls.loaders[0]
            train_state = replace(self.hooks.loaders.dl_state(train))
            train_state.options = replace(train_state.options, training=True)
            for wrapper in self.hooks.wrappers:
                train_state = wrapper.adjust(train_state, train)
            options = following(options, train_state.options.bs, self.shard)
        return replace(dl_state, options=options, shard=self.shard)

    # The loop

    def before_fit(self) -> None:
        if self.active and self.shard.rank:
            quiet.stand_down(self.learn)

    def wrap_stage(self, inner: Inner, body: Inner, name: str, *rest: Any) -> None:
        if name == "batch" and (training := self._training()) is not None:
            training.batch_stage(inner, body, name, *rest)
        elif name in ("batch", "backward", "step") or not self.active:
            inner(body, name, *rest)
        elif name == "fit":
            self._fit(inner, body, *rest)
        elif name == "epoch":
            inner(in_turn(body, lambda: self._sync("the end of an epoch")), name, *rest)
        elif isinstance(self.learn.dl, PlannedLoader):
            self._shared_pass(inner, body, name, *rest)
        else:  # a list of batches, as from `show_results`
            with alone(), patched(self, _pass=None), patched(self.hooks, comm=None):
                inner(body, name, *rest)

    def _sync(self, where: str) -> None:
        assert self.hooks.comm is not None
        self.hooks.comm.sync(where).follow()

    def _fit(self, inner: Inner, body: Inner, *rest: Any) -> None:
        learn, where = self.learn, "the start of fit"
        ranks = self.join(where)
        sync_bn = self._wants_sync_bn(ranks.device)
        self._agree_on_setup(ranks, where, dict(zip(("training", "validation"), learn.dls.loaders, strict=False)))
        agreement.align_optimizer(ranks, learn.opt)
        buffers.align_callback_modules(ranks, where, learn)
        train = self.hooks.loaders.for_pass(learn.dls.loaders[0], training=True).dl_state
        self._refuse_what_cannot_be_shared(train)
        with rng.fork_rng():  # one process would not draw here
            seed = derive_seed(rng.draw_seed(), train.epoch_seed.peek())
        seed = int(ranks.sync(where, [seed]).follow().values[0][0])
        with ExitStack() as stack:
            # Each rank draws its own dropout and batch augmentation. Afterwards all go on alike, as they came.
            stack.enter_context(rng.fork_rng(derive_seed(seed, ranks.rank), cuda=True))
            stack.enter_context(patched(self.hooks, comm=ranks))
            reducer = gradients.GradientReducer(ranks, self.ddp_kwargs)
            stack.enter_context(patched(self, _reducer=reducer, _synchronised=sync_bn))
            if ranks.rank:
                stack.enter_context(quiet.silenced(learn))
            steps = partial(self._localise_lone_fetchers, ranks, stack), body, partial(self._sync, "the end of fit")
            inner(in_turn(*steps), "fit", *rest)

    def _refuse_what_cannot_be_shared(self, train: LoaderState) -> None:
        learn, bs = self.learn, train.layout.bs
        if train.layout.sliced and bs < 2 * train.shard.world and any(isinstance(cb, MixUp) for cb in learn.cbs):
            raise ValueError(
                f"MixUp needs two items on each rank, and a global batch of {bs} on {train.shard.world} processes "
                "leaves some with one. Use a larger bs."
            )
        if any(vars(module).get("sparse") is True for module in learn.model.modules()):
            raise ValueError("DDPCallback cannot average sparse gradients. Build the embeddings with sparse=False.")

    def _localise_lone_fetchers(self, ranks: communicator.Communicator, stack: ExitStack) -> None:
        """`WandbCallback` adds a `FetchPredsCallback` on rank 0 only, which must then predict alone."""
        fetchers = [cb for cb in self.learn.cbs if isinstance(cb, FetchPredsCallback)]
        if len({row[0] for row in ranks.sync("the first epoch", [len(fetchers)]).follow().values}) > 1:
            for cb in fetchers:
                stack.enter_context(patched(cb, after_validate=partial(self._locally, cb.after_validate)))

    def _wants_sync_bn(self, device: torch.device) -> bool:
        micro = next((cb for cb in self.learn.cbs if isinstance(cb, MicroBatchCallback)), None)
        if micro is not None:
            micro.check_sync_bn(bool(self.sync_bn))
        if self.sync_bn and device.type != "cuda":
            raise ValueError(f"sync_bn=True needs CUDA, and this rank runs on {device}. Leave sync_bn out.")
        wanted = device.type == "cuda" and micro is None if self.sync_bn is None else self.sync_bn
        return wanted and any(isinstance(module, bn_types) for module in self.learn.model.modules())

    def _shared_pass(self, inner: Inner, body: Inner, name: str, *rest: Any) -> None:
        learn, hooks = self.learn, self.hooks
        predicting = "gather_preds" in vars(learn)
        where = "the training pass" if name == "train" else "get_preds" if predicting else "validation"
        ranks = hooks.comm or self.join(where)
        if hooks.comm is None or predicting:
            self._agree_on_setup(ranks, where, {"validation": learn.dl})
        elif name == "validate":
            ranks.broadcast_tensors(where, learn.model.buffers())
        shared: SharedTraining | SharedValidation
        if name == "train":
            assert self._reducer is not None
            shared = SharedTraining(hooks, ranks, where, self._reducer, self._synchronised, self._broadcast_buffers)
        else:
            shared = SharedValidation(hooks, ranks, where)
        with ExitStack() as stack:
            stack.enter_context(patched(hooks, comm=ranks))
            stack.enter_context(patched(self, _pass=shared))
            stack.enter_context(values_from_one_rank(ranks.own_group))
            inner(lambda: shared.run(body), name, *rest)
        shared.compare_values()

    def wrap_one_batch(self, inner: Inner, i: int, b: Any) -> None:
        if self._pass is not None and self._pass.running and not is_local():
            self._pass.one_batch(inner, b)
        else:
            inner(i, b)
        recorder = vars(self.learn).get("recorder")
        if self.scale_lr and recorder is not None and self.hooks.fitting and self.learn.training and recorder.lrs:
            recorder.lrs[-1] = self.learn.opt.hypers[-1]["lr"] * self.lr_factor  # the rate that was really used

    def wrap_compute(self, inner: Inner) -> None:
        if (training := self._training()) is not None:
            training.compute(inner)
        elif isinstance(self._pass, SharedValidation) and self._pass.running and not is_local():
            self._pass.compute(inner)
        elif (
            is_local() and (ranks := communicator.last_joined()) is not None
        ):  # a loss that gathers would wait for ever
            with on_single_rank(self.learn, SingleRank(ranks.own_group)):
                inner()
        else:
            inner()

    def wrap_backward(self, inner: Inner) -> None:
        if (training := self._training()) is None or training.step.in_micro_batches or training.step.event is not None:
            inner()
        else:
            training.step.backward(inner)

    def wrap_step(self, inner: Inner) -> None:
        if (training := self._training()) is None:
            self._scaled_step(inner)
            return
        if cancel := training.step.before_optimizer():
            raise communicator.agreed_cancel(cancel)
        with training.step.running_users_code("the optimizer"):  # it may run a second backward pass, as SAM does
            self._scaled_step(inner)

    def _scaled_step(self, inner: Inner) -> None:
        if self.lr_factor == 1:
            inner()
            return
        # Scaled for this call only, so that schedules and callbacks never see a scaled rate and compound it.
        opt = self.learn.opt
        rates = [h["lr"] for h in opt.hypers]
        opt.set_hyper("lr", [rate * self.lr_factor for rate in rates])
        try:
            inner()
        finally:
            opt.set_hyper("lr", rates)

    def _training(self) -> SharedTraining | None:
        shared = self._pass
        return shared if isinstance(shared, SharedTraining) and self.hooks.step is not None and not is_local() else None

    def settle(self) -> None:
        if self._pass is not None:
            self._pass.settle()

    def after_fit(self) -> None:
        if self._reducer is not None and self.hooks.comm is not None and self.hooks.stages == ["fit"]:
            if holds_gradients(self.learn):
                self._reducer.flush(list(named_parameters(self.learn).values()))
            self.hooks.comm.broadcast_tensors("the end of fit", self.learn.model.buffers())

    # Cancelling

    def _announce(self) -> None:
        """Tell the other ranks of a cancellation that only this one may have raised, and follow a wider one."""
        cancel = sys.exc_info()[1]
        code = communicator.cancel_code(cancel)
        if not code or is_local() or (ranks := self.hooks.comm) is None:
            return
        widest = code
        if not getattr(cancel, "agreed", False):
            if self.hooks.stages[-1] not in ("batch", "backward", "step"):
                widest = ranks.sync("a cancellation", cancel=code).cancel
            elif (training := self._training()) is not None:
                widest = training.step.announce(code)
        if widest > code:
            raise communicator.agreed_cancel(widest)

    after_cancel_backward = after_cancel_step = after_cancel_batch = _announce
    after_cancel_epoch = after_cancel_fit = _announce

    def after_cancel_train(self) -> None:
        self._announce()
        self.settle()

    after_cancel_validate = after_cancel_train
