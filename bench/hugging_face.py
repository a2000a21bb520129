"""Fine-tuning a small BERT, against transformers' own `Trainer`."""

import io
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fastai.learner import Learner
from fastai.optimizer import Adam, OptimWrapper

from bench.timing import Row, measure, rows
from fastbatch import DDPCallback, FastStepCallback, TransformersCallback, dls_from_dsets, launch

_BS, _LR = 32, 1e-4  # of each process
_WARM_UP, _STEPS = 2, 16  # the steps before the timing starts, and those that are timed
#: The sizes of BERT-Tiny. Its weights are random, which changes nothing about the work.
_SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 512}
_FUSED_ADAMW = partial(OptimWrapper, opt=torch.optim.AdamW, fused=True, weight_decay=0)  # what `Trainer` uses
#: Given the model, the texts, the collator and the number of processes, returns a function that trains for an epoch.
Prepare = Callable[[Any, Any, Any, int], Callable[[], None]]


def _by_trainer(folder: Path, model: Any, texts: Any, collate: Any, world: int) -> Callable[[], None]:
    """Turn off all that the learner does not do either: clipping, logging, saving, and looking for unused weights."""
    from transformers import Trainer, TrainingArguments

    quiet = {"logging_strategy": "no", "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    shared = {"ddp_backend": "gloo", "ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    arguments = TrainingArguments(
        str(folder / "trainer"),
        per_device_train_batch_size=_BS,
        num_train_epochs=1,
        learning_rate=_LR,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        max_grad_norm=0,
        use_cpu=True,
        **quiet,
        **(shared if world > 1 else {}),
    )
    trainer = Trainer(model, arguments, data_collator=collate, train_dataset=texts)

    def train() -> None:
        assert trainer.train().global_step == len(texts) // (_BS * world)  # so the ranks do share the texts

    return train


def _by_callback(
    opt_func: Any, model: Any, texts: Any, collate: Any, world: int, fast: bool = False
) -> Callable[[], None]:
    dls = dls_from_dsets(texts, bs=_BS, collate_fn=collate, num_workers=0, seed=0, device="cpu")
    learn = Learner(dls, model, opt_func=opt_func, cbs=[TransformersCallback(), DDPCallback()])
    if fast:
        learn.add_cb(FastStepCallback())

    def train() -> None:
        with learn.no_bar(), learn.no_logging():
            learn.fit(1, _LR)

    return train


def _timed_fit(prepare: Prepare, world: int) -> float:
    """Return the items a second from one forward pass to a later one. In so short a fit, set-up would decide."""
    import transformers
    from datasets import Dataset
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**_SIZES))
    padder = Tokenizer(models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=padder, pad_token="[PAD]")
    collate = transformers.DataCollatorWithPadding(tokenizer)
    draw, n = np.random.default_rng(0), (_WARM_UP + _STEPS + 1) * _BS * world
    ids = [draw.integers(1, model.config.vocab_size, length) for length in draw.integers(16, 65, n)]
    train = prepare(model, Dataset.from_dict({"input_ids": ids, "label": np.arange(n) % 2}), collate, world)
    starts: list[float] = []
    model.register_forward_pre_hook(lambda *_: starts.append(time.perf_counter()))
    torch.set_num_threads(1)
    with redirect_stdout(io.StringIO()):
        train()
    return _STEPS * _BS * world / (starts[_WARM_UP + _STEPS] - starts[_WARM_UP])


def fine_tune(folder: Path) -> list[Row]:
    # Ahead of the forks, so that no round pays for these. The other cases run without them.
    import datasets  # noqa: F401
    from transformers import BertForSequenceClassification, Trainer  # noqa: F401

    def variant(prepare: Prepare, world: int) -> Iterator[float]:
        yield 0  # every round warms up by itself
        while True:
            yield launch(_timed_fit, prepare, world, nprocs=world)

    trainer = f"`Trainer` of transformers {version('transformers')}"
    ours, usual = "fastbatch, the same optimizer", "fastbatch, fastai's `Adam`"
    ways = {
        trainer: partial(_by_trainer, folder),
        ours: partial(_by_callback, _FUSED_ADAMW),
        usual: partial(_by_callback, Adam),
        f"{usual} and `FastStepCallback`": partial(_by_callback, Adam, fast=True),
    }
    table = []
    for world, where in ((1, "1 process"), (2, "2 ranks")):
        results = measure({name: partial(variant, prepare, world) for name, prepare in ways.items()})
        found = rows(f"BERT-Tiny `fit`, {where}", results)
        found[ours] = found[ours].with_min_ratio(0.95)
        table += found.values()
    return table
