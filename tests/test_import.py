"""Importing fastbatch adds four methods to `Learner`, and changes nothing else in the process."""

import json
from pathlib import Path

import pytest

import fastbatch
from tests.helpers.processes import run_python

SCRIPT = """
import importlib, json, logging, multiprocessing, os, pickle, pkgutil, random, signal, sys, threading, types, warnings

import fastai, fastcore, fastprogress, fasttransform, numpy, torch

WATCHED = ("fastai", "fastcore", "fasttransform", "fastprogress", "torch", "builtins")
TORCH_PARTS = ["autograd", "distributed.nn", "multiprocessing.spawn", "nn.parallel", "overrides", "utils.data"]

for package in (fastai, fastcore, fasttransform):
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.", onerror=lambda name: None):
        try:
            importlib.import_module(found.name)
        except ImportError:  # it needs an optional package, such as wandb
            pass
for part in TORCH_PARTS:
    importlib.import_module(f"torch.{part}")
modules = {name: module for name, module in sys.modules.items() if name.partition(".")[0] in WATCHED}
ALL = [modules[f"fastai.{name}"] for name in ("vision.all", "text.all", "tabular.all", "collab", "distributed")]


def attributes():
    "Return every attribute of the modules and of their classes, and the code of every function among them."
    found, classes = {}, {}
    for name, module in modules.items():
        for key, value in vars(module).items():
            is_submodule = issubclass(type(value), types.ModuleType) and vars(value).get("__name__") == f"{name}.{key}"
            if not is_submodule and key != "__warningregistry__":
                found[name, key] = value
            if issubclass(type(value), type):
                classes[id(value)] = value
    for number, cls in classes.items():
        found.update({(f"{cls.__name__}#{number}", key): value for key, value in vars(cls).items()})
    functions = {key: value for key, value in found.items() if type(value) is types.FunctionType}
    return found, {key: function.__code__ for key, function in functions.items()}


def process_state():
    return {
        "os.environ": dict(os.environ),
        "signal handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "warning filters": list(warnings.filters),
        "random": random.getstate(),
        "numpy's random state": pickle.dumps(numpy.random.get_state()),
        "torch's random state": torch.get_rng_state().tolist(),
        "torch's threads": torch.get_num_threads(),
        "threads": threading.active_count(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "fastai's defaults": repr(vars(fastcore.basics.defaults)),
        "process group": torch.distributed.is_initialized(),
    }


(before, code_before), state_before = attributes(), process_state()
import fastbatch, fastbatch.cli.main
(after, code_after), state_after = attributes(), process_state()

absent = object()
changed = {key for key in {*before, *after} if before.get(key, absent) is not after.get(key, absent)}
changed |= {key for key, code in code_before.items() if code_after.get(key) is not code}
print(json.dumps({
    "attributes": sorted(f"{owner.partition('#')[0]}.{name}" for owner, name in changed),
    "process state": [name for name in state_before if state_before[name] != state_after[name]],
    "shadowed names": [name for name in fastbatch.__all__ if any(hasattr(module, name) for module in ALL)],
}))
"""


@pytest.mark.parametrize("env", [{}, {"WORLD_SIZE": "2", "RANK": "1"}], ids=["one process", "a rank"])
def test_importing_only_adds_four_learner_methods(env):
    Path("script.py").write_text(SCRIPT)
    assert json.loads(run_python("script.py", env=env).splitlines()[-1]) == {
        "attributes": ["Learner.bs_find", "Learner.diagnose", "Learner.to_fast", "Learner.workers_find"],
        "process state": [],
        "shadowed names": [],
    }


def test_every_exported_name_exists():
    assert [name for name in fastbatch.__all__ if not hasattr(fastbatch, name)] == []
