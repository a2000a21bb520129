"""The entry point of the command: its arguments, and one line for each expected error."""

import argparse
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from PIL import Image

from fastbatch.cli.finetune import finetune
from fastbatch.cli.messages import InputError, printable
from fastbatch.cli.predict import predict
from fastbatch.errors import ItemError, RankError
from fastbatch.output import plain_if_redirected
from fastbatch.utils import checks


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = build_parser().parse_args(argv)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # of images under our limit
    warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF|Truncated File Read", module="PIL")
    try:
        with plain_if_redirected():
            {"finetune": finetune, "predict": predict}[options.command](options)
    except (InputError, ItemError, RankError, ValueError, OSError) as error:
        print("fastbatch: error:", printable(str(error).replace("\n", " ")), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastbatch: interrupted", file=sys.stderr)
        return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fastbatch: error: {message} (see {self.prog} --help)\n")


def _value(
    convert: Callable[[str], Any], expected: str, above: float = 0, below: float = math.inf, **words: Any
) -> Any:
    """Return the `type` of a flag that takes a number between two bounds, or one of the `words`."""

    def parse(text: str) -> Any:
        if text in words:
            return words[text]
        with suppress(ValueError):
            if above < (number := convert(text)) < below:
                return number
        raise argparse.ArgumentTypeError(f"{text!r} is {expected}")

    return parse


def _fraction(text: str) -> float:
    return float(text[:-1]) / 100 if text.endswith("%") else float(text)


_positive = _value(int, "not a whole number of at least 1")
_count = _value(int, "not a whole number of at least 0", above=-1)
_workers = _value(int, "neither 'auto' nor a whole number of at least 0", above=-1, auto="auto")
_presize = _value(int, "not 'auto', 'off' or a number of pixels", auto="auto", off=0)
_cache = _value(partial(checks.byte_count, "--cache"), "not 'auto', 'off' or a size such as 4GB", auto=True, off=False)
_lr = _value(float, "neither 'find' nor a number above 0, such as 2e-3", find="find")
_share = _value(_fraction, "not a share between 0 and 1, such as 0.2 or 20%", below=1)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = _Parser(prog="fastbatch", description="Batch sizes, workers and exact multi-GPU training for fastai.")
    parser.add_argument("--version", action="version", version=f"fastbatch {version('fastbatch')}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "Fine-tune an image classifier and export it."
    _add_finetune(commands.add_parser("finetune", help=about, description=about))
    about = "Write a table with the class of each image in a folder."
    warning = "A model file runs code when it is opened, so use only one that you trust."
    _add_predict(commands.add_parser("predict", help=about, description=f"{about} {warning}"))
    return parser


# fmt: off
def _add_finetune(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", nargs="?", type=Path,
        help="class subfolders, splits such as train/ and valid/, or the images of --labels; default: bundled digits")
    add("--out", default="export.pkl", help="the exported model, or a folder for it (default: export.pkl)")
    add("--resume", action="store_true", help="keep checkpoints beside the model, and go on from them when run again")
    add("--diagnose", action="store_true", help="report what limits the speed of training, and do not train")

    add = parser.add_argument_group("data").add_argument
    add("--labels", type=Path, metavar="FILE", help="a CSV table with the file or id of each image, and its label")
    add("--file-col", metavar="COLUMN", help="its column of files, by name or from 1 (default: the one that has them)")
    add("--label-col", metavar="COLUMN", help="its column of labels (default: the other one, or 'label' or the like)")
    add("--valid-pct", type=_share, metavar="SHARE",
        help="share of each class to validate on, if there is no such split (default: 0.2)")
    add("--max-bad-items", type=_count, default=0, metavar="N",
        help="go on without up to N unreadable or missing images (default: 0)")
    add("--size", type=_positive,
        help="side of the square that images are resized to (default: 224; digits: 8, or 32 with --arch)")
    add("--augment", choices=["none", "light", "full"],
        help="light crops a little; full crops more and flips, which is wrong for text (default: full; digits: none)")

    add = parser.add_argument_group("training").add_argument
    add("--arch", help="a torchvision or timm model (default: resnet18; for the digits, a small network)")
    add("--no-pretrained", dest="pretrained", action="store_false", help="train from scratch, and download nothing")
    add("--epochs", type=_positive,
        help="epochs, after one with a frozen body if it is pretrained (default: 3; digits: 6)")
    add("--lr", type=_lr, help="the learning rate, or 'find' (default: 0.002; the small network: 0.005)")
    add("--bs", type=_positive,
        help="the global batch, shared among the processes (default: 64, or all of a smaller set)")
    add("--seed", type=int, default=42, help="seeds the split, the order and the new layers (default: 42)")

    speed = parser.add_argument_group("speed")
    _add_processes(speed)
    add = speed.add_argument
    add("--val-bs", type=_positive, help="validation batch of each process (default: twice its training batch)")
    add("--precision", choices=["auto", "bf16", "fp16", "fp32"], default="auto",
        help="of training on a CUDA GPU (default: auto, which is bf16, or fp16 on an older GPU)")
    add("--presize", type=_presize, default="auto",
        help="shorter side to shrink a folder's images to as they are read, or off (default: auto, for large photos)")
    add("--cache", type=_cache, nargs="?", const=True, default="auto",
        help="memory for a folder's decoded images, such as 4GB, or off (default: auto, half of what is free)")


def _add_predict(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, help="from finetune, or from Learner.export")
    add("folder", type=Path, help="images, at any depth, or one image file")
    add("--out", default="predictions.csv", help="the table, or a folder for it (default: predictions.csv)")
    add("--bs", type=_positive, help="batch of each process (default: the model's validation batch)")
    _add_processes(parser)
# fmt: on


def _add_processes(group: Any) -> None:
    group.add_argument("--nprocs", type=_positive, help="processes (default: one for each GPU, or 1)")
    group.add_argument(
        "--workers", type=_workers, default="auto", help="loader workers of each process (default: auto)"
    )
