"""`ResumeCallback`, which decides when the parts of `fastbatch.checkpoint` are used.

`finding` picks the checkpoint before a fit, and `saving` writes new ones. `finished` loads a fit that had ended, and
`interrupted` continues one that had not; `restoring` has what those two share.
"""

from fastbatch.callback.resume.callback import ResumeCallback

__all__ = ["ResumeCallback"]
