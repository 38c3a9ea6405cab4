"""The unCLIP decoder: a cascade of networks that generates an image from a CLIP embedding."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .config.parts import AutoencoderConfig, DecoderBackboneConfig
    from .decoder import Decoder
    from .unet import Unet
    from .vqgan.vae import VQGanVAE

__version__ = "0.2.0"

__all__ = ["AutoencoderConfig", "Decoder", "DecoderBackboneConfig", "Unet", "VQGanVAE"]

__getattr__ = lazy_exports(
    __name__,
    {
        "AutoencoderConfig": ".config.parts",
        "DecoderBackboneConfig": ".config.parts",
        "Decoder": ".decoder",
        "Unet": ".unet",
        "VQGanVAE": ".vqgan.vae",
    },
)
