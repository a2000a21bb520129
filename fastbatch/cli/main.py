"""The entry point of the command: it parses the arguments, and prints each expected error as one line."""

import sys
import warnings
from collections.abc import Sequence

from PIL import Image

from fastbatch.cli.arguments import build_parser as build_parser
from fastbatch.cli.finetune import finetune
from fastbatch.cli.messages import InputError, printable
from fastbatch.cli.predict import predict
from fastbatch.errors import ItemError, RankError
from fastbatch.output import plain_if_redirected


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
