import logging

import pytest

from fastbatch.data.workers import starting


@pytest.fixture
def start_by(monkeypatch):
    """Sets how workers are started. "forkserver" pickles the data as "spawn" does, and imports fastai only once."""
    return lambda method: monkeypatch.setattr(starting, "start_method", lambda: method)


@pytest.fixture
def logged(caplog):
    """Returns the records that a pass over a loader adds to the debug log."""

    def records(dl):
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "fastbatch"):
            list(dl)
        return list(caplog.records)

    return records
