import pytest
from fastai.vision.learner import vision_learner

from fastbatch.cli import models


@pytest.fixture
def offline(monkeypatch):
    """The real models, without their downloads."""
    monkeypatch.setattr(
        models, "vision_learner", lambda *args, **kwargs: vision_learner(*args, **{**kwargs, "pretrained": False})
    )
