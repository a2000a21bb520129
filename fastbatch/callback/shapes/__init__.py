"""`ShapeLogCallback` and its parts."""

from fastbatch.callback.shapes.callback import ShapeLogCallback

__all__ = ["ShapeLogCallback"]
