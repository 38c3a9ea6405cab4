"""Encoder, codebook and decoder: the part of a VQGAN that remains after training."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.errors import import_extra

from .._kernels import channels_last
from .bodies import resnet_body, vit_body
from .config import VQGanVAEConfig

DEAD_CODE_SHARE = 0.05


class QuantizedAutoencoder(nn.Module):
    """Its latents come before the codebook, as in Rombach et al. (2022), standardised per channel."""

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
        # Also keeps the encoder from meeting the commitment loss by sending every picture to one code.
        self.standardize = nn.BatchNorm2d(config.latent_dim, momentum=0.03, affine=False)

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def encode(self, images: Tensor) -> Tensor:
        return self._by_kept_statistics(self._features(images))

    def decode(self, latents: Tensor, learn: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """Unclamped pictures, the codes' indices, and the commitment loss."""
        # Half precision cannot tell neighbouring codes apart.
        with torch.autocast(latents.device.type, enabled=False):
            codes, indices, commitment = self.quantizer(latents.to(self.dtype), freeze_codebook=not learn)
        images = self.decoder(channels_last(codes, self.dtype))
        return (images + 1) / 2, indices, commitment.sum()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `decode(encode(images))`; in training mode the codes and the latents' statistics also learn."""
        # If the quantizer were built with k-means on, it would run on the first batch of any kind, and
        # would overwrite the codes of an EMA copy or a frozen copy.
        if self.training and self.kmeans_init and self.standardize.num_batches_tracked == 0:
            self.quantizer._codebook.initted.fill_(False)
        if not self.training:
            return self.decode(self.encode(images))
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
