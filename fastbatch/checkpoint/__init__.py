"""Checkpoints of a fit: what they hold, which runs they fit, and how they are kept safe on disk."""
