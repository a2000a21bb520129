"""Tiny transformers models with their real collators, and a plain torch loop to compare a learner with."""

import random
from copy import deepcopy
from dataclasses import dataclass
from functools import cache

import datasets
import torch
import transformers as hf
from fastai.learner import Learner
from fastai.optimizer import SGD
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from fastbatch import TransformersCallback, dls_from_dsets

VOCAB, BS, LR = 30, 8, 0.1


@cache
def tokenizer():
    special = {"pad_token": "[PAD]", "mask_token": "[MASK]", "unk_token": "[UNK]"}
    words = [*special.values(), *(f"w{i}" for i in range(VOCAB - 3))]
    model = WordLevel({word: i for i, word in enumerate(words)}, "[UNK]")
    return hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(model), **special)


def bert(kind, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    torch.manual_seed(0)
    return kind(hf.BertConfig(vocab_size=VOCAB, max_position_embeddings=16, **{**sizes, **steady, **options}))


def gpt2(kind=hf.GPT2LMHeadModel):
    steady = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    return kind(hf.GPT2Config(vocab_size=VOCAB, n_positions=16, n_embd=8, n_layer=1, n_head=1, **steady))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
    torch.manual_seed(0)
    config = hf.T5Config(vocab_size=VOCAB, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def _tokens(draw):
    return [draw.randrange(3, VOCAB) for _ in range(draw.randint(2, 11))]


def _tags(i, ids, draw):
    """The first half of the second batch has no label at all, and so neither has its first slice."""
    return [-100 if BS <= i < BS + BS // 2 or (at and draw.random() < 0.3) else t % 3 for at, t in enumerate(ids)]


def _answer(i, ids, draw):
    """There, only the first token has a label, and no logits predict that one."""
    return [-100 if at and BS <= i < BS + BS // 2 else token for at, token in enumerate(ids)]


@dataclass(frozen=True)
class Task:
    """A model, its collator, and the labels of a row given its number, its tokens and a random generator."""

    model: object
    collator: object
    labels: object

    @cache  # noqa: B019  (the tasks last as long as the process)
    def rows(self, n, seed=0):
        draw = random.Random(seed)
        texts = [_tokens(draw) for _ in range(n)]
        rows = [{"input_ids": ids, **self.labels(i, ids, draw)} for i, ids in enumerate(texts)]
        return datasets.Dataset.from_list(rows)

    def dls(self, **options):
        """Training has three batches and one of 2 rows, in which some ranks have none. Validation has 8, 8 and 3."""
        options = {"bs": BS, "val_bs": BS, "shuffle": False, "drop_last": False, "num_workers": 0, "seed": 0, **options}
        collate = options.pop("collate_fn", None) or self.collator(tokenizer())
        return dls_from_dsets(self.rows(3 * BS + 2), self.rows(2 * BS + 3, seed=1), collate_fn=collate, **options)

    def learner(self, *cbs, dls=None, model=None, **kwargs):
        kwargs = {"opt_func": SGD, "lr": LR, "cbs": [TransformersCallback(), *cbs], **kwargs}
        return Learner(dls or self.dls(), model or self.model(), **kwargs)


def _classifier(labels, count=3):
    return Task(
        lambda: bert(hf.BertForSequenceClassification, num_labels=count),
        hf.DataCollatorWithPadding,
        lambda i, ids, draw: {"label": labels(ids)},
    )


def _padding_on_the_left(tok):
    tok = deepcopy(tok)
    tok.padding_side = "left"
    return hf.DataCollatorForSeq2Seq(tok)


TASKS = {
    "sequence classification": _classifier(lambda ids: ids[0] % 3),
    "regression": _classifier(lambda ids: ids[0] / VOCAB, count=1),
    "several labels": _classifier(lambda ids: [float(ids[0] % n == 0) for n in (2, 3, 5)]),
    "token classification": Task(
        lambda: bert(hf.BertForTokenClassification, num_labels=3),
        hf.DataCollatorForTokenClassification,
        lambda *row: {"labels": _tags(*row)},
    ),
    "question answering": Task(
        lambda: bert(hf.BertForQuestionAnswering),
        hf.DataCollatorWithPadding,  # its softmax sees the padding
        lambda i, ids, draw: {"start_positions": i % 2, "end_positions": len(ids) - 1},
    ),
    "causal": Task(gpt2, hf.DataCollatorForSeq2Seq, lambda *row: {"labels": _answer(*row)}),
    "padded on the left": Task(gpt2, _padding_on_the_left, lambda *row: {"labels": _answer(*row)}),
    "masked": Task(
        lambda: bert(hf.BertForMaskedLM),
        lambda tok: hf.DataCollatorForLanguageModeling(tok, mlm_probability=0.4),
        lambda *row: {},
    ),
    "encoder-decoder": Task(t5, hf.DataCollatorForSeq2Seq, lambda i, ids, draw: {"labels": _tokens(draw)}),
}


def plain_fit(model, dls, loss=lambda output, batch: output.loss):
    """Return the weights and the validation loss after an epoch of a plain torch loop over the batches of `dls`."""
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], LR)
    model.train()
    for batch in dls.train:
        loss(model(**batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        total = sum(len(batch["input_ids"]) * float(loss(model(**batch), batch)) for batch in dls.valid)
    return torch.cat([p.detach().flatten() for p in model.parameters()]), total / dls.valid.n
