"""`--lr find`."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fastbatch.callback.ddp import DDPCallback
from fastbatch.cli import outputs
from fastbatch.cli.messages import InputError
from fastbatch.distributed.communicator import SingleProcessCommunicator
from fastbatch.output import say

_WHERE = "--lr find"


def find(new_learner: Callable[[], Any], checkpoints: Path | None) -> float:
    """Return the rate that `lr_find` suggests. With `checkpoints` it is kept there, since a rerun may find another."""
    ddp, file = DDPCallback(split_batches=True), None if checkpoints is None else checkpoints / "learning-rate.txt"
    learn = new_learner().add_cb(ddp)  # not the one that will be trained, so that the run equals one with the number
    comm = ddp.join(_WHERE) if ddp.active else SingleProcessCommunicator()
    lr = comm.broadcast_object(_WHERE, lambda: float(file.read_text()) if file and file.exists() else None)
    if lr is None:
        lr = comm.all_gather_object(_WHERE, _suggestion(learn))[0]
        if file is not None and comm.rank == 0:
            file.parent.mkdir(parents=True, exist_ok=True)
            with outputs.replacing(file) as temporary:
                temporary.write_text(str(lr))
    say(f"Found the learning rate {lr:g}.")
    return float(lr)


def _suggestion(learn: Any) -> float:
    with tempfile.TemporaryDirectory() as learn.model_dir:
        try:
            return float(f"{learn.lr_find(show_plot=False).valley:.2g}")
        except (IndexError, UnboundLocalError):  # how fastai fails on a curve that never falls
            raise InputError("--lr find saw no range in which the loss falls. Give --lr a number.") from None
        finally:
            for dl in learn.dls.loaders:
                dl.close()
