"""Image and text embeddings whose files pair up number for number and row for row."""

from typing import NamedTuple

import numpy as np

from diffusion_core.errors import InputError

from ..files.arrays import ArrayFiles
from ..files.names import file_number
from .metadata import MetadataFiles


class Embeds(NamedTuple):
    image: np.ndarray | None
    text: np.ndarray | None


class PairedFiles:
    """Either kind may be missing."""

    def __init__(self, image_urls: list[str], text_urls: list[str], capacity: int) -> None:
        self.images = ArrayFiles(image_urls, capacity) if image_urls else None
        self.texts = ArrayFiles(text_urls, capacity) if text_urls else None
        self.kinds = [files for files in (self.images, self.texts) if files]
        self.first = self.kinds[0]
        self.digests = [header.digest for files in self.kinds for header in files.headers]
        check_aligned(self.first, self.kinds[-1])

    def read(self, part: int, rows: np.ndarray) -> list[Embeds | None]:
        images = self.images.read(part, rows).astype(np.float32) if self.images else None
        texts = self.texts.read(part, rows).astype(np.float32) if self.texts else None
        return pair_rows(images, texts)


def pair_rows(images: np.ndarray | None, texts: np.ndarray | None) -> list[Embeds | None]:
    """Each row's embeddings; None where either has a gap."""
    has_gap = np.any([gaps(rows) for rows in (images, texts) if rows is not None], axis=0)
    return [
        None if gap else Embeds(None if images is None else images[i], None if texts is None else texts[i])
        for i, gap in enumerate(has_gap.tolist())
    ]


def gaps(embeddings: np.ndarray) -> np.ndarray:
    """Which rows hold no embedding: those that are all zero, or not finite."""
    largest = np.abs(embeddings).max(axis=tuple(range(1, embeddings.ndim)), initial=0)
    return (largest == 0) | ~np.isfinite(largest)


def check_aligned(files: ArrayFiles, others: ArrayFiles | MetadataFiles) -> None:
    numbers, other_numbers = list(map(file_number, files.urls)), list(map(file_number, others.urls))
    if numbers != other_numbers and (len(numbers), len(other_numbers)) != (1, 1):
        shared = set(numbers) & set(other_numbers)
        lone = [url for url in (*files.urls, *others.urls) if file_number(url) not in shared]
        cause = (
            f"{lone[0]} has no partner" if lone else f"those beside {files.urls[0]} are numbered otherwise"
        )
        raise InputError(
            f"Embeddings and their captions must pair up file for file, but {cause}. "
            "Restore the missing file, or remove the lone one."
        )
    for part, (rows, other_rows) in enumerate(zip(files.row_counts, others.row_counts, strict=True)):
        if rows != other_rows:
            raise InputError(
                f"{files.urls[part]} has {rows:,} rows, but {others.urls[part]} has {other_rows:,}. "
                "Embed them again."
            )
