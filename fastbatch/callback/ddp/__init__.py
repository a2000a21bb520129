"""`DDPCallback` and its parts."""

from fastbatch.callback.ddp.callback import DDPCallback

__all__ = ["DDPCallback"]
