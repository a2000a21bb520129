"""Telling whether a checkpoint belongs to this run, by recorded facts. Nothing here runs the model or the loss.

`script` picks the file. Then `settings`, `arguments` and `code` compare how the fit is set up, and `data` and
`columns` compare what the loaders give.
"""
