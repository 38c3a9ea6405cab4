"""When the next checkpoint is due."""

import math

from .checkpoints.config import CheckpointConfig
from .config import Budget

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60, 1800
_SAVING_SHARE = 0.01
# Even a short stage is saved and validated this many times, unless the saves would be closer than the limits.
_SAVES_PER_STAGE, _FEWEST_STEPS_APART, _FEWEST_SECONDS_APART = 5, 100, 10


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
