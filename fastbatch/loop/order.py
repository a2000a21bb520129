"""The order in which wrappers nest. This table is the only place that decides it."""

from enum import IntEnum, auto


class Position(IntEnum):
    """A wrapper's place in the nesting, from the outermost to the one next to fastai's own method.

    A call passes the wrappers of its hook point from top to bottom. `adjust_loader` runs from bottom to top, so the
    outer wrapper has the last word on a loader. Rows that start with TRIAL are there during `diagnose` and the finders.
    """

    FAST_LOADERS = auto()  # replaces `learn.dls`, before any other wrapper looks at them
    PASS_LOADER = auto()  # next, so that every other wrapper finds the pass's own loader in `learn.dl`
    CLEANUP = auto()  # outside all that may raise, since it repairs the learner afterwards
    TRIAL_NO_SAVING = auto()  # drops events and saves before any other wrapper acts on them
    TRIAL_LENGTH = auto()  # times a whole step, with the wait for other ranks
    WORKER_GUARD = auto()  # outside the step, since torch may report a dead worker anywhere in it
    TRIAL_OPTIONS = auto()  # outside BATCH_SIZE and WORKERS, so that a trial's loader options override theirs
    DDP = auto()  # opens the communicator and the shared step that those below use, and shards the resized loader
    RESUME = auto()  # inside DDP, since all ranks write a checkpoint together
    BATCH_SIZE = auto()  # only adjusts loaders
    WORKERS = auto()  # inside BATCH_SIZE, so that it counts batches at the loader's own size
    LOSS_WEIGHT = auto()  # uses no hook point
    DOUBLED = auto()  # inside DDP, and outside MICRO_BATCH, so that a half that runs by itself can be divided further
    MICRO_BATCH = auto()  # inside DDP, so that it divides this rank's slice. Those below run once for each micro-batch
    VALIDATION_GUARD = auto()  # takes the place of MICRO_BATCH in validation, where the learner has none
    SHAPE_LOG = auto()  # inside both of those, so that it sees a batch as the model does
    TRIAL_BATCHES = auto()  # inside DDP, so that each pass that it repeats is one that the ranks share
    TRIAL_PHASES = auto()  # inside all that add work, so that a phase's time is fastai's method alone
    TRANSFORMERS = auto()  # inside all that read `learn.model`, which it replaces until fastai calls it
    FAST_STEP = auto()  # attaches FAST_PASS for each pass
    FAST_PASS = auto()  # inside all that wrap a step, since it stands in for fastai's own methods
    REFRESH_LOADER = auto()  # last, so that it runs right after `before_train` and `before_validate`
