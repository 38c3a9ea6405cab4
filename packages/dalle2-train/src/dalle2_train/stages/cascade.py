"""Shaping the decoder's section of a preset: its sizes, and what it keeps of a decoder that is given."""

import copy
import math
import statistics
from typing import Any

from pydantic import Field

from dalle2_data.stats import collect_stats
from dalle2_unet.config import DecoderConfig
from dalle2_unet.config.decoder import Size
from diffusion_core.config import Config
from diffusion_core.errors import ConfigError

from ..layout import DECODER
from ..sizes import ImageSize, shown, sides
from .spec import Settings, Situation

_MAX_UPSAMPLING = 4
_SIZE_STEP = 16
_SIDE_MULTIPLE = 8  # What the presets' Unets need.
_PER_UNET = ("unets", "sample_timesteps", "beta_schedule", "use_noise_for_lowres_cond", "random_crop_sizes")
# The option behind each field of a `StagePlan`.
PLANNED = {
    "image_sizes": "size",
    "vae": "vae",
    "beta_schedule": "beta_schedule",
    "scheduler": "scheduler",
    "learned_variance": "learned_variance",
    "p2_loss_weight_gamma": "p2_loss_weight_gamma",
    "sample_timesteps": "sample_timesteps",
    "use_dynamic_thres": "use_dynamic_thres",
    "random_crop_sizes": "crop_size",
    "use_blur_for_lowres_cond": "blur_lowres",
    "use_noise_for_lowres_cond": "noise_lowres",
    "use_bicubic_for_lowres_cond": "bicubic_lowres",
}


class CascadeSizes(Config):
    """The preset is fitted to the sizes, so they are checked before the rest."""

    image_sizes: tuple[Size, ...] = Field(min_length=1)


def new_cascade(decoder: Settings, situation: Situation) -> Settings:
    """A preset's decoder, at the sizes that were asked for or that suit the data."""
    designed = decoder["model"]["image_sizes"]
    in_latents = situation.vae and situation.option("vqgan.unets") in (None, [1])
    downscale = situation.vae.downscale if situation.vae and in_latents else 1
    decoder = with_sizes(decoder, _choose_sizes(designed, downscale, situation))
    if situation.vae:
        # Latents are not clamped, and an estimate from predicted noise is wild at the noisiest steps.
        decoder["model"]["predict_x_start_for_latent_diffusion"] = True
    first = decoder["model"]["unets"][0]
    if in_latents and min(sides(decoder["model"]["image_sizes"][0])) // downscale < designed[0]:
        first["patch_size"] = 1  # The autoencoder has shrunk the image enough.
    for unet in () if situation.has_text else decoder["model"]["unets"]:
        unet["cond_on_text_encodings"] = False  # Every kind of network has this option.
    if not (situation.has_clip or situation.uses_stored_embeddings):
        decoder["model"] |= {"unconditional": True, "standardize_embeds": False}
    return decoder


def inherited_cascade(decoder: Settings, situation: Situation) -> Settings:
    """The decoder of `--from`, with the preset's way of training it."""
    model = copy.deepcopy(situation.origin[DECODER])
    if situation.adapts:
        model |= {"unconditional": False, "standardize_embeds": True}
        model["unets"][0]["cond_on_image_embeds"] = True
    trainings = _one_each(decoder["train"], len(model["unets"]))
    if not situation.grows:
        return {"model": model, "train": trainings}
    if not situation.adapts:
        trainings = [training | {"frozen": True} for training in trainings]
    old = DecoderConfig.model_validate(model)
    sizes = [list(plan.size) for plan in old.stages]
    added = with_sizes(situation.fresh[DECODER], sizes + _sizes_above(sizes[-1], situation.image_size))
    grown = _with_upsamplers(old, DecoderConfig.model_validate(added["model"]))
    return {"model": grown.model_dump(mode="json"), "train": trainings + added["train"][len(sizes) :]}


def cascade_sizes(first: int, size: ImageSize, multiple: int = _SIDE_MULTIPLE) -> list[ImageSize]:
    """The sizes that lead to `size`, when the first Unet is made for a side of about `first`.

    All have the same shape, because an upsampler would otherwise learn to stretch.
    """
    height, width = sides(size)
    if math.sqrt(height * width) <= 1.5 * first:
        return [size]
    if height == width:
        return [first, *_sizes_above(first, size)]
    unit = [side // math.gcd(height, width) * multiple for side in (height, width)]
    times = max(round(first / math.sqrt(math.prod(unit))), 1)
    start = [side * times for side in unit]
    return [start, *_sizes_above(start, size)] if start[0] < height else [size]


def with_sizes(decoder: Settings, sizes: list[Any]) -> Settings:
    """A preset's decoder with one Unet per size. Its last upsampler serves for any beyond its own."""
    model = decoder["model"] | {"image_sizes": sizes}
    for name in _PER_UNET:
        if isinstance(model.get(name), list):
            model[name] = _one_each(model[name], len(sizes))
    if crops := model.get("random_crop_sizes"):
        model["random_crop_sizes"] = [
            crop if crop and crop < min(sides(size)) else None
            for crop, size in zip(crops, sizes, strict=True)
        ]
    return decoder | {"model": model, "train": _one_each(decoder["train"], len(sizes))}


def _choose_sizes(designed: list[int], downscale: int, situation: Situation) -> list[Any]:
    """The first Unet was designed for a number of positions, which in latents make a larger image."""
    if sizes := situation.option("decoder.model.image_sizes"):
        if situation.image_size or not isinstance(sizes, list):
            raise ConfigError("Give either --image-size, or a list in decoder.model.image_sizes.")
        return CascadeSizes(image_sizes=tuple(sizes)).to_dict()["image_sizes"]
    first, multiple = designed[0] * downscale, _SIDE_MULTIPLE * downscale
    if situation.image_size:
        return cascade_sizes(first, situation.image_size, multiple)
    # A model that is larger than its data would only learn the blur of upscaling.
    side = statistics.median([min(size) for size in collect_stats(situation.source, 64).sizes] or designed)
    step = max(_SIZE_STEP, multiple)
    return cascade_sizes(first, min(max(first, designed[-1]), math.ceil(side / step) * step))


def _sizes_above(start: ImageSize, size: Any) -> list[ImageSize]:
    """The upsamplers' sizes on the way from `start` to `size`."""
    (height, width), goal = sides(start), sides(size)
    if goal[0] <= height or goal[0] * width != goal[1] * height:
        raise ConfigError(
            f"The model draws at {shown(start)}, and cannot grow to {shown(size)}. Give --image-size a "
            f"larger size of the same shape, such as {shown([2 * height, 2 * width])}, or leave it out."
        )
    sizes: list[ImageSize] = []
    while (height := height * _MAX_UPSAMPLING) < goal[0]:
        width *= _MAX_UPSAMPLING
        sizes.append(height if height == width else [height, width])
    return [*sizes, size]


def _with_upsamplers(old: DecoderConfig, donor: DecoderConfig) -> DecoderConfig:
    """`old`, and then the stages that `donor` has beyond them. Each stage's options are written out."""
    count = len(old.unets)
    plans = old.stages + donor.stages[count:]
    return old.replace(
        unets=old.unets + donor.unets[count:],
        image_size=None,
        predict_x_start=[plan.objective == "x0" for plan in plans],
        predict_v=[plan.objective == "v" for plan in plans],
        **{option: [getattr(plan, field) for plan in plans] for option, field in PLANNED.items()},
    )


def _one_each(entries: list[Any], count: int) -> list[Any]:
    return [copy.deepcopy(entries[min(index, len(entries) - 1)]) for index in range(count)]
