"""Telling whether a checkpoint belongs to this run.

`script` picks the file. Then `settings` and `arguments` compare how the fit is set up, `data` and `columns` compare
what the loaders give, and `probe` compares what the restored model computes.
"""
