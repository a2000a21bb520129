"""Timed runs of a learner's own loop that leave the learner as it was."""
