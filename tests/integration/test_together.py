"""All features in one `fine_tune`, against one plain process."""

import pytest
from fastai.callback.training import GradientAccumulation, GradientClip
from fastai.metrics import F1Score, accuracy
from fastai.optimizer import Adam
from fastai.vision.augment import RandomResizedCrop
from PIL import Image

from fastbatch import (
    BatchSizeCallback,
    DDPCallback,
    MicroBatchCallback,
    ResumeCallback,
    ShapeLogCallback,
    WorkersCallback,
    dls_from_dblock,
)
from tests.helpers.planted import Cut, Holds, PowerCut
from tests.helpers.processes import on_ranks, rank, world
from tests.helpers.support import assert_close, convnet, first_and_rest, image_block, learner, weights


@pytest.mark.parametrize("direction", [1, -1])
def test_ddp_cache_fast_images_micro_batches_accumulation_and_resume(direction, images, tmp_path):
    for file in images.glob("*/*.png"):
        (folder := tmp_path / "photos" / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(folder / f"{file.stem}.jpg")

    def fine_tune(cbs, holds=None, **options):
        block = image_block(item_tfms=RandomResizedCrop(16, min_scale=0.5))
        dls = dls_from_dblock(block, tmp_path / "photos", seed=0, drop_last=False, num_workers=0, **options)
        model = convnet().append(holds or Holds())
        metrics = [accuracy, F1Score(average="macro")]
        learn = learner(dls, model, opt_func=Adam, splitter=first_and_rest, metrics=metrics, cbs=cbs[::direction])
        learn.fine_tune(2, 0.02)
        return weights(learn), learn.recorder.values, learn.get_preds()

    def everything(*extra):
        ours = [DDPCallback(), MicroBatchCallback(), ResumeCallback("run", 1), ShapeLogCallback(), WorkersCallback(1)]
        sized = [BatchSizeCallback(12 // world(), val_bs=4), GradientAccumulation(24 // world()), GradientClip()]
        holds = Holds(2, 3, "backward") if rank() else None
        return fine_tune([*ours, *sized, *extra], holds, bs=5, cache=True, fast_images=True)

    with pytest.raises(PowerCut):
        on_ranks(lambda: everything(Cut(8)), 2)
    resumed = on_ranks(everything, 3)
    plain = [GradientAccumulation(24), GradientClip()]
    assert_close(resumed, [fine_tune(plain, bs=12, val_bs=4, fast_images=True)] * 3, 1e-5)
    # fast_images may move a pixel by two grey levels, so without it the match is close and not exact.
    assert (resumed[0][0] - fine_tune(plain, bs=12, val_bs=4)[0]).abs().max() < 5e-3
