"""The line that tells the user how much of the data the cache holds."""

from collections.abc import Sequence

from fastbatch.data.cache.store import Usage


def describe(usages: Sequence[tuple[str, Usage]], limit: int, ranks: int) -> str:
    """Return the line for stores that share a budget of `limit` bytes on each of a node's `ranks`."""
    shares = " and ".join(f"{usage.held:,} of {usage.n:,} {kind} items" for kind, usage in usages)
    line = f"fastbatch: the cache holds {shares}, in {_size(sum(usage.held_bytes for _, usage in usages))}."
    if not any(usage.refused for _, usage in usages):
        return line
    needed = sum(u.n * (u.held_bytes + u.refused_bytes) / max(1, u.held + u.refused) for _, u in usages)
    return f"{line} Its budget is {_size(limit)}{' for each rank' * (ranks > 1)}; all would take about {_size(needed)}."


def _size(size: float) -> str:
    power = min((len(str(int(float(f"{size:.3g}")))) - 1) // 3, 4)
    return f"{size / 1000**power:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[power]}"
