"""The jobs behind the files that a release has stored under tests/fixtures.

`python stored.py FOLDER`, with that release installed, writes its files and the results that they lead to.
They are never written again.
"""

import os
import pickle
import sys
from contextlib import suppress
from pathlib import Path

import torch
from fastai.data.core import DataLoaders
from fastai.data.transforms import get_image_files
from fastai.learner import load_learner
from fastai.text.data import LMDataLoader
from fastai.vision.augment import RandomResizedCrop
from fastai.vision.data import ImageDataLoaders
from torch.utils.data import DataLoader, WeightedRandomSampler

from fastbatch import DDPCallback, ShapeLogCallback, dls_from_dsets, rebatch
from tests.helpers.planted import PowerCut
from tests.helpers.processes import on_ranks
from tests.helpers.scripts import script
from tests.helpers.support import Noisy, Stream, convnet, documents, learner, make_images, points

CHECKPOINTS = {1: "one-rank", 2: "two-ranks"}


def resumed(nprocs):
    return on_ranks(lambda: script(CHECKPOINTS[nprocs]), nprocs)[0]


def next_epochs(dls):
    """The batches of two more passes over each loader."""
    return [[[torch.tensor(part.tolist()) for part in b] for b in dl] for _ in range(2) for dl in dls.loaders]


def predictions():
    learn = load_learner("export.pickle")
    return torch.tensor(learn.get_preds(dl=learn.dls.test_dl(get_image_files("images").sorted()))[0].tolist())


def _loaders():
    stock = ImageDataLoaders.from_folder("images", valid_pct=0.25, seed=0, item_tfms=RandomResizedCrop(8), bs=3)
    sampled = DataLoader(points(12), 4, sampler=WeightedRandomSampler(range(12), 8))
    text = [LMDataLoader(documents(81), bs=2, seq_len=10, shuffle=shuffle) for shuffle in (True, False)]
    return {
        "images": rebatch(stock, seed=0, num_workers=1, cache=True, fast_images=True),
        "datasets": dls_from_dsets(Noisy(12), Noisy(5, 1), bs=4, seed=0),
        "torch": rebatch(DataLoaders(sampled, DataLoader(Stream(points(6)), 4)), seed=0),
        "text": rebatch(DataLoaders(*text), seed=0),
    }


def write():
    results, loaders = {}, _loaders()

    def broken(nprocs):
        with suppress(PowerCut):  # in the first epoch of the second fit, with gradients half accumulated
            script(CHECKPOINTS[nprocs], cut=12 if nprocs == 1 else 9, every=1)

    for nprocs, folder in CHECKPOINTS.items():
        on_ranks(lambda: broken(nprocs), nprocs)  # noqa: B023
        kept = {path: path.read_bytes() for path in Path(folder).glob("fit-?.pt")}
        results[folder] = [[float(v) for v in t.flatten()] for t in resumed(nprocs)[1].values()]
        for path in Path(folder).iterdir():
            path.write_bytes(kept[path]) if path in kept else path.unlink()
    for name, dls in loaders.items():
        next_epochs(dls)
        Path(f"{name}.pickle").write_bytes(pickle.dumps(dls))
        results[name] = next_epochs(pickle.loads(Path(f"{name}.pickle").read_bytes()))
    learn = learner(loaders["images"], convnet(), cbs=[DDPCallback(), ShapeLogCallback()])
    learn.fit(1)
    learn.export(Path("export.pickle").absolute(), pickle_module=pickle)  # cloudpickle stores bytecode
    torch.save({**results, "export": predictions()}, "results.pt")
    for path in Path().glob("result-?"):
        path.unlink()


if __name__ == "__main__":
    Path(sys.argv[1], "images").mkdir(parents=True)
    os.chdir(sys.argv[1])
    make_images(Path("images"), 12)
    write()
