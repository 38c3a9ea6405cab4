"""What every kind of data set offers: samples by row number."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from .problems import Problems

Block = range | np.ndarray
"""Rows that lie together in storage."""


@dataclass(slots=True)
class Sample:
    key: str
    name: str
    """Where the sample lies, for messages."""
    caption: str | None = None
    picture: str | bytes | None = None
    """A path, or the encoded bytes."""
    pixels: np.ndarray | None = None
    image_embed: np.ndarray | None = None
    text_embed: np.ndarray | None = None
    extras: dict[str, bytes] = field(default_factory=dict)


class Store(ABC):
    """Numbered samples, in parts (shards or files) of which only a few are open at a time."""

    location: str
    summary: str
    """What follows the count in a description, such as "pictures with captions"."""
    fingerprint: str
    problems: Problems
    part_sizes: list[int]
    has_images = True
    has_captions = False
    has_image_embed = False
    has_text_embed = False
    clip_identity: str | None = None
    picture_of_row: np.ndarray | None = None
    """For a store listed in memory: rows that share a picture share a number here."""

    @property
    def count(self) -> int:
        return sum(self.part_sizes)

    def blocks(self) -> list[Block]:
        ends = np.cumsum(self.part_sizes).tolist()
        return [range(end - size, end) for size, end in zip(self.part_sizes, ends, strict=True) if size]

    @abstractmethod
    def read(self, rows: np.ndarray, pictures: bool) -> list[Sample | None]:
        """One entry for each row: None where the sample is a gap, or unusable and named in `problems`."""


def by_part(
    starts: Sequence[int] | np.ndarray, rows: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each part that holds some of `rows`: its number, their places in `rows`, their rows within it."""
    parts = np.searchsorted(starts, rows, side="right") - 1
    for part in dict.fromkeys(parts.tolist()):
        places = np.flatnonzero(parts == part)
        yield part, places, rows[places] - starts[part]
