"""The options that the Decoder reads from any autoencoder, and those of `VQGanVAE`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from diffusion_core.errors import InputError
from diffusion_core.options import KindConfig, OddSize

Share = Annotated[float, Field(ge=0, lt=1)]

_BODY_OPTIONS = {
    "resnet": (
        "layer_mults",
        "num_resnet_blocks",
        "resnet_groups",
        "first_conv_kernel_size",
        "use_attn",
        "attn_dim_head",
        "attn_heads",
        "attn_dropout",
    ),
    "vit": ("patch_size", "dim_head", "heads", "ff_mult"),
}


class AutoencoderConfig(KindConfig):
    """Extend it with a `kind` and your own options."""

    channels: PositiveInt = 3
    """Channels of the images."""
    latent_dim: PositiveInt = 4
    """Channels of the latents."""
    downscale: PositiveInt = 8
    """Pixels per latent, along one side."""


class VQGanVAEConfig(KindConfig):
    """An autoencoder with a codebook, whose latents a stage of the cascade can generate instead of pixels."""

    kind: Literal["vqgan"] = "vqgan"
    """Which autoencoder this is."""
    dim: PositiveInt
    """Width of a ResNet's first level, or of a ViT."""
    image_size: PositiveInt
    """Side of the training pictures. Once trained it takes any multiple of its downscaling factor."""
    channels: PositiveInt = 3
    """Channels of the pictures."""
    layers: PositiveInt = 4
    """A ResNet's levels, each of which halves the picture; or a ViT's depth."""
    latent_dim: PositiveInt = 8
    """Channels of the latents. Diffusion learns narrow ones far sooner."""
    vae_type: Literal["resnet", "vit"] = "resnet"
    """The body of the encoder and the decoder."""

    layer_mults: tuple[PositiveInt, ...] | None = None
    """ResNet: each level's width over `dim`; by default 1, 2, 4 and so on."""
    num_resnet_blocks: NonNegativeInt | tuple[NonNegativeInt, ...] = 1
    """ResNet: residual blocks, for all levels or for each."""
    resnet_groups: PositiveInt = 16
    """ResNet: most groups in a group norm."""
    first_conv_kernel_size: OddSize = 5
    """ResNet: side of the first convolution, an odd number."""
    use_attn: bool | tuple[bool, ...] = True
    """ResNet: self-attention at the coarsest level, or a flag for each level."""
    attn_dim_head: PositiveInt = 64
    """ResNet: width of an attention head."""
    attn_heads: PositiveInt = 8
    """ResNet: attention heads."""
    attn_dropout: Share = 0.0
    """ResNet: dropout on the attention weights."""
    patch_size: PositiveInt = 8
    """ViT: side of the patch that becomes one latent."""
    dim_head: PositiveInt = 32
    """ViT: width of an attention head."""
    heads: PositiveInt = 8
    """ViT: attention heads."""
    ff_mult: PositiveInt = 4
    """ViT: width of the feed-forward layers over `dim`."""

    vq_codebook_size: PositiveInt = 512
    """Codes in the codebook."""
    vq_codebook_dim: PositiveInt = 256
    """Width of a code."""
    vq_decay: Share = 0.8
    """Decay of the moving averages that train the codes."""
    vq_commitment_weight: NonNegativeFloat = 1.0
    """Weight of the loss that keeps latents near their codes."""
    vq_kmeans_init: bool = True
    """Start the codes from clusters of the first training batch."""
    vq_use_cosine_sim: bool = True
    """Choose codes by angle instead of distance. With narrow codes, distance learns sooner."""

    l2_recon_loss: bool = True
    """Score pixels by squared error. If off, by absolute error, which short runs learn far more slowly."""
    use_vgg_and_gan: bool = True
    """Add the perceptual and the adversarial loss."""
    perceptual_model: str = "timm/resnet18.a1_in1k"
    """Hub id or folder of the timm model that scores likeness, unless `vgg=` passes a module."""
    perceptual_loss_weight: NonNegativeFloat = 0.1
    """Weight of the perceptual loss; at 0 no model is loaded."""
    gan_loss_weight: NonNegativeFloat = 0.1
    """Size of the adversarial gradient at the last layer, over that of the other losses."""
    use_hinge_loss: bool = True
    """The hinge loss for the discriminator; otherwise the logistic one."""
    discr_layers: PositiveInt = 4
    """Layers of the discriminator."""

    @property
    def downscale(self) -> int:
        """Pixels per latent, along one side."""
        return self.patch_size if self.vae_type == "vit" else 2**self.layers

    def latent_size(self, image_size: int) -> int:
        if image_size % self.downscale:
            raise InputError(
                f"image_size is {image_size}, but should be a multiple of {self.downscale}, "
                "the factor by which the VAE shrinks it."
            )
        return image_size // self.downscale

    @model_validator(mode="after")
    def _check(self) -> "VQGanVAEConfig":
        for body, names in _BODY_OPTIONS.items():
            for name in names:
                value = getattr(self, name)
                if body != self.vae_type and value != VQGanVAEConfig.model_fields[name].default:
                    raise ValueError(f"{name} belongs to vae_type={body!r}, not {self.vae_type!r}: remove it")
                if isinstance(value, tuple) and len(value) != self.layers:
                    raise ValueError(f"{name} has {len(value)} values, expected one per layer: {self.layers}")
        self.latent_size(self.image_size)
        return self
