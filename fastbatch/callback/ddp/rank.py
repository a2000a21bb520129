"""A learner as one rank of a job, apart from its training loop: joining the others, predicting, saving and loading."""

import io
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from fastai.callback.training import GradientAccumulation
from fastai.losses import BaseLoss
from fastcore.xtras import join_path_file

from fastbatch.distributed import communicator, consistency, process_group
from fastbatch.distributed.local import SharesFits, is_local, skip_collectives
from fastbatch.environment import RankInfo
from fastbatch.fastai_patches import in_distrib_ctx
from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Method, Position, Wrapper
from fastbatch.utils.parameters import named_parameters, refuse_lazy


def _device_for(wanted: torch.device, rank_info: RankInfo) -> torch.device:
    """Return the device on which this rank works, when its loaders are on `wanted`."""
    if wanted.type == "cuda":
        return process_group.gpu_of(rank_info)
    if wanted.type != "mps":
        return wanted
    if rank_info.rank == 0:
        warnings.warn(
            f"torch cannot share an Apple GPU (MPS) among processes, so these {rank_info.world} use the CPU. To train "
            "on the GPU, start one process.",
            stacklevel=2,
        )
    return torch.device("cpu")


class RankCallback(SharesFits, HookedCallback):
    """The half of `DDPCallback` that is not about the training loop."""

    position = Position.DDP
    timeout: timedelta
    split_batches: bool

    @property
    def active(self) -> bool:
        """Whether there are other ranks to work with."""
        return not is_local() and process_group.current_rank_info().world > 1

    @property
    def adjusts_loaders(self) -> bool:
        return self.active

    # Joining

    def join(self, where: str) -> communicator.Communicator:
        """Move the learner to this rank's device, and return the job's communicator. All ranks must call it."""
        learn, rank_info = self.learn, process_group.checked_rank_info()
        if in_distrib_ctx(learn):
            raise ValueError(
                "DDPCallback cannot be used with fastai's distrib_ctx or to_distributed: both would shard the data and "
                "wrap the model. Remove the `with learn.distrib_ctx():` line."
            )
        process_group.init_rank(rank_info)
        wanted = torch.device(getattr(learn.dls, "device", None) or ("cuda" if torch.cuda.is_available() else "cpu"))
        device = _device_for(wanted, rank_info)
        if torch.cuda.device_count():
            torch.cuda.set_device(process_group.gpu_of(rank_info))
        if device != wanted and all(hasattr(dl, "to") for dl in learn.dls.loaders):
            learn.dls.to(device)  # they were built before this rank had chosen its GPU
        if getattr(vars(learn).get("dl"), "device", None) not in (None, device) and wanted.type in ("cuda", "mps"):
            learn.dl.to(device)  # the copy that `get_preds` has made, or a test set
        for part in (learn.model, learn.loss_func):
            if isinstance(part, torch.nn.Module | BaseLoss):
                part.to(device)
        return communicator.join(where, self.timeout, device)

    def _agree_on_setup(self, comm: communicator.Communicator, where: str, loaders: dict[str, Any]) -> None:
        """Refuse ranks that differ, and give all of them rank 0's weights."""
        learn = self.learn
        parameters = named_parameters(learn) if "training" in loaders else dict(learn.model.named_parameters())
        refuse_lazy(parameters.values(), "Ranks cannot share lazy layers, which have no weights yet.")
        facts: dict[tuple[str, str], Any] = {
            ("", "model"): [(name, tuple(p.shape), str(p.dtype)) for name, p in parameters.items()],
            ("", "metrics"): [getattr(metric, "name", None) for metric in learn.metrics],
            ("", "fastbatch callbacks"): sorted(type(cb).__name__ for cb in learn.cbs if isinstance(cb, Wrapper)),
            ("", "split_batches"): self.split_batches,
        }
        if "training" in loaders:
            facts["", "number of epochs"] = learn.n_epoch
            facts["", "learning rates"] = [float(h["lr"]) for h in learn.opt.hypers]
            facts["", "n_acc"] = [cb.n_acc for cb in learn.cbs if isinstance(cb, GradientAccumulation)]
        for role, dl in loaders.items():
            facts.update({(role, what): value for what, value in self.hooks.loaders.fingerprint(dl).items()})
        consistency.require_same_facts(comm.all_gather_object(where, facts))
        states = {role: self.hooks.loaders.dl_state(dl) for role, dl in loaders.items()}
        consistency.require_same_items(comm, where, states)
        comm.broadcast_tensors(where, [*parameters.values(), *learn.model.buffers()])

    # Methods of the learner

    def _locally(self, inner: Method, *args: Any, **kwargs: Any) -> Any:
        """Call a method on this rank alone: a script may well predict or show results on one rank only."""
        with skip_collectives():
            return inner(*args, **kwargs)

    def wrap_method(self, inner: Method, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name in ("predict", "show_results", "summary"):
            return self._locally(inner, *args, **kwargs)
        return self._load(inner, *args, **kwargs) if name == "load" else inner(*args, **kwargs)

    def _load(self, inner: Method, file: Any, *args: Any, **kwargs: Any) -> Any:
        """Read the file on rank 0, which is the only one that wrote it, and send it to the others."""
        learn = self.learn
        if not self.active:
            return inner(file, *args, **kwargs)
        if isinstance(file, str | Path):
            path = join_path_file(file, learn.path / learn.model_dir, ext=".pth")
            comm = self.hooks.comm if self.hooks.comm.world > 1 else self.join("load")
            file = io.BytesIO(comm.broadcast_object("load", path.read_bytes))
        return self._locally(inner, file, *args, **kwargs)
