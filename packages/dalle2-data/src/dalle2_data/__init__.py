"""Captioned folders, WebDataset shards, Parquet files and stored embeddings for training unCLIP."""

from typing import TYPE_CHECKING

from diffusion_core.lazy import lazy_exports

if TYPE_CHECKING:
    from .batches.augmentation import Augmentation as Augmentation
    from .batches.loading import Batch as Batch
    from .batches.stream import Stream as Stream
    from .datasets.images import ImageEmbeddingDataset as ImageEmbeddingDataset
    from .datasets.images import create_image_embedding_dataloader as create_image_embedding_dataloader
    from .datasets.prior import PriorEmbeddingDataset as PriorEmbeddingDataset
    from .datasets.prior import get_reader as get_reader
    from .datasets.prior import make_splits as make_splits
    from .files.images import read_picture as read_picture
    from .opening import open_source as open_source
    from .shapes.scenes import write_shapes as write_shapes
    from .shards.writing import write_shards as write_shards
    from .source import Source as Source

__version__ = "0.2.0"
__getattr__ = lazy_exports(__name__)
