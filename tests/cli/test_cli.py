import pickletools
import re
import shutil
import zipfile
from functools import partialmethod
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import IndexSplitter, ItemGetter
from fastai.learner import Learner, load_learner
from fastai.torch_core import set_seed
from fastai.vision.augment import Flip, RandomResizedCrop
from fastai.vision.data import ImageBlock
from PIL import Image
from sklearn.datasets import load_digits

from fastbatch import dls_from_dblock
from fastbatch.cli import finetune, images, learners, report
from fastbatch.cli.main import build_parser, main
from tests.helpers.folders import TINY, files, pictures
from tests.helpers.processes import run_python
from tests.helpers.support import assert_close, weights


def test_the_demo_on_two_processes(capfd):
    assert main(["finetune", "--nprocs", "2", "--workers", "0"]) == 0
    said = capfd.readouterr().out
    assert float(re.search(r"Validation accuracy ([\d.]+)%", said)[1]) >= 95
    assert said.count("64 global on 2 processes") == said.count("items a second") == 1
    assert "too few" not in said and "chance" not in said
    digits = load_digits()
    assert load_learner("export.pkl").predict((digits.images[7] * 15.9).astype(np.uint8))[0] == "7"
    assert b"fastbatch." not in Path("export.pkl").read_bytes()


def test_nprocs_and_workers_do_not_change_what_is_learned(few_digits):
    common = ["finetune", "--epochs", "1", "--bs", "11", "--val-bs", "6"]
    assert (
        main([*common, "--workers", "2", "--out", "one.pkl"])
        == main([*common, "--nprocs", "3", "--out", "new/three.pkl"])
        == 0
    )
    assert_close(weights(load_learner("new/three.pkl")), weights(load_learner("one.pkl")), 1e-4)


def test_several_processes_leave_an_apple_gpu_alone_and_say_so(few_digits, monkeypatch, capfd):
    monkeypatch.setattr("fastai.torch_core._has_mps", lambda: True)  # this torch fails on any tensor that goes there
    assert main(["finetune", "--epochs", "1", "--bs", "40", "--workers", "0", "--nprocs", "2"]) == 0
    assert capfd.readouterr().out.count("Training on the CPU") == 1


def test_diagnose(few_digits, capsys, monkeypatch):
    monkeypatch.setattr(Learner, "diagnose", partialmethod(Learner.diagnose, time_limit=3))
    assert main(["finetune", "--diagnose", "--bs", "8", "--workers", "0"]) == 0
    assert "Bottleneck: " in capsys.readouterr().out and not Path("export.pkl").exists()


def test_resume(few_digits, monkeypatch, capsys):
    common = ["finetune", "--epochs", "1", "--bs", "11", "--workers", "0"]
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


@pytest.mark.parametrize(("flags", "steps"), [([], 4), (["--no-pretrained", "--nprocs", "2"], 2)])
def test_few_steps_and_a_result_at_chance_are_said_once(flags, steps, offline, capfd, no_figure):
    for file in pictures("f/cat", n=15) + pictures("f/dog", n=5):
        Image.new("RGB", (20, 20), "red").save(file)
    assert main(["finetune", "f", *TINY, "--bs", "6", *flags]) == 0
    said = capfd.readouterr().out
    assert said.count(f"only {steps} steps") == said.count("largest class scores 75.00%") == 1


@pytest.mark.parametrize(
    ("accuracy", "chance", "n", "at_chance"),
    [(0.54, 0.5, 100, True), (0.7, 0.5, 100, False), (0.9, 0.9, 100, True), (1, 0.5, 2, False)],
)
def test_chance_allows_for_luck(accuracy, chance, n, at_chance):
    assert report.is_at_chance(accuracy, chance, n) == at_chance


def test_a_checkpoint_with_classes_that_are_spelt_alike_resumes(monkeypatch, capsys, no_figure):
    pictures("f/cat", "f/cat.")
    command = ["finetune", "f", *TINY, "--no-pretrained", "--resume"]
    assert main(command) == 1
    with monkeypatch.context() as patch:
        patch.setattr(images, "_refuse_similar", lambda found: None)
        assert main(command) == 0
    assert main(command) == 0 and "already finished" in capsys.readouterr().out


def test_runs_keep_their_files_apart_and_out_of_the_classes(monkeypatch):
    pictures("f/cat", "f/dog")
    monkeypatch.chdir("f")
    for out in ("runs/", "runs/lr0.01", "runs/lr0.001"):
        assert main(["finetune", ".", *TINY, "--no-pretrained", "--resume", "--out", out]) == 0
    assert main(["predict", "runs/export.pkl", "cat", "--workers", "0", "--out", "runs/new/"]) == 0
    stems, ends = ["export", "lr0.01", "lr0.001"], [".checkpoints", ".history.csv", ".report.png"]
    expected = {"export.pkl", "lr0.01", "lr0.001", "new", *(stem + end for stem in stems for end in ends)}
    assert {file.name for file in files("runs")} == expected and Path("runs/new/predictions.csv").is_file()
    assert list(load_learner("runs/lr0.001").dls.vocab) == ["cat", "dog"]


def test_checkpoints_are_found_under_the_name_that_the_first_release_gave_them(few_digits, capsys):
    command = ["finetune", "--epochs", "1", "--workers", "0", "--resume", "--out", "lr0.01"]
    assert main(command) == 0
    Path("lr0.01.checkpoints").rename("lr0.checkpoints")
    assert main(command) == 0 and "already finished" in capsys.readouterr().out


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
    flags = TINY if presplit else ["--epochs", "1", "--size", "32"]
    assert main(["finetune", str(root), *flags, "--out", str(tmp_path)]) == 0
    assert ("10 training and 10 validation" if presplit else "8 training and 2 validation") in capsys.readouterr().out
    learn = load_learner("export.pkl")
    assert list(learn.dls.vocab) == ["café", "red things"]
    assert learn.predict(next(root.rglob("print.jpeg")))[0] in learn.dls.vocab


def test_large_photos_are_shrunk_and_cached_unless_that_is_turned_off(offline, capsys, no_figure):
    def run(*flags):
        assert main(["finetune", "photos", *TINY, "--size", "7", *flags]) == 0
        return capsys.readouterr().out, weights(load_learner("export.pkl"))

    make_folder(Path("photos"))
    said, shrunk = run()
    assert "to 14 pixels" in said and said.count("the cache holds 8 of 8 training items and 2 of 2 validation") == 1
    assert load_learner("export.pkl").dls.test_dl([Path("photos/café/A.JPG")]).dataset[0][0].size == (19, 14)
    said, uncached = run("--cache", "off")
    assert "the cache" not in said and torch.equal(shrunk, uncached)
    said, _ = run("--presize", "off", "--cache", "1GB", "--resume")
    assert "Shrinking" not in said
    assert main(["finetune", "photos", *TINY, "--size", "7", "--resume"]) == 1
    assert "presize (was None, is 14)" in capsys.readouterr().err


@pytest.mark.filterwarnings("error:The cache has been emptied")
def test_images_that_pillow_decodes_stay_in_the_cache(no_figure):
    pictures("f/cat", "f/dog", n=3, suffix="png")
    assert main(["finetune", "f", *TINY, "--no-pretrained", "--epochs", "4"]) == 0


def test_a_run_of_the_first_release_resumes_with_the_files_and_pixels_that_it_had(
    offline, monkeypatch, capsys, no_figure
):
    make_folder(Path("photos"))
    command = ["finetune", "photos", *TINY, "--size", "7", "--resume"]
    with monkeypatch.context() as patch:
        patch.setattr(finetune, "_opener", lambda *args: None)  # its checkpoints then describe that release's pipeline
        assert main(command) == 0
    before = weights(load_learner("export.pkl"))
    pictures("photos/café", n=1, suffix="tga")
    assert main(command) == 0 and "already finished" in capsys.readouterr().out
    assert torch.equal(weights(load_learner("export.pkl")), before)


def test_such_a_run_gets_the_batches_of_the_first_release():
    pictures("f/cat", "f/dog")
    options = build_parser().parse_args(["finetune", "f", *TINY, "--size", "7", "--bs", "4"])
    finetune._complete(options)
    split = images.from_folder(options, None)
    items = split.train + split.valid
    released = DataBlock(
        (ImageBlock, CategoryBlock(split.classes)),
        getters=[ItemGetter(0), ItemGetter(1)],
        splitter=IndexSplitter(range(len(split.train), len(items))),
        item_tfms=RandomResizedCrop(7, min_scale=0.6),
        batch_tfms=Flip(),
    )

    def pixels(dls):
        set_seed(0)
        return torch.cat([x for dl in dls.loaders for x, _ in dl])

    expected = dls_from_dblock(released, items, bs=4, num_workers=0, seed=options.seed, fast_images=True)
    assert torch.equal(pixels(learners._loaders(options, split, None)), pixels(expected))


def test_the_stages_are_those_of_fine_tune(offline, monkeypatch, no_figure):
    def by_fastai(learn, options):
        learn.fine_tune(2, 0.01)
        return [finetune.Epoch(False, *values) for values in learn.recorder.values]

    pictures("f/cat", "f/dog")
    command = ["finetune", "f", *TINY, "--epochs", "2", "--lr", "0.01", "--bs", "4"]
    monkeypatch.setattr(finetune, "FastStepCallback", Callback)
    assert main([*command, "--out", "ours.pkl"]) == 0
    monkeypatch.setattr(finetune, "_fit", by_fastai)
    assert main([*command, "--out", "stock.pkl"]) == 0
    assert torch.equal(weights(load_learner("ours.pkl")), weights(load_learner("stock.pkl")))
    ours, stock = pd.read_csv("ours.history.csv"), pd.read_csv("stock.history.csv")
    assert list(ours) == ["epoch", "frozen", "train_loss", "valid_loss", "accuracy"]
    assert list(ours.epoch) == [0, 1, 2] and list(ours.frozen) == [True, False, False]
    assert (ours.iloc[1:, 2:].to_numpy() == stock.iloc[:, 2:].to_numpy()).all()


@pytest.mark.parametrize("nprocs", ["1", "2"])
def test_the_accuracies_are_those_of_the_export(nprocs, offline, capfd):
    pictures("f/Train/cat", "f/Train/$dog_{$", "f/TEST/cat", "f/TEST/$dog_{$", "f/TEST/bird")
    for file in files("f/TEST/cat")[:3]:
        shutil.copy(file, "f/TEST/$dog_{$")
    assert main(["finetune", "f", *TINY, "--nprocs", nprocs, "--bs", "4", "--valid-pct", "30%"]) == 0
    said, learn = capfd.readouterr().out, load_learner("export.pkl")
    assert "14 training and 6 validation images in 2 classes, and 23 test images" in said
    assert "10  test images of classes that training lacks: bird" in said
    right = {name: [learn.predict(file)[0] == name for file in files(f"f/TEST/{name}")] for name in learn.dls.vocab}
    for name, hits in right.items():
        assert re.search(rf"(?m)^  {re.escape(name)} +\d of 3 .*% +{sum(hits)} of {len(hits)} .*%$", said)
    assert f"Test accuracy {sum(map(sum, right.values())) / 23:.2%}" in said
    assert f"Validation accuracy {pd.read_csv('export.history.csv').accuracy.iloc[-1]:.2%}" in said
    assert np.asarray(Image.open("export.report.png")).std() > 10


def test_an_export_holds_no_compiled_code_and_needs_no_fastbatch(no_figure):
    pictures("f/cat", "f/dog")
    assert main(["finetune", "f", *TINY, "--no-pretrained"]) == 0
    assert list(pd.read_csv("export.history.csv").frozen) == [False]
    with zipfile.ZipFile("export.pkl") as archive:
        pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    names = {name for op, name, _ in pickletools.genops(pickled) if op.name == "GLOBAL"}
    assert len(names) > 20 and not [name for name in names if re.match("cloudpickle|fastbatch|types|marshal", name)]
    deep = np.asarray(Image.open(file := files("f/dog")[0]).convert("L"))
    Image.fromarray(deep).save("8.png")
    Image.fromarray(deep.astype(np.uint16) * 257).save("16.png")
    script = (
        "import sys; sys.modules['fastbatch'] = None; from fastai.learner import load_learner\n"
        "load_learner('export.pkl').export('again.pkl'); learn = load_learner('again.pkl')\n"
        f"a, b, c = (learn.predict(f)[2] for f in ('8.png', '16.png', {str(file)!r}))\n"
        "assert a.equal(b) and not a.equal(c)"
    )
    run_python("-c", script)


@pytest.mark.parametrize("nprocs", ["1", "2"])
def test_a_found_learning_rate_is_used_like_a_given_one_and_kept(nprocs, few_digits, capfd):
    command = ["finetune", "--epochs", "1", "--bs", "8", "--workers", "0", "--nprocs", nprocs]
    assert main([*command, "--lr", "find", "--resume"]) == 0
    (lr,) = re.findall(r"Found the learning rate (\S+)\.\n", capfd.readouterr().out)
    assert 1e-4 < float(lr) < 0.1 and main([*command, "--lr", lr, "--out", "given.pkl"]) == 0
    assert torch.equal(weights(load_learner("export.pkl")), weights(load_learner("given.pkl")))
    history = Path("export.history.csv").read_text()
    assert main([*command[:-2], "--lr", "find", "--resume"]) == 0 and "already finished" in capfd.readouterr().out
    assert Path("export.history.csv").read_text() == history and not Path("models").exists()


@pytest.mark.parametrize(("augment", "crops", "flips"), [("none", 0, 0), ("light", 1, 0), ("full", 1, 1), (None, 1, 1)])
def test_augment(augment, crops, flips, monkeypatch, no_figure):
    ramp = Image.fromarray(np.tile(np.arange(0, 240, 4, dtype=np.uint8), (50, 1)))
    for file in pictures("f/cat", "f/dog", suffix="png"):
        ramp.save(file)
    seen = []
    monkeypatch.setattr(finetune._Speed, "after_batch", lambda cb: cb.training and seen.extend(cb.x[:, 0, 0].numpy()))
    assert main(["finetune", "f", *TINY, "--no-pretrained", *(["--augment", augment] if augment else [])]) == 0
    assert (len({row.tobytes() for row in seen}) > 1, any(row[0] > row[-1] for row in seen)) == (crops, flips)


@pytest.mark.parametrize(
    ("wanted", "device", "has_bf16", "modes"),
    [
        ("auto", "cuda", True, ["bf16"]),
        ("auto", "cuda", False, ["fp16"]),
        ("fp16", "cuda", True, ["fp16"]),
        ("fp32", "cuda", True, []),
        ("auto", "cpu", True, []),
        ("bf16", "cpu", True, []),
    ],
)
def test_precision(wanted, device, has_bf16, modes, monkeypatch, capsys):
    monkeypatch.setattr(learners, "default_device", lambda: torch.device(device))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert [cb.amp_mode.value for cb in learners.precision(wanted)()] == modes
    assert ("needs a CUDA GPU" in capsys.readouterr().out) == ((wanted, device) == ("bf16", "cpu"))


def test_weights_that_cannot_be_downloaded(monkeypatch, capsys):
    def refuse(*args, **kwargs):
        raise ConnectionError("no route\nto the host")

    pictures("f/cat", "f/dog")
    monkeypatch.setattr("torchvision.models._api.load_state_dict_from_url", refuse)
    assert main(["finetune", "f", "--size", "32"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "weights of resnet18 (ConnectionError: no route)" in line and "--no-pretrained" in line


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"fastbatch {version('fastbatch')}\n"


def test_the_digits_with_a_timm_model(few_digits, offline):
    assert main(["finetune", "--arch", "test_resnet", "--epochs", "1", "--size", "16"]) == 0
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
        (str, ["--max-bad-items", "-1"], "--max-bad-items: '-1' is not"),
        (str, ["--lr", "0"], "--lr: '0' is neither"),
        (str, ["--lr", "nan"], "--lr: 'nan' is neither"),
        (str, ["--valid-pct", "20"], "such as 0.2 or 20%"),
        (str, ["--label-col", "breed"], "with --labels FILE"),
        (str, ["--labels", "absent.csv"], "Cannot read --labels absent.csv"),
        (str, ["--labels", "photos/README.md", "--out", "photos/README.md"], "is also an input"),
        (str, ["--out", "/dev/null"], "not an ordinary file"),
        (str, ["--arch", "vit_tiny_patch16_224"], "Choose another --size"),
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
