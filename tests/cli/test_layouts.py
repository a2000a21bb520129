import os
import random
from collections import Counter
from pathlib import Path

import pytest

from fastbatch.cli.messages import InputError
from tests.helpers.folders import picture, pictures, split_of


def made(layout):
    """Five images in each folder of `layout`, in which "a/*" stands for a/cat and a/dog."""
    folders = [f"f/{name}".replace("*", pet) for name in layout.split(",") for pet in ("cat", "dog")]
    pictures(*dict.fromkeys(folders), n=5)
    return split_of("f")


def sources(items):
    return Counter(str(file.parent.relative_to("f")).replace(label, "*") for file, label in items)


@pytest.mark.parametrize(
    ("layout", "train", "valid", "test", "ignored"),
    [
        ("*", {"*": 8}, {"*": 2}, {}, 0),
        ("archive/pets/*", {"archive/pets/*": 8}, {"archive/pets/*": 2}, {}, 0),
        ("train/*", {"train/*": 8}, {"train/*": 2}, {}, 0),
        ("Train/*,VAL/*,Testing/*", {"Train/*": 10}, {"VAL/*": 10}, {"Testing/*": 10}, 0),
        ("training_set/*,test_set/*", {"training_set/*": 8}, {"training_set/*": 2}, {"test_set/*": 10}, 0),
        ("TrainData/*,validation images/*", {"TrainData/*": 10}, {"validation images/*": 10}, {}, 0),
        ("d/train2017/*,d/dev/*,.", {"d/train2017/*": 10}, {"d/dev/*": 10}, {}, 5),
        ("s_train/s_train/*,s_val/s_val/*,s_pred/s_pred", {"s_train/s_train/*": 10}, {"s_val/s_val/*": 10}, {}, 5),
        ("train/*,valid/*,test1,samples", {"train/*": 10}, {"valid/*": 10}, {}, 10),
        ("train/*,test/unknown", {"train/*": 8}, {"train/*": 2}, {}, 5),
        ("train/*,val/images", {"train/*": 8}, {"train/*": 2}, {}, 5),
        ("train/*,valid/cat/a,valid/cat/b", {"train/*": 10}, {"valid/*/a": 5, "valid/*/b": 5}, {}, 0),
        ("train/*,valid/Cat", {"train/*": 10}, {"valid/Cat": 5}, {}, 0),
        ("*,test", {"*": 8}, {"*": 2}, {}, 5),
        ("*,test_unlabeled,UnlabelledTest", {"*": 8}, {"*": 2}, {}, 10),
        ("train_labeled/*,test_unlabeled", {"train_labeled/*": 8}, {"train_labeled/*": 2}, {}, 5),
        ("*,Test/*", {"*": 8}, {"*": 2}, {"Test/*": 10}, 0),
        ("*,valid/*", {"*": 10}, {"valid/*": 10}, {}, 0),
        ("*/train,*/val,*/test", {"*/train": 10}, {"*/val": 10}, {"*/test": 10}, 0),
    ],
)
def test_splits(layout, train, valid, test, ignored):
    split = made(layout)
    assert split.classes == ["cat", "dog"] and split.ignored.total() == ignored
    assert [sources(items) for items in (split.train, split.valid, split.test)] == [train, valid, test]


@pytest.mark.parametrize(
    "classes",
    ["bus,car,train", "invalid,valid", "blood test,freight train", "mask,no_mask", "contest,restrain", "0,1", "犬,猫"],
)
def test_classes_that_only_sound_like_splits(classes):
    assert made(classes).classes == classes.split(",")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        (".", "5 images of its own.*--labels"),
        ("train", "--labels"),
        ("train,test", r"test/ \(5 images\), train/ \(5 images\).*--labels"),
        ("train/train,test1/test1", "--labels"),
        ("d/train_images,d/test_images,d/extra", "--labels"),
        ("control,test", "not two classes"),
        ("*,val", "val may be a class"),
        ("bus,car,train/freight,train/metro", r"train/ \(freight/, metro/\).*or a class with subfolders"),
        ("train/*,training_set/*", "more than one is named for training"),
        ("train/*,val/*,validation/*", "more than one is named for validation"),
        ("a/train/*,a/test/*,b/train/*,b/test/*", "dataset of its own"),
        ("a/train/*,a/test/*,samples", "a holds splits"),
        ("a/train/*,samples", "a holds splits"),
        ("fold1/*,fold2/*", "cat, dog, which may be the real classes"),
        ("my train pics/*,the test/*", "cat, dog, which may be the real classes"),
        ("train_augmented/*,test_original", "may be splits or classes"),
        ("train_augmented,test_original", "may be splits or classes"),
        ("train_balanced/*,train_balanced/fox,val_clean/*", "cat, dog, which may be the real classes"),
        ("*,*/test", "each holds a split, but none for training"),
        ("*/2024,*/val", "each holds a split, but none for training"),
        ("*,cat.", r"'cat' \(5 images\) and 'cat.'"),
        ("images,masks", "only classifiers"),
        ("train/images,train/masks,val/images,val/masks", "only classifiers"),
        ("train/*,valid/*,valid/bird", "'bird', and training has no images of it"),
    ],
)
def test_what_is_ambiguous_is_refused(layout, message):
    with pytest.raises(InputError, match=message):
        made(layout)


def test_classes_with_the_same_subfolders_get_a_note():
    split = made("*/indoors,*/outdoors")
    assert split.classes == ["cat", "dog"] and "indoors, outdoors, which may be the real classes" in split.summary()


@pytest.mark.parametrize(
    ("layout", "note"),
    [
        ("*,tests", "Named like a split, but taken as a class: tests."),
        ("pets/*,docs", "the subfolders of pets may be the real classes"),
        ("*,cat/test", "The images in f/cat/test count as any others"),
    ],
)
def test_a_class_that_may_be_something_else_gets_a_note(layout, note):
    assert note in made(layout).summary()


@pytest.mark.parametrize("layout", ["*", "bus,car,train", "invalid,valid", "*,cat/a,cat/b", "*,cat/valid,cat/invalid"])
def test_plain_classes_get_no_note(layout):
    assert made(layout).notes == []


def test_a_stray_image_beside_the_dataset_is_no_class():
    pictures("f/pets/cat", "f/pets/dog")
    picture("f/docs/banner.png")
    with pytest.raises(InputError, match="give f/pets as the folder"):
        split_of("f")


def test_the_summary_counts_classes_and_every_file_that_is_ignored():
    pictures("f/cat", "f/d\x1bog", "f/test", n=5)
    picture("f/cover.png")
    Path("f/scans").mkdir()
    for name in ("cat/notes.txt", "cat/.DS_Store", "scans/1.dcm", "scans/2.dcm"):
        Path("f", name).write_text("x")
    os.mkfifo("f/cat/pipe.jpg")
    lines = [" ".join(line.split()) for line in split_of("f").summary().splitlines()]
    assert lines[:5] == [
        "8 training and 2 validation images in 2 classes",
        "class training validation",
        "cat 4 1",
        r"d\x1bog 4 1",
        "Ignored 11 files:",
    ]
    assert set(lines[5:]) == {
        "5 images in f/test, which has no folders of the classes",
        "2 not images (.dcm) in f/scans, which has none",
        "1 images in f itself, and so in no class",
        "1 not images (.txt)",
        "1 not images (.jpg)",
        "1 hidden files or folders",
    }


def test_links_are_followed_once():
    pictures("f/cat/2024", "elsewhere", n=5)
    Path("f/dog").symlink_to("../elsewhere")
    Path("f/cat/latest").symlink_to("2024")
    Path("f/cat/up").symlink_to("..")
    split = split_of("f")
    assert Counter(label for _, label in split.train + split.valid) == {"cat": 5, "dog": 5}


@pytest.mark.parametrize(
    ("inner", "link", "target", "message"),
    [("f", "latest", "cat", "two classes"), ("f/train", "val", "train", "both a training and a validation split")],
)
def test_a_link_may_not_give_images_a_second_class_or_split(inner, link, target, message):
    pictures(f"{inner}/cat", f"{inner}/dog")
    Path("f", link).symlink_to(target)
    with pytest.raises(InputError, match=f"are one folder, and would be {message}"):
        split_of("f")


def test_a_broken_link_is_named():
    pictures("f/cat", "f/dog")
    Path("f/fox").symlink_to("../unmounted/fox")
    assert split_of("f").ignored == {"broken link, f/fox to ../unmounted/fox": 1}


def test_the_held_out_images_are_those_of_the_first_release():
    cats, dogs = sorted(pictures("f/cat", "f/cat/a", "f/cat/cat1", n=4)), pictures("f/dog", n=3)
    shuffler = random.Random(42)
    shuffler.shuffle(cats)
    shuffler.shuffle(dogs)
    split = split_of("f")
    assert [file for file, _ in split.valid + split.train] == cats[:2] + dogs[:1] + cats[2:] + dogs[1:]


@pytest.mark.parametrize(("share", "held"), [("0.5", 10), ("1%", 2), ("0.99", 18)])
def test_valid_pct_leaves_each_class_in_both_splits(share, held):
    pictures("f/cat", "f/dog")
    assert len(split_of("f", "--valid-pct", share).valid) == held
