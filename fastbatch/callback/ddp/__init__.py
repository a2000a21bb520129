"""`DDPCallback` and its parts.

A training step makes one sync, of 80 bytes a rank. It makes one more for SyncBatchNorm, micro-batches or
`broadcast_buffers`, one for a user's `after_backward` or `before_step`, one for a sharded stream, and two for the
gathered way. With `GradientAccumulation`, gradients are averaged once for each optimizer step.
"""

from fastbatch.callback.ddp.callback import DDPCallback

__all__ = ["DDPCallback"]
