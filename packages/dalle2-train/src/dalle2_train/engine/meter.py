"""A stage's clock: its seconds and samples over all resumptions, and when a row or a checkpoint is due."""

import math
import time
from collections.abc import Mapping

from diffusion_core.ranks import distributed

from . import ranks
from .config import Budget, CheckpointConfig

_MOST_SECONDS_BETWEEN_ROWS = 10
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60, 1800
_SAVING_SHARE = 0.01
# Even a short stage is saved and validated this many times, unless the saves would be closer than the limits.
_SAVES_PER_STAGE, _FEWEST_STEPS_APART, _FEWEST_SECONDS_APART = 5, 100, 10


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

    def catch_up(self) -> None:
        """Among several ranks, `seconds` is a step old. A row or a checkpoint waits for them all anyway."""
        if distributed():
            (self.seconds,) = ranks.largest(self.now())

    def count(self, step: int, samples: int) -> None:
        """The first step is not charged to the budget: it imports and compiles, which can take minutes."""
        self._own_samples += samples
        if step == self._first_step + 1:
            took = self.now() - self.seconds
            self._origin += took
            self._last_row_at -= ranks.largest(took)[0]  # The reported speed still includes it.

    @property
    def row_overdue(self) -> bool:
        return self.seconds - self._last_row_at >= _MOST_SECONDS_BETWEEN_ROWS

    def row(self, step: int, stats: Mapping[str, float]) -> dict[str, float]:
        """This rank's `stats`, with the losses averaged over all ranks, and the stage's progress."""
        losses = {name: value for name, value in stats.items() if name.endswith("loss")}
        means = ranks.mean_over_samples(losses, self._own_samples)
        samples = sum(ranks.gather([self._own_samples]))
        speed = samples / max(self.seconds - self._last_row_at, 1e-9)
        self.samples += samples
        self._last_row_at, self._own_samples = self.seconds, 0
        return {
            **stats,
            **means,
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


class SaveTimer:
    """Times are the stage's own seconds, on which all ranks agree."""

    def __init__(self, config: CheckpointConfig, budget: Budget, seconds: float) -> None:
        self.budget, self.every_steps, self.every_seconds = budget, config.every_steps, config.every_seconds
        if not (config.every_steps or config.every_seconds):
            if budget.seconds is None:
                self.every_steps = max(math.ceil((budget.steps or 0) / _SAVES_PER_STAGE), _FEWEST_STEPS_APART)
            elif budget.seconds / _SAVES_PER_STAGE < _SHORTEST_INTERVAL:
                self.every_seconds = max(budget.seconds / _SAVES_PER_STAGE, _FEWEST_SECONDS_APART)
        self.saved(seconds, cost=0)

    def saved(self, seconds: float, cost: float) -> None:
        self.saved_at, self.cost = seconds, cost
        affordable = min(max(cost / _SAVING_SHARE, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self.interval = self.every_seconds or affordable

    def due(self, step: int, seconds: float) -> bool:
        if self.every_steps and step % self.every_steps == 0:
            return True
        left = math.inf if self.budget.seconds is None else self.budget.seconds - seconds
        # The end saves anyway, and the last steps are a better use of what little time is left.
        return seconds - self.saved_at >= self.interval and left >= max(self.cost, self.interval / 4)
