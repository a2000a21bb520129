import copy
import gc
import os
import pickle
import random
import shutil
import signal
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
import torch.distributed as dist
from fastai.data.block import DataBlock, TransformBlock
from fastai.data.core import DataLoaders
from fastai.data.load import SkipItemException
from fastai.data.transforms import IndexSplitter, parent_label
from fastai.torch_core import TensorImage
from fastai.vision.augment import FlipItem, RandomResizedCrop, Resize
from fastai.vision.core import PILImage
from fastai.vision.data import ImageBlock, ImageDataLoaders
from fasttransform import Transform
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset, default_collate

from fastbatch import DDPCallback, dls_from_dblock, dls_from_dsets, rebatch, resources
from fastbatch.data.build import Builder
from fastbatch.data.images import opener
from fastbatch.data.images.decoding import decode
from fastbatch.errors import ItemError
from tests.data.helpers import forbidden
from tests.helpers.processes import on_ranks
from tests.helpers.signalled import exit_code, job
from tests.helpers.support import Noisy, Stream, convnet, image_block, learner, make_images, points, weights

RELOADED = 8  # the items that are compared with their cached copies before each pass
linux = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="looks into /proc")


def count_call(name):
    """Count a call in a file, which any process can write to without changing the dataset."""
    with open(name, "ab") as file:
        file.write(b".")


def pop_count(name="loads"):
    """Return the number of calls that have been counted, and reset it."""
    path = Path(name)
    path.touch()
    count = path.stat().st_size
    path.unlink()
    return count


def counted_label(path):
    count_call("loads")
    return parent_label(path)


class Rows(Dataset):
    def __init__(self, n=40, width=6):
        self.n, self.width, self.shift = n, width, 0

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        count_call("loads")
        return torch.full((self.width,), (i + self.shift) / 40, dtype=torch.float64), torch.tensor(i % 3)


def row_dls(dataset=None, valid=None, **options):
    options = {"bs": 8, "seed": 0, "num_workers": 0, "cache": True, **options}
    return dls_from_dsets(Rows() if dataset is None else dataset, valid, **options)


def image_dls(images, item_tfms, **options):
    options = {"bs": 8, "seed": 0, "num_workers": 0, "drop_last": False, **options}
    return dls_from_dblock(image_block(item_tfms=item_tfms, get_y=counted_label), images, **options)


def epoch(dls):
    """Return the types, strides, attributes and values of the batches of one epoch."""
    batches = [batch for dl in dls.loaders for batch in dl]
    return [(type(b), [(type(t), t.dtype, t.stride(), vars(t), t.numpy().tobytes()) for t in b]) for b in batches]


def cache_files(pid="self"):
    """Return the memory of each cache file that a process holds."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # after a pass, the threads of torch's queues are still closing their pipes
            if "fastbatch-cache" in (name := os.readlink(link)):
                files[name] = link.stat().st_blocks * 512
    return files


class Speckle(Transform):
    """Random in validation too, and in place."""

    order = 6

    def encodes(self, x: TensorImage):
        count_call("speckles")
        return x.add_(random.randrange(9) + int(np.random.randint(9)) + int(torch.randint(9, ())))


PIPELINES = {
    "crop": lambda: Resize(16),
    "squish": lambda: Resize(16, "squish"),
    "random resized crop": lambda: RandomResizedCrop(16),
    "flip": lambda: [FlipItem(), Resize(16)],
    "flip before a custom transform": lambda: [FlipItem(), Resize(16), Speckle()],
    "in place": lambda: [Resize(16, "squish"), Speckle()],
}


@pytest.fixture(scope="module")
def few_images(tmp_path_factory):
    """A quarter of them are for validation, which is more than each pass loads again."""
    return make_images(tmp_path_factory.mktemp("few"), 36)


@pytest.mark.filterwarnings("ignore:fast_images")
@pytest.mark.parametrize("fast_images", [False, True])
@pytest.mark.parametrize("name", PIPELINES)
def test_batches_are_bit_identical_and_items_load_once(few_images, name, fast_images):
    pipeline, num_workers = PIPELINES[name], int(name == "in place")
    plain = image_dls(few_images, pipeline(), fast_images=fast_images)
    expected = [epoch(plain) for _ in range(3)]
    cached = image_dls(few_images, pipeline(), fast_images=fast_images, num_workers=num_workers, cache=True)
    assert epoch(cached) == expected[0]
    pop_count()
    assert [epoch(cached), epoch(cached)] == expected[1:] and pop_count() == 4 * RELOADED


@pytest.mark.parametrize("persistent_workers", [False, True])
def test_workers_read_large_items_back_as_they_were(persistent_workers):
    def make(**options):
        return row_dls(Rows(16, 10_000), collate_fn=lambda items: default_collate(items), **options)

    plain, cached = make(cache=False), make(num_workers=1, persistent_workers=persistent_workers)
    assert [epoch(cached), epoch(cached)] == [epoch(plain), epoch(plain)]


def test_a_copy_without_a_cache_leaves_the_originals_alone_and_switching_it_off_empties_it(images):
    dls = image_dls(images, Resize(16), cache=True)
    epoch(dls), list(dls.valid.new(cache=False)), pop_count()
    assert list(dls.valid) and pop_count() == RELOADED
    dls.valid.cache = False
    dls.valid.cache = True
    assert list(dls.valid) and pop_count() >= dls.valid.n


def test_finished_items_are_read_a_batch_at_a_time_without_workers(images, monkeypatch):
    dl = image_dls(images, Resize(16), num_workers=2, val_bs=4, cache=True).valid
    others = set(psutil.Process().children())
    first = [x for x, _ in dl]
    monkeypatch.setattr(Builder, "_item", forbidden)
    monkeypatch.setattr(type(dl.dl_state.source), "collate", forbidden)
    for x, _ in dl:
        x.zero_()
    assert all(map(torch.equal, [x for x, _ in dl], first)) and set(psutil.Process().children()) <= others


def test_only_a_declared_transform_is_cached(images):
    def darken(image: PILImage):
        count_call("darkened")
        return image.point(lambda value: value // 2)

    for declared, calls in ((False, 15), (True, RELOADED)):
        darken.deterministic = declared
        dl = image_dls(images, [darken, Resize(16)], cache=True).valid
        list(dl), pop_count("darkened"), list(dl)
        assert pop_count("darkened") == calls


class Rarely(Rows):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return (x + np.random.rand() if i == 17 else x), y


class OwnGenerator(Rows):
    def __getitem__(self, i):
        return np.random.default_rng().random(), 0


@pytest.mark.parametrize(
    ("dataset", "num_workers", "cause"),
    [(Noisy(40), 0, "item 0 used"), (OwnGenerator(), 0, "item 0 twice"), (Rarely(), 2, "item 17 used")],
)
def test_a_random_dataset_is_refused(dataset, num_workers, cause):
    with pytest.raises(ValueError, match=f"{cause}.*cache=False"):
        list(row_dls(dataset, num_workers=num_workers, max_bad_items=5).train)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_changes_are_seen(images, num_workers):
    labels = {path: parent_label(path) for path in images.glob("*/*")}

    def run(cache):
        block = image_block(get_y=lambda path: own[path])
        own = dict(labels)
        dls = dls_from_dblock(block, images, bs=8, seed=0, num_workers=num_workers * cache, cache=cache)
        seen = [epoch(dls)]
        dls.valid.after_item.resize.size = Resize(10).size
        seen.append(epoch(dls))
        own.update(dict.fromkeys(own, "a"))
        return [*seen, epoch(dls)]

    assert run(cache=True) == run(cache=False)


def test_a_replaced_item_is_seen_and_clear_cache_covers_an_edit_in_place():
    class Records(Rows):
        def __getitem__(self, i):
            return torch.tensor(self.records[i]["x"]), torch.tensor(0)

    dataset = Records(100)
    dataset.records = [{"x": -1} for _ in range(100)]
    dls = row_dls(dataset, bs=10)
    assert sum(x.sum() for x, _ in dls.train) == -100
    dataset.records[90] = {"x": -2}
    assert sum(x.sum() for x, _ in dls.train) == -101
    dataset.records[80]["x"] = -2
    dls.clear_cache()
    assert sum(x.sum() for x, _ in dls.train) == -102


@pytest.mark.parametrize("make", [list, np.array, torch.tensor, pd.Series, lambda labels: dict(enumerate(labels))])
def test_one_changed_label_is_seen_also_through_a_subset(make):
    class Labelled(Rows):
        def __getitem__(self, i):
            return torch.zeros(1), torch.tensor(int(self.labels[i]))

    dataset = Labelled(200)
    dataset.labels = make([0] * 200)
    dl = row_dls(Subset(dataset, range(200))).train
    for count in range(3):
        assert sum(y.sum() for _, y in dl) == count
        dataset.labels[70 + count] = 1


@pytest.mark.filterwarnings("error:The cache has been emptied")
def test_dates_and_intervals_in_a_table_are_no_change():
    dataset = Rows()
    dataset.frame = pd.DataFrame({"bin": pd.qcut(range(40), 4), "at": pd.date_range("2020", periods=40, tz="UTC")})
    dl = row_dls(dataset).train
    list(dl), pop_count(), list(dl)
    assert pop_count() == RELOADED


def from_a_table(folder):
    names = [str(path.relative_to(folder)) for path in sorted(folder.glob("*/*"))]
    frame = pd.DataFrame({"name": names, "label": "a", "valid": False})
    return ImageDataLoaders.from_df(frame, folder, valid_col="valid", item_tfms=Resize(8), num_workers=0)


def as_masks(folder):
    files = sorted(folder.glob("*/*"))
    block = DataBlock((TransformBlock, ImageBlock), get_y=lambda i: files[i], item_tfms=Resize(8))
    block.splitter = IndexSplitter([])
    return block.dataloaders(range(60), bs=4, shuffle=False, num_workers=0)


class Named:
    def __init__(self, root):
        self.root, self.names = root, [(str(path.relative_to(root)), 0) for path in sorted(root.glob("*/*"))]

    def __len__(self):
        return len(self.names)

    def __getitem__(self, i):
        return 0, int(np.array(Image.open(self.root / self.names[i][0])).max())


FROM_FILES = {
    "paths": (lambda folder: image_block(splitter=IndexSplitter([])).dataloaders(folder, bs=4, num_workers=0), 0),
    "a table": (from_a_table, 0),
    "a getter": (as_masks, 1),
    "names and a folder": (lambda folder: DataLoaders(DataLoader(Named(folder), 4)), 1),
}


@pytest.mark.parametrize(("make", "part"), FROM_FILES.values(), ids=FROM_FILES)
def test_an_item_whose_file_has_changed_is_loaded_again(make, part, images):
    folder = Path(shutil.copytree(images, "images"))
    dl = rebatch(make(folder), bs=4, shuffle=False, cache=True).train
    for painted in ([], [3], [3, 41]):
        for i in painted[-1:]:
            Image.new("RGB", (30, 30)).save(sorted(folder.glob("*/*"))[i])
        assert [i for i, row in enumerate(row for batch in dl for row in batch[part]) if not row.any()] == painted


def test_fastais_own_pipeline_loads_only_the_files_that_have_changed(images, monkeypatch):
    folder, decoded = Path(shutil.copytree(images, "images")), []
    dl = dls_from_dblock(image_block(), folder, bs=5, num_workers=0, fast_images=True, cache=True).train
    list(dl)
    monkeypatch.setattr(opener, "decode", lambda *args: decoded.append(args) or decode(*args))
    list(dl), os.utime(dl.items[7], (0, 0)), list(dl), list(dl)
    assert [data for data, *_ in decoded] == [dl.items[7].read_bytes()]


def test_a_dataset_that_keeps_changing_is_mentioned():
    dl = row_dls().train
    with pytest.warns(UserWarning, match="emptied 3 times"):
        for dl.dataset.shift in range(4):
            assert min(x.min() for x, _ in dl) == dl.dataset.shift / 40


@pytest.mark.parametrize("fast_images", [False, True])
def test_training_predictions_and_tta_are_the_same(images, fast_images):
    def run(cache):
        learn = learner(image_dls(images, RandomResizedCrop(16), cache=cache, fast_images=fast_images), convnet())
        learn.fit(2)
        pop_count()
        results = [weights(learn), learn.get_preds()[0], learn.get_preds(0)[0]]
        assert (pop_count() == 2 * RELOADED) == cache
        results += [*learn.tta(n=2, beta=None)[0], learn.get_preds()[0]]
        return [result.tolist() for result in results]

    assert run(cache=True) == run(cache=False)


@linux
@pytest.mark.parametrize("num_workers", [0, 2])
def test_training_and_validation_stay_within_one_budget(num_workers):
    def make(**options):
        return row_dls(Rows(width=2500), Rows(width=2500), **options)  # 20 kB an item

    before, plain, cached = cache_files(), make(cache=False), make(cache=1_000_000, num_workers=num_workers)
    assert [epoch(cached), epoch(cached)] == [epoch(plain), epoch(plain)]
    held = sum(size for name, size in cache_files().items() if name not in before)
    assert 950_000 < held < 1_020_000  # whole pages, and the index


@pytest.mark.parametrize("cache", [True, 10**12])
def test_the_budget_follows_the_memory_that_is_available(monkeypatch, cache):
    monkeypatch.setattr(resources, "available_memory", lambda: 420_000)
    dl = row_dls(Rows(width=2500), cache=cache).train
    list(dl), pop_count(), list(dl)
    assert pop_count() == RELOADED + 40 - (10 if cache is True else 16)


class Mixed(Rows):
    def __getitem__(self, i):
        count_call("loads")
        x = torch.arange(6.0).view(2, 3).T + i
        return {"x": x, "array": np.full(2, i), "name": str(i), "ragged": torch.ones(i % 3), "half": x.bfloat16()}


def test_items_of_any_structure_come_back_as_they_were():
    def collate(items):
        text = repr([(item, item["x"].stride()) for item in items])
        for item in items:
            item["x"].zero_(), item["array"].fill(0)
        return text

    def run(cache):
        dl = rebatch(DataLoaders(DataLoader(Mixed(), 8, collate_fn=collate)), cache=cache).train
        return [list(dl) for _ in range(3)]

    assert run(cache=False) == (pop_count() and run(cache=True)) and pop_count() == 40 + 2 * 4 + 2 * RELOADED


class Faulty(Rows):
    def __getitem__(self, i):
        if i in (5, 13):
            raise SkipItemException if i == 5 else OSError("unreadable")
        return super().__getitem__(i)


def test_bad_and_skipped_items_are_treated_as_without_a_cache():
    with pytest.warns(UserWarning, match="item 13"):
        cached, plain = (row_dls(Faulty(), max_bad_items=1, cache=on) for on in (True, False))
        assert [epoch(cached), epoch(cached)] == [epoch(plain), epoch(plain)]
    with pytest.raises(ItemError, match=r"item 13.*unreadable"):
        list(row_dls(Faulty()).train)


class Locked(Rows):
    def __getitem__(self, i):
        return threading.Lock()


@pytest.mark.parametrize(("dataset", "why"), [(Stream(points(16)), "by index"), (Locked(16), "pickled")])
def test_what_cannot_be_cached_is_loaded_and_mentioned_once(dataset, why):
    dl = row_dls(dataset, collate_fn=len).train
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert list(dl) == list(dl) == [8, 8]
    assert [why in str(warning.message) for warning in caught] == [True]


class PartlyLocked(Rows):
    def __getitem__(self, i):
        return threading.Lock() if i in (1, 2, 3) else i


@pytest.mark.parametrize(("dataset", "cache"), [(PartlyLocked(), True), (Rows(width=2500), 100_000)])
def test_items_that_are_not_cached_are_loaded_and_do_not_fill_the_log(dataset, cache, logged):
    dl = row_dls(dataset, cache=cache, collate_fn=len).train
    lines = [record.msg for record in logged(dl)]
    assert len(lines) == len(set(lines)) and list(dl) == [8] * 5


def test_no_export_or_copy_holds_the_cache(images):
    learn = learner(image_dls(images, Resize(16), cache=True, fast_images=True), convnet())
    size = len(pickle.dumps(learn.dls.valid))
    learn.fit(1)
    learn.export("model.pkl")
    assert b"fastbatch" not in Path("model.pkl").read_bytes() and len(pickle.dumps(learn.dls.valid)) < size + 2000
    assert epoch(copy.deepcopy(learn.dls)) == epoch(learn.dls)


@linux
def test_memory_is_freed_with_the_loaders_or_the_option():
    gc.collect()
    before, dls, other = cache_files().keys(), row_dls(), row_dls(cache=False, num_workers=1, persistent_workers=True)
    others = set(psutil.Process().children())
    list(dls.train), list(other.train)
    (worker,) = set(psutil.Process().children()) - others
    assert len(cache_files().keys() - before) == 2 and not cache_files(worker.pid)  # the items, and the budget
    dls.train.cache = False
    list(dls.train), gc.collect()
    assert len(cache_files().keys() - before) == 1
    dls.loaders.clear()
    gc.collect()
    assert cache_files().keys() <= before


@linux
def test_a_kill_leaves_nothing_behind():
    def fill_and_die():
        inherited, dl = cache_files().keys(), row_dls(num_workers=1).train
        list(dl)
        Path("held").write_text("\n".join(cache_files().keys() - inherited))
        os.kill(os.getpid(), signal.SIGKILL)

    with job(fill_and_die) as process:
        assert exit_code(process) == -signal.SIGKILL
    held = Path("held").read_text().splitlines()
    assert len(held) == 2  # the items, and the budget
    assert all(name.startswith("/memfd:") for name in held)  # memory with no name in any folder


def test_workers_that_are_not_forked_fill_the_same_cache(start_by, monkeypatch, images):
    start_by("forkserver")
    plain = dls_from_dblock(image_block(), images, bs=9, seed=0, num_workers=0, fast_images=True).train
    dl = rebatch(DataLoaders(plain), num_workers=1, cache=True).train
    assert epoch(DataLoaders(dl)) == epoch(DataLoaders(plain))
    expected, dl.num_workers = epoch(DataLoaders(plain)), 0
    monkeypatch.setattr("fastbatch.data.images.opener.decode", None)
    assert epoch(DataLoaders(dl)) == expected


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@linux
@pytest.mark.parametrize("same_data", [True, False])
def test_ranks_on_a_node_share_one_copy_of_equal_items(same_data):
    def run():
        dataset = Rows()
        dataset.shift = 0 if same_data else dist.get_rank()
        dl = row_dls(dataset).train
        dl.plan_pass().share_cache(gathered)
        if dist.get_rank() == 0:
            list(dl), pop_count()
        dist.barrier()
        return dist.get_rank() and (min(x.min().item() for x, _ in dl), pop_count())

    assert on_ranks(run, 2)[1] == ((0, RELOADED) if same_data else (1 / 40, 40))


def test_weights_on_two_ranks_are_the_same_with_a_cache():
    def run():
        results = []
        for cache in (True, False):
            learn = learner(row_dls(valid=Rows(11), bs=4, cache=cache), cbs=DDPCallback())
            learn.fit(3)
            results.append((weights(learn).tolist(), learn.recorder.values))
        return results

    assert all(cached == plain for cached, plain in on_ranks(run, 2))
