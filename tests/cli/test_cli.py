import re
import shutil
import sys
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.learner import Learner, load_learner
from fastai.vision.learner import vision_learner
from PIL import Image
from sklearn.datasets import load_digits

from fastbatch.cli import finetune, models
from fastbatch.cli.main import main
from tests.helpers.processes import run_command
from tests.helpers.support import assert_close, weights


def test_the_demo_on_two_processes():
    run = run_command(sys.executable, "-m", "fastbatch", "finetune", "--nprocs", 2)
    assert run.returncode == 0, run.stderr
    assert float(re.search(r"Validation accuracy ([\d.]+)%", run.stdout)[1]) >= 95
    assert run.stdout.count("64 global on 2 processes") == run.stdout.count("items a second") == 1
    digits = load_digits()
    assert load_learner("export.pkl").predict((digits.images[7] * 15.9).astype(np.uint8))[0] == "7"
    assert b"fastbatch." not in Path("export.pkl").read_bytes()


def test_nprocs_and_workers_do_not_change_what_is_learned():
    common = ["finetune", "--epochs", "1", "--bs", "200", "--val-bs", "100"]
    assert (
        main([*common, "--workers", "2", "--out", "one.pkl"])
        == main([*common, "--nprocs", "3", "--out", "new/three.pkl"])
        == 0
    )
    assert_close(weights(load_learner("new/three.pkl")), weights(load_learner("one.pkl")), 1e-4)


def test_several_processes_leave_an_apple_gpu_alone_and_say_so(monkeypatch, capfd):
    monkeypatch.setattr("fastai.torch_core._has_mps", lambda: True)  # this torch fails on any tensor that goes there
    assert main(["finetune", "--epochs", "1", "--bs", "400", "--workers", "0", "--nprocs", "2"]) == 0
    assert capfd.readouterr().out.count("Training on the CPU") == 1


def test_diagnose(capsys, monkeypatch):
    monkeypatch.setattr(Learner, "diagnose", partialmethod(Learner.diagnose, time_limit=3))
    assert main(["finetune", "--diagnose", "--workers", "0"]) == 0
    assert "Bottleneck: " in capsys.readouterr().out and not Path("export.pkl").exists()


def test_resume(monkeypatch, capsys):
    common = ["finetune", "--epochs", "1", "--bs", "200", "--workers", "0"]
    monkeypatch.setattr(finetune, "CHECKPOINT_EVERY", 2)

    def interrupt(self):
        if self.train_iter == 5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(finetune._Speed, "after_batch", interrupt)
        assert main([*common, "--resume"]) == 130
    assert main([*common, "--resume"]) == main([*common, "--out", "unbroken.pkl"]) == 0
    assert "Resuming at epoch 0, step 4" in capsys.readouterr().out
    assert torch.equal(weights(load_learner("export.pkl")), weights(load_learner("unbroken.pkl")))
    assert main([*common, "--resume"]) == 0 and "already finished" in capsys.readouterr().out


@pytest.fixture
def offline(monkeypatch):
    """The real models, without their downloads."""
    monkeypatch.setattr(
        models, "vision_learner", lambda *args, **kwargs: vision_learner(*args, pretrained=False, **kwargs)
    )


def make_folder(root):
    """As people have them."""
    for name, colour in (("red things", (220, 20, 20)), ("café", (20, 20, 220))):
        folder = root / name
        (folder / "more").mkdir(parents=True)
        picture = Image.new("RGB", (40, 30), colour)
        for file, mode in (
            ("A.JPG", "RGB"),
            ("grey é.png", "L"),
            ("b c.PNG", "RGBA"),
            ("print.jpeg", "CMYK"),
            ("more/p.gif", "P"),
        ):
            picture.convert(mode).save(folder / file)
        for stray in (".DS_Store", "._A.JPG", "Thumbs.db", "notes.txt"):
            (folder / stray).write_text("not an image")
    (root / ".ipynb_checkpoints").mkdir()
    (root / "README.md").write_text("about")
    return root


@pytest.mark.parametrize("presplit", [False, True])
def test_an_ordinary_folder(presplit, offline, tmp_path, capsys):
    root = tmp_path / "my photos"
    for folder in [root / "train", root / "Valid"] if presplit else [root]:
        make_folder(folder)
    assert main(["finetune", str(root), "--epochs", "1", "--size", "32", "--out", str(tmp_path)]) == 0
    assert ("10 training and 10 validation" if presplit else "8 training and 2 validation") in capsys.readouterr().out
    learn = load_learner("export.pkl")
    assert list(learn.dls.vocab) == ["café", "red things"]
    assert learn.predict(next(root.rglob("print.jpeg")))[0] in learn.dls.vocab


def test_large_photos_are_shrunk_and_cached_unless_that_is_turned_off(offline, capsys):
    def run(*flags):
        assert main(["finetune", "photos", "--epochs", "1", "--size", "7", "--workers", "0", *flags]) == 0
        return capsys.readouterr().out, weights(load_learner("export.pkl"))

    make_folder(Path("photos"))
    said, shrunk = run()
    assert "to 14 pixels" in said and said.count("the cache holds 8 of 8 training items and 2 of 2 validation") == 1
    assert b"Presize" not in Path("export.pkl").read_bytes()
    said, uncached = run("--cache", "off")
    assert "the cache" not in said and torch.equal(shrunk, uncached)
    said, whole = run("--presize", "off", "--cache", "1GB", "--resume")
    assert "Shrinking" not in said
    said, resumed = run("--resume")  # as a run does that was begun before the command had --presize
    assert "already finished" in said and torch.equal(whole, resumed)


def test_the_digits_with_a_timm_model(offline):
    assert main(["finetune", "--arch", "test_resnet", "--epochs", "1", "--bs", "256", "--size", "16"]) == 0
    assert load_learner("export.pkl").dls.c == 10


def truncate(root):
    noise = np.random.default_rng(0).integers(0, 255, (200, 200, 3), dtype=np.uint8)
    Image.fromarray(noise).save(file := root / "café" / "cut short.jpg")
    file.write_bytes(file.read_bytes()[:3000])


@pytest.mark.parametrize(
    ("spoil", "arguments", "message"),
    [
        (shutil.rmtree, [], "photos does not exist"),
        (lambda root: (shutil.rmtree(root), root.mkdir()), [], "photos has no images"),
        (lambda root: shutil.rmtree(root / "café"), [], "only the class 'red things'"),
        (lambda root: (root / "café" / "bad.jpg").write_text("<html>"), [], "bad.jpg is unreadable"),
        (truncate, [], "cut short.jpg"),
        (truncate, ["--nprocs", "2"], "cut short.jpg"),
        (str, ["--arch", "resnet81"], "resnet81"),
        (str, ["--bs", "500"], "--bs 500 does not suit 8"),
        (str, ["--out", "photos/README.md/x.pkl"], "Cannot write"),
        (str, ["--bs", "0"], "--bs: '0'"),
        (str, ["--workers", "-1"], "--workers"),
        (str, ["--cache", "lots"], "--cache: 'lots' is not"),
        (str, ["--presize", "0"], "--presize: '0' is not"),
        (str, ["--presize", "8"], "--presize 8 would blur"),
    ],
)
def test_errors_are_one_line(spoil, arguments, message, offline, capsys):
    spoil(make_folder(Path("photos")))
    try:
        code = main(["finetune", "photos", "--size", "32", "--epochs", "2", *arguments])
    except SystemExit as stop:
        code = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert code and line.startswith("fastbatch: error: ") and message in line and not Path("export.pkl").exists()
