"""Fitting a model on a GPU: whole if there is room, and else one part at a time."""

import torch
from torch import nn

from dalle2_clip_adapters import ReleasedClipAdapter

from .dalle2 import DALLE2

_MOST_FILLED = 0.6  # Of the free memory. The rest is for activations.


def place(model: DALLE2, device: torch.device, embeds_images: bool) -> DALLE2:
    """An image tower that `embeds_images` would load later must count too: Kandinsky's fills 7 GB."""
    if embeds_images and isinstance(model.clip, ReleasedClipAdapter):
        model.clip.load_image_tower()
    return model.to(device) if has_room(device, weight_bytes(model, model.clip)) else model.offload(device)


def weight_bytes(*parts: object) -> int:
    return sum(p.nbytes for part in parts if isinstance(part, nn.Module) for p in part.parameters())


def has_room(device: torch.device, size: int) -> bool:
    """Whether weights of `size` bytes can all stay on `device`. One on the host's memory has room."""
    if device.type not in ("cuda", "xpu"):
        return True
    free, _ = torch.get_device_module(device).mem_get_info(device.index)
    return size <= _MOST_FILLED * free
