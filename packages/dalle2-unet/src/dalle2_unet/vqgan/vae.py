"""The VQGAN of Esser et al. (2021) as the autoencoder of latent diffusion, and its losses.

Each loss is a module with only the weights that it trains, so each can have an optimizer, an EMA and a
DistributedDataParallel wrapper of its own.
"""

import copy
from pathlib import Path
from typing import Any, Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from typing_extensions import Self

from diffusion_core.checks import check_pixel_range, check_tensor, refuse_unknown
from diffusion_core.errors import CheckpointError, InputError, import_extra
from diffusion_core.pretrained import Borrowed, Pretrained, evaluating

from .autoencoder import QuantizedAutoencoder, patch_discriminator
from .config import VQGanVAEConfig

GRADIENT_PENALTY_WEIGHT = 5.0
MAX_ADAPTIVE_WEIGHT = 1e4


class PerceptualDistance:
    """The distance between two images in the features of a pretrained network.

    This is not a module, so the frozen network stays out of state dicts, EMA weights and optimizers.
    The network takes RGB in [0, 1] and returns features, or a list of them. Without one, `model_name`
    is loaded when it is first needed, so that a VAE which only encodes and decodes downloads nothing.
    """

    def __init__(self, network: nn.Module | None, model_name: str) -> None:
        self.network, self.model_name = network, model_name

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        # Weights that were made or moved in inference mode, as in a first validation, cannot serve training.
        with torch.inference_mode(False):
            if self.network is None:
                with torch.random.fork_rng(devices=[]):
                    self.network = TimmFeatures(self.model_name)
            network = self.network.eval().requires_grad_(False).to(targets.device, targets.dtype)
        distances = [
            F.mse_loss(features.float(), wanted.float())
            for views in zip(_as_rgb(images.to(targets.dtype)), _as_rgb(targets), strict=True)
            for features, wanted in zip(*(_as_list(network(view)) for view in views), strict=True)
        ]
        return torch.stack(distances).mean()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class TimmFeatures(nn.Module):
    """Each stage's features, normalized at every position as in LPIPS (Zhang et al., 2018)."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        timm = import_extra("timm", "dalle2-unet", "vqgan")
        source = f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"
        try:
            self.network = timm.create_model(source, pretrained=True, features_only=True)
        except Exception as error:  # timm, safetensors and the Hub client each have their own.
            raise CheckpointError(
                f"Cannot load perceptual_model {name!r} ({error!s:.200}). Give the Hub id or the folder "
                "of a timm model, pass a module as vgg=, or set perceptual_loss_weight=0."
            ) from error
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.network.pretrained_cfg[key]).view(-1, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        stages = self.network((images - self.mean) / self.std)
        return [stage * (stage.float().square().mean(1, keepdim=True) + 1e-6).rsqrt() for stage in stages]


def _as_rgb(images: Tensor) -> list[Tensor]:
    """The first three channels as they are, and each other one as a grey image."""
    colours = 3 if images.shape[1] >= 3 else 0
    greys = [images[:, channel, None].expand(-1, 3, -1, -1) for channel in range(colours, images.shape[1])]
    return [images[:, :3], *greys] if colours else greys


def _as_list(features: Tensor | list[Tensor]) -> list[Tensor]:
    return [features] if isinstance(features, Tensor) else features


class AutoencoderLoss(nn.Module):
    """The pixel, commitment, perceptual and adversarial losses. Without gradients, the last is left out."""

    def __init__(
        self, autoencoder: QuantizedAutoencoder, opponent: nn.Module | None, perceptual: PerceptualDistance
    ) -> None:
        super().__init__()
        self.autoencoder, self.perceptual = autoencoder, perceptual
        self.opponent = Borrowed(opponent)
        self.training = autoencoder.training

    def forward(self, images: Tensor) -> Tensor:
        return self.with_reconstructions(images)[0]

    def with_reconstructions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        config, discriminator = self.autoencoder.config, self.opponent.module
        images = self.autoencoder.checked(images)
        check_pixel_range(self.autoencoder, "images", images)
        decoded, _, commitment = self.autoencoder(images)
        loss = (F.mse_loss if config.l2_recon_loss else F.l1_loss)(decoded.float(), images.float())
        if discriminator is not None and config.perceptual_loss_weight:
            loss = loss + config.perceptual_loss_weight * self.perceptual(decoded, images)

        if discriminator is not None and config.gan_loss_weight and loss.requires_grad:
            frozen = {name: weight.detach() for name, weight in discriminator.named_parameters()}
            logits = functional_call(discriminator, frozen, decoded * 2 - 1).float()
            fooling = (-logits if config.use_hinge_loss else F.softplus(-logits)).mean()
            # The last weight that trains, which under LoRA is an adapter's.
            weights = [p for p in self.autoencoder.decoder.parameters() if p.requires_grad and p.ndim > 1]
            last_layer = weights[-1] if weights else decoded
            loss = loss + config.gan_loss_weight * adaptive_weight(loss, fooling, last_layer) * fooling
        return loss + commitment, decoded.detach().clamp(0, 1)


class DiscriminatorLoss(nn.Module):
    """Tells images from their reconstructions, with the R1 penalty of Mescheder et al. (2018)."""

    def __init__(self, autoencoder: QuantizedAutoencoder, discriminator: nn.Module) -> None:
        super().__init__()
        self.discriminator = discriminator
        self.opponent = Borrowed(autoencoder)
        self.training = discriminator.training

    def forward(self, images: Tensor, add_gradient_penalty: bool = True) -> Tensor:
        return self.with_reconstructions(images, add_gradient_penalty)[0]

    def with_reconstructions(self, images: Tensor, add_gradient_penalty: bool) -> tuple[Tensor, Tensor]:
        autoencoder = self.opponent.module
        images = autoencoder.checked(images)
        with evaluating(autoencoder):
            decoded = autoencoder(images)[0]

        penalized = add_gradient_penalty and torch.is_grad_enabled()
        real = (images * 2 - 1).detach().requires_grad_(penalized)
        real_logits, fake_logits = (self.discriminator(pixels).float() for pixels in (real, decoded * 2 - 1))
        if autoencoder.config.use_hinge_loss:
            loss = (F.relu(1 - real_logits) + F.relu(1 + fake_logits)).mean()
        else:
            loss = (F.softplus(-real_logits) + F.softplus(fake_logits)).mean()
        if penalized:
            (slope,) = torch.autograd.grad(real_logits.flatten(1).mean(1).sum(), real, create_graph=True)
            loss = loss + GRADIENT_PENALTY_WEIGHT * slope.float().square().flatten(1).sum(1).mean()
        return loss, decoded.clamp(0, 1)


def adaptive_weight(reconstruction: Tensor, adversarial: Tensor, last_layer: Tensor) -> Tensor:
    """Esser et al. (2021), eq. 7: the weight at which both losses pull equally hard on the last layer."""
    wanted, found = (
        torch.autograd.grad(loss, last_layer, retain_graph=True)[0].float().norm()
        for loss in (reconstruction, adversarial)
    )
    return (wanted / (found + 1e-6)).clamp(max=MAX_ADAPTIVE_WEIGHT)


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
        return AutoencoderLoss(self.autoencoder, self.discriminator, self._perceptual)

    def discriminator_loss(self) -> DiscriminatorLoss:
        """The same for this VAE's `discriminator`."""
        if self.discriminator is None:
            raise InputError("This VAE has no discriminator. Build it with use_vgg_and_gan=True.")
        return DiscriminatorLoss(self.autoencoder, self.discriminator)

    def copy_for_eval(self) -> Self:
        """A frozen copy in eval mode, without what only training needs."""
        clone = copy.deepcopy(self)
        clone.config = self.config.replace(use_vgg_and_gan=False)
        clone.discriminator = None
        clone._perceptual = PerceptualDistance(None, self.config.perceptual_model)
        return clone.eval().requires_grad_(False)
