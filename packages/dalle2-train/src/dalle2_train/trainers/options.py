"""From a trainer's keywords to its `Setup`."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate import Accelerator

from diffusion_core.errors import ConfigError, unknown_name

from ..engine.config import EngineConfig
from ..engine.launcher import is_on, launched
from ..engine.runtime import Runtime, half_precision, make_runtime

# Listed, so that a new option of the engine is not promised here by accident.
KEYWORDS = {
    *("optimizer", "lr", "wd", "group_wd_params", "betas", "eps", "max_grad_norm"),
    *("warmup_steps", "cosine_decay_max_steps"),
    *("use_ema", "ema_beta", "ema_update_after_step", "ema_update_every"),
    *("amp", "device"),
}
_ACCELERATOR = "accelerator_"
_DEFAULTS: dict[str, Any] = {
    "max_grad_norm": None,
    "ema_beta": 0.9999,
    "ema_update_after_step": 100,
    "ema_update_every": 10,
}


class Setup(NamedTuple):
    """A trainer's options in typed form. It is not public: only the workflow passes one, as `setup=`."""

    runtime: Runtime
    config: EngineConfig | Sequence[EngineConfig]
    """One for all of the trainer's models, or one for each."""
    unet_number: int | None = None
    """The only Unet to train. The others get no engine, and stay on the device where they are."""

    def config_of(self, index: int) -> EngineConfig:
        return self.config if isinstance(self.config, EngineConfig) else self.config[index]


def read_options(
    options: Mapping[str, Any],
    defaults: Mapping[str, Any],
    accelerator: Accelerator | None,
    placed: torch.device,
    models: int = 1,
) -> Setup:
    """With several models, each option of the engine is one value or one per model.

    `placed` is where the model is now. It stays there, unless that is the CPU or another device is named.
    """
    if isinstance(options.get("setup"), Setup):
        return options["setup"]
    if is_on("ACCELERATE_USE_FSDP") or options.get("accelerator_fsdp_plugin"):
        raise ConfigError(
            "A trainer holds its whole model in each process. Launch without FSDP, or shard with "
            "dalle2_train.train(..., shard=True) or the command's --shard."
        )
    known = KEYWORDS | {_ACCELERATOR + name for name in inspect.signature(Accelerator).parameters}
    if unknown := options.keys() - known:
        raise ConfigError(f"The trainer got an {unknown_name('option', min(unknown), known)}")
    own = {name.removeprefix(_ACCELERATOR): value for name, value in options.items() if name not in KEYWORDS}
    rest = _DEFAULTS | dict(defaults) | {name: value for name, value in options.items() if name in KEYWORDS}
    amp, device = rest.pop("amp", False), rest.pop("device", None)
    if isinstance(amp, str):
        raise ConfigError(f"amp is on or off. To choose, give accelerator_mixed_precision={amp!r}.")
    configs = [
        EngineConfig(**{name: _value_for(index, models, name, value) for name, value in rest.items()})
        for index in range(models)
    ]
    if accelerator is None:
        stays = device is None and placed.type != "cpu" and not own.get("cpu") and not launched()
        mixed = own.pop("mixed_precision", None) or os.getenv("ACCELERATE_MIXED_PRECISION", "no")
        runtime = make_runtime(str(mixed), placed if stays else device, **own)
    elif own or (device is not None and torch.device(device).type != accelerator.device.type):
        raise ConfigError("Give either accelerator, or device and accelerator_* options, not both.")
    else:
        runtime = Runtime.of(accelerator)
    if amp and runtime.precision == "fp32":
        runtime = replace(runtime, precision=half_precision(runtime.device))
    return Setup(runtime, configs)


def _value_for(index: int, models: int, name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple) or (name == "betas" and all(map(np.isscalar, value))):
        return value
    if len(value) != models:
        raise ConfigError(f"{name} has {len(value)} values for {models} models. Give one, or one for each.")
    return value[index]
