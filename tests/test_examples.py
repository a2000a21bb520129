"""The scripts in examples/, as their docstrings say to run them. `make examples` runs these; `make test` does not."""

import sys

import pytest
from fastai.learner import load_learner
from processes import TESTS, TORCHRUN, free_port, run_command


@pytest.mark.examples
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["vision", "text", "tabular"])
def test_example(name, ranks):
    start = [sys.executable] if ranks == 1 else [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", ranks]
    run = run_command(*start, TESTS.parent / "examples" / f"{name}.py")
    assert run.returncode == 0, run.stderr
    assert f"global on {ranks} process" in run.stdout
    assert load_learner(f"{name}.pkl").final_record[-1] > 0.7
