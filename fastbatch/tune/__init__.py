"""Tools that time a learner and suggest settings. Importing this adds their three methods to `Learner`."""

from fastbatch.tune import bs_find, diagnose, workers_find  # noqa: F401
