"""Refusing absurd sizes before anything is made: by a stated limit, or by an estimate of memory."""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from diffusion_core.errors import ConfigError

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

_CGROUP_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_BYTES = 4
_STATE_COPIES = {"adamw": 3, "muon": 2}  # The gradient and the optimizer's moments.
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
    stage: str, option: str, footprint: Footprint, training: Training, lora: bool, memory: float
) -> None:
    """The estimates are lower bounds, so whatever is refused here could not have run.

    `option` is the path of `training`, and `memory` the bytes of one process's device.
    """
    weights = sum(weight.numel() for weight in footprint.module.parameters())
    trained = sum(weight.numel() for weight in footprint.module.parameters() if weight.requires_grad)
    copies = 0 if lora else _STATE_COPIES[training.optimizer] + training.use_ema
    model = _BYTES * (weights + trained * copies)
    data = _BYTES * training.batch_size * footprint.pixels_read * 3
    at_once = min(training.max_batch_size or training.batch_size, training.batch_size)
    activations = (
        _BYTES * at_once * (footprint.pixels_computed * _VALUES_PER_PIXEL + _widths(footprint.module))
    )
    if model + data + activations <= memory:
        return
    if model > memory:
        remedy = f"It has {weights:,} parameters. Use a smaller model, or --lora with --from."
    elif model + data > memory or at_once == 1:
        remedy = f"Lower {option}.batch_size, which is {training.batch_size:,}, or the image size."
    else:
        remedy = f"Lower {option}.batch_size, or set {option}.max_batch_size below {at_once:,}."
    needed = (model + data + activations) / 1e9
    raise ConfigError(
        f"Training {stage} takes at least {needed:,.1f} GB of memory, and there are {memory / 1e9:.1f} GB. "
        + remedy
    )


def host_memory() -> float:
    """In bytes. A container may be allowed less than its machine has."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # Without a limit, it holds "max".
            sizes.append(int(Path(file).read_text()))
    return min(sizes)


def _widths(module: "nn.Module") -> int:
    """Each linear layer gives at least one vector for each sample."""
    return sum(getattr(layer, "out_features", 0) for layer in module.modules())
