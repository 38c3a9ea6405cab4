"""A config file and the command line together, as one request for a run."""

import os
import shlex
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from dalle2_data.files.names import is_pipe
from dalle2_unet.config.decoder import per_unet
from diffusion_core.errors import ConfigError

from ...engine.runtime import half_precision
from ...workflow.config import NO_PRESET, merged
from ...workflow.request import Request
from ..configs.models import DecoderSection, PriorSection
from ..configs.training import TrainDecoderConfig, TrainDiffusionPriorConfig
from .notices import keys_without_effect, no_effect
from .shard_names import shard_pattern
from .starting_point import starting_point
from .tracker import file_to_load, tracker_settings
from .training import decoder_settings, prior_settings


class Translation(NamedTuple):
    request: Request
    out: Path
    notices: list[str]  # What cannot take effect as it is written, and why.


def translate_file(path: Path, request: Request) -> Translation:
    """`request` is what the command line says, and lies on top of the file."""
    if request.get("preset"):
        raise ConfigError("--config_file describes the whole run, so no preset applies. Leave out --preset.")
    kind = TrainDecoderConfig if request.command == "decoder" else TrainDiffusionPriorConfig
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        config = kind.from_json_path(path)
    notices = [str(warning.message) for warning in caught] + list(keys_without_effect(config))
    if isinstance(config, TrainDecoderConfig):
        section: DecoderSection | PriorSection = config.decoder
        has_clip = bool(config.decoder.clip or request.get("clip.pretrained"))
        settings = decoder_settings(config, has_clip, _processes(), notices)
        request = replace(
            request,
            data=request.data or _no_command(shard_pattern(config.data, notices)),
            unets=request.unets or _unets(config),
            device=request.device or _device(config, notices),
        )
    else:
        section, settings = config.prior, prior_settings(config, notices)
        request = replace(request, data=request.data or _no_command(config.data.image_url))
    settings["preset"] = NO_PRESET
    settings["precision"] = _half_precision(request.device) if config.train.amp else "fp32"
    start, loaders = starting_point(section, file_to_load(config.tracker, notices), settings["seed"], notices)
    settings = merged(settings, tracker_settings(config.tracker, notices), start)
    request = replace(request, options=(settings, *request.options), loaders=loaders)
    return Translation(request, Path(config.tracker.data_path).expanduser(), list(dict.fromkeys(notices)))


def _no_command(data: str) -> str:
    """Configs are shared along with their models, so a command in one may come from a stranger."""
    if is_pipe(data):
        raise ConfigError(
            "The config reads its data through a command, which runs only when you type it. "
            f"If you trust it, add it to the command line as DATA: {shlex.quote(data)}"
        )
    return data


def _unets(config: TrainDecoderConfig) -> tuple[int, ...]:
    if config.train.unet_training_mask is None:
        return ()
    mask = per_unet("train.unet_training_mask", config.train.unet_training_mask, len(config.decoder.unets))
    if not any(mask):
        raise ConfigError("train.unet_training_mask leaves no Unet to train. Set one entry to true.")
    return tuple(number for number, trained in enumerate(mask, start=1) if trained)


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _device(config: TrainDecoderConfig, notices: list[str]) -> str | None:
    if "device" not in config.train.model_fields_set:
        return None
    if config.train.device.startswith("cuda") and not torch.cuda.is_available():
        notices.append(no_effect("train.device", "this machine has no CUDA GPU"))
        return None
    if config.train.device.startswith("cuda:") and _processes() > 1:
        notices.append("train.device names one GPU, but each process takes its own.")
        return "cuda"
    return config.train.device


def _half_precision(device: str | None) -> str:
    on_gpu = torch.cuda.is_available() and device != "cpu"
    return half_precision(torch.device("cuda" if on_gpu else "cpu"))
