"""Checkpoints of a fit, for `ResumeCallback`. This package does three things:

- `files` writes and reads checkpoint files, so that the last good one is never lost.
- `state` takes the state of a fit out of a learner, and puts it back.
- `identity` tells whether a checkpoint belongs to this run.

`inspection` serves the last two. `callback/resume/` decides when each is used, and `Saver.snapshot` there lists what a
checkpoint holds. Every key and setting name in a checkpoint is part of the file format, and must not be renamed;
`stored_names` explains those that the code spells differently.
"""
