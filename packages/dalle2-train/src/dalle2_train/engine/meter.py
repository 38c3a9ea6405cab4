"""A stage's seconds and samples over all its resumptions, and the rows of metrics made of them."""

import time
from collections.abc import Mapping

from . import ranks
from .config import Budget

_MOST_SECONDS_BETWEEN_ROWS = 10


class Meter:
    """The loop sets `seconds` after each step, to a time on which all ranks agree."""

    def __init__(self, budget: Budget, step: int, seconds: float, samples: int) -> None:
        self.budget, self.seconds, self.samples = budget, seconds, samples
        self._first_step, self._first_seconds = step, seconds
        self._origin = time.monotonic() - seconds
        self._last_row_at = seconds
        self._own_samples = 0  # Of this rank, since the last row.

    def now(self) -> float:
        """The stage's seconds by this rank's own clock."""
        return time.monotonic() - self._origin

    def count(self, step: int, samples: int) -> None:
        """The first step of each call is free: it imports and compiles, which can outlast the warm-up."""
        self._own_samples += samples
        if step == self._first_step + 1:
            took = self.now() - self.seconds
            self._origin += took
            self._last_row_at -= ranks.largest(took)[0]  # Its speed is still the true one.

    @property
    def row_overdue(self) -> bool:
        return self.seconds - self._last_row_at >= _MOST_SECONDS_BETWEEN_ROWS

    def row(self, step: int, stats: Mapping[str, float]) -> dict[str, float]:
        """This rank's `stats`, with the losses averaged over all ranks, and the stage's progress."""
        losses = [name for name in stats if name.endswith("loss")]
        own = self._own_samples
        samples, *sums = ranks.total(own, *(stats[name] * own for name in losses))
        speed = samples / max(self.seconds - self._last_row_at, 1e-9)
        self.samples += int(samples)
        self._last_row_at, self._own_samples = self.seconds, 0
        return {
            **stats,
            **{name: total / samples for name, total in zip(losses, sums, strict=True)},
            "samples": self.samples,
            "samples_per_second": speed,
            "seconds": self.seconds,
            "seconds_left": self._seconds_left(step),
            "progress": self.budget.spent(step, self.seconds),
        }

    def _seconds_left(self, step: int) -> float:
        limits = [] if self.budget.seconds is None else [self.budget.seconds - self.seconds]
        if self.budget.steps is not None:
            pace = (self.seconds - self._first_seconds) / (step - self._first_step)
            limits.append((self.budget.steps - step) * pace)
        return max(min(limits), 0.0)
