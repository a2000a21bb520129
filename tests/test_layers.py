"""Imports point one way, as the map in CONTRIBUTING.md says."""

import ast
from pathlib import Path

import pytest

import fastbatch

#: From the lowest. Each may import only itself and those before it.
LAYERS = [
    "errors", "compat", "utils", "environment", "resources", "fastai_patches", "output", "plan", "sampler",
    "data", "distributed", "step", "checkpoint", "loop", "callback", "tune", "old_names", "cli",
]  # fmt: skip
ROOT = Path(fastbatch.__file__).parent
ENTRY_POINTS = {"__init__", "__main__", "_modidx"}


def imported_layers(source):
    """The names after `fastbatch.` in all the imports of `source`, wherever they stand. A relative one is "."."""
    modules = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            if node.level:
                yield "."
            modules += [f"{node.module}.{alias.name}" for alias in node.names]
    yield from (f"{module}.".split(".")[1] for module in modules if module.split(".")[0] == "fastbatch")


@pytest.mark.parametrize(
    ("source", "layer"),
    [
        ("import fastbatch.tune.bs_find", "tune"),
        ("import os, fastbatch.plan as p", "plan"),
        ("import fastbatch", ""),
        ("from fastbatch import sampler", "sampler"),
        ("def f():\n    from fastbatch.loop.hooks import Hooks", "loop"),
        ("from . import plan", "."),
    ],
)
def test_every_form_of_import_is_seen(source, layer):
    assert list(imported_layers(source)) == [layer]


def test_every_module_is_in_a_layer():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")} == {
        *LAYERS,
        *ENTRY_POINTS,
    }


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_those_below_it(layer):
    allowed = LAYERS[: LAYERS.index(layer) + 1]
    paths = (ROOT / layer).rglob("*.py") if (ROOT / layer).is_dir() else [ROOT / f"{layer}.py"]
    imports = [(path.name, name) for path in paths for name in imported_layers(path.read_text(encoding="utf-8"))]
    assert [(file, name) for file, name in imports if name not in allowed] == []
