"""Captioned folders, WebDataset shards and stored embeddings for training unCLIP."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .config import Augmentation
    from .loading import Batch
    from .opening import open_source
    from .source import Source
    from .stream import Stream
    from .writing import write_embeddings

__version__ = "0.1.0"

__all__ = ["Augmentation", "Batch", "Source", "Stream", "open_source", "write_embeddings"]

__getattr__ = lazy_exports(
    __name__,
    {
        "Augmentation": ".config",
        "Batch": ".loading",
        "Source": ".source",
        "Stream": ".stream",
        "open_source": ".opening",
        "write_embeddings": ".writing",
    },
)
