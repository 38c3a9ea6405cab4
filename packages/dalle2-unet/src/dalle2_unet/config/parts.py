"""The options that the Decoder reads from any backbone and from any autoencoder."""

from typing import ClassVar

from pydantic import PositiveInt

from diffusion_core.kinds import KindConfig


class DecoderBackboneConfig(KindConfig):
    """Extend it with a `kind` and your own options.

    If image sides must be multiples of some number, add that as the option or property `size_multiple`.
    """

    _completed_later: ClassVar = ("channels", "cond_on_image_embeds", "lowres_cond", "lowres_noise_cond")

    channels: PositiveInt = 3
    """Channels of the image, or of its latents. A Decoder sets it, if left out."""
    channels_out: PositiveInt | None = None
    """Channels of the output; by default `channels`. A learned variance needs twice as many."""
    cond_on_image_embeds: bool = True
    """Take a CLIP image embedding."""
    image_embed_dim: PositiveInt | None = None
    """Width of that embedding."""
    cond_on_text_encodings: bool = False
    """Take the caption's token encodings."""
    text_embed_dim: PositiveInt | None = None
    """Width of those encodings."""
    lowres_cond: bool = False
    """Take a low-resolution image. A Decoder turns it on for all but its first network."""
    lowres_noise_cond: bool = False
    """Take the level of the noise on that image. A Decoder sets it from `use_noise_for_lowres_cond`."""
    self_cond: bool = False
    """Take the previous estimate of the clean image (Chen et al., 2022)."""


class AutoencoderConfig(KindConfig):
    """Extend it with a `kind` and your own options."""

    channels: PositiveInt = 3
    """Channels of the images."""
    latent_dim: PositiveInt = 4
    """Channels of the latents."""
    downscale: PositiveInt = 8
    """Pixels per latent, along one side."""
