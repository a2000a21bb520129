"""The same training with less work on the host."""

# %% ../../nbs/speed.ipynb #api
from typing import Any

from fastbatch.loop.callback import HookedCallback
from fastbatch.loop.wrapper import Body
from fastbatch.step.fast.methods import FastMethods
from fastbatch.utils import checks
from fastbatch.utils.log import logger


class FastStepCallback(HookedCallback):
    """Gives the same update with less work on the host: multi-tensor optimizers, and no wait for the loss."""

    def __init__(self, **unknown: Any) -> None:
        checks.known_options("FastStepCallback", unknown, [])
        self._logged: set[str] = set()

    def wrap_fit(self, inner: Body) -> None:
        self._logged.clear()
        inner()

    def wrap_all_batches(self, inner: Body, training: bool) -> None:
        """Stand in for the methods of a step anew in each pass, so that whatever has replaced one since is seen."""
        hooks = self.hooks
        is_nested = {"train", "validate"} & set(hooks.stages[:-1])
        if self.learn is None or not self.run or is_nested:
            inner()
            return
        fast = FastMethods(self.learn, self._log_once)
        stand_ins = {name: method for name, method in fast.by_name().items() if hooks.patcher.is_stock(name)}
        for name in fast.by_name().keys() - stand_ins.keys():
            self._log_once(f"the learner has its own {name}, which runs as it is")
        try:
            with hooks.standing_in(stand_ins):
                inner()
        finally:
            fast.losses.catch_up()

    def _log_once(self, message: str) -> None:
        if message not in self._logged:
            self._logged.add(message)
            logger.info("FastStepCallback: %s", message)
