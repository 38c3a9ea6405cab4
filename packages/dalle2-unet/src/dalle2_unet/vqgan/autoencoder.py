"""Encoder, codebook and decoder: the part of a VQGAN that remains after training."""

import torch
from einops import rearrange
from torch import Tensor, nn

from diffusion_core.errors import import_extra

from .bodies import resnet_body, vit_body
from .config import VQGanVAEConfig

STATISTICS_MOMENTUM = 0.05
DEAD_CODE_SHARE = 0.05


class Autoencoder(nn.Module):
    """Its latents come before the codebook, as in Rombach et al. (2022), standardised per channel."""

    latent_mean: Tensor
    latent_variance: Tensor
    batches_seen: Tensor

    def __init__(self, config: VQGanVAEConfig) -> None:
        super().__init__()
        self.kmeans_init = config.vq_kmeans_init
        self.encoder, self.decoder = (vit_body if config.vae_type == "vit" else resnet_body)(config)
        self.quantizer = import_extra("vector_quantize_pytorch", "dalle2-unet", "vqgan").VectorQuantize(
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
        self.register_buffer("latent_mean", torch.zeros(config.latent_dim, 1, 1))
        self.register_buffer("latent_variance", torch.ones(config.latent_dim, 1, 1))
        self.register_buffer("batches_seen", torch.zeros(()))

    def encode(self, images: Tensor) -> Tensor:
        return (self._features(images) - self.latent_mean) / self._latent_std()

    def decode(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Unclamped pictures, the codes' indices, and the commitment loss. It changes nothing."""
        return self._draw(latents * self._latent_std() + self.latent_mean, learn=False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `decode(encode(images))`; in training mode the codes and the latents' statistics also learn."""
        features = self._features(images)
        if self.training:
            self._observe(features.detach())
        return self._draw(features, learn=self.training)

    def _features(self, images: Tensor) -> Tensor:
        return self.encoder((images * 2 - 1).to(memory_format=torch.channels_last))

    def _draw(self, features: Tensor, learn: bool) -> tuple[Tensor, Tensor, Tensor]:
        dtype = self.latent_mean.dtype
        # Half precision cannot tell neighbouring codes apart.
        with torch.autocast(features.device.type, enabled=False):
            codes, indices, commitment = self.quantizer(features.to(dtype), freeze_codebook=not learn)
        images = self.decoder(codes.to(dtype, memory_format=torch.channels_last))
        return (images + 1) / 2, indices, commitment.sum()

    def _latent_std(self) -> Tensor:
        return (self.latent_variance + 1e-8).sqrt()

    def _observe(self, features: Tensor) -> None:
        # Asked for at construction, k-means would run on the first batch of any kind: in a moving average or
        # in a frozen copy, it would overwrite the codes.
        if self.kmeans_init and self.batches_seen == 0:
            self.quantizer._codebook.initted.fill_(False)
        self.batches_seen += 1
        weight = self.batches_seen.reciprocal().clamp(min=STATISTICS_MOMENTUM)
        variance, mean = torch.var_mean(
            rearrange(features.float(), "b c h w -> c 1 1 (b h w)"), -1, correction=0
        )
        self.latent_mean.lerp_(mean.to(self.latent_mean), weight)
        self.latent_variance.lerp_(variance.to(self.latent_variance), weight)
