"""The config of a run that has begun: its own, so that a newer preset changes nothing."""

import re
from dataclasses import replace

from dalle2_clip_adapters import load_clip
from dalle2_data import Source
from diffusion_core.errors import ConfigError

from ..config import RunConfig
from ..folder import RunFolder
from .defaults import defaults
from .hardware import Hardware
from .request import Request
from .settings import Settings, differences, from_paths, lookup
from .widths import Widths, config_of

# Each stage, once begun, fixes the options that match. All others may change from one command to the next.
_FIXED_BY = {
    ".*": r"preset|seed|init_from|data\.(held_out|max_samples|embeddings)|clip(\.pretrained|\.model.*)?",
    "prior": r"prior(\.model.*)?",
    r"vqgan|unet\d+": r"vqgan(\.unets.*|\.model.*)?|--image-size",
    r"unet\d+": r"decoder(\.model.*)?",
}
# What `defaults` must be told again, to plan as it did at first.
_FIRST_CHOICES = ("preset", "data.embeddings", "data.max_samples", "clip.pretrained")


def resumed_config(folder: RunFolder, request: Request, source: Source, hardware: Hardware) -> RunConfig:
    old = folder.config.model_dump(mode="json")
    base = dict(old)
    size = (lookup(old, "decoder.model.image_sizes") or [None])[-1]
    if request.image_size not in (None, size):
        _check_change(folder, "--image-size", size, request.image_size)
        base["decoder"] = _planned_anew(old, request, source, hardware)["decoder"]
    if request.wants_vqgan and not old["vqgan"]:
        base["vqgan"] = _planned_anew(old, request, source, hardware).get("vqgan")
    clip = load_clip(folder.clip) if lookup(old, "clip.pretrained") else None
    config = config_of(request.laid_on(base), Widths.of(source, clip))
    for change in differences(old, config.model_dump(mode="json")):
        _check_change(folder, *change)
    return config


def _planned_anew(old: Settings, request: Request, source: Source, hardware: Hardware) -> Settings:
    """For the parts that the request adds or reshapes."""
    if old["init_from"]:
        raise ConfigError("A decoder that is fine-tuned keeps its size, and gets no new VQGAN.")
    first_choices = from_paths({path: lookup(old, path) for path in _FIRST_CHOICES})
    return defaults(replace(request, options=(*request.options, first_choices)), source, hardware, {})


def _check_change(folder: RunFolder, path: str, was: object, now: object) -> None:
    for stages, fixed in _FIXED_BY.items():
        if re.fullmatch(fixed, path) and any(re.fullmatch(stages, stage) for stage in folder.begun):
            raise ConfigError(
                f"{folder.path} was begun with {_told(path, was)}, and cannot go on with {_told(path, now)}. "
                "Leave that option as it was, or give a new --out."
            )


def _told(path: str, value: object) -> str:
    if value is None:
        return f"no {path}"
    return f"a {path}" if isinstance(value, dict) else f"{path} {value}"
