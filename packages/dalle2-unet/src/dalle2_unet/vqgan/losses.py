"""The autoencoder's and the discriminator's losses. Each is a module with only the weights that it trains.

Each can therefore have an optimizer, an EMA and a DistributedDataParallel wrapper of its own.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from typing_extensions import Self

from diffusion_core.checks import check_pixel_range
from diffusion_core.errors import CheckpointError, import_extra
from diffusion_core.pretrained import Borrowed, evaluating

from .autoencoder import QuantizedAutoencoder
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
        self,
        config: VQGanVAEConfig,
        autoencoder: QuantizedAutoencoder,
        discriminator: nn.Module | None,
        perceptual: PerceptualDistance,
    ) -> None:
        super().__init__()
        self.config, self.autoencoder, self.perceptual = config, autoencoder, perceptual
        self.opponent = Borrowed(discriminator)
        self.training = autoencoder.training

    def forward(self, images: Tensor) -> Tensor:
        return self.with_reconstructions(images)[0]

    def with_reconstructions(self, images: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        images = self.autoencoder.checked(images)
        check_pixel_range(self.autoencoder, "images", images)
        decoded, _, commitment = self.autoencoder(images)
        loss = (F.mse_loss if config.l2_recon_loss else F.l1_loss)(decoded.float(), images.float())
        if config.use_vgg_and_gan and config.perceptual_loss_weight:
            loss = loss + config.perceptual_loss_weight * self.perceptual(decoded, images)

        discriminator = self.opponent.module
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

    def __init__(
        self, config: VQGanVAEConfig, autoencoder: QuantizedAutoencoder, discriminator: nn.Module
    ) -> None:
        super().__init__()
        self.config, self.discriminator = config, discriminator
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
        if self.config.use_hinge_loss:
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
