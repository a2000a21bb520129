"""Processes that build batches, and the way by which those come back."""
