"""Loading the result of a fit that had already finished, in place of running it."""

import inspect
from contextlib import suppress
from typing import Any

from fastai.callback.core import CancelEpochException, CancelFitException, TrainEvalCallback
from fastai.torch_core import default_device

from fastbatch.callback.resume.restoring import ADVICE, Restorer
from fastbatch.callback.resume.saving import callbacks_needing_before_fit
from fastbatch.checkpoint.inspection import has_event
from fastbatch.checkpoint.state import learner


class FinishedFit(Restorer):
    """Loads a finished fit. Events reach only the callbacks that need them, since others might overwrite a log."""

    def load(self) -> list[str]:
        """Leave the learner as the fit had left it. Return what the training items lack of the fit's changes."""
        learn = self.learn
        learn.model.to(getattr(learn.dls, "device", default_device()))  # as `before_fit` would
        started = callbacks_needing_before_fit(learn, self.attributes)
        stock = [cb for cb in learn.cbs if started and (isinstance(cb, TrainEvalCallback) or cb is learn.recorder)]
        self._fire("before_fit", [*stock, *started])
        self.tracker.note_before_fit_done()
        listening = [cb for cb in learn.cbs if has_event(cb, "before_epoch") and (cb in started or _follows_epochs(cb))]
        if listening:
            self.load_results_so_far()
        for epoch in range(self.saved["epoch"] + 1):
            learn.epoch = epoch
            with suppress(CancelEpochException, CancelFitException):
                self._fire("before_epoch", listening)
        with self._undone_if_refused():
            if ending := [cb for cb in started if has_event(cb, "after_fit")]:
                # It may take hooks off or close files. It must find what it found then, since it may also save a model.
                self._load_state_before_after_fit()
                self._fire("after_fit", ending)
            self._load_model_state()
            replaced = self._replaced_parts()
            loss = [replaced.pop("loss_func")] if "loss_func" in replaced else []  # the model is whole without it
            self.saver.refuse(list(replaced.values())[:3], ADVICE)
        if loss:
            self._warn(f"ResumeCallback could not restore {loss[0]}. Assign it before you validate or fit again.")
        self._load_training_state()
        learn.loss = None
        return self._changed_items()

    def _fire(self, event: str, callbacks: list[Any]) -> None:
        for cb in self.learn.cbs.sorted("order"):
            if any(cb is chosen for chosen in callbacks):
                cb(event)

    def _load_state_before_after_fit(self) -> None:
        saved, earlier = self.saved, self.saved.get("before_after_fit") or {}  # the weights that `after_fit` changed
        present = self._weight_names()  # `after_fit` may change the layers
        weights = {part: {**saved[part], **earlier.get(part, {})} for part in ("model", "other_parameters")}
        weights["frozen"] = {name: d for name, d in saved.get("frozen", {}).items() if name not in weights["model"]}
        for part, held in weights.items():
            weights[part] = {name: value for name, value in held.items() if name in present}
        self._load_weights({**saved, **weights})
        learner.restore_records(self.learn, saved)
        self._load_attributes(self._stored_attributes("before_after_fit") or self.attributes)


def _follows_epochs(cb: Any) -> bool:
    """Whether a callback of the user's may change the data in `before_epoch`, and needs no `before_fit` for that."""
    module = str(getattr(inspect.getattr_static(cb, "before_epoch", None), "__module__", "fastai."))
    return not module.startswith("fastai.") and not has_event(cb, "before_fit")
