"""The config of a run that has begun: its own, so that a newer preset changes nothing."""

import re
from collections.abc import Callable

from diffusion_core.errors import ConfigError

from ..config import RunConfig
from ..folder import RunFolder
from .request import Request
from .settings import Settings, differences, lookup
from .widths import Widths, config_of

# Each stage, once begun, fixes the options that match. All others may change from one command to the next.
_FIXED_BY = {
    ".*": r"preset|seed|init_from|data\.(held_out|max_samples|embeddings)|clip(\.pretrained|\.model.*)?",
    "prior": r"prior(\.model.*)?",
    r"vqgan|unet\d+": r"vqgan(\.unets.*|\.model.*)?|--image-size",
    r"unet\d+": r"decoder(\.model.*)?",
}


def resumed_config(
    folder: RunFolder, request: Request, widths: Widths, defaults: Callable[[], Settings]
) -> RunConfig:
    """`defaults` gives the parts that the request adds or reshapes."""
    old = folder.config.model_dump(mode="json")
    base = dict(old)
    size = (lookup(old, "decoder.model.image_sizes") or [None])[-1]
    if request.image_size not in (None, size):
        _check_change(folder, "--image-size", size, request.image_size)
        base["decoder"] = defaults()["decoder"]
    if not old["vqgan"] and (request.command == "vqgan" or request.get("vqgan")):
        base["vqgan"] = defaults().get("vqgan")
    config = config_of(request.laid_on(base), widths)
    for change in differences(old, config.model_dump(mode="json")):
        _check_change(folder, *change)
    return config


def _check_change(folder: RunFolder, path: str, was: object, now: object) -> None:
    for stages, fixed in _FIXED_BY.items():
        if re.fullmatch(fixed, path) and any(re.fullmatch(stages, stage) for stage in folder.begun):
            raise ConfigError(
                f"{folder.path} was begun with {_told(path, was)}, and cannot go on with {_told(path, now)}. "
                "Leave that option as it was, or give a new --out."
            )


def _told(path: str, value: object) -> str:
    return f"no {path}" if value is None else f"a {path}" if isinstance(value, dict) else f"{path} {value}"
