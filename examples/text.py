"""Train a small language model, and fine-tune its encoder to tell praise from blame.

python examples/text.py
torchrun --nproc-per-node 2 examples/text.py
"""

import random

import pandas as pd
from fastai.text.all import (
    AWD_LSTM,
    BaseTokenizer,
    TextDataLoaders,
    accuracy,
    awd_lstm_clas_config,
    awd_lstm_lm_config,
    language_model_learner,
    set_seed,
    text_classifier_learner,
)

from fastbatch import DDPCallback, ShapeLogCallback, rebatch

SMALL = {"emb_sz": 32, "n_hid": 32, "n_layers": 2}


def made_up_reviews(n: int) -> pd.DataFrame:
    """Return `n` invented reviews with labels. Use your own table of texts instead."""
    rng = random.Random(0)
    verdicts = {"praise": ["fine", "moving", "clever"], "blame": ["dull", "slow", "clumsy"]}
    parts = ["plot", "cast", "music", "ending"]
    labels = rng.choices(list(verdicts), k=n)
    texts = [
        " and ".join(f"the {rng.choice(parts)} was {rng.choice(verdicts[label])}" for _ in range(rng.randint(1, 6)))
        for label in labels
    ]
    return pd.DataFrame({"text": texts, "label": labels})


def main() -> None:
    set_seed(42)
    reviews = made_up_reviews(400)
    common = {"text_col": "text", "tok_tfm": BaseTokenizer(), "seed": 42, "seq_len": 16, "num_workers": 0}
    small = {"pretrained": False, "drop_mult": 0.1, "metrics": accuracy}  # offline; with real text, use pretrained

    dls = rebatch(TextDataLoaders.from_df(reviews, is_lm=True, **common), bs=16)
    learn = language_model_learner(dls, AWD_LSTM, config={**awd_lstm_lm_config, **SMALL}, **small)
    learn.fit_one_cycle(1, 2e-2, cbs=[ShapeLogCallback(), DDPCallback(split_batches=True)])
    encoder = learn.model[0].state_dict()

    dls = rebatch(TextDataLoaders.from_df(reviews, label_col="label", text_vocab=dls.vocab, **common), bs=16)
    cbs = [ShapeLogCallback(), DDPCallback(split_batches=True)]
    learn = text_classifier_learner(dls, AWD_LSTM, config={**awd_lstm_clas_config, **SMALL}, cbs=cbs, **small)
    learn.model[0].module.load_state_dict(encoder)
    learn.fine_tune(2, 2e-2)
    learn.export("text.pkl")


if __name__ == "__main__":
    main()
