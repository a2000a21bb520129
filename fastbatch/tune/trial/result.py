"""What a trial has measured."""

from dataclasses import dataclass, field, replace


@dataclass
class Run:
    """The steps of a trial."""

    laps: list[dict[str, float]] = field(default_factory=list)  # "callbacks/Name" is the part of one callback
    rows: list[int] = field(default_factory=list)
    digests: list[list[int]] = field(default_factory=list)  # of the items in the first few steps
    batch_bytes: int = 0
    spare_memory: int = 0  # at the end, while the workers were still running

    def part(self, steps: slice) -> "Run":
        """Some of the steps."""
        return replace(self, laps=self.laps[steps], rows=self.rows[steps])

    def warm(self, workers: int = 0) -> "Run":
        """Without the warm-up, in which workers also get ahead. They deliver in bursts, so whole rounds are kept."""
        kept = len(self.laps) - max(1, len(self.laps) // 3, min(2 * workers, len(self.laps) // 2))
        return self.part(slice(-(kept - kept % workers if 0 < workers <= kept else kept), None))

    def seconds(self, phase: str = "") -> float:
        """The mean time in a step of `phase` and its parts, or of the whole step."""
        return sum(s for lap in self.laps for name, s in lap.items() if name.startswith(phase)) / len(self.laps)

    @property
    def rate(self) -> float:
        """Items a second."""
        return sum(self.rows) / len(self.rows) / self.seconds()
