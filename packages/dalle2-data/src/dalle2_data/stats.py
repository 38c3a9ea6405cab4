"""Statistics of a seeded sample of a data set, for `dalle2-train check` and for planning a run."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
from PIL import Image

from .batches.order import Order
from .files.images import Frame, ImageSize, decode, framed
from .files.storage import Denied
from .problems import BadSample, Problems
from .source import Progress, Source
from .store import Sample

THUMBNAIL_SIDE = 128
THUMBNAILS = 48
# JPEG leaves grey images with channels that differ by a few levels.
GREY_TOLERANCE = 6


@dataclass
class Stats:
    """What the usable samples among the `examined` ones are like."""

    frame: Frame
    """The shape that training brings the images to."""
    examined: int = 0
    keys: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """Where each sample lies, for messages."""
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """(height, width) of each upright image."""
    captions: list[str] = field(default_factory=list)
    grey: bool = False
    """Whether there are images, and none has any colour."""
    thumbnails: list[Image.Image] = field(default_factory=list)
    """The first few images as training sees them, but all of one size."""
    bad_share: float = 0
    """The share of unusable samples among all that the source has met."""
    denied: list[str] = field(default_factory=list)
    """The files that may not be read. They stop a run, because they may be sound."""


def collect_stats(
    source: Source,
    limit: int = 256,
    *,
    image_size: ImageSize = THUMBNAIL_SIDE,
    workers: int = 0,
    progress: Progress = None,
) -> Stats:
    """Read at most `limit` samples."""
    frame = Frame.of(image_size, 3, source._fit)
    small = _resized(frame, min(THUMBNAIL_SIDE, max(frame.height, frame.width)))
    stats = Stats(frame, examined=min(limit, source.count), grey=source.has_images)

    def measure(sample: Sample) -> tuple[Sample, tuple[int, int] | None, Image.Image | None]:
        if not source.has_images:
            return sample, None, None
        try:
            image, sample.image = decode(sample.image, 3, THUMBNAIL_SIDE, source._rules), b""
        except Denied:
            stats.denied.append(sample.name)
            raise BadSample("may not be read") from None
        for note in image.info["notes"]:
            source._store.problems.note(sample.name, note)
        if stats.grey and np.ptp(np.asarray(image), axis=2).max() > GREY_TOLERANCE:
            stats.grey = False
        thumbnail = _enlarged(framed(image, small)) if len(stats.thumbnails) < THUMBNAILS else None
        return sample, image.info["full_size"], thumbnail

    measured = source._map(measure, Order(source._blocks, seed=[0]), stats.examined, workers, progress)
    for sample, size, thumbnail in filter(None, measured):
        stats.keys.append(sample.key)
        stats.names.append(sample.name)
        if sample.caption:
            stats.captions.append(sample.caption)
        if size:
            stats.sizes.append(size)
        if thumbnail and len(stats.thumbnails) < THUMBNAILS:
            stats.thumbnails.append(thumbnail)
    stats.bad_share = source._store.problems.bad_share(source._store.count)
    return stats


def problems_of(source: Source) -> Problems:
    """With their kinds and counts, which `source.problems` lacks."""
    return source._store.problems


def _resized(frame: Frame, side: int) -> Frame:
    height, width = (
        max(1, round(each * side / max(frame.height, frame.width))) for each in (frame.height, frame.width)
    )
    return replace(frame, height=height, width=width)


def _enlarged(image: Image.Image) -> Image.Image:
    """By whole pixels, which shows how coarse a small size is."""
    zoom = math.ceil(THUMBNAIL_SIDE / max(image.size))
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)
