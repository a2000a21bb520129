"""Fine-tune a pretrained MiniLM to tell which package of Python's standard library a docstring comes from.

It needs transformers and datasets, and downloads 90 MB of weights once.

python examples/huggingface.py
torchrun --nproc-per-node 2 examples/huggingface.py
"""

import ast
import sysconfig
from pathlib import Path

from datasets import Dataset
from fastai.text.all import Learner, accuracy, set_seed
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

from fastbatch import DDPCallback, ShapeLogCallback, TransformersCallback, dls_from_dsets

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "logging"]


def docstrings() -> Dataset:
    """Return the first lines of the packages' docstrings, each with its package. Use your own dataset instead."""
    labels = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef) and (text := ast.get_docstring(node)):
                    labels[text.splitlines()[0]] = label
    return Dataset.from_dict({"text": list(labels), "label": list(labels.values())})


def main() -> None:
    set_seed(42)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, id2label=dict(enumerate(PACKAGES)))
    ds = docstrings().map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns="text")
    ds = ds.train_test_split(0.2, seed=42)  # with a seed, so that all ranks make the same split

    dls = dls_from_dsets(ds["train"], ds["test"], bs=32, collate_fn=DataCollatorWithPadding(tokenizer))
    cbs = [TransformersCallback(), ShapeLogCallback(), DDPCallback(split_batches=True)]
    learn = Learner(dls, model, metrics=accuracy, cbs=cbs)
    learn.fit_one_cycle(2, 3e-4)
    learn.model.save_pretrained("huggingface")
    learn.export("huggingface.pkl")


if __name__ == "__main__":
    main()
