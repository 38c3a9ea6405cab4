"""A look at a seeded sample of a data set."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from .batches.loading import Loader, map_ahead
from .batches.order import Order, even_batches
from .files.pictures import decode
from .problems import BadSample

if TYPE_CHECKING:
    from .source import Source

THUMBNAIL_SIDE = 128
THUMBNAILS = 48
BATCH_SIZE = 16
# JPEG leaves grey pictures with channels that differ by a few levels.
GREY_TOLERANCE = 6


@dataclass
class Survey:
    """What the usable samples among the `examined` ones are like."""

    examined: int = 0
    keys: list[str] = field(default_factory=list)
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """(height, width) of each upright picture."""
    captions: list[str] = field(default_factory=list)
    grey: bool = False
    """Whether there are pictures, and none has any colour."""
    thumbnails: list[Image.Image] = field(default_factory=list)
    """Of the first few pictures."""
    bad_share: float = 0
    """The share of unusable samples among all that the source has met."""


def take_survey(
    source: "Source",
    limit: int = 256,
    *,
    workers: int = 0,
    progress: Callable[[int, int], object] | None = None,
) -> Survey:
    """Read a seeded sample of at most `limit`. `progress` is told (done, total)."""
    loader, blocks = Loader(source._store, None, source._join), source._blocks
    store, order = loader.store, Order(blocks, seed=[0])
    total, count = min(limit, len(order)), store.count

    def examine(rows: np.ndarray) -> Survey:
        part = Survey(examined=len(rows), grey=store.has_images)
        for sample in filter(None, loader.read(rows, pictures=store.has_images)):
            if sample.picture is not None:
                try:
                    image = decode(sample.picture, needed_side=THUMBNAIL_SIDE)
                except BadSample as error:
                    store.problems.skip(sample.name, str(error))
                    continue
                part.sizes.append(image.info["full_size"])
                part.grey = part.grey and bool(np.ptp(np.asarray(image), axis=2).max() <= GREY_TOLERANCE)
                if len(survey.thumbnails) < THUMBNAILS:
                    part.thumbnails.append(_thumbnail(image))
            part.keys.append(sample.key)
            part.captions += [] if sample.caption is None else [sample.caption]
        store.problems.judge(len(rows), count)
        return part

    survey = Survey(grey=store.has_images)
    batches = (order.rows([span]) for span in even_batches(total, BATCH_SIZE, 0, 1))
    for part in map_ahead(examine, batches, workers):
        survey.examined += part.examined
        survey.keys += part.keys
        survey.sizes += part.sizes
        survey.captions += part.captions
        survey.grey &= part.grey
        survey.thumbnails += part.thumbnails[: THUMBNAILS - len(survey.thumbnails)]
        if progress:
            progress(survey.examined, total)
    survey.bad_share = store.problems.bad_share(count)
    return survey


def _thumbnail(image: Image.Image) -> Image.Image:
    scale = THUMBNAIL_SIDE / max(image.size)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)
