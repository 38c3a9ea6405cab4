"""The learning rate as a function of where training stands, so that there is no state to resume."""

import math

from .config import EngineConfig


def learning_rate(config: EngineConfig, step: int, spent: float | None) -> float:
    """The rate of the update after `step` earlier ones; `spent` is the share of the budget, if any."""
    return config.lr * _warmup(config, step, spent) * _decay(config, step, spent)


def _warmup(config: EngineConfig, step: int, spent: float | None) -> float:
    if config.warmup_steps is not None:
        return min(1.0, (step + 1) / max(config.warmup_steps, 1))
    if spent is None or spent >= config.warmup_share:
        return 1.0
    return spent / config.warmup_share


def _decay(config: EngineConfig, step: int, spent: float | None) -> float:
    if config.decay == "constant":
        return 1.0
    if config.decay_steps is not None:
        fallen = step / config.decay_steps
    else:
        fallen = 0.0 if spent is None else 1 - (1 - spent) / config.decay_share
    fallen = min(max(fallen, 0.0), 1.0)
    height = 1 - fallen if config.decay == "linear" else (1 + math.cos(math.pi * fallen)) / 2
    return config.final_lr_share + (1 - config.final_lr_share) * height
