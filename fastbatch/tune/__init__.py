"""Measuring a learner, and saying what to set. Importing this adds three methods to `Learner`."""

from fastbatch.tune import bs_find, diagnose, workers_find  # noqa: F401
