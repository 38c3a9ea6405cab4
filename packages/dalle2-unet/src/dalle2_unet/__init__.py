"""The unCLIP decoder: a cascade of networks that generates an image from a CLIP embedding."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .config.unet import DecoderBackboneConfig as DecoderBackboneConfig
    from .decoder import Decoder as Decoder
    from .unet import Unet as Unet
    from .vqgan.config import AutoencoderConfig as AutoencoderConfig
    from .vqgan.vae import VQGanVAE as VQGanVAE

__version__ = "0.2.0"
__getattr__ = lazy_exports(__name__)
