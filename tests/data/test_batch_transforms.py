"""Batch transforms that store statistics: which of them ranks and resumed runs must agree on."""

import pytest
import torch
from fasttransform import ItemTransform

from fastbatch import DDPCallback
from fastbatch.checkpoint.identity.settings import differences
from fastbatch.data.fingerprint import fingerprint
from tests.helpers.processes import on_ranks, rank, same_as_one_process, world
from tests.helpers.support import learner, point_dls, weights


class Centre(ItemTransform):
    """Subtracts `mean`, which `update(mean, x)` first replaces."""

    def __init__(self, start, update=lambda mean, x: mean, split_idx=None):
        super().__init__(split_idx=split_idx)
        self.mean, self.update = torch.tensor(float(start)), update

    def encodes(self, batch):
        self.mean = self.update(self.mean, batch[0])
        return batch[0] - self.mean, *batch[1:]


def by_item(mean, x):
    return x.mean(1, keepdim=True)


def with_transforms(*tfms):
    dls = point_dls(bs=12 // world())
    dls.add_tfms(list(tfms), "after_batch")
    return learner(dls, cbs=DDPCallback())


def test_ranks_may_differ_in_what_each_batch_overwrites():
    def run():
        learn = with_transforms(Centre(rank(), by_item), Centre(rank(), by_item, split_idx=0), Centre(1))
        learn.fit(1)
        learn.fit(1)
        return weights(learn), learn.get_preds(dl=learn.dls.test_dl(learn.dls.valid_ds[:5]))

    same_as_one_process(run, 2)


def test_ranks_may_not_differ_in_what_is_applied_whatever_its_name():
    def run():
        running = Centre(rank(), lambda mean, x: 0.9 * mean + 0.1 * x.mean())
        for tfms in ([Centre(rank())], [running], [Centre(0, by_item), Centre(rank())]):
            with pytest.raises(ValueError, match=r"ranks differ in: training (fixed )?statistics.*set_seed"):
                with_transforms(*tfms).fit(1)
        with pytest.raises(ValueError, match=r"training batch transforms \(ranks 0 and 1.*set_seed"):
            with_transforms(ItemTransform(lambda batch: (batch[0] - rank(), batch[1]))).fit(1)
        own = torch.Generator().manual_seed(rank())
        with_transforms(ItemTransform(lambda batch: (batch[0] + torch.rand(1, generator=own), batch[1]))).fit(1)

    on_ranks(run, 2)


def test_trying_the_transforms_leaves_no_trace_and_older_checkpoints_still_match():
    learn = with_transforms(tfm := Centre(3, by_item))
    state = torch.get_rng_state()
    now = {f"training {name}": value for name, value in fingerprint(learn.dls.train.dl_state).items()}
    assert tfm.mean == 3 and torch.equal(torch.get_rng_state(), state)
    assert not differences({"training statistics": "a digest of the last batch"}, now)
    assert differences({"training fixed statistics": "another"}, now) == ["training fixed statistics"]
