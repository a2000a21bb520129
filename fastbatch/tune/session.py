"""What `diagnose` and the finders all need: a sandbox, the other ranks, a time limit and a progress bar."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from fastai.callback.progress import ProgressCallback
from fastai.learner import Learner
from fastprogress.fastprogress import progress_bar

from fastbatch.tune.peers import Peers
from fastbatch.tune.trial.sandbox import Sandbox
from fastbatch.utils import checks, rng

NEAR = 0.95  # the finders count a setting with this share of the best speed as just as good
_RESERVE = 0.1  # of the time limit, for ending workers and putting the learner back


@dataclass
class TuningSession:
    """One call's measurements."""

    sandbox: Sandbox
    peers: Peers
    limit: float
    began: float
    bar: Any = None
    notes: list[str] = field(default_factory=list)  # what the user should know about the result

    def left(self) -> float:
        """The seconds that remain, the same on all ranks. All must call it."""
        return min(self.peers.gather((1 - _RESERVE) * self.limit - (perf_counter() - self.began)))

    def show(self, activity: str) -> None:
        """Move the progress bar to the share of the time limit that has passed."""
        if self.bar is not None:
            self.bar.comment, self.bar.wait_for = activity, 0
            self.bar.update(min(99, 1 + int(100 * (perf_counter() - self.began) / self.limit)))


@contextmanager
def open_session(learn: Learner, caller: str, time_limit: float) -> Iterator[TuningSession]:
    """A lab for `learn`. All ranks must call it."""
    limit = checks.positive_number("time_limit", time_limit)
    if not learn.dls.loaders:
        raise ValueError(f"{caller} needs a training loader, and this learner has none. Give it `dls`.")
    peers = Peers(learn, caller)
    began = perf_counter()
    with rng.fork_rng(), closing(peers.own(lambda: Sandbox(learn))) as sandbox:
        session = TuningSession(sandbox, peers, min(peers.gather(limit)), began)
        if not all(peers.each(lambda: len(sandbox.dl_state(0)))):
            raise ValueError(f"The training loader has no batches for {caller} to run. Check bs and the data.")
        if peers.rank == 0 and any(isinstance(cb, ProgressCallback) for cb in learn.cbs):
            session.bar = progress_bar(range(100), leave=False)
            session.bar.update(0)
        try:
            yield session
        finally:
            if session.bar is not None:
                session.bar.update(100)
