"""Statistics of a seeded sample of a data set, for `dalle2-train check` and for planning a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from .batches.loading import Loader
from .batches.order import Order
from .batches.sharing import Share
from .files.images import decode
from .source import Source
from .store import Sample
from .threads import map_ahead

THUMBNAIL_SIDE = 128
THUMBNAILS = 48
BATCH_SIZE = 16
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


class SampleStats(NamedTuple):
    key: str
    caption: str | None
    size: tuple[int, int] | None = None
    is_grey: bool = False
    thumbnail: Image.Image | None = None


def collect_stats(
    source: Source,
    limit: int = 256,
    *,
    workers: int = 0,
    progress: Callable[[int, int], object] | None = None,
) -> Stats:
    """Read at most `limit` samples. `progress` is told (done, total)."""
    store, order = source._store, Order(source._blocks, seed=[0])
    loader, stats, total = (
        Loader(store, source._join),
        Stats(grey=store.has_images),
        min(limit, source.count),
    )

    def measure(sample: Sample) -> SampleStats:
        if not store.has_images:
            return SampleStats(sample.key, sample.caption)
        image = decode(sample.image, needed_side=THUMBNAIL_SIDE)
        is_grey = stats.grey and bool(np.ptp(np.asarray(image), axis=2).max() <= GREY_TOLERANCE)
        thumbnail = _thumbnail(image) if len(stats.thumbnails) < THUMBNAILS else None
        return SampleStats(sample.key, sample.caption, image.info["full_size"], is_grey, thumbnail)

    batches = (order.rows([span]) for span in Share(BATCH_SIZE).batches(total))
    for measured in map_ahead(lambda rows: list(loader.prepare_each(rows, measure)), batches, workers):
        stats.examined += len(measured)
        for sample in filter(None, measured):
            stats.keys.append(sample.key)
            stats.grey &= sample.is_grey
            if sample.caption:
                stats.captions.append(sample.caption)
            if sample.size:
                stats.sizes.append(sample.size)
            if sample.thumbnail and len(stats.thumbnails) < THUMBNAILS:
                stats.thumbnails.append(sample.thumbnail)
        if progress:
            progress(stats.examined, total)
    stats.bad_share = store.problems.bad_share(store.count)
    return stats


def _thumbnail(image: Image.Image) -> Image.Image:
    """`ImageOps.contain` would shrink a very thin image to nothing."""
    scale = THUMBNAIL_SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)


take_survey = collect_stats
