"""Reading one copy of a stream in one process, and finding the same place in it again in a later run."""

import pickle
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple

from fastbatch.data.streams import compare
from fastbatch.utils import pickling, rng
from fastbatch.utils.log import logger

BLOCK = 32  # items. A worker hands over this many at a time, and landmarks are at least this far apart
_CHECKED = (0, 1, 10, 20, BLOCK - 1)  # the items after a landmark whose checksums it holds
_STATE_BYTES_PER_BLOCK = 2**16  # a larger `state_dict` is taken less often
NOT_REPEATED = (
    "The stream does not repeat the order of the epoch in which the run stopped, so this epoch sees some items twice "
    "and others not at all. Shuffle it with a fixed seed, or give it a `state_dict` that holds all that it needs."
)
CANNOT_GO_ON = (
    "The run that stopped in this epoch {}, and its place in a sharded stream holds for those alone. The rest of the "
    "epoch reads the stream from its start, so it sees some items twice and others not at all."
)


class ShortStreamError(ValueError):
    """A stream has ended before it gave the `n` items of an epoch."""


def too_short(found: int, n: int, training: bool, ranks: int = 1) -> ShortStreamError:
    """Return the error for a stream that has given `found` items on `ranks` ranks together."""
    role, option = ("training", "n") if training else ("validation", "val_n")
    if not found:
        advice = "Check its source. A generator can be read only once: pass an object whose `__iter__` starts anew."
    else:
        advice = f"Use {option}={found}, or less if the number varies by epoch."
    where = f" on all {ranks} ranks together" if ranks > 1 else ""
    return ShortStreamError(f"The {role} stream ended after {found} items{where}, but {option}={n}. {advice}")


class Landmark(NamedTuple):
    """A position in a stream, with what it takes to go on from there and to check that this has worked."""

    position: int
    state: Any  # the stream's `state_dict()`, or None
    random_state: rng.State | None  # of the global generators, as the stream sees them
    checks: list[tuple[int, compare.Checksums]]  # some of the next items, each with its position


class Bookmark(NamedTuple):
    """How many items a pass has used of one reader, and a landmark at or before that position."""

    position: int = 0
    landmark: Landmark | None = None


class Progress(NamedTuple):
    """How far one rank has come in a stream. Checkpoints store it as plain tuples, so keep the order of the fields."""

    bookmarks: list[Bookmark]  # one for each reader
    workers: int = 0  # 0 if the main process reads
    digest: str = ""  # of the pass, if it depends on the first item

    @classmethod
    def from_stored(cls, stored: Any) -> "Progress":
        """Return the progress that a checkpoint holds."""
        bookmarks, *rest = stored
        return cls([Bookmark(position, landmark and Landmark(*landmark)) for position, landmark in bookmarks], *rest)

    def without_states(self) -> "Progress":
        """Return a copy from which a rerun must replay the stream."""
        return self._replace(
            bookmarks=[Bookmark(at, landmark and landmark._replace(state=None)) for at, landmark in self.bookmarks]
        )


def has_state_dict(stream: Any) -> bool:
    """Whether `stream` offers to save and restore its position, as those of `datasets` and torchdata do."""
    return hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")


def _seeded_after_the_first(items: Iterator[Any], seed: int) -> Iterator[Any]:
    first = list(islice(items, 1))
    rng.seed_cpu(seed)
    yield from first
    yield from items


class StreamReader:
    """Reads `items_of(stream)` a few at a time, with global generators that start from `seed` and are its alone.

    Workers draw the same numbers up to their first item, so that they agree on a list of files which each shuffles
    before it takes its share. From there on each `worker` draws its own.
    """

    def __init__(
        self,
        stream: Any,
        items_of: Callable[[Any], Iterator[Any]],
        seed: int,
        resumable: bool,
        worker: int = 0,
        repeating: Sequence[Any] = (),  # generators of the stream's own, which reading must leave as they are
    ) -> None:
        self.position = 0
        self.landmark = Landmark(0, None, None, []) if resumable else None
        self._stream, self._items_of, self._seed = stream, items_of, seed
        self._items, self._random = items_of(stream), rng.PrivateRNG(seed, repeating)
        if worker:
            self._items = _seeded_after_the_first(self._items, (seed + worker) % 2**32)
        self._newest = self.landmark  # it becomes `landmark` once it has all of its checks
        self._next_landmark = BLOCK
        self._takes_states = has_state_dict(stream)

    def read(self, count: int) -> list[Any]:
        """Return the next `count` items, or all that are left."""
        with self._random.resumed():
            return list(islice(self._noting_landmarks(), count))

    def _noting_landmarks(self) -> Iterator[Any]:
        while True:
            if self.landmark is not None and self.position == self._next_landmark:
                self._newest = self._new_landmark()
            if not (found := list(islice(self._items, 1))):
                return
            if (newest := self._newest) is not None and self.position - newest.position in _CHECKED:
                newest.checks.append((self.position, compare.checksums(found[0])))
                if len(newest.checks) == len(_CHECKED):
                    self.landmark = newest
            self.position += 1
            yield found[0]

    def _new_landmark(self) -> Landmark:
        self._next_landmark += BLOCK
        if self._takes_states:
            try:
                pickled = pickling.dumps(self._stream.state_dict())
                self._next_landmark += BLOCK * (len(pickled) // _STATE_BYTES_PER_BLOCK)
                return Landmark(self.position, pickle.loads(pickled), rng.get_state(), [])
            except Exception:  # the user's method may raise anything, and training does not depend on it
                logger.debug("The stream's state_dict cannot be saved, so resuming will replay it.", exc_info=True)
                self._takes_states = False
        return Landmark(self.position, None, None, [])

    # Resuming

    def seek(self, bookmark: Bookmark) -> bool:
        """Go from the start to `bookmark`, and return whether the items before it are those of the earlier run.

        A `state_dict` may leave out a shuffle buffer, and would then lose those items. So it is used only if a copy of
        the stream that loads it gives the same items as before. Otherwise the stream is read again from its start.
        """
        landmark = bookmark.landmark
        if landmark is not None and (loaded := self._loaded(landmark)) is not None:
            logger.debug("Resuming the stream from its state_dict of item %d.", landmark.position)
            self._start_at(landmark, loaded)
        elif bookmark.position:
            logger.debug("Resuming the stream by reading %d items again.", bookmark.position)
        checks = [] if landmark is None else [check for check in landmark.checks if check[0] < bookmark.position]
        repeated = self._passes(checks)
        self._skip_to(bookmark.position)
        if landmark is not None:
            self.landmark, self._newest = landmark, None
            self._next_landmark = max(BLOCK, -(-self.position // BLOCK) * BLOCK)
        return repeated

    def _loaded(self, landmark: Landmark) -> Any:
        """Return the stream, or a copy, with the state of `landmark`. None if that state does not bring it there."""
        if landmark.state is None:
            return None

        def load(stream: Any) -> Any:
            stream.load_state_dict(deepcopy(landmark.state))
            return stream

        def goes_on(stream: Any) -> bool:
            trial = StreamReader(stream, self._items_of, self._seed, resumable=False)
            trial._start_at(landmark, stream)
            return trial._passes(landmark.checks)

        try:
            if not goes_on(tried := load(deepcopy(self._stream))):
                logger.debug("After load_state_dict the stream gives other items than it did.")
                return None
            # Some start every later pass from the loaded state too, so the user's own object must not get it.
            keeps_state = goes_on(tried)
        except Exception:  # copying and loading run the user's code, and replaying needs neither
            logger.debug("A copy of the stream could not load its state_dict.", exc_info=True)
            return None
        return load(tried if keeps_state else self._stream)

    def _start_at(self, landmark: Landmark, stream: Any) -> None:
        assert landmark.random_state is not None
        self._stream, self._items, self.position = stream, self._items_of(stream), landmark.position
        with self._random.resumed():
            rng.set_state(landmark.random_state)

    def _passes(self, checks: list[tuple[int, compare.Checksums]]) -> bool:
        """Read up to the last of `checks`, and return whether the items have those checksums."""
        found: list[compare.Checksums] = []
        for position, _ in checks:
            self._skip_to(position)
            found += map(compare.checksums, self._skip_to(position + 1))
        return compare.same_items(found, [expected for _, expected in checks])

    def _skip_to(self, position: int) -> deque[Any]:
        """Read up to `position`, and return the last item if there was one."""
        with self._random.resumed():
            last = deque(islice(self._items, position - self.position), maxlen=1)
        self.position = position
        return last
