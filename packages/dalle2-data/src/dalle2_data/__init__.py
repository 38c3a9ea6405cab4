"""Captioned folders, WebDataset shards and stored embeddings for training unCLIP."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .config import Augmentation
    from .image_embedding_dataset import ImageEmbeddingDataset, create_image_embedding_dataloader
    from .loading import Batch
    from .opening import open_source
    from .pictures import read_picture
    from .prior_dataset import PriorEmbeddingDataset, get_reader, make_splits
    from .source import Source
    from .stream import Stream
    from .writing import write_embeddings

__version__ = "0.1.0"

__all__ = [
    "Augmentation",
    "Batch",
    "ImageEmbeddingDataset",
    "PriorEmbeddingDataset",
    "Source",
    "Stream",
    "create_image_embedding_dataloader",
    "get_reader",
    "make_splits",
    "open_source",
    "read_picture",
    "write_embeddings",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Augmentation": ".config",
        "Batch": ".loading",
        "ImageEmbeddingDataset": ".image_embedding_dataset",
        "PriorEmbeddingDataset": ".prior_dataset",
        "Source": ".source",
        "Stream": ".stream",
        "create_image_embedding_dataloader": ".image_embedding_dataset",
        "get_reader": ".prior_dataset",
        "make_splits": ".prior_dataset",
        "open_source": ".opening",
        "read_picture": ".pictures",
        "write_embeddings": ".writing",
    },
)
