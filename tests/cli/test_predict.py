import csv
import os
import runpy
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from fastai.data.block import DataBlock, MultiCategoryBlock
from fastai.learner import Learner, load_learner
from fastai.vision.augment import Resize
from fastai.vision.data import ImageBlock, ImageDataLoaders
from PIL import Image
from torch import nn

from fastbatch.cli import outputs
from fastbatch.cli.main import main
from fastbatch.cli.messages import InputError
from tests.helpers.folders import TINY, picture, pictures
from tests.helpers.processes import free_port, with_variables

CLASSES = ["-1", "=2+2", "cat", "label"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    pictures(*(folder / "f" / name for name in CLASSES))
    flags = ["--no-pretrained", "--epochs", "4", "--bs", "4", "--presize", "18", "--out", str(folder)]
    assert main(["finetune", str(folder / "f"), *TINY, *flags]) == 0
    return str(folder / "export.pkl")


def table(path="predictions.csv"):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def assert_equals_learn_predict(rows, model, folder):
    learn = load_learner(model)
    for name, label, confidence, *probabilities in rows:
        expected, _, preds = learn.predict(Path(folder, name.removeprefix("'")))
        assert label.removeprefix("'") == expected and float(confidence) == pytest.approx(preds.max().item(), abs=1e-5)
        assert np.allclose(list(map(float, probabilities[: len(preds)])), preds.numpy(), atol=1e-5)


@pytest.mark.parametrize("flags", [[], ["--workers", "2", "--bs", "3"], ["--nprocs", "3", "--bs", "4"]])
def test_rows_equal_learn_predict(model, flags):
    pictures("new/cat", "new/=2+2", n=4)
    for name in ('a, "b".png', "@x.webp", "z\nz.jpg"):
        picture(f"new/{name}")
    exif = Image.Exif()
    exif[274] = 6
    Image.open("new/@x.webp").resize((300, 90)).save("new/turned.jpg", exif=exif)
    Image.fromarray(np.arange(0, 64000, 1000, np.uint16).reshape(8, 8)).save("new/deep.png")
    assert main(["predict", model, "new", *flags]) == 0
    header, *rows = table()
    assert header == ["file", "label", "confidence", "'-1", "'=2+2", "cat", "label (class)"]
    assert [row[0] for row in rows] == [
        *(f"'=2+2/=2+{i}.jpg" for i in range(4)),
        *("'@x.webp", 'a, "b".png'),
        *(f"cat/cat{i}.jpg" for i in range(4)),
        *("deep.png", "turned.jpg", "z\nz.jpg"),
    ]
    assert not [cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))]
    assert_equals_learn_predict(rows, model, "new")


def test_a_single_file(model, capsys):
    file = pictures("new", n=2)[0]
    assert main(["predict", model, str(file), "--workers", "0"]) == 0
    (row,) = table()[1:]
    assert_equals_learn_predict([row], model, "new")
    assert f"new0.jpg: {row[1].removeprefix(chr(39))} ({float(row[2]):.2%})" in capsys.readouterr().out
    file.write_text("")
    assert main(["predict", model, str(file)]) == 1 and "new0.jpg (it is empty)" in capsys.readouterr().err


def test_as_a_module_under_a_launcher_with_fewer_files_than_ranks(model, monkeypatch, capfd):
    picture("new/a.jpg")
    monkeypatch.setattr(sys, "argv", ["fastbatch", "predict", model, "new"])

    def run():
        with pytest.raises(SystemExit) as stop:
            runpy.run_module("fastbatch", run_name="__main__")
        return stop.value.code

    job = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    assert with_variables(run, *({**job, "RANK": rank, "LOCAL_RANK": rank} for rank in (0, 1))) == [0, 0]
    assert capfd.readouterr().out.count("Wrote 1 row") == 1
    assert_equals_learn_predict(table()[1:], model, "new")


@pytest.mark.parametrize("nprocs", ["1", "2"])
def test_an_unreadable_file_keeps_its_row(model, nprocs, capsys):
    found = pictures("new", n=6)
    found[0].write_text("")
    found[3].write_bytes(found[3].read_bytes()[:-60])
    assert main(["predict", model, "new", "--nprocs", nprocs, "--bs", "2", "--out", "to/p.csv"]) == 1
    header, *rows = table("to/p.csv")
    assert header[-1] == "error" and {len(row) for row in rows} == {len(header)}
    assert [row[0] for row in rows] == [file.name for file in found]
    assert rows[0][1:] == [*[""] * 6, "it is empty"] and "truncated" in rows[3][-1]
    assert_equals_learn_predict([row for row in rows if not row[-1]], model, "new")
    assert "new0.jpg (it is empty), new3.jpg" in capsys.readouterr().err


def test_only_unreadable_files_and_a_name_that_is_not_utf_8(model):
    Path("new").mkdir()
    Path(os.fsdecode(b"new/caf\xe9.jpg")).touch()
    assert main(["predict", model, "new"]) == 1
    assert [(row[0], row[-1]) for row in table()[1:]] == [(r"caf\udce9.jpg", "it is empty")]


def exported(dls, **kwargs):
    layers = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
    Learner(dls, nn.Sequential(*layers), **kwargs).export(Path("own.pkl").resolve())
    return "own.pkl"


def stock_dls(**kwargs):
    pictures("f/cat", "f/dog")
    return ImageDataLoaders.from_folder("f", valid_pct=0.2, bs=4, num_workers=0, **kwargs)


def test_an_export_of_stock_fastai():
    own = exported(stock_dls(item_tfms=Resize(8)))
    assert main(["predict", own, "f"]) == 0
    assert len(table()) == 21
    assert_equals_learn_predict(table()[1:], own, "f")


def test_a_model_without_a_resize_takes_images_of_any_size():
    own = exported(stock_dls())
    Image.new("RGB", (9, 7), "red").save("f/cat/a.png")
    assert main(["predict", own, "f"]) == 0
    assert_equals_learn_predict(table()[1:], own, "f")


def multi_label(model):
    block = DataBlock((ImageBlock, MultiCategoryBlock), get_y=lambda file: [file.parent.name])
    return exported(block.dataloaders(pictures("f/cat", "f/dog"), bs=4))


def written(data):
    return lambda model: Path("bad.pkl").write_bytes(data or Path(model).read_bytes()[:5000]) and "bad.pkl"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda model: "absent.pkl", "absent.pkl does not exist"),
        (lambda model: "new", "The model new is not a file"),
        (lambda model: shutil.rmtree("new") or model, "new does not exist"),
        (lambda model: os.remove("new/a.jpg") or model, "new has no images"),
        (written(b"some text"), "Cannot open bad.pkl"),
        (written(None), "Cannot open bad.pkl"),
        (written(b"cno_such_package\nModel\n."), "needs the package no_such_package"),
        (lambda model: torch.save({"w": torch.ones(1)}, "w.pth") or "w.pth", "w.pth"),
        (multi_label, "not a classifier with one image and one label"),
        (lambda model: exported(stock_dls(), loss_func=nn.CrossEntropyLoss()), "are not probabilities"),
    ],
)
def test_errors_are_one_line_and_leave_the_table_alone(model, make, message, capsys):
    picture("new/a.jpg")
    Path("predictions.csv").write_text("earlier")
    assert main(["predict", make(model), "new"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and Path("predictions.csv").read_text() == "earlier"


@pytest.mark.parametrize("out", ["export.pkl", "new/a.jpg"])
def test_an_input_is_not_overwritten(model, out, capsys):
    picture("new/a.jpg")
    assert main(["predict", shutil.copy(model, "export.pkl"), "new", "--out", out]) == 1
    assert "is also an input" in capsys.readouterr().err


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_table_is_written_whole_or_not_at_all(error):
    def rows():
        yield from [["x" * 100]] * 1000
        raise error

    (path := Path("p.csv")).write_text("earlier")
    with pytest.raises((KeyboardInterrupt, InputError)):
        outputs.write_table(path, rows())
    assert os.listdir() == ["p.csv"] and path.read_text() == "earlier"


def test_the_help_warns_of_untrusted_models(capsys):
    with suppress(SystemExit):
        main(["predict", "--help"])
    assert "runs code when it is opened" in " ".join(capsys.readouterr().out.split())
