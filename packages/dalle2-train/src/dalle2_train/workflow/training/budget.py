"""How long each stage trains."""

import math
from collections.abc import Mapping, Sequence

from ...engine.config import Budget
from ..config import RunConfig

# However small the data, a cap on epochs leaves a stage the steps that its optimizer needs to settle.
_FEWEST_CAPPED_STEPS = 300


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
