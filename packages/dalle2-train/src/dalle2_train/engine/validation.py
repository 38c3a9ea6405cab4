"""Running a stage's validator, so that it leaves no trace and its scores compare."""

from collections.abc import Callable, Mapping

from torch import nn

from diffusion_core.pretrained import evaluating

from .engine import Engine
from .seeds import seed_from, seeded

Validate = Callable[[nn.Module], Mapping[str, float]]


def validate_weights(engine: Engine, validate: Validate) -> dict[str, float]:
    """The scores of the EMA weights, and under `online/` those of the online ones."""
    online = validate_module(engine, validate, engine.module) if engine.ema else {}
    scores = validate_module(engine, validate, engine.ema_module)
    return {f"online/{name}": value for name, value in online.items()} | scores


def validate_module(engine: Engine, validate: Validate, module: nn.Module) -> dict[str, float]:
    """In eval mode, and with the same noise each time."""
    seed = seed_from("validation", engine.runtime.process_index)
    with seeded(seed, engine.device), evaluating(module):
        return {name: float(value) for name, value in validate(module).items()}
