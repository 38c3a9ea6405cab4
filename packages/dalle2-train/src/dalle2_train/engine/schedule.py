"""The learning rate as a function of where training stands, so that there is no state to resume."""

import math

from .config import EngineConfig


def learning_rate(
    config: EngineConfig, step: int, spent: float | None, ended: tuple[int, float] | None = None
) -> float:
    """The rate of the update after `step` earlier ones; `spent` is the share of the budget, if any.

    `ended` is the step, and the share of this budget, at which a smaller budget ran out. A rate that fell
    with that budget warms up again.
    """
    warmup = _warmup(config, step, spent)
    fell = config.decay != "constant" and config.decay_share > 0 and config.decay_steps is None
    if fell and ended and spent is not None and step >= ended[0] and ended[1] < 1:
        warmup = min(warmup, _warmup(config, step - ended[0], max(spent - ended[1], 0) / (1 - ended[1])))
    return config.lr * warmup * _decay(config, step, spent)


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
        fallen = 0.0 if spent is None or not config.decay_share else 1 - (1 - spent) / config.decay_share
    fallen = min(max(fallen, 0.0), 1.0)
    height = 1 - fallen if config.decay == "linear" else (1 + math.cos(math.pi * fallen)) / 2
    return config.final_lr_share + (1 - config.final_lr_share) * height
