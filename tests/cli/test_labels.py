import shutil
from pathlib import Path

import pytest

from fastbatch.cli.messages import InputError
from tests.helpers.folders import picture, pictures, split_of

LABELS = {f"{i:04}": label for i, label in enumerate(["NA", "007", "NA", "é, x", "007", "é, x"])}


def lines(form='{id},"{label}"'):
    rows = [form.format(id=id, n=int(id), label=label, i=i) for i, (id, label) in enumerate(reversed(LABELS.items()))]
    return "\n".join(rows) + "\n"


def labelled(text, *flags, folder="k/train"):
    for id in LABELS:
        picture(f"k/train/{id}.jpg")
    Path("t.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return split_of(folder, "--labels", "t.csv", *flags)


def labels_of(split):
    return {file.stem: label for file, label in split.train + split.valid}


@pytest.mark.parametrize(
    "text",
    [
        lines(),
        "\ufeffid,breed\n" + lines(),
        ("Bild;Art\n" + lines("{id}.jpg;{label}")).replace("\n", "\r\n"),
        ("id\tbreed\n" + lines("{id}.JPG\t{label}")).replace("\n", "\r"),
        "sep=|\nid|breed\n" + lines("{id}|{label}"),
        "My dogs,,\nExported,2024-01-01,\n,,\n\nid,breed,\n" + lines(' {id} , "{label}",\n,,'),
        "My dogs 2024\n" + lines(),
        "breed,id\n" + lines('"{label}",{n}'),
        "id,breed\n" + lines('{n}.0,"{label}"'),
        ",id,breed\n" + lines('{i},{id},"{label}"'),
        "id,file,width,Label\n" + lines('{id},{id}.jpg,99,"{label}"'),
        "path,label\n" + lines(r'C:\data\train\{id}.jpg,"{label}"'),
        "path,label\n" + lines('./train/{id}.jpg,"{label}"'),
        ("id,breed\n" + lines()) * 2,
        "0,1\n" + lines('{id}.jpg,"{label}"'),
        ",0,1\n" + lines('{i},{id}.jpg,"{label}"').replace("\n", ",\n"),
        "File:,labels.xlsx\n\nDatei,Klasse\n" + lines(),
        ",My labels,\n" + lines(',{id},"{label}"'),
        "0003\nid,breed\n" + lines(),
        "id,label,notes\n" + lines('{id},"{label}","one line,\nand another, too"'),
        "id,breed\n" + lines().replace(" x", "\xa0 x\u200b", 1),
        "id,breed\n" + lines().replace("é", "e\u0301", 1),
    ],
)
def test_a_table_as_people_save_it_equals_the_clean_one(text):
    clean, found = labelled("id,breed\n" + "".join(sorted(lines().splitlines(True)))), labelled(text)
    assert labels_of(clean) == LABELS and (found.train, found.valid) == (clean.train, clean.valid)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("id,owner,kind\n" + lines('{id},me,"{label}"'), ["--label-col", "Kind"]),
        (lines('{id},me,"{label}"'), ["--label-col", "3"]),
        ("row,id,kind\n" + lines('{i},{id},"{label}"'), ["--file-col", "id"]),
    ],
)
def test_columns_that_are_not_evident(text, flags):
    with pytest.raises(InputError, match=f"Choose with {flags[0]}"):
        labelled(text)
    assert labels_of(labelled(text, *flags)) == LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,breed\n\n0099,NA\n" + lines(), "Row 3 of t.csv names '0099', which is no image"),
        ("gone,NA\n" + lines(), "Row 1 of t.csv names 'gone'"),
        ("id,breed\n" + lines() + "test/0001.jpg,NA", "Row 8 of t.csv names 'test/0001.jpg'"),
        ("id,breed\n" + lines() + "0005.jpg,NA", "Rows 2 and 8 of t.csv give .*0005.jpg two labels, 'é, x' and 'NA'"),
        ("id,breed\n0001,\n" + lines(), "Row 2 of t.csv has no label"),
        ("id,breed\n" + lines("{id},{label}"), "Row 2 of t.csv has 3 cells"),
        ('id,breed\n0000,"NA\n0001,007\n', "Row 2 of t.csv has a line break"),
        (("id,breed\n" + lines()).encode("cp1252"), "not UTF-8"),
        (("id,breed\n" + lines()).encode("utf-16"), "not UTF-8"),
        ("id,breed\n" + lines("x{id},a"), "No row of t.csv.*'x0005,a'"),
        ("", "No row"),
        ('id,label,notes\n0000,a,ok\n0001,b,"dark\n0002,a,ok\n', "Row 3 of t.csv has a line break"),
        ('id,label,notes\n0000,a,"dark\n0001,b,5"\n0002,b,ok\n', "Row 2 of t.csv has a line break"),
        ("id,breed\n0000,a\n0001;a\n0002;b\n0003;b\n", "Row 2 of t.csv names '0000,a'"),
        ("0000,\n0001,a\n0002,b\n", "Row 1 of t.csv has no label"),
        ("No,filename,label\n" + lines("{i},/home/{id}.jpg,{n}"), "'filename' .* looks like files.*may only count"),
        (",id,label\n" + lines("{i},x{id},{n}"), "'id' .* looks like files"),
        ("id,x,label\n" + lines("{i},{id}.png,{n}"), "'x' .* looks like files"),
        ("id,kind,split\n0000,a,train\n0001,b,train\n0002,b,query\n", "Row 4 of t.csv has the split 'query'"),
        ("id,label,split\n0000,a,\n0001,b,\n0002,b,test\n", "no training image. Row 2 of t.csv has the split ''"),
        ("id,label,split\n0000,a,fit\n0001,b,fit\n0002,b,test\n", "Row 2 of t.csv has the split 'fit'"),
        ("id,label,split\n0000,a,val\n0001,b,test\n", "labels no training image. Add rows"),
        ("id,label,is_valid\n0000,a,FALSCH\n0001,b,FALSCH\n0002,b,WAHR\n", "Row 2 of t.csv has the split 'FALSCH'"),
        ("id,label,is_valid\n0000,a,\n0001,b,\n0002,b,TRUE\n", "Row 2 of t.csv has the split ''"),
        pytest.param('id,breed\n0000,a\n0001,"b\n' + "0002,a\n" * 20_000, "row 3 of t.csv.*quotes", id="long"),
        ("id,set\n0000,train\n0001,test\n", "has splits, and no other has labels"),
        ("id,kind,set\n0000,a,train\n0001,b,train\n0001,b,test\n", "Rows 3 and 4 .* two splits"),
        ("id,kind,set\n0000,a,train\n0001,b,train\n0002,b,val\n0003,b,\n", "Row 5 of t.csv has the split ''"),
        ("id\n" + lines("{id}"), "No row"),
        ("id,breed\n" + lines("{id},same"), "only the class 'same'"),
    ],
)
def test_faults_are_named_with_their_row(text, message):
    with pytest.raises(InputError, match=message):
        labelled(text)


def test_a_given_column_that_names_no_image_is_the_fault():
    with pytest.raises(InputError, match=r"Row 2 of t.csv names '/home/0005.jpg'"):
        labelled("No,filename,label\n" + lines("{i},/home/{id}.jpg,{n}"), "--file-col", "filename")


def test_numbers_as_labels_are_not_taken_for_ids_or_for_a_header():
    expected = {id: str([1, 0, 2, 3, 1, 0][int(id)]) for id in LABELS}
    rows = [f"{int(id)},{label}" for id, label in expected.items()]
    assert labels_of(labelled("\n".join(rows), "--file-col", "1")) == expected
    with_source = "".join(f"{row},{'ab'[i % 2]}\n" for i, row in enumerate(rows))
    assert labels_of(labelled("id,label,source\n" + with_source)) == expected
    with pytest.raises(InputError, match="Choose with --label-col"):
        labelled("id,kind,source\n" + with_source, "--file-col", "id")


@pytest.mark.parametrize(
    ("heading", "values", "counts"),
    [
        ("split", "Train,Train,val,val,test,test", [2, 2, 2]),
        ("is_valid", "False,False,True,True,False,False", [4, 2, 0]),
        ("Is Valid", "FALSE,FALSE,TRUE,TRUE,FALSE,FALSE", [4, 2, 0]),
        ("isValid", "0.0,0.0,1.0,1.0,0.0,0.0", [4, 2, 0]),
    ],
)
def test_a_column_of_splits(heading, values, counts):
    rows = [
        f"{id},{'ab'[i % 2]},{value}\n" for i, (id, value) in enumerate(zip(LABELS, values.split(","), strict=True))
    ]
    split = labelled(f"id,kind,{heading}\n" + "".join(rows))
    assert [len(split.train), len(split.valid), len(split.test)] == counts
    assert [file.stem for file, _ in split.valid] == ["0002", "0003"]


@pytest.mark.parametrize("other", ["test", "unlabeled"])
def test_a_test_image_does_not_stand_in_for_a_missing_training_image(other):
    picture(f"k/{other}/0001.jpg"), picture(f"k/{other}/0009.jpg")
    with pytest.raises(InputError, match=f"Row 7 of t.csv names '0009'.*k/{other}/0009.jpg, which is not for training"):
        labelled(lines() + "0009,NA", folder="k")


@pytest.mark.parametrize(("names", "row"), [(["0009"], "0009,NA"), (["0001", "0009"], "test/0009,NA")])
def test_a_test_image_is_meant_if_its_name_or_path_leaves_no_doubt(names, row):
    found = [picture(f"k/test/{name}.jpg") for name in names]
    assert labelled(lines() + row, folder="k").test == [(found[-1], "NA")]


@pytest.mark.parametrize("folders", ["cat,dog,val/cat,val/dog,test/cat,test/dog", "valid,invalid"])
def test_a_table_finds_the_splits_that_folders_do_without_one_for_training(folders):
    found = pictures(*(f"f/{name}" for name in folders.split(",")), n=3)
    Path("t.csv").write_text("".join(f"{file.relative_to('f')},{file.parent.name}\n" for file in found))
    table, folders = split_of("f", "--labels", "t.csv"), split_of("f")
    assert (table.train, table.valid, table.test) == (folders.train, folders.valid, folders.test)


def table_of(files):
    """Label each file with the first letters of its name."""
    Path("t.csv").write_text("file,label\n" + "".join(f"{file.name},{file.name[:3]}\n" for file in files))


def flat(folder):
    return [picture(f"f/{folder}/{pet}_{folder}{i}.jpg") for pet in ("cat", "dog") for i in range(2)]


@pytest.mark.parametrize(
    ("in_folders", "in_table", "counts"),
    [
        ("train/*", "val", [6, 4, 0]),
        ("*", "val", [6, 4, 0]),
        ("train/*/images", "val,test", [6, 4, 4]),
        ("train/*,val/*", "test", [6, 6, 4]),
        ("train/*", "test", [4, 2, 4]),
        ("val/*,test/*", "train", [4, 6, 6]),
    ],
)
def test_a_table_for_some_splits_is_combined_with_the_class_folders_of_the_others(in_folders, in_table, counts):
    pictures(*(f"f/{name}".replace("*", pet) for name in in_folders.split(",") for pet in ("cat", "dog")), n=3)
    table_of([file for name in in_table.split(",") for file in flat(name)])
    picture(f"f/{in_table.split(',')[0]}/no row.jpg")
    split = split_of("f", "--labels", "t.csv")
    assert [len(split.train), len(split.valid), len(split.test)] == counts and split.classes == ["cat", "dog"]
    assert all(label in str(file) for file, label in split.train + split.valid + split.test)
    assert not [file for file, _ in split.train if {"val", "test"} & set(file.parts)]
    assert split.ignored == {"images without a label in t.csv": 1} and "names of their folders" in split.summary()


@pytest.mark.parametrize(
    ("others", "in_table", "message"),
    [
        (["f/train"], "val", "t.csv labels only held-out images.*Add rows for the training images"),
        (["f/images"], "test", "labels only held-out images"),
        ([], "val,test", "labels only held-out images"),
        (["f/train/cat", "f/train/dog"], "public", "labels no image of the training folder"),
        (["f/train/cat", "f/train/dog"], "pred", "labels no image of the training folder"),
        (["f/train/n01", "f/train/n02"], "val", "'cat', and training has no images of it"),
        (["f/train/Cat", "f/train/dog"], "test", "'Cat' .* and 'cat'"),
    ],
)
def test_a_table_that_leaves_out_training_never_takes_its_place(others, in_table, message):
    pictures(*others, n=3)
    table_of([file for name in in_table.split(",") for file in flat(name)])
    with pytest.raises(InputError, match=message):
        split_of("f", "--labels", "t.csv")


def test_a_table_of_the_test_images_does_not_label_training_images_of_the_same_names():
    for folder, numbers in {"train/cat": range(4), "train/dog": range(4, 8), "test": range(4)}.items():
        for i in numbers:
            picture(f"f/{folder}/{i}.jpg")
    rows = ["0.jpg,cat\n", "1.jpg,dog\n", "2.jpg,cat\n", "3.jpg,dog\n"]
    Path("t.csv").write_text("".join(rows))
    with pytest.raises(InputError, match=r"names every test image.*Write each image's path"):
        split_of("f", "--labels", "t.csv")
    Path("t.csv").write_text("".join(f"test/{row}" for row in rows))
    split = split_of("f", "--labels", "t.csv")
    assert [len(split.train), len(split.valid), len(split.test)] == [6, 2, 4]


@pytest.mark.parametrize("spelling", ["na", "NA.", "NA\u3002", "\uff2e\uff21"])
def test_labels_that_are_spelt_almost_alike_are_refused(spelling):
    with pytest.raises(InputError, match="Spell each class in one way") as error:
        labelled(lines().replace("NA", spelling, 1))
    assert "'NA' (1 image)" in str(error.value) and repr(spelling) in str(error.value)


def test_punctuation_marks_are_labels_of_their_own():
    assert labelled(lines().replace("NA", ".").replace("007", ":")).classes == [".", ":", "é, x"]


def test_a_column_that_is_absent():
    with pytest.raises(InputError, match="only the columns 'id', 'breed'"):
        labelled("id,breed\n" + lines(), "--label-col", "kind")


def test_missing_images_may_be_left_out_and_images_without_a_row_are_counted():
    picture("k/train/extra.png")
    split = labelled("id,breed\n" + lines() + "0099,NA", "--max-bad-items", "1")
    assert labels_of(split) == LABELS and "Left out: Row 8" in split.summary()
    assert split.ignored == {"images without a label in t.csv": 1}


def test_an_image_may_be_named_like_the_header():
    picture("k/train/image.jpg")
    assert labels_of(labelled("image,kind\n" + lines())) == LABELS


def test_an_id_means_the_training_image_and_not_the_test_image_and_otherwise_must_be_unique():
    picture("k/test/0001.jpg")
    split = labelled(lines(), folder="k")
    assert {file.parent.name for file, _ in split.train + split.valid} == {"train"} and not split.test
    picture("k/train/0001.png")
    with pytest.raises(InputError, match=r"Row 5 .* may be .*0001\.jpg.*0001\.png"):
        labelled(lines(), folder="k")


def test_paths_in_splits_give_what_class_folders_do():
    found = pictures(*(f"f/{split}/{pet}" for split in ("train", "val", "test") for pet in ("cat", "dog")), n=3)
    Path("t.csv").write_text("".join(f"{file.relative_to('f')} {file.parent.name}\n" for file in reversed(found)))
    for _ in range(2):
        table, folders = split_of("f", "--labels", "t.csv", "--max-bad-items", "6"), split_of("f")
        assert (table.train, table.valid, table.test) == (folders.train, folders.valid, folders.test)
        shutil.rmtree("f/val", ignore_errors=True)
