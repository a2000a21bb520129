"""`ResumeCallback` and its parts."""

from fastbatch.callback.resume.callback import ResumeCallback

__all__ = ["ResumeCallback"]
