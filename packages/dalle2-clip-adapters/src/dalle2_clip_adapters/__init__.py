"""A trainable CLIP, and adapters for pretrained ones."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .adapters.coca import CoCaAdapter
    from .adapters.open_clip import OpenAIClipAdapter, OpenClipAdapter
    from .adapters.x_clip import XClipAdapter
    from .loading import load_clip, save_clip
    from .trainable.model import CLIP

__version__ = "0.2.0"
__all__ = [
    "CLIP",
    "CoCaAdapter",
    "OpenAIClipAdapter",
    "OpenClipAdapter",
    "XClipAdapter",
    "load_clip",
    "save_clip",
]
__getattr__ = lazy_exports(
    __name__,
    {
        "CLIP": ".trainable.model",
        "CoCaAdapter": ".adapters.coca",
        "OpenAIClipAdapter": ".adapters.open_clip",
        "OpenClipAdapter": ".adapters.open_clip",
        "XClipAdapter": ".adapters.x_clip",
        "load_clip": ".loading",
        "save_clip": ".loading",
    },
)
