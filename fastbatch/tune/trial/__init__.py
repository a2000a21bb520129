"""Trials: short, timed runs of a learner's own training loop, which are undone afterwards."""
