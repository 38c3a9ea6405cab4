"""The options of a Unet and of a Decoder."""

from .decoder import DecoderConfig
from .unet import UnetConfig

__all__ = ["DecoderConfig", "UnetConfig"]
