"""Ranks: starting them, talking among them, and sharing a step or a validation pass."""
