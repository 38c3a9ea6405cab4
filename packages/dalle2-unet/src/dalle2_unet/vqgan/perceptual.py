"""The perceptual loss: the distance between two images in the features of a pretrained network."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.errors import CheckpointError, import_extra


class PerceptualDistance:
    """This is not a module, so its frozen network stays out of state dicts, EMA weights and optimizers.

    The network takes RGB in [0, 1] and returns features, or a list of them. Without one, `model_name`
    is loaded when it is first needed, so that a VAE which only encodes and decodes downloads nothing.
    """

    def __init__(self, network: nn.Module | None, model_name: str) -> None:
        self.network, self.model_name = network, model_name

    def __call__(self, images: Tensor, targets: Tensor) -> Tensor:
        network = self._network_for(targets)
        distances = [
            F.mse_loss(features.float(), wanted.float())
            for views in zip(_as_rgb(images.to(targets.dtype)), _as_rgb(targets), strict=True)
            for features, wanted in zip(*(_as_list(network(view)) for view in views), strict=True)
        ]
        return torch.stack(distances).mean()

    def _network_for(self, like: Tensor) -> nn.Module:
        # Weights that were made or moved in inference mode, as in a first validation, cannot serve training.
        with torch.inference_mode(False):
            if self.network is None:
                with torch.random.fork_rng(devices=[]):
                    self.network = TimmFeatures(self.model_name)
            return self.network.eval().requires_grad_(False).to(like.device, like.dtype)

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
        for statistic in ("mean", "std"):
            self.register_buffer(
                statistic, torch.tensor(self.network.pretrained_cfg[statistic]).view(-1, 1, 1)
            )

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
