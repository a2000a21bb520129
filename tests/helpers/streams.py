"""Streams without a length, in the ways that people write them. Row `i` is `ROWS[i]`, with `i` as its last feature."""

import os
import random
from itertools import islice

import datasets
import torch
import webdataset
from torch.utils.data import IterableDataset, get_worker_info

from tests.helpers.processes import rank, world
from tests.helpers.support import points

ROWS = [(torch.cat([x[:5], torch.tensor([i / 1024], dtype=x.dtype)]), y) for i, (x, y) in enumerate(points(400))]


def numbers(x):
    """Return the number of each row in a batch of inputs."""
    return (x[:, -1] * 1024).round().long().tolist()


def rows_of(dl):
    return [i for x, *_ in dl for i in numbers(x)]


def share(*sizes):
    """Return the numbers of this rank's rows, given how many each rank has. One process has them all."""
    return range(sum(sizes[: rank()]), sum(sizes[: rank() + 1])) if world() > 1 else range(sum(sizes))


class Rows(IterableDataset):
    """Knows nothing of workers."""

    def __init__(self, numbers):
        self.numbers = list(numbers)

    def own_numbers(self):
        return self.numbers

    def __iter__(self):
        return (ROWS[i] for i in self.own_numbers())


class Split(Rows):
    """Deals out `shards` runs of rows among the workers, in an order that `set_epoch` changes."""

    epoch = 0

    def __init__(self, numbers, shards=4):
        super().__init__(numbers)
        self.shards = shards

    def set_epoch(self, epoch):
        self.epoch = epoch

    def own_numbers(self):
        shards = [part.tolist() for part in torch.tensor(self.numbers).long().tensor_split(self.shards)]
        random.Random(self.epoch).shuffle(shards)
        info = get_worker_info()
        return [i for shard in (shards if info is None else shards[info.id :: info.num_workers]) for i in shard]


class ShufflesFiles(Rows):
    """Shuffles runs of 10 rows with the global generator, and deals them to the workers of all ranks at once."""

    def own_numbers(self):
        files, info = [self.numbers[i : i + 10] for i in range(0, len(self.numbers), 10)], get_worker_info()
        random.shuffle(files)
        worker, workers = (0, 1) if info is None else (info.id, info.num_workers)
        return [i for file in files[rank() * workers + worker :: world() * workers] for i in file]


class Stateful(Split):
    """Has a `state_dict`, draws from the global generator, and adds a byte to the file "reads" for each row read."""

    position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]

    def __iter__(self):
        for i in islice(self.own_numbers(), self.position, None):
            self.position += 1
            with open("reads", "ab") as file:
                file.write(b".")
            x, y = ROWS[i]
            yield torch.cat([x[:1] + random.random(), x[1:]]), y
        self.position = 0


class WithPid(IterableDataset):
    """Replaces the targets of `stream` with the id of the process that reads it."""

    def __init__(self, stream):
        self.stream = stream

    def __iter__(self):
        return ((x, os.getpid()) for x, _ in self.stream)


def hf_stream(n, shards):
    columns = {"x": [x.tolist() for x, _ in ROWS[:n]], "y": [int(y) for _, y in ROWS[:n]]}
    return datasets.Dataset.from_dict(columns).to_iterable_dataset(num_shards=shards)


def from_hf(rows):
    return torch.tensor([row["x"] for row in rows], dtype=torch.float64), torch.tensor([row["y"] for row in rows])


def tar_files(sizes, stem="shard"):
    """Write a webdataset shard of each size, and return their names."""
    names, rows = [f"{stem}-{i}.tar" for i in range(len(sizes))], iter(range(len(ROWS)))
    for name, size in zip(names, sizes, strict=True):
        with open(name, "wb") as file, webdataset.TarWriter(file) as writer:
            for i in islice(rows, size):
                writer.write({"__key__": str(i), "txt": str(i)})
    return names


def from_tar(sample):
    return ROWS[int(sample["txt"])]
