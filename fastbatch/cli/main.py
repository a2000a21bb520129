"""The entry point of the command: it parses the arguments, and prints each expected error as one line."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from fastbatch.cli.finetune import finetune
from fastbatch.cli.images import InputError
from fastbatch.errors import ItemError, RankError
from fastbatch.utils import checks


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"fastbatch: error: {message} (see {self.prog} --help)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def _workers(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither 'auto' nor a whole number of at least 0")
    return text if text == "auto" else int(text)


def _presize(text: str) -> int | str:
    if text not in ("auto", "off") and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not 'auto', 'off' or a number of pixels")
    return 0 if text == "off" else text if text == "auto" else int(text)


def _cache(text: str) -> bool | int:
    try:
        return text == "auto" if text in ("auto", "off") else checks.byte_count("--cache", text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not 'auto', 'off' or a size such as 4GB") from None


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the command's arguments."""
    parser = _Parser(prog="fastbatch", description="Batch sizes, workers and exact multi-GPU training for fastai.")
    about = "Fine-tune an image classifier and export it."
    command = parser.add_subparsers(dest="command", required=True).add_parser("finetune", help=about, description=about)
    add = command.add_argument
    add(
        "folder", nargs="?", type=Path, help="class subfolders, or train/ and valid/ with them; default: bundled digits"
    )
    add("--arch", help="a torchvision or timm model (default: resnet18; for the digits, a small network)")
    add(
        "--epochs",
        type=_positive,
        help="epochs, after one with a frozen body if it is pretrained (default: 3; digits: 6)",
    )
    add(
        "--bs",
        type=_positive,
        help="the global batch, shared among the processes (default: 64, or all of a smaller set)",
    )
    add("--val-bs", type=_positive, help="validation batch of each process (default: twice its training batch)")
    add("--workers", type=_workers, default="auto", help="loader workers of each process (default: auto)")
    add("--nprocs", type=_positive, help="processes (default: one for each GPU, or 1)")
    add(
        "--out",
        type=Path,
        default=Path("export.pkl"),
        help="the exported model, or a folder for it (default: export.pkl)",
    )
    add(
        "--size",
        type=_positive,
        help="side of the square that images are resized to (default: 224; digits: 8, or 32 with --arch)",
    )
    add(
        "--presize",
        type=_presize,
        default="auto",
        help="shorter side to shrink a folder's images to as they are read, or off (default: auto, for large photos)",
    )
    add(
        "--cache",
        type=_cache,
        default="auto",
        help="memory for a folder's decoded images, such as 4GB, or off (default: auto, half of what is free)",
    )
    add("--seed", type=int, default=42, help="seeds the split, the order and the new layers (default: 42)")
    add("--resume", action="store_true", help="keep checkpoints beside the model, and go on from them when run again")
    add("--diagnose", action="store_true", help="report what limits the speed of training, and do not train")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = build_parser().parse_args(argv)
    try:
        finetune(options)
    except (InputError, ItemError, RankError, ValueError, OSError) as error:
        print("fastbatch: error:", str(error).replace("\n", " "), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("fastbatch: interrupted", file=sys.stderr)
        return 130
    return 0
