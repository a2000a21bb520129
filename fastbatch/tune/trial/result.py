"""The measurements of one trial on one rank."""

from dataclasses import dataclass, field, replace


@dataclass
class TrialResult:
    """The time and the number of items of each step in a trial."""

    steps: list[dict[str, float]] = field(default_factory=list)  # seconds by phase; "callbacks/Name" is one callback's
    items: list[int] = field(default_factory=list)  # in each step
    digests: list[list[int]] = field(default_factory=list)  # a checksum of each item in the first few steps
    batch_bytes: int = 0
    available_memory: int = 0  # bytes at the end of the trial, while the workers were still running

    def select(self, steps: slice) -> "TrialResult":
        """Return a copy that holds only some of the steps."""
        return replace(self, steps=self.steps[steps], items=self.items[steps])

    def after_warmup(self, workers: int = 0) -> "TrialResult":
        """Return a copy without the first steps, which fill caches or use batches that workers had built ahead."""
        kept = len(self.steps) - max(1, len(self.steps) // 3, min(2 * workers, len(self.steps) // 2))
        if 0 < workers <= kept:
            kept -= kept % workers  # workers deliver in bursts, so count the same number of batches from each
        return self.select(slice(-kept, None))

    def seconds(self, phase: str = "") -> float:
        """Return the mean seconds a step spends in phases whose names start with `phase`: by default, in all."""
        return sum(s for step in self.steps for name, s in step.items() if name.startswith(phase)) / len(self.steps)

    @property
    def items_per_second(self) -> float:
        """The mean speed of this rank."""
        return sum(self.items) / len(self.items) / self.seconds()
