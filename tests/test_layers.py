"""Imports point one way, as the map in CONTRIBUTING.md says."""

import ast
from pathlib import Path

import fastbatch

LAYERS = ["data", "distributed", "step", "checkpoint", "loop", "callback", "tune", "old_names.py", "cli"]
ROOT = Path(fastbatch.__file__).parent


def height(name):
    return LAYERS.index(name) + 1 if name in LAYERS else 0


def test_no_module_imports_from_a_layer_above_its_own():
    upwards = []
    for path in set(ROOT.rglob("*.py")) - {ROOT / "__init__.py", ROOT / "__main__.py"}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("fastbatch"):
                names = node.module.split(".")[1:2] or [alias.name for alias in node.names]
                upwards += [(path.name, n) for n in names if height(n) > height(path.relative_to(ROOT).parts[0])]
    assert upwards == []
