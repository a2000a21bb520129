"""`column_reader` against indexing a `TfmdLists`."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
from fastai.data.core import TfmdLists
from fastai.data.transforms import Categorize, ColReader, ItemGetter, MultiCategorize, parent_label
from fasttransform import Transform

from fastbatch.data.columns import column_reader

FILES = ["a/1.png", "b/2.png", "x/a/3.png", "4.png"]


class Shifted(Categorize):
    def encodes(self, o):
        return self.vocab.o2i[o] + 1


class Reversed(TfmdLists):
    def __getitem__(self, i):
        return super().__getitem__(len(self) - 1 - i)


COLUMNS = {
    "paths": lambda: TfmdLists(list(map(Path, FILES)), [parent_label, Categorize()]),
    "text": lambda: TfmdLists(FILES, [parent_label, Categorize(add_na=True)]),
    "unknown labels": lambda: TfmdLists(FILES, [parent_label, Categorize(["a"], add_na=True)]),
    "pairs": lambda: TfmdLists([("f", 3), ("g", 7)], [ItemGetter(1), Categorize()]),
    "tuples of labels": lambda: TfmdLists([("a", "b"), ("b", "b")], [Categorize(["a", "b"])]),
    "table": lambda: TfmdLists(pd.DataFrame({"y": [5, 2, 5]}, index=[2, 0, 1]), [ColReader("y"), Categorize()]),
    "several labels": lambda: TfmdLists([["a"], ["a", "b"]], [MultiCategorize()]),
    "subclass": lambda: TfmdLists(FILES, [parent_label, Shifted()]),
    "other split": lambda: TfmdLists(list(map(Path, FILES)), [Transform(parent_label, split_idx=0)], split_idx=1),
    "own indexing": lambda: Reversed(FILES, [parent_label]),
}


def described(value):
    return type(value), getattr(value, "dtype", None), repr(value)


@pytest.mark.parametrize("make", COLUMNS.values(), ids=COLUMNS)
def test_values_and_types_are_those_of_fastai(make):
    column = make()
    read = column_reader(column)
    assert [described(read(i)) for i in range(len(column))] == [described(column[i]) for i in range(len(column))]


def test_a_reader_can_be_pickled_and_can_stop_before_the_last_transform():
    assert pickle.loads(pickle.dumps(column_reader(COLUMNS["paths"](), count=-1)))(2) == "a"


def test_an_unknown_label_gets_fastais_error():
    with pytest.raises(KeyError, match="'b' was not included"):
        column_reader(TfmdLists(FILES, [parent_label, Categorize(["a"])]))(1)
