"""The one place where a decoder generates images. They enter and leave in [0, 1]."""

from typing import Any

from torch import Tensor
from typing_extensions import Unpack

from dalle2_unet import Decoder
from dalle2_unet.config.decoder import per_unet

from .config import DALLE2Config
from .options import Options, resolve


def to_decoder_range(decoder: Decoder, images: Tensor) -> Tensor:
    return images if decoder.config.auto_normalize_img else images * 2 - 1


def decode(decoder: Decoder, **keywords: Any) -> Tensor:
    """Call `Decoder.sample`, whichever range of pixel values the decoder was trained on."""
    for name in keywords.keys() & {"image", "inpaint_image"}:
        keywords[name] = to_decoder_range(decoder, keywords[name])
    images = decoder.sample(**keywords)
    return (images if decoder.config.auto_normalize_img else (images + 1) / 2).clamp(0, 1)


def reconstruct(
    decoder: Decoder,
    defaults: DALLE2Config,
    images: Tensor,
    conditions: dict[str, Tensor],
    unet_number: int | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Generate `images` again from their own `conditions`, in place of the prior's output.

    With `unet_number`, only that Unet runs. An upsampler then enlarges a small copy of the images.
    """
    keywords: dict[str, Any] = {**conditions, "batch_size": len(images)}
    if unet_number is not None:
        unets = decoder.config.unets
        guided = unets[unet_number - 1].cond_on_image_embeds or unets[unet_number - 1].cond_on_text_encodings
        scale = per_unet("cond_scale", defaults.cond_scale, len(unets))[unet_number - 1]
        defaults = defaults.replace(cond_scale=scale if guided else 1.0)
        keywords |= {"start_at_unet_number": unet_number, "stop_at_unet_number": unet_number}
        keywords |= {"image": images} if unet_number > 1 else {}
    return decode(decoder, **keywords, **resolve(options, defaults, len(images), reconstruct))
