"""What every kind of data set offers: samples by row number."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

from diffusion_core.errors import InputError

from .files.images import ImageData
from .problems import Problems

T = TypeVar("T")

Block = range | np.ndarray
"""Rows that lie together in storage."""


@dataclass(slots=True)
class Sample:
    key: str
    name: str
    """Where the sample lies, for messages."""
    caption: str | None = None
    image: ImageData = b""
    """A path, the encoded bytes, or a decoded image."""
    pixels: np.ndarray | None = None
    image_embed: np.ndarray | None = None
    text_embed: np.ndarray | None = None
    latents: np.ndarray | None = None
    shard: str | None = None
    extras: dict[str, bytes] = field(default_factory=dict)
    """The extra members of the sample that were requested from its shard."""
    image_number: int = 0
    """Its place in the cache of pixels, if there is one."""


class Store(ABC):
    """Numbered samples, in parts (shards or files) of which only a few are open at a time."""

    location: str
    summary: str
    """What follows the count in a description, such as "pictures with captions"."""
    fingerprint: str
    """Runs and embeddings record it, so the same data must give the same one in every release."""
    problems: Problems
    part_sizes: list[int]
    has_images = True
    has_captions = False
    has_image_embed = False
    has_text_embed = False
    clip_identity: str | None = None
    may_change = False
    """Whether a sample can change while the fingerprint stays the same."""
    survives_fork = True
    """Whether worker processes may read it."""
    image_of_row: np.ndarray | None = None
    """The number of each row's image, if the store can be read in any order. Rows may share an image."""

    @abstractmethod
    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> Iterable[Sample | None]:
        """One entry for each row: None where the sample is a gap, or unusable and named in `problems`."""

    def images_in(self, part: int) -> np.ndarray | None:
        """The number of each row's image, if a split is to hold out random images and not the last rows."""
        return None

    def images_at(self, block: Block) -> np.ndarray | None:
        """`images_in` for the rows of a block."""
        part = int(np.searchsorted(self._starts, block[0], side="right")) - 1
        images = self.images_in(part)
        return None if images is None else images[np.asarray(block) - self._starts[part]]

    @property
    def is_random_access(self) -> bool:
        """Whether rows can be read in any order at no cost, as in a folder or a Python data set."""
        return self.image_of_row is not None

    @property
    def count(self) -> int:
        return int(self._starts[-1])

    def blocks(self) -> list[Block]:
        return [range(start, stop) for start, stop in pairwise(self._starts.tolist()) if start < stop]

    def by_part(self, rows: np.ndarray, read: Callable[[int, np.ndarray], Iterable[T]]) -> list[T]:
        """What `read(part, rows within it)` gives for each of `rows`, with one call for each part."""
        parts = np.searchsorted(self._starts, rows, side="right") - 1
        results = {
            part: iter(read(part, rows[parts == part] - self._starts[part]))
            for part in dict.fromkeys(parts.tolist())
        }
        return [next(results[part]) for part in parts.tolist()]

    def nothing_usable(self) -> InputError:
        example = f" ({self.problems.lines[-1]})" if self.problems.lines else ""
        return InputError(
            f"Found no usable samples in {self.location}{example}. `dalle2-train check` lists the problems."
        )

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.array([0, *accumulate(self.part_sizes)])


def spread(values: Iterable[T], is_present: Iterable[bool]) -> list[T | None]:
    """`values` where `is_present` is true, and None elsewhere."""
    remaining = iter(values)
    return [next(remaining) if present else None for present in is_present]


def fingerprint_of(*facts: object) -> str:
    """Hash the facts as JSON, which unlike `repr` does not depend on the names in our code."""
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]
