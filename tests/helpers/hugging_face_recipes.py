"""Hugging Face models as rows of the conformance test. Stock fastai gives the answer, with glue code of its own."""

from functools import partial

import peft
from fastai.data.core import DataLoaders
from fastai.learner import Learner
from fastai.optimizer import SGD
from fastcore.imports import noop
from torch import nn
from torch.utils.data import DataLoader

from fastbatch import FastStepCallback, TransformersCallback
from tests.helpers.hugging_face import BS, LR, TASKS, gpt2, tokenizer
from tests.helpers.recipes import MODES, RECIPES, STATE, STEP, Recipe


class Glued(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


def _learner(task, model, collate, loss_func):
    """Validation has a size of its own, so `rebatch` keeps it."""
    loaders = (DataLoader(task.rows(n, seed), bs, collate_fn=collate) for n, seed, bs in ((26, 0, BS), (19, 1, 7)))
    return Learner(DataLoaders(*loaders), model, loss_func, opt_func=SGD, lr=LR)


def _with_the_callback(task, make_model, others):
    return _learner(task, make_model(), task.collator(tokenizer()), noop), [
        TransformersCallback(),
        *(cb() for cb in others),
    ]


def _with_glue(task, make_model):
    def collate(rows):
        batch = task.collator(tokenizer())(rows)
        return dict(batch), batch["labels"]

    return _learner(task, Glued(make_model()), collate, noop), []


def _lora_with_gradient_checkpointing():
    model = peft.get_peft_model(gpt2(), peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))
    model.gradient_checkpointing_enable()
    return model


def _add(name, task, make_model=None, concerns=STEP, seeded=False, others=()):
    given = task, make_model or task.model
    make, stock = partial(_with_the_callback, *given, others), partial(_with_glue, *given)
    RECIPES[f"transformers_{name}"] = Recipe(make, concerns, {}, seeded, stock, tolerance=1e-5)  # for float32


_add("sequence_classification", TASKS["sequence classification"])
_add("token_classification", TASKS["token classification"])
_add("causal_language_model", TASKS["causal"])
_add("masked_language_model", TASKS["masked"], concerns=MODES, seeded=True)
_add("encoder_decoder", TASKS["encoder-decoder"])
_add("lora_with_gradient_checkpointing", TASKS["causal"], _lora_with_gradient_checkpointing, STATE)
_add("with_fast_step", TASKS["token classification"], others=[FastStepCallback])
