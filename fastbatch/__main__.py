"""`python -m fastbatch`, which `torchrun -m fastbatch` needs."""

import sys

from fastbatch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
