"""From a trainer's keywords to an Accelerator and one `EngineConfig` per model."""

import inspect
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from accelerate import Accelerator

from diffusion_core.errors import ConfigError, unknown_name

from ..engine.config import EngineConfig, Precision
from ..engine.hardware import has_fast_bf16, launched, make_accelerator

# A trainer has no budget to take shares of: its schedule is in steps.
_BUDGET_OPTIONS = {"warmup_share", "decay", "decay_share", "decay_steps"}
_KEYWORDS = {*EngineConfig.model_fields, "cosine_decay_max_steps", "amp", "device"} - _BUDGET_OPTIONS
KEYWORDS = _KEYWORDS
_DEFAULTS = {"max_grad_norm": None, "ema_beta": 0.9999, "ema_update_after_step": 100, "ema_update_every": 10}


class Setup(NamedTuple):
    accelerator: Accelerator
    precision: Precision | None
    configs: list[EngineConfig]


def read_options(
    options: Mapping[str, Any], accelerator: Accelerator | None, placed: torch.device, models: int = 1
) -> Setup:
    """With several models, each option of the engine is one value or one per model.

    `placed` is where the model is now. It stays there, unless that is the CPU or another device is named.
    """
    own = {k.removeprefix("accelerator_"): v for k, v in options.items() if k.startswith("accelerator_")}
    rest = {**_DEFAULTS, **{k: v for k, v in options.items() if not k.startswith("accelerator_")}}
    for name in rest.keys() - _KEYWORDS:
        raise ConfigError(f"The trainer got an {unknown_name('option', name, _KEYWORDS)}")
    amp, device = rest.pop("amp", False), rest.pop("device", None)
    configs = [
        _config({name: _value_for(index, models, name, value) for name, value in rest.items()})
        for index in range(models)
    ]
    if accelerator is None:
        stays = device is None and placed.type != "cpu" and not own.get("cpu") and not launched()
        accelerator = _own_accelerator(own, placed if stays else device)
    elif own or (device is not None and torch.device(device).type != accelerator.device.type):
        raise ConfigError("Give either accelerator, or device and accelerator_* options, not both.")
    return Setup(accelerator, _precision(amp, accelerator), configs)


def _own_accelerator(options: dict[str, Any], device: Any) -> Accelerator:
    precision: Any = options.pop("mixed_precision", None) or os.getenv("ACCELERATE_MIXED_PRECISION", "no")
    known = inspect.signature(Accelerator).parameters
    for name in options.keys() - known.keys():
        choices = [f"accelerator_{each}" for each in known]
        raise ConfigError(f"The trainer got an {unknown_name('option', f'accelerator_{name}', choices)}")
    return make_accelerator(precision, device, **options)


def _precision(amp: Any, accelerator: Accelerator) -> Precision | None:
    if isinstance(amp, str):
        return cast(Precision, amp)
    if not amp or accelerator.mixed_precision != "no":
        return None
    old_gpu = accelerator.device.type == "cuda" and not has_fast_bf16(accelerator.device)
    return "fp16" if old_gpu else "bf16"


def _value_for(index: int, models: int, name: str, value: Any) -> Any:
    if not isinstance(value, list | tuple) or (name == "betas" and all(np.isscalar(v) for v in value)):
        return value
    if len(value) != models:
        raise ConfigError(f"{name} has {len(value)} values for {models} models. Give one, or one for each.")
    return value[index]


def _config(options: dict[str, Any]) -> EngineConfig:
    steps = options.pop("cosine_decay_max_steps", None)
    return EngineConfig(**options, decay="constant" if steps is None else "cosine", decay_steps=steps)
