"""The learning rate as a function of where training stands, so that there is no state to resume."""

import math

from .config import EngineConfig

WARMUP_SHARE = 0.03


def learning_rate(
    config: EngineConfig, step: int, spent: float | None, ended: tuple[int, float] | None = None
) -> float:
    """The rate of the update after `step` earlier ones; `spent` is the share of the budget, if any.

    `ended` is the step, and the share of this budget, at which a smaller budget ran out. A rate that fell
    with that budget warms up again.
    """
    warmup = _warmup(config, step, spent)
    if config.cosine_decay_max_steps is not None:
        fallen = min(step / config.cosine_decay_max_steps, 1.0)
        return config.lr * warmup * (1 + math.cos(math.pi * fallen)) / 2
    if spent is None or config.decay_share == 0:
        return config.lr * warmup
    if ended is not None:
        last_step, last_spent = ended
        if step >= last_step and last_spent < 1:
            spent_of_addition = max(spent - last_spent, 0) / (1 - last_spent)
            warmup = min(warmup, _warmup(config, step - last_step, spent_of_addition))
    return config.lr * warmup * min((1 - spent) / config.decay_share, 1.0)


def _warmup(config: EngineConfig, step: int, spent: float | None) -> float:
    if config.warmup_steps is not None:
        return min((step + 1) / max(config.warmup_steps, 1), 1.0)
    return 1.0 if spent is None else min(spent / WARMUP_SHARE, 1.0)
