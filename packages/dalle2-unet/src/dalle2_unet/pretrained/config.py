"""The options of a pixel Unet and of an autoencoder that diffusers builds."""

from typing import ClassVar, Literal

from pydantic import JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from diffusion_core.config import Config
from diffusion_core.options import Share

from ..config.unet import DecoderBackboneConfig, UnetConfig
from ..vqgan.config import AutoencoderConfig


class SideConfig(Config):
    """Small networks that learn the embedding: a classifier of the base's features, and a Unet."""

    unet: UnetConfig
    """The small Unet's layers."""
    classifier_batch_size: PositiveInt = 24
    """How many images of each batch the classifier learns from."""
    classifier_scale: NonNegativeFloat = 2.5
    """How strongly the classifier steers at a CFG scale of 1. Bayes' rule gives 1, which is too faint."""
    base_share: Share = 0.05
    """The share of training steps in which the base learns too."""
    base_batch_size: PositiveInt = 8
    """How many images of the batch the base then learns from."""
    base_lr_scale: PositiveFloat = 0.02
    """The base's learning rate, as a multiple of the small networks'."""


class DiffusersUnet2DConfig(DecoderBackboneConfig):
    """diffusers' `UNet2DModel`, which can learn to take an image embedding that it was not made for."""

    gains_conditioning: ClassVar = True

    kind: Literal["diffusers-unet2d"] = "diffusers-unet2d"
    """Which network this is."""
    network: dict[str, JsonValue]
    """diffusers' own config."""
    cond_on_image_embeds: bool = False
    """Take a CLIP image embedding, which at first changes nothing."""
    side: SideConfig | None = None
    """The networks that read that embedding. Without them, it is added to the base's time embedding."""

    @property
    def size_multiple(self) -> int:
        widths = self.network.get("block_out_channels")
        own = 2 ** (len(widths) - 1) if isinstance(widths, list) else 8
        return max(own, self.side.unet.size_multiple) if self.side else own

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("cond_on_text_encodings", "lowres_noise_cond", "self_cond"):
            if getattr(self, name):
                raise ValueError(f"{name} is on, but should be off: a UNet2DModel has no such input")
        if self.side and self.lowres_cond:
            raise ValueError("side is for the first Unet of a cascade. Leave it out for an upsampler")
        for name in ("class_embed_type", "num_class_embeds"):
            if self.network.get(name) is not None:
                raise ValueError(f"this UNet2DModel takes class labels ({name}). Use an unconditional one")
        if self.network.get("time_embedding_type") == "fourier":
            raise ValueError("this UNet2DModel takes noise levels, not timesteps. Use one trained as a DDPM")
        return self


class DiffusersAutoencoderConfig(AutoencoderConfig):
    """One of diffusers' autoencoders for images."""

    kind: Literal["diffusers-autoencoder"] = "diffusers-autoencoder"
    """Which autoencoder this is."""
    model_class: Literal["AutoencoderKL", "AutoencoderTiny", "VQModel"]
    """Its class in diffusers."""
    network: dict[str, JsonValue]
    """diffusers' own config."""
