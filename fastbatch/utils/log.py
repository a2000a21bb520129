"""The package's logger. At debug level it says which path was chosen, and why a faster one was given up."""

import logging

logger = logging.getLogger("fastbatch")
