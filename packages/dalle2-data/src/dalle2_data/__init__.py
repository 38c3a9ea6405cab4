"""Captioned folders, WebDataset shards and stored embeddings for training unCLIP."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .batches.augmentation import Augmentation
    from .batches.loading import Batch
    from .batches.stream import Stream
    from .datasets.images import ImageEmbeddingDataset, create_image_embedding_dataloader
    from .datasets.prior import PriorEmbeddingDataset, make_splits
    from .datasets.readers import get_reader
    from .files.images import read_picture
    from .opening import open_source
    from .shapes.drawing import write_shapes
    from .shards.writing import write_shards
    from .source import Source

__version__ = "0.2.0"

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
    "write_shapes",
    "write_shards",
]

__getattr__ = lazy_exports(
    __name__,
    {
        "Augmentation": ".batches.augmentation",
        "Batch": ".batches.loading",
        "ImageEmbeddingDataset": ".datasets.images",
        "PriorEmbeddingDataset": ".datasets.prior",
        "Source": ".source",
        "Stream": ".batches.stream",
        "create_image_embedding_dataloader": ".datasets.images",
        "get_reader": ".datasets.readers",
        "make_splits": ".datasets.prior",
        "open_source": ".opening",
        "read_picture": ".files.images",
        "write_shapes": ".shapes.drawing",
        "write_shards": ".shards.writing",
    },
)
