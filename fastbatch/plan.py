"""The plan of a pass, which is a list of global batches, and each rank's slice of them. Index arithmetic only."""

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


def derive_seed(*parts: int | str) -> int:
    """Return a 32-bit seed that depends on all of `parts` and on nothing else."""
    return int.from_bytes(hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=4).digest(), "little")


def item_seeds(seed: int, start: int, stop: int) -> list[int]:
    """Return one 32-bit seed for each of the positions `start:stop` in the pass that has `seed`."""
    # SplitMix64's output function, applied to (seed, position).
    z = (np.arange(start, stop, dtype=np.uint64) + np.uint64(seed << 32)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    seeds: list[int] = (z >> np.uint64(32)).tolist()
    return seeds


def item_order(n: int, seed: int, shuffle: bool) -> NDArray[np.int64]:
    """Return the indices below `n`, in the order of one pass."""
    return np.random.default_rng(seed).permutation(n) if shuffle else np.arange(n)


def count_batches(n: int, bs: int, drop_last: bool, min_tail: int = 1) -> int:
    """Return the number of batches in `n` items, when a tail of fewer than `min_tail` joins the batch before it."""
    full, tail = divmod(n, bs)
    tail_is_a_batch = not drop_last and tail > 0 and (tail >= min_tail or full == 0)
    return full + tail_is_a_batch


def batch_bounds(n: int, bs: int, drop_last: bool, min_tail: int = 1) -> NDArray[np.int64]:
    """Return the position at which each batch starts, followed by the end of the last."""
    bounds = np.arange(count_batches(n, bs, drop_last, min_tail) + 1) * bs
    if not drop_last:
        bounds[-1] = n
    return bounds


def rank_slice(start: int, stop: int, rank: int, world: int, at_least: int = 1) -> tuple[int, int]:
    """Return the start and the end of the slice that `rank` gets of positions `start:stop`.

    Low ranks take the remainder, and high ranks stay empty rather than get fewer than `at_least`:

        7 items, 3 ranks               0 0 0 1 1 2 2
        5 items, 3 ranks, at_least=2   0 0 0 1 1
    """
    active_ranks = max(1, min(world, (stop - start) // at_least))
    if rank >= active_ranks:
        return stop, stop
    size, extra = divmod(stop - start, active_ranks)
    first = start + rank * size + min(rank, extra)
    return first, first + size + (rank < extra)


@dataclass(frozen=True)
class Shard:
    """Says which `rank` this is of the `world` ranks that share a pass, and what `bs` counts."""

    rank: int = 0
    world: int = 1
    split: bool = False  # the training batch size counts the items of all ranks, not of one

    def global_bs(self, bs: int) -> int:
        """Return the number of items of all ranks in one training step."""
        return bs if self.split else bs * self.world

    def local_bs(self, bs: int) -> int:
        """Return the number of items of the busiest rank in one training step."""
        return -(-bs // self.world) if self.split else bs

    def check_bs(self, bs: int) -> None:
        """Refuse a global batch that would leave some rank without an item in every step."""
        if self.global_bs(bs) < self.world:
            raise ValueError(
                f"bs={bs} with split_batches=True cannot be shared among {self.world} processes. "
                f"Use bs>={self.world}, fewer processes or split_batches=False."
            )

    def no_batches_error(self, n: int, bs: int) -> ValueError:
        """Return the error for a training set of `n` items that fills no global batch."""
        if n == 0:
            return ValueError(
                "The training set has 0 items, so an epoch would have no batches. Check the source and split."
            )
        cause = f"the training set has {n} items and drop_last=True, so an epoch would have no batches."
        if self.global_bs(bs) == bs:
            return ValueError(f"bs={bs}, but {cause} Use bs<={n} or drop_last=False.")
        remedies = [f"bs<={n // self.world}"] if n >= self.world else []
        if bs <= n:
            remedies.append("split_batches=True")
        return ValueError(
            f"bs={bs} on {self.world} processes makes a global batch of {self.global_bs(bs)}, but {cause} "
            f"Use {' or '.join([*remedies, 'drop_last=False'])}."
        )


@dataclass(frozen=True)
class Plan:
    """The global batches of one pass: batch `i` holds `order[bounds[i]:bounds[i + 1]]`."""

    order: NDArray[Any]
    bounds: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def span(self, batch: int) -> tuple[int, int]:
        """Return the start and the end of a batch in `order`. A batch past the last one is empty."""
        last = len(self.bounds) - 1
        return self.bounds.item(min(batch, last)), self.bounds.item(min(batch + 1, last))

    def digest(self) -> str:
        """Return a hash that is equal for equal plans, in any process."""
        order = repr(self.order.tolist()).encode() if self.order.dtype == object else self.order.tobytes()
        return hashlib.sha1(order + self.bounds.tobytes(), usedforsecurity=False).hexdigest()
