"""Encoder, codebook and decoder, which remain after training, and the discriminator, which does not."""

import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from diffusion_core.checks import check_tensor
from diffusion_core.errors import InputError
from diffusion_core.pretrained import dtype_of

from .._kernels import channels_last
from .config import VQGanVAEConfig

DEAD_CODE_SHARE = 0.05
# Whether training has begun is read from the device, until this many passes in a row have found that it has.
# One would not do, because a trainer takes back what a trial pass or a skipped step did.
_CHECKED_PASSES = 256


class QuantizedAutoencoder(nn.Module):
    """Its latents come before the codebook, as in Rombach et al. (2022), standardised per channel."""

    def __init__(self, config: VQGanVAEConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder, self.decoder = (vit_body if config.vae_type == "vit" else resnet_body)(config)
        from .quantizer import Quantizer

        self.quantizer = Quantizer(
            dim=config.latent_dim,
            codebook_size=config.vq_codebook_size,
            codebook_dim=config.vq_codebook_dim,
            decay=config.vq_decay,
            commitment_weight=config.vq_commitment_weight,
            use_cosine_sim=config.vq_use_cosine_sim,
            dead_code_threshold_ratio=DEAD_CODE_SHARE,
            rotation_trick=False,
            accept_image_fmap=True,
        )
        # Also keeps the encoder from meeting the commitment loss by sending every picture to one code.
        self.standardize = nn.BatchNorm2d(config.latent_dim, momentum=0.03, affine=False)
        self._passes_to_check = _CHECKED_PASSES * config.vq_kmeans_init

    def checked(self, images: Tensor) -> Tensor:
        """`images` in this autoencoder's dtype, if it can take them."""
        check_tensor("images", images, ("batch", self.config.channels, "height", "width"))
        if any(side % self.config.downscale for side in images.shape[-2:]):
            raise InputError(
                f"images has size {tuple(images.shape[-2:])}, but its sides should be multiples of "
                f"{self.config.downscale}, the factor by which the VAE shrinks them."
            )
        return images.to(dtype_of(self))

    def encode(self, images: Tensor) -> Tensor:
        return self._by_kept_statistics(self._features(images))

    def decode(self, latents: Tensor, learn: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Unclamped pictures, the codes' indices, and the commitment loss."""
        dtype = dtype_of(self)
        # Half precision cannot tell neighbouring codes apart.
        with torch.autocast(latents.device.type, enabled=False):
            codes, indices, commitment = self.quantizer(latents.to(dtype), freeze_codebook=not learn)
        images = self.decoder(channels_last(codes, dtype))
        return (images + 1) / 2, indices, commitment.sum()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `decode(encode(images))`; in training mode the codes and the latents' statistics also learn."""
        if not self.training:
            return self.decode(self.encode(images))
        # If the quantizer were built with k-means on, it would run on the first batch of any kind, and
        # would overwrite the codes of an EMA copy or a frozen copy.
        if self._passes_to_check:
            self._passes_to_check -= 1
            if self.standardize.num_batches_tracked == 0:
                self._passes_to_check = _CHECKED_PASSES
                self.quantizer.start_from_next_batch()
        # Batch renormalisation (Ioffe, 2017): batch norm's gradients, but values by the kept statistics.
        # With a batch's own statistics, every colour would depend on the other images in the batch.
        features = self._features(images)
        latents = self.standardize(features)
        kept = self._by_kept_statistics(features.detach())
        return self.decode(latents + (kept - latents.detach()), learn=True)

    def _by_kept_statistics(self, features: Tensor) -> Tensor:
        return F.batch_norm(features, self.standardize.running_mean, self.standardize.running_var)

    def _features(self, images: Tensor) -> Tensor:
        return self.encoder(channels_last(images * 2 - 1))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int, dim_head: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.to_qkv = nn.Sequential(ChannelNorm(dim), nn.Conv2d(dim, 3 * heads * dim_head, 1, bias=False))
        self.to_out = nn.Conv2d(heads * dim_head, dim, 1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = rearrange(self.to_qkv(x), "b (n h d) y x -> n b h (y x) d", n=3, h=self.heads)
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout if self.training else 0.0)
        return x + self.to_out(rearrange(attended, "b h (y x) d -> b (h d) y x", y=x.shape[2]))


def resnet_body(config: VQGanVAEConfig) -> tuple[nn.Sequential, nn.Sequential]:
    """Encoder and decoder after Esser et al. (2021). The main path has no norms, which lose colour."""
    levels = range(config.layers)
    widths = [config.dim, *(config.dim * mult for mult in config.layer_mults or [2**i for i in levels])]

    def half_block(dim: int) -> list[nn.Module]:
        return [
            nn.GroupNorm(math.gcd(config.resnet_groups, dim), dim),
            nn.SiLU(),
            nn.Conv2d(dim, dim, 3, 1, 1),
        ]

    def blocks(level: int) -> list[nn.Module]:
        dim, count, attends = widths[level + 1], config.num_resnet_blocks, config.use_attn
        count = count[level] if isinstance(count, tuple) else count
        attends = attends[level] if isinstance(attends, tuple) else attends and level == levels[-1]
        layers: list[nn.Module] = [Residual(*half_block(dim), *half_block(dim)) for _ in range(count)]
        if attends:
            layers.append(Attention(dim, config.attn_heads, config.attn_dim_head, config.attn_dropout))
        return layers

    encoder = nn.Sequential(
        nn.Conv2d(config.channels, config.dim, config.first_conv_kernel_size, padding="same")
    )
    for level in levels:
        encoder.extend([nn.Conv2d(widths[level], widths[level + 1], 4, 2, 1), *blocks(level)])
    encoder.append(nn.Conv2d(widths[-1], config.latent_dim, 1))

    decoder = nn.Sequential(nn.Conv2d(config.latent_dim, widths[-1], 3, 1, 1))
    for level in reversed(levels):
        decoder.extend([*blocks(level), nn.ConvTranspose2d(widths[level + 1], widths[level], 4, 2, 1)])
    decoder.extend([nn.SiLU(), nn.Conv2d(config.dim, config.channels, 3, 1, 1)])
    return _start_nearly_linear(encoder), _start_nearly_linear(decoder)


def vit_body(config: VQGanVAEConfig) -> tuple[nn.Sequential, nn.Sequential]:
    """Encoder and decoder after Yu et al. (2022). Depthwise convolutions give positions at any size."""
    dim, patch, hidden = config.dim, config.patch_size, config.dim * config.ff_mult

    def transformer() -> list[nn.Module]:
        layers: list[nn.Module] = []
        for _ in range(config.layers):
            layers += [
                Residual(nn.Conv2d(dim, dim, 3, 1, 1, groups=dim)),
                Attention(dim, config.heads, config.dim_head),
                Residual(ChannelNorm(dim), nn.Conv2d(dim, hidden, 1), nn.GELU(), nn.Conv2d(hidden, dim, 1)),
            ]
        return layers

    encoder = nn.Sequential(
        nn.Conv2d(config.channels, dim, patch, patch), *transformer(), nn.Conv2d(dim, config.latent_dim, 1)
    )
    decoder = nn.Sequential(
        nn.Conv2d(config.latent_dim, dim, 1),
        *transformer(),
        nn.Conv2d(dim, hidden, 1),
        nn.GELU(),
        nn.ConvTranspose2d(hidden, config.channels, patch, patch),
    )
    return _start_nearly_linear(encoder), _start_nearly_linear(decoder)


def patch_discriminator(config: VQGanVAEConfig) -> nn.Sequential:
    """Maps images to a grid of logits, at least 4 cells wide, that are high where the image looks real."""
    layers, width, size = nn.Sequential(), config.channels, config.image_size
    for level in range(config.discr_layers):
        wider = config.dim * min(2**level, 8)
        halves = size >> level >= 8
        layers.extend([nn.Conv2d(width, wider, 3 + halves, 1 + halves, 1), nn.LeakyReLU(0.2)])
        width = wider
    return layers.append(nn.Conv2d(width, 1, 1))


@torch.no_grad()
def _start_nearly_linear(body: nn.Sequential) -> nn.Sequential:
    """Initialize the main path to keep its signal's scale, and the residual branches to be small.

    With torch's defaults, biases and padding outweigh the image, and training stalls at a flat colour.
    """
    for layer in body:
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            taps = math.prod(layer.kernel_size) // (math.prod(layer.stride) if layer.transposed else 1)
            layer.weight.normal_(std=(layer.in_channels * taps) ** -0.5)
            layer.get_parameter("bias").zero_()
        elif isinstance(layer, Residual | Attention):
            for weight in (layer[-1] if isinstance(layer, Residual) else layer.to_out).parameters():
                weight.mul_(0.1)
    return body
