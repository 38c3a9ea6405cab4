"""Shaping a preset's cascade to an image size."""

import copy
import math
import statistics
from typing import Any

from dalle2_data.stats import collect_stats
from diffusion_core.errors import ConfigError

from .spec import Settings, Situation

_MAX_UPSAMPLING = 4
_SIZE_STEP = 16
_PER_UNET = ("unets", "sample_timesteps", "beta_schedule", "use_noise_for_lowres_cond", "random_crop_sizes")


def choose_sizes(preset_sizes: list[int], situation: Situation) -> list[Any]:
    if sizes := situation.option("decoder.model.image_sizes"):
        if situation.image_size or not isinstance(sizes, list):
            raise ConfigError("Give either --image-size, or a list in decoder.model.image_sizes.")
        return sizes
    if situation.image_size:
        return cascade_sizes(preset_sizes[0], situation.image_size)
    # A model that is larger than its data would only learn the blur of upscaling.
    side = statistics.median(
        [min(size) for size in collect_stats(situation.source, 64).sizes] or preset_sizes
    )
    return cascade_sizes(preset_sizes[0], min(preset_sizes[-1], math.ceil(side / _SIZE_STEP) * _SIZE_STEP))


def cascade_sizes(first: int, size: int) -> list[int]:
    """The sizes that lead to `size`, when the first Unet is made for about `first`."""
    sizes = [size if size <= 1.5 * first else first]
    while sizes[-1] < size:
        sizes.append(min(size, sizes[-1] * _MAX_UPSAMPLING))
    return sizes


def with_sizes(decoder: Settings, sizes: list[Any]) -> Settings:
    """A preset's decoder with one Unet per size. Its last upsampler serves for any beyond its own."""

    def one_per_size(entries: list[Any]) -> list[Any]:
        return [copy.deepcopy(entries[min(i, len(entries) - 1)]) for i in range(len(sizes))]

    model = decoder["model"] | {"image_sizes": sizes}
    for name in _PER_UNET:
        if isinstance(model.get(name), list):
            model[name] = one_per_size(model[name])
    if crops := model.get("random_crop_sizes"):
        model["random_crop_sizes"] = [
            crop if crop and crop < short_side(size) else None
            for crop, size in zip(crops, sizes, strict=True)
        ]
    return {"model": model, "train": one_per_size(decoder["train"])}


def short_side(size: Any) -> int:
    """Of a side or a [height, width] pair. Anything else gives 0, and is refused with the whole config."""
    sides = size if isinstance(size, list) else [size]
    return min(sides, default=0) if all(isinstance(side, int) for side in sides) else 0
