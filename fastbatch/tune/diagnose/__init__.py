"""`Learner.diagnose`: its trials, findings, advice and report."""

from fastbatch.tune.diagnose.method import diagnose

__all__ = ["diagnose"]
