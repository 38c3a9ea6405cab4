"""Statistics of a seeded sample of a data set, for `dalle2-train check` and for planning a run."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from .batches.order import Order
from .files.images import decode
from .source import Progress, Source
from .store import Sample

THUMBNAIL_SIDE = 128
THUMBNAILS = 48
# JPEG leaves grey images with channels that differ by a few levels.
GREY_TOLERANCE = 6


@dataclass
class Stats:
    """What the usable samples among the `examined` ones are like."""

    examined: int = 0
    keys: list[str] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """(height, width) of each upright image."""
    captions: list[str] = field(default_factory=list)
    grey: bool = False
    """Whether there are images, and none has any colour."""
    thumbnails: list[Image.Image] = field(default_factory=list)
    """Thumbnails of the first few images."""
    bad_share: float = 0
    """The share of unusable samples among all that the source has met."""


def collect_stats(source: Source, limit: int = 256, *, workers: int = 0, progress: Progress = None) -> Stats:
    """Read at most `limit` samples."""
    stats = Stats(examined=min(limit, source.count), grey=source.has_images)

    def measure(sample: Sample) -> tuple[Sample, tuple[int, int] | None, Image.Image | None]:
        if not source.has_images:
            return sample, None, None
        image, sample.image = decode(sample.image, 3, THUMBNAIL_SIDE, source._rules), b""
        if stats.grey and np.ptp(np.asarray(image), axis=2).max() > GREY_TOLERANCE:
            stats.grey = False
        thumbnail = _thumbnail(image) if len(stats.thumbnails) < THUMBNAILS else None
        return sample, image.info["full_size"], thumbnail

    measured = source._map(measure, Order(source._blocks, seed=[0]), stats.examined, workers, progress)
    for sample, size, thumbnail in filter(None, measured):
        stats.keys.append(sample.key)
        if sample.caption:
            stats.captions.append(sample.caption)
        if size:
            stats.sizes.append(size)
        if thumbnail and len(stats.thumbnails) < THUMBNAILS:
            stats.thumbnails.append(thumbnail)
    stats.bad_share = source._store.problems.bad_share(source._store.count)
    return stats


def _thumbnail(image: Image.Image) -> Image.Image:
    """`ImageOps.contain` would shrink a very thin image to nothing."""
    scale = THUMBNAIL_SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)
