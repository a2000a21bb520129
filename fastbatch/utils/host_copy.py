"""Reading a value from a GPU without stopping the host until the value is needed."""

import torch
from torch import Tensor


class HostCopy:
    """A copy of a tensor on its way to the CPU. From a CUDA device it is queued; from any other it is made at once."""

    def __init__(self, tensor: Tensor) -> None:
        self._event: torch.cuda.Event | None = None
        self._copy = tensor.to("cpu", non_blocking=tensor.is_cuda, copy=True)
        if tensor.is_cuda:
            self._event = torch.cuda.Event()
            self._event.record(torch.cuda.current_stream(tensor.device))

    @property
    def has_arrived(self) -> bool:
        """Whether `wait` would return at once."""
        return self._event is None or bool(self._event.query())

    def wait(self) -> Tensor:
        """Return the copy. This waits for the work that was queued before it, and not for any that was queued since."""
        if self._event is not None and not self._event.query():
            self._event.synchronize()
        return self._copy
