"""The size that `cache` is given, and the line that says how much it holds."""

import re

import pytest

from fastbatch import DDPCallback, dls_from_dblock
from fastbatch.utils import checks
from tests.data.test_cache import RELOADED, Rows, epoch, pop_count, row_dls
from tests.helpers.processes import on_ranks
from tests.helpers.support import convnet, image_block, learner

WIDTH = 1250  # values of 8 bytes, so an item takes a little over 10 kB


def cache_lines(capture):
    return [line for line in capture.readouterr().out.splitlines() if "the cache holds" in line]


@pytest.mark.parametrize(
    ("given", "size"),
    [
        (4e9, 4_000_000_000), (300, 300), ("4GB", 4_000_000_000), ("4 gb", 4_000_000_000), ("1.5M", 1_500_000),
        ("512MiB", 512 << 20), ("2TiB", 2 << 40), ("30kB", 30_000), ("4e9", 4_000_000_000), (" 100 B ", 100),
    ],
)  # fmt: skip
def test_sizes(given, size):
    assert checks.byte_count("cache", given) == size


@pytest.mark.parametrize("given", ["", "GB", "4 XB", "4,5GB", "-4GB", "0GB", "50%", "True", 0, 0.5, -1, 1e400, [4]])
def test_what_is_no_size_is_refused(given):
    with pytest.raises((TypeError, ValueError), match=r'cache=.*"4GB".*True or False'):
        row_dls(cache=given)


@pytest.mark.parametrize(("budget", "num_workers"), [("110kB", 0), (1.1e5, 2)])
def test_a_full_cache_says_once_what_it_holds_and_what_all_would_take(capsys, budget, num_workers):
    dls = row_dls(Rows(40, WIDTH), Rows(20, WIDTH), cache=budget, num_workers=num_workers)
    epoch(dls), pop_count(), epoch(dls)
    assert pop_count() == 50 + RELOADED
    (line,) = cache_lines(capsys)
    assert re.search(r"10 of 40 training items and 0 of 20 validation items, in 10\d kB. Its budget is 110 kB", line)
    needed = re.search(r"about (6\d\d) kB", line)[1]
    dls = row_dls(Rows(40, WIDTH), Rows(20, WIDTH), cache=f"{int(needed) + 1}kB")
    epoch(dls)
    assert cache_lines(capsys)[0].endswith(f"40 of 40 training items and 20 of 20 validation items, in {needed} kB.")


def test_a_training_loader_that_is_used_alone_says_it_too(capsys):
    dls = row_dls(Rows(), Rows())
    for _ in range(3):
        list(dls.train)
    (line,) = cache_lines(capsys)
    assert "holds 40 of 40 training items, in" in line


def test_a_job_says_it_once_and_predicting_adds_nothing(images, capfd):
    def job():
        dls = dls_from_dblock(image_block(), images, bs=4, num_workers=0, cache=True, drop_last=False)
        learn = learner(dls, convnet(), cbs=DDPCallback())
        learn.fit(2)
        learn.get_preds(dl=dls.test_dl(dls.valid.items))
        return dls.train.n

    n, _ = on_ranks(job, 2)
    (line,) = cache_lines(capfd)
    assert f"holds {n} of {n} training items" in line
