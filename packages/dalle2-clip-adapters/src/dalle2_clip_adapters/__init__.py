"""A trainable CLIP, and adapters for pretrained ones."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .adapters.coca import CoCaAdapter as CoCaAdapter
    from .adapters.open_clip import OpenAIClipAdapter as OpenAIClipAdapter
    from .adapters.open_clip import OpenClipAdapter as OpenClipAdapter
    from .adapters.released import ReleasedClipAdapter as ReleasedClipAdapter
    from .adapters.transformers import TransformersClipAdapter as TransformersClipAdapter
    from .adapters.x_clip import XClipAdapter as XClipAdapter
    from .loading import load_clip as load_clip
    from .loading import save_clip as save_clip
    from .trainable.model import CLIP as CLIP

__version__ = "0.2.0"
__getattr__ = lazy_exports(__name__)
