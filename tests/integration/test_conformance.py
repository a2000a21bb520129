"""Each recipe in each mode: the result of stock fastai, or the warning, error or exception that the table expects."""

import json
import os
import re
import signal
import traceback
import warnings
from functools import cache
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.torch_core import set_seed

import fastbatch
from fastbatch import DDPCallback, MicroBatchCallback, ResumeCallback, rebatch
from tests.helpers import hugging_face_recipes, stream_recipes  # noqa: F401  (they register their recipes)
from tests.helpers.processes import on_ranks
from tests.helpers.recipes import MODES, RECIPES, Outcome
from tests.helpers.support import assert_close, weights

OPTIONS = {"workers": {"num_workers": 2}, "cache": {"cache": True}}
CALLBACKS = {
    "2 ranks": lambda: DDPCallback(split_batches=True, timeout=60),
    "3 ranks": lambda: DDPCallback(split_batches=True, timeout=60),
    "micro": lambda: MicroBatchCallback(5),
    "resume": lambda: ResumeCallback("run", every=2),
}
#: Entries in the manual's list that no recipe on a CPU, on loaders that are already built, can show.
NOT_IN_THE_TABLE = {"Nondeterministic CUDA kernels", "`Normalize()` without statistics"}


def train(name, mode, *cbs):
    """Return the weights and the logged validation values after three epochs, and fastbatch's warnings."""
    set_seed(0)
    recipe = RECIPES[name]
    learn, ours = recipe.stock() if mode == "stock" and recipe.stock else recipe.make()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if mode != "stock":
            learn.dls = rebatch(learn.dls, seed=0, **OPTIONS.get(mode, {}))
            learn.add_cbs([*ours, *cbs, *([CALLBACKS[mode]()] if mode in CALLBACKS else [])])
        with learn.no_bar():
            learn.fit(3)
    package = str(Path(fastbatch.__file__).parent)
    our_warnings = [str(w.message) for w in caught if w.filename.startswith(package) and w.category is UserWarning]
    return [weights(learn), [list(row)[1:] for row in learn.recorder.values]], our_warnings


def killed_in_the_second_epoch(name):
    def kill(cb):
        if cb.training and (cb.epoch, cb.iter) == (1, 2):
            os.kill(os.getpid(), signal.SIGKILL)

    if not (pid := os.fork()):
        try:
            train(name, "resume", Callback(after_batch=kill))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL and list(Path("run").glob("fit-*"))


def run(name, mode):
    """Return the result of `train` in each process of `mode`."""
    if mode == "resume":
        killed_in_the_second_epoch(name)
    return on_ranks(lambda: train(name, mode), int(mode[0])) if "ranks" in mode else [train(name, mode)]


@cache
def reference(name):
    return train(name, "rebatch" if RECIPES[name].seeded else "stock")[0]


def assert_learns_alike(trained, name):
    """Training has moved the weights about as far as the reference's, and mostly in the same direction."""
    set_seed(0)
    start = weights(RECIPES[name].make()[0])
    moved, expected = trained - start, reference(name)[0] - start
    assert 0.5 < moved.norm() / expected.norm() < 2
    assert torch.cosine_similarity(moved, expected, dim=0) > 0.5


CASES = [
    pytest.param(name, mode, marks=() if mode in recipe.concerns else pytest.mark.exhaustive)
    for name, recipe in RECIPES.items()
    for mode in MODES
]


@pytest.mark.conformance
@pytest.mark.parametrize(("name", "mode"), CASES)
def test_recipe(name, mode):
    expected = RECIPES[name].outcomes.get(mode, Outcome())
    if expected.raises:
        with pytest.raises((ValueError, RuntimeError), match=expected.raises):
            run(name, mode)
        return
    results = run(name, mode)
    warned = [message for _, messages in results for message in messages]
    assert any(re.search(expected.warns, message) for message in warned) if expected.warns else not warned, warned
    for result, _ in results:
        assert torch.isfinite(result[0]).all()
        if expected.exception is None:
            assert_close(result, reference(name), RECIPES[name].tolerance)
        else:
            with pytest.raises(AssertionError):  # or the manual lists an exception that there is not
                assert_close(result, reference(name), RECIPES[name].tolerance)
            assert torch.equal(result[0], results[0][0][0]), "the ranks have different models"
            assert_learns_alike(result[0], name)


def test_the_manual_lists_the_exceptions_of_the_table_and_no_others():
    cells = json.loads((Path(__file__).parents[2] / "nbs/index.ipynb").read_text(encoding="utf-8"))["cells"]
    (section,) = (text for cell in cells if (text := "".join(cell["source"])).startswith("## Exceptions"))
    in_the_table = {r.outcomes.get(mode, Outcome()).exception for r in RECIPES.values() for mode in r.concerns}
    assert set(re.findall(r"\*\*(.+?)\*\*", section)) == (in_the_table - {None}) | NOT_IN_THE_TABLE
