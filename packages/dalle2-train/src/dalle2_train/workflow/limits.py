"""Refusing absurd sizes before anything is made: by a stated limit, or by an estimate of memory."""

import math
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from diffusion_core.errors import ConfigError

from ..engine.memory import state_bytes
from ..stages.spec import Footprint, Training

if TYPE_CHECKING:
    from torch import nn

# The largest value of each option whose dotted path, without list indices, ends so. The first match holds.
LIMITS = {
    "seed": 2**64 - 1,
    "workers": 256,
    "index_width": 18,
    "minutes": 10**7,
    "batch_size": 10**6,
    "lora": 1024,
    "prior_num_samples": 1000,
    "tuning.ratio": 1000,
    "tuning.samples": 100_000,
    "evaluation.pictures": 10_000,
    "evaluation.prompts": 10_000,
    "*cond_scale": 1000,
    "*timesteps": 100_000,
    "*depth": 1000,
    "*layers": 1000,
    "num_resnet_blocks": 1000,
    "*kernel_size*": 255,
    "*image_size*": 16_384,
    "*_len": 16_384,
    "num_*_embeds": 16_384,
    "model.*": 10**6,
}
ANY_NUMBER, LONGEST_LIST = 10**12, 256

_BYTES = 4
_VALUES_PER_PIXEL = 50  # What even the narrowest network keeps for its backward pass.


def check_limits(settings: Any, path: str = "") -> None:
    """Takes a layer of options as it was given, because validating an absurd one can itself take for ever."""
    if isinstance(settings, list):
        if len(settings) > LONGEST_LIST and path != "tuning.prompts":
            raise ConfigError(f"{path} has {len(settings):,} entries, but may have at most {LONGEST_LIST}.")
        settings = dict(enumerate(settings))
    if isinstance(settings, Mapping):
        for key, value in settings.items():
            check_limits(value, f"{path}.{key}" if path else str(key))
        return
    names = "".join(f".{name}" for name in path.split(".") if not name.isdecimal())
    limit = next((most for end, most in LIMITS.items() if fnmatchcase(names, f"*.{end}")), ANY_NUMBER)
    # Text is read as a number where one is expected. Elsewhere, digits may be a name.
    if isinstance(settings, str) and limit != ANY_NUMBER and not names.endswith("identity"):
        with suppress(ValueError):
            settings = float(settings)
    if isinstance(settings, int | float) and limit < abs(settings) < math.inf:
        raise ConfigError(f"{path} is {settings!r:.30}, but may be at most {limit:,}. Give a smaller value.")


def check_memory(
    stage: str,
    option: str,
    footprint: Footprint,
    training: Training,
    lora: bool,
    memory: float,
    shards: int = 1,
) -> None:
    """The estimates are lower bounds, so whatever is refused here could not have run.

    `option` is the path of `training`, and `memory` the bytes of one process's device.
    """
    model = state_bytes(footprint.module, None if lora else training, shards)
    data = _BYTES * training.batch_size * footprint.pixels_read * 3
    at_once = min(training.max_batch_size or 1, training.batch_size)  # Else the run fits it to the memory.
    activations = (
        _BYTES * at_once * (footprint.pixels_computed * _VALUES_PER_PIXEL + _widths(footprint.module))
    )
    if model + data + activations <= memory:
        return
    if model > memory:
        weights = sum(weight.numel() for weight in footprint.module.parameters())
        remedy = f"It has {weights:,} parameters. Use a smaller model, --lora with --from, or --shard."
    elif model + data > memory or at_once == 1:
        remedy = f"Lower {option}.batch_size, which is {training.batch_size:,}, or the image size."
    else:
        remedy = f"Lower {option}.batch_size, or set {option}.max_batch_size below {at_once:,}."
    needed = (model + data + activations) / 1e9
    raise ConfigError(
        f"Training {stage} takes at least {needed:,.1f} GB of memory, and there are {memory / 1e9:.1f} GB. "
        + remedy
    )


def _widths(module: "nn.Module") -> int:
    """Each linear layer gives at least one vector for each sample."""
    return sum(getattr(layer, "out_features", 0) for layer in module.modules())
