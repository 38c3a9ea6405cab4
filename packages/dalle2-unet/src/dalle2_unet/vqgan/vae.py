"""The VQGAN of Esser et al. (2021), as the autoencoder of latent diffusion."""

import copy
from typing import Any, Literal, overload

from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.checks import check_tensor, refuse_unknown
from diffusion_core.errors import InputError
from diffusion_core.pretrained import Pretrained

from .autoencoder import QuantizedAutoencoder, patch_discriminator
from .config import VQGanVAEConfig
from .losses import AutoencoderLoss, DiscriminatorLoss, PerceptualDistance


class VQGanVAE(Pretrained):
    """The keywords are those of `VQGanVAEConfig`; a body's may also start with `encdec_`.

    `vgg` replaces `perceptual_model`: a module from RGB in [0, 1] to features, or to a list of them.
    """

    config_class = VQGanVAEConfig
    config: VQGanVAEConfig

    def __init__(self, *, vgg: nn.Module | None = None, **options: Any) -> None:
        super().__init__()
        self.config = config = VQGanVAEConfig(**{k.removeprefix("encdec_"): v for k, v in options.items()})
        if vgg is not None and not config.use_vgg_and_gan:
            raise InputError("vgg is given, but use_vgg_and_gan is off. Turn it on, or leave vgg out.")
        self.image_size, self.channels = config.image_size, config.channels
        self.encoded_dim = config.latent_dim
        self.autoencoder = QuantizedAutoencoder(config)
        self.discriminator = patch_discriminator(config) if config.use_vgg_and_gan else None
        self._perceptual = PerceptualDistance(vgg, config.perceptual_model)

    @property
    def codebook(self) -> Tensor:
        return self.autoencoder.quantizer.codebook

    def get_encoded_fmap_size(self, image_size: int) -> int:
        return self.config.latent_size(image_size)

    def encode(self, images: Tensor) -> Tensor:
        """Pictures in [0, 1] to latents with about zero mean and unit variance in each channel."""
        return self.autoencoder.encode(self.autoencoder.checked(images))

    @overload
    def decode(self, latents: Tensor, return_indices_and_loss: Literal[False] = False) -> Tensor: ...
    @overload
    def decode(
        self, latents: Tensor, return_indices_and_loss: Literal[True]
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    def decode(self, latents: Tensor, return_indices_and_loss: bool = False) -> Tensor | tuple[Tensor, ...]:
        """Snap latents to their nearest codes, and decode them to images in [0, 1]."""
        check_tensor("latents", latents, ("batch", self.encoded_dim, "height", "width"))
        images, indices, commitment = self.autoencoder.decode(latents)
        images = images.clamp(0, 1)
        return (images, indices, commitment) if return_indices_and_loss else images

    def forward(
        self,
        img: Tensor,
        return_loss: bool = False,
        return_discr_loss: bool = False,
        return_recons: bool = False,
        add_gradient_penalty: bool = True,
        **unknown: object,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The reconstructions, or else the loss that is asked for. `return_recons` returns both."""
        refuse_unknown(unknown, self.forward)
        if return_loss and return_discr_loss:
            raise InputError("return_loss and return_discr_loss are both set. Ask for one loss at a time.")
        if return_loss:
            loss, images = self.autoencoder_loss().with_reconstructions(img)
        elif return_discr_loss:
            loss, images = self.discriminator_loss().with_reconstructions(img, add_gradient_penalty)
        else:
            return self.decode(self.encode(img))
        return (loss, images) if return_recons else loss

    def autoencoder_loss(self) -> AutoencoderLoss:
        """A module from pictures to the loss. Its only weights are this VAE's `autoencoder`, not a copy."""
        return AutoencoderLoss(self.config, self.autoencoder, self.discriminator, self._perceptual)

    def discriminator_loss(self) -> DiscriminatorLoss:
        """The same for this VAE's `discriminator`."""
        if self.discriminator is None:
            raise InputError("This VAE has no discriminator. Build it with use_vgg_and_gan=True.")
        return DiscriminatorLoss(self.config, self.autoencoder, self.discriminator)

    def copy_for_eval(self) -> Self:
        """A frozen copy in eval mode, without what only training needs."""
        clone = copy.deepcopy(self)
        clone.config = self.config.replace(use_vgg_and_gan=False)
        clone.discriminator = None
        clone._perceptual = PerceptualDistance(None, self.config.perceptual_model)
        return clone.eval().requires_grad_(False)
