"""`Learner.diagnose`. method.py runs the trials, and the other modules turn their measurements into a report."""

from fastbatch.tune.diagnose import method  # noqa: F401
