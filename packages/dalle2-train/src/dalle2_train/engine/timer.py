"""When the next checkpoint is due."""

import math

from .checkpoints.config import CheckpointConfig
from .config import Budget

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 60, 1800
_SAVING_SHARE = 0.01


class SaveTimer:
    """Times are the stage's own seconds, on which all ranks agree."""

    def __init__(self, config: CheckpointConfig, budget: Budget, seconds: float) -> None:
        self.config, self.budget = config, budget
        self.saved(seconds, cost=0)

    def saved(self, seconds: float, cost: float) -> None:
        self.saved_at, self.cost = seconds, cost
        affordable = min(max(cost / _SAVING_SHARE, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        self.interval = self.config.every_seconds or affordable

    def due(self, step: int, seconds: float) -> bool:
        if self.config.every_steps and step % self.config.every_steps == 0:
            return True
        left = math.inf if self.budget.seconds is None else self.budget.seconds - seconds
        # The end saves anyway, and the last steps are a better use of what little time is left.
        return seconds - self.saved_at >= self.interval and left >= max(self.cost, self.interval / 4)
