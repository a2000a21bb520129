"""`fastbatch predict`: from an exported model and a folder, or one image, to a table of predictions."""

import math
import warnings
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from fastai.data.transforms import Categorize
from fastai.learner import Learner, load_learner
from fastai.torch_core import default_device
from torch import Tensor

from fastbatch.cli import checking, outputs, processes
from fastbatch.cli.finding import find_images
from fastbatch.cli.messages import InputError, counted, printable, some
from fastbatch.data.factories import rebatch
from fastbatch.environment import find_rank_info
from fastbatch.output import say

_OWN_COLUMNS = ("file", "label", "confidence", "error")


def predict(options: Namespace) -> None:
    """Write a row for each image. If any is unreadable, raise an `InputError` once the table has been written."""
    processes.count(options)
    ignored = Counter[str]()
    is_single = options.folder.is_file()
    if not (files := [options.folder] if is_single else find_images(options.folder, ignored).all_images()):
        raise InputError(f"{options.folder} has no images.")
    learn = _load(options.model)
    classes = _classes(learn, options.model)
    out = outputs.writable(options.out, "predictions.csv", [options.model, *files])
    for reason, n in ignored.most_common():
        say(f"Ignored {counted(n, 'file')}: {printable(reason)}")
    checks = checking.check_pixels(files)
    faults = [checked.fault for checked in checks]
    readable = {file: checked.size for file, checked in zip(files, checks, strict=True) if checked.fault is None}
    empty = torch.empty(0, len(classes))
    probabilities = processes.run(options, _probabilities, learn, readable) if readable else empty
    if probabilities.shape != (len(readable), len(classes)):
        raise InputError(f"{options.model} does not give one number for each of its {len(classes)} classes.")
    if find_rank_info().rank:
        return
    names = [file.name if is_single else file.relative_to(options.folder).as_posix() for file in files]
    outputs.write_table(out, _rows(names, faults, classes, probabilities))
    if is_single and readable:
        say(printable(f"{names[0]}: {classes[int(probabilities.argmax())]} ({probabilities.max():.2%})"))
    say(f"Wrote {counted(len(files), 'row')} to {printable(out)}")
    if bad := [f"{name} ({fault})" for name, fault in zip(names, faults, strict=True) if fault]:
        raise InputError(f"Could not read {some(bad)}. In the table, each has its reason and no label.")


def _load(path: Path) -> Any:
    if not path.is_file():
        raise InputError(f"The model {path} {'is not a file' if path.exists() else 'does not exist'}.")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "load_learner` uses")  # the help says so
            try:
                learn = load_learner(path)
            except UnboundLocalError:  # fastai has swallowed an `ImportError`, which this raises again
                learn = torch.load(path, map_location="cpu", weights_only=False)
    except ImportError as error:
        raise InputError(f"{path} needs the package {error.name}. Install it.") from error
    except Exception as error:  # unpickling may raise anything
        reason = " ".join(str(error).split())
        raise InputError(f"Cannot open {path} as a model from finetune or Learner.export: {reason}") from error
    if not isinstance(learn, Learner):
        raise InputError(f"{path} holds a {type(learn).__name__}. Give a model from finetune or Learner.export.")
    return learn


def _classes(learn: Any, path: Path) -> list[str]:
    """Return the classes of a model that gives each image one. fastai's multi-label transform is a subclass."""
    columns = getattr(learn.dls.valid_ds, "tls", [])
    last = columns[1].tfms.fs[-1:] if len(columns) == 2 and learn.dls.n_inp == 1 else []
    if not last or type(last[0]) is not Categorize:
        raise InputError(f"{path} is not a classifier with one image and one label. Use Learner.get_preds for it.")
    return [str(name) for name in last[0].vocab]


def _probabilities(options: Namespace, learn: Any, sizes: dict[Path, tuple[int, int]]) -> Tensor:
    """Return a row for each file in `sizes`, on every rank."""
    ddp = processes.join_ranks()
    learn.dls.to(default_device())
    try:
        bs = options.bs if _gives_one_shape(learn, sizes) else 1
    except AssertionError as error:
        raise InputError(f"{options.model} does not take image files: {' '.join(str(error).split())}") from error
    learn.dls = rebatch(learn.dls, val_bs=bs, num_workers=options.workers)
    preds: Tensor = learn.get_preds(dl=learn.dls.test_dl(list(sizes)), cbs=ddp)[0].as_subclass(Tensor)
    if not torch.allclose(preds.sum(-1), torch.ones(()), atol=1e-2) or (preds < 0).any():
        why = "its loss function has no softmax `activation`" if preds.isfinite().all() else "some of them are NaN"
        raise InputError(f"The outputs of {options.model} are not probabilities: {why}.")
    return preds


def _gives_one_shape(learn: Any, sizes: dict[Path, tuple[int, int]]) -> bool:
    """Whether the smallest, largest, narrowest and widest images have one shape after the model's transforms."""
    measures: list[Callable[[Path], float]] = [lambda f: math.prod(sizes[f]), lambda f: sizes[f][0] / sizes[f][1]]
    extremes = list({pick(sizes, key=measure) for pick in (min, max) for measure in measures})
    dl = learn.dls.test_dl(extremes, num_workers=0)
    return len({dl.do_item(i)[0].shape for i in range(len(extremes))}) == 1


def _rows(names: Sequence[str], faults: Sequence[str | None], classes: list[str], preds: Tensor) -> Iterator[list[Any]]:
    error_column = any(faults)
    headings = [f"{name} (class)" if name in _OWN_COLUMNS else name for name in classes]
    yield [*_OWN_COLUMNS[:3], *headings, *(_OWN_COLUMNS[3:] if error_column else ())]
    rows = iter(preds.numpy())
    for name, fault in zip(names, faults, strict=True):
        if fault is not None:
            yield [name, *[""] * (2 + len(classes)), fault]
        else:
            row = next(rows)
            yield [name, classes[row.argmax()], row.max(), *row, *[""] * error_column]
