"""CONTRIBUTING.md is true: its files exist, its path of a batch is the one taken, and its examples work."""

import importlib
import inspect
import re
import sys
from operator import attrgetter
from pathlib import Path

import fastbatch
from fastbatch import BatchSizeCallback, DDPCallback, dls_from_dsets
from tests.helpers.processes import TESTS, on_ranks
from tests.helpers.support import Noisy, learner

TEXT = (TESTS.parent / "CONTRIBUTING.md").read_text(encoding="utf-8")


def section(title):
    return re.search(rf"^#+ {title}\n(.*?)(?=^##|\Z)", TEXT, re.MULTILINE | re.DOTALL)[1]


def functions_called(fn):
    """The qualified names of fastbatch's functions, in the order in which `fn()` calls them."""
    modules = [module for name, module in sys.modules.items() if name.startswith("fastbatch.")]
    ours = [x for m in modules for x in vars(m).values() if getattr(x, "__module__", None) == m.__name__]
    members = [*ours, *(member for x in ours if inspect.isclass(x) for member in vars(x).values())]
    names = {inspect.unwrap(f).__code__: f.__qualname__ for f in members if inspect.isfunction(f)}
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(names.get(frame.f_code)) if event == "call" else None)
    try:
        fn()
    finally:
        sys.setprofile(None)
    return [name for name in calls if name]


def fit_one_batch(cb):
    dls = dls_from_dsets(Noisy(8), Noisy(4, 1), bs=8, num_workers=0, seed=0)
    learn = learner(dls, cbs=cb)
    return functions_called(lambda: learn.fit(1))


def path_of_one_batch():
    """(when it applies, the call, its file) for each row of the table."""
    return re.findall(r"^\| ?(\w*) \| `([\w.]+)` \| `(.+?)` \|", section("The path of one batch"), re.MULTILINE)


def test_the_files_that_it_names_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", TEXT)
    roots = Path(fastbatch.__file__).parent, TESTS.parent
    missing = {name for name in names if not any((root / name).exists() for root in roots)}
    assert len(names) > 40 and missing <= {"_docs/"}


def test_each_call_in_the_path_of_a_batch_is_in_the_file_given():
    for _, call, file in path_of_one_batch():
        module = importlib.import_module("fastbatch." + file.removesuffix(".py").replace("/", "."))
        assert inspect.unwrap(attrgetter(call)(module)).__module__ == module.__name__


def test_two_ranks_take_the_path_of_a_batch_in_its_order():
    expected = [call for _, call, _ in path_of_one_batch()]
    calls = iter(on_ranks(lambda: fit_one_batch(DDPCallback(split_batches=True)), 2)[0])
    assert len(expected) > 10 and [call for call in expected if call in calls] == expected  # `in` consumes `calls`


def test_one_process_takes_the_rows_that_are_not_for_ranks():
    calls = fit_one_batch(BatchSizeCallback())
    assert {call: call in calls for _, call, _ in path_of_one_batch()} == {
        call: when != "ranks" for when, call, _ in path_of_one_batch()
    }


def test_the_example_callback_times_each_training_step():
    code = re.search(r"```python\n(.*?)```", section("Adding a callback"), re.DOTALL)[1]
    exec(code, names := {})
    learn = learner(cbs=names["StepTimerCallback"]())
    learn.fit(2)
    learn.get_preds()
    assert len(learn.step_timer.seconds) == 2 * len(learn.dls.train)
