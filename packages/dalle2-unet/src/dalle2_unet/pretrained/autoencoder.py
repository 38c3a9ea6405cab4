"""diffusers' `AutoencoderKL`, `AutoencoderTiny` and `VQModel` as the autoencoder of a latent stage."""

from typing import Any, get_args

from torch import Tensor
from typing_extensions import Self

from diffusion_core.errors import CheckpointError
from diffusion_core.hub import Origin
from diffusion_core.pretrained import Pretrained
from diffusion_core.weights import load_outside

from .config import DiffusersAutoencoderConfig
from .layers import diffusers, speed_up
from .unet2d import plain_config

_CLASSES = get_args(DiffusersAutoencoderConfig.model_fields["model_class"].annotation)
_SUBFOLDERS = "vae", "movq", "vqvae"  # Where pipelines keep their autoencoder.


class DiffusersAutoencoder(Pretrained):
    """Takes the options of `DiffusersAutoencoderConfig`, and diffusers' `module` if it is built already."""

    config_class = DiffusersAutoencoderConfig
    config: DiffusersAutoencoderConfig

    def __init__(self, module: Any = None, **options: Any) -> None:
        super().__init__()
        config = DiffusersAutoencoderConfig(**options)
        self.module = speed_up(module or getattr(diffusers, config.model_class).from_config(config.network))
        own = self.module.config
        levels = len(own.get("block_out_channels") or own.encoder_block_out_channels)
        latent_dim = own.get("vq_embed_dim") or own.latent_channels
        self.config = config.replace(
            channels=own.in_channels, latent_dim=latent_dim, downscale=2 ** (levels - 1)
        )

    @classmethod
    def load(cls, origin: Origin) -> Self:
        """From an autoencoder's own folder or repository, or from a pipeline's."""
        origin = next((origin / name for name in _SUBFOLDERS if origin.has(f"{name}/config.json")), origin)
        name = origin.read_json("config.json").get("_class_name") if origin.has("config.json") else None
        if name not in _CLASSES:
            raise CheckpointError(
                f"{origin} holds {f'a {name}' if name else 'no autoencoder of diffusers'}. "
                f"The autoencoders that we load are {', '.join(_CLASSES)}."
            )
        module = load_outside(getattr(diffusers, str(name)), origin)
        return cls(module, model_class=name, network=plain_config(module))

    def encode(self, images: Tensor) -> Tensor:
        """The mean of the posterior, so that an image's latents can be computed once."""
        encoded = self.module.encode(images * 2 - 1)
        latents = (
            encoded.latent_dist.mode() if self.config.model_class == "AutoencoderKL" else encoded.latents
        )
        shift, scale = self._shift_and_scale(latents)
        return (latents - shift) * scale

    def decode(self, latents: Tensor) -> Tensor:
        shift, scale = self._shift_and_scale(latents)
        # MoVQ's decoder is used without its codebook.
        movq = {"force_not_quantize": True} if self.module.config.get("norm_type") == "spatial" else {}
        return (self.module.decode(latents / scale + shift, **movq).sample + 1) / 2

    def _shift_and_scale(self, latents: Tensor) -> tuple[Tensor | float, Tensor | float]:
        own = self.module.config
        if self.config.model_class == "VQModel":
            return 0.0, 1.0  # Its scaling_factor is a default meant for Stable Diffusion.
        if own.get("latents_mean") and own.get("latents_std"):
            mean, std = latents.new_tensor([own.latents_mean, own.latents_std])[..., None, None]
            return mean, own.scaling_factor / std
        return own.get("shift_factor") or 0.0, own.scaling_factor
