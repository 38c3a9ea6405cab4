"""How long each stage trains, and how often it stops to be validated and saved."""

import math
from collections.abc import Mapping, Sequence

from ...engine.checkpoints.config import CheckpointConfig
from ...engine.config import Budget
from ..config import RunConfig

# However small the data, a cap on epochs leaves a stage the steps that its optimizer needs to settle.
_FEWEST_CAPPED_STEPS = 300
_LOOKS = 5
_FEWEST_STEPS_BETWEEN_LOOKS = 100
# From the second figure on, the engine's own timer looks often enough.
_SECONDS_BETWEEN_LOOKS = (10, 60)


def stage_budget(
    config: RunConfig, stages: Sequence[str], stage: str, spent: Mapping[str, float], samples: float
) -> Budget:
    """Under `minutes`, a stage gets its share of what the command's `stages` before it left.

    `spent` has the seconds of the finished stages; `samples` is one process's part of the training data.
    """
    own = config.stages[stage]
    per_epoch = samples / own.batch_size
    steps = own.steps
    if own.epochs:
        of_epochs = math.ceil(own.epochs * per_epoch)
        steps = min(steps or of_epochs, of_epochs)
    if config.minutes is None:
        return Budget(steps=steps or config.steps)
    if own.max_epochs and not steps:
        steps = max(round(own.max_epochs * per_epoch), _FEWEST_CAPPED_STEPS)
    place = stages.index(stage)
    left = config.minutes * 60 - sum(spent.get(name, 0) for name in stages[:place])
    share = own.share / sum(config.stages[name].share for name in stages[place:])
    # The floor gives even a starved stage its first step, so that the run ends whole.
    return Budget(steps=steps, seconds=max(left * share, 1e-3))


def with_enough_looks(checkpoints: CheckpointConfig, budget: Budget) -> CheckpointConfig:
    """Even a short stage gets a few validations and sample pictures, unless the user has said when."""
    if checkpoints.every_seconds or checkpoints.every_steps:
        return checkpoints
    if budget.seconds is None:
        steps = math.ceil((budget.steps or 0) / _LOOKS)
        return checkpoints.replace(every_steps=max(steps, _FEWEST_STEPS_BETWEEN_LOOKS))
    shortest, longest = _SECONDS_BETWEEN_LOOKS
    seconds = max(budget.seconds / _LOOKS, shortest)
    return checkpoints.replace(every_seconds=seconds) if seconds < longest else checkpoints
