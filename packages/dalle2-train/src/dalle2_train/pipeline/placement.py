"""Readying a model for a device: its precision, and whether it goes there whole or one part at a time."""

import torch
from torch import nn

from dalle2_clip_adapters import ReleasedClipAdapter

from ..engine.runtime import half_precision
from .dalle2 import DALLE2

_MOST_FILLED = 0.6  # Of the free memory. The rest is for activations.
_GPUS = "cuda", "xpu"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def set_precision(model: DALLE2, precision: str, device: torch.device) -> None:
    """Only the denoising networks are cast, since they take nearly all of the time.

    The CLIP and the statistics of its embeddings must resolve a narrow cone, and some autoencoders overflow.
    """
    if precision == "auto":
        precision = half_precision(device) if device.type in _GPUS else "fp32"
    if precision != "fp32":
        model._backbones.to(DTYPES[precision])


def place(model: DALLE2, device: torch.device, embeds_images: bool) -> DALLE2:
    """An image tower that `embeds_images` would load later must count too: Kandinsky's fills 7 GB."""
    if embeds_images and isinstance(model.clip, ReleasedClipAdapter):
        model.clip.load_image_tower()
    return model.to(device) if has_room(device, weight_bytes(model, model.clip)) else model.offload(device)


def weight_bytes(*parts: object) -> int:
    return sum(p.nbytes for part in parts if isinstance(part, nn.Module) for p in part.parameters())


def has_room(device: torch.device, size: int) -> bool:
    """Whether weights of `size` bytes can all stay on `device`. One on the host's memory has room."""
    if device.type not in _GPUS:
        return True
    free, _ = torch.get_device_module(device).mem_get_info(device.index)
    return size <= _MOST_FILLED * free
