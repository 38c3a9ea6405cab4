"""The conditions that a user gives, checked before any network runs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diffusion_core.backbone import Condition, drop
from diffusion_core.checks import check_tensor, refuse_unknown, warn_once
from diffusion_core.clip import ClipConditioned, Text
from diffusion_core.errors import InputError

from .config.decoder import DecoderConfig
from .config.unet import DecoderBackboneConfig

MOST_IMAGES = 1_000_000
MOST_VALUES = 2**33  # 32 GiB in fp32.


class Prompt(NamedTuple):
    """What to generate, and what guidance steers away from. Without a negative, that is no condition."""

    image_embed: Tensor | None = None
    text_encodings: Tensor | None = None
    negative_image_embed: Tensor | None = None
    negative_text_encodings: Tensor | None = None

    def checked(self, unets: Sequence[DecoderBackboneConfig], batch: int) -> "Prompt":
        """The parts that `unets` take, each with one row per item. A lone negative serves all items."""
        image = [(batch, unet.image_embed_dim or 0) for unet in unets if unet.cond_on_image_embeds]
        text = [(batch, "tokens", unet.text_embed_dim or 0) for unet in unets if unet.cond_on_text_encodings]
        parts = {}
        for name, shapes in (("image_embed", image), ("text_encodings", text)):
            negative = getattr(self, f"negative_{name}")
            if negative is not None and not shapes:
                raise InputError(f"negative_{name} is given, but should be None: no Unet here takes {name}.")
            if isinstance(negative, Tensor) and negative.shape[:1] == (1,):
                negative = negative.expand(batch, *negative.shape[1:])
            for shape in shapes:
                parts[name] = check_tensor(name, getattr(self, name), shape)
                if negative is not None:
                    parts[f"negative_{name}"] = check_tensor(f"negative_{name}", negative, shape)
        return Prompt(**parts)

    def warn_if_unused(self, owner: object, guided: bool, rescale: float) -> None:
        has_negative = self.negative_image_embed is not None or self.negative_text_encodings is not None
        if guided and self.image_embed is None and self.text_encodings is None:
            warn_once(owner, "cond_scale has no effect on Unets that take neither image_embed nor text.")
        if not guided and (has_negative or rescale):
            warn_once(owner, "Negatives and guidance_rescale have no effect while cond_scale is 1. Raise it.")


def prompt_for(
    decoder: ClipConditioned,
    unets: Sequence[DecoderBackboneConfig],
    image_embed: Tensor | None,
    text: Text | None,
    encodings: Tensor | None,
    images: Tensor | None = None,
) -> Prompt:
    """What was given, and what the decoder's CLIP can add to it from `text` and `images`."""
    config, clip = decoder.config, decoder.clip
    if image_embed is not None and config.unconditional:
        warn_once(decoder, "image_embed has no effect on an unconditional Decoder.")
    if (text is not None or encodings is not None) and not decoder.condition_on_text_encodings:
        warn_once(decoder, "text has no effect, since no Unet has cond_on_text_encodings.")
    if image_embed is None and images is not None and clip is not None and unets[0].cond_on_image_embeds:
        with torch.no_grad():
            image_embed = clip.embed_image(images if config.auto_normalize_img else (images + 1) / 2)[0]
    return Prompt(image_embed, encodings_for(decoder, unets, "text", text, encodings))


@torch.no_grad()
def encodings_for(
    decoder: ClipConditioned,
    unets: Sequence[DecoderBackboneConfig],
    name: str,
    text: Text | None,
    given: Tensor | None,
) -> Tensor | None:
    if text is None or given is not None:
        return given
    reads_text = any(unet.cond_on_text_encodings for unet in unets)
    if not reads_text and name == "negative_text":
        raise InputError("negative_text needs a Unet with cond_on_text_encodings. Pass negative_image_embed.")
    if not reads_text:
        return None
    if decoder.clip is None:
        raise InputError(
            f"{name} is given, but this Decoder has no clip. Attach one, or pass {name}_encodings."
        )
    return decoder.clip.embed_text(text)[1]


def condition_for(
    config: DecoderBackboneConfig,
    batch: int,
    *,
    image_embed: Tensor | None = None,
    text_encodings: Tensor | None = None,
    lowres_cond_img: Tensor | None = None,
    lowres_noise_level: Tensor | None = None,
    image_cond_drop_prob: float = 0.0,
    text_cond_drop_prob: float = 0.0,
    **unknown: object,
) -> Condition:
    """A backbone's checked condition. It leaves out what only other stages of a cascade take."""
    refuse_unknown(unknown, condition_for)
    prompt = Prompt(image_embed, text_encodings).checked([config], batch)
    if config.lowres_cond:
        check_tensor("lowres_cond_img", lowres_cond_img, (batch, config.channels, "height", "width"))
    elif lowres_cond_img is not None:
        raise InputError("lowres_cond_img is given, but should be None for a Unet without lowres_cond.")
    if lowres_noise_level is not None and not config.lowres_noise_cond:
        raise InputError("lowres_noise_level is given, but should be None without lowres_noise_cond.")
    condition = Condition(
        batch, prompt.image_embed, None, prompt.text_encodings, lowres_cond_img, lowres_noise_level
    )
    return drop(condition, image_cond_drop_prob, text_cond_drop_prob)


def check_count(name: str, count: int, config: DecoderConfig) -> None:
    """Refuse a call whose results alone would be absurdly large, before anything is made for it."""
    height, width = config.stages[-1].size
    most = min(MOST_IMAGES, MOST_VALUES // (config.channels * height * width))
    if count > most:
        raise InputError(
            f"{name} is {count:,}, but one call generates at most {most:,} images of {width:,} by {height:,} "
            "pixels. Ask for fewer at a time, or smaller ones."
        )


def batch_of(batch_size: int | None, *per_item: object) -> int:
    """The length of the first tensor, which `batch_size` must agree with. Without either, it is 1."""
    found = next((len(x) for x in per_item if isinstance(x, Tensor) and x.ndim > 1), None)
    if batch_size is None:
        return 1 if found is None else found
    if not isinstance(batch_size, int) or batch_size < 1 or found not in (None, batch_size):
        expected = "at least 1" if found is None else f"{found}, as the other arguments hold, or left out"
        raise InputError(f"batch_size is {batch_size!r}, but should be {expected}.")
    return batch_size
