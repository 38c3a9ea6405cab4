"""The unCLIP decoder: a cascade of Unets that draws a picture from a CLIP embedding."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .decoder import Decoder
    from .unet import Unet
    from .vqgan.vae import VQGanVAE

__version__ = "0.2.0"

__all__ = ["Decoder", "Unet", "VQGanVAE"]

__getattr__ = lazy_exports(__name__, {"Decoder": ".decoder", "Unet": ".unet", "VQGanVAE": ".vqgan.vae"})
