"""The scripts in examples/ and the README, run as they say. `make examples` runs these; `make test` does not."""

import re
import sys
from pathlib import Path

import pytest
import torch
from fastai.learner import load_learner

from tests.helpers.processes import TESTS, TORCHRUN, free_port, run_command

pytestmark = pytest.mark.examples


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["vision", "text", "tabular"])
def test_example(name, ranks):
    start = [sys.executable] if ranks == 1 else [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", ranks]
    run = run_command(*start, TESTS.parent / "examples" / f"{name}.py", timeout=550)
    assert run.returncode == 0, run.stderr
    assert f"global on {ranks} process" in run.stdout
    assert load_learner(f"{name}.pkl").final_record[-1] > 0.7


def test_the_hugging_face_example_on_two_ranks():
    start = [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2]
    run = run_command(*start, TESTS.parent / "examples/huggingface.py", timeout=550)
    assert run.returncode == 0, run.stderr
    assert "global on 2 processes" in run.stdout
    learn = load_learner("huggingface.pkl")
    assert learn.final_record[-1] > 0.7
    saved = type(learn.model).from_pretrained("huggingface")
    assert all(map(torch.equal, saved.parameters(), learn.model.parameters()))


def test_the_readme_shows_what_its_example_prints():
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (TESTS.parent / "README.md").read_text("utf-8"), re.DOTALL))
    Path("train.py").write_text(blocks["python"])
    run = run_command(*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2, "train.py")
    assert run.returncode == 0, run.stderr
    # The losses depend on the version of torch.
    shown = [line for line in blocks["text"].splitlines() if not line[0].isdigit()]
    assert len(shown) > 1 and [line for line in shown if line not in run.stdout] == []
