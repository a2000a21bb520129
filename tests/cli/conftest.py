from functools import partial

import pytest
from fastai.vision.learner import vision_learner
from sklearn.datasets import load_digits
from sklearn.utils import Bunch

from fastbatch.cli import images, learners, report


@pytest.fixture
def offline(monkeypatch):
    """The real models, without their downloads."""
    monkeypatch.setattr(
        learners, "vision_learner", lambda *args, **kwargs: vision_learner(*args, **{**kwargs, "pretrained": False})
    )


@pytest.fixture
def no_figure(monkeypatch):
    """Drawing it takes as long as a small fit."""
    monkeypatch.setattr(report, "_write_figure", lambda *args: None)


@pytest.fixture
def few_digits(no_figure, monkeypatch):
    """Only the first 100 digits."""
    digits = load_digits()
    monkeypatch.setattr(images, "load_digits", partial(Bunch, images=digits.images[:100], target=digits.target[:100]))
