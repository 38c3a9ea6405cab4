"""The files under a folder, and its images as numbered samples."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from diffusion_core.errors import InputError

from ..files.images import EXTENSIONS, FORMAT_NAMES, UNSUPPORTED_EXTENSIONS
from ..files.names import is_litter, is_shard
from ..problems import Problems
from ..store import Sample, Store
from . import tables

CONTACT_SHEET = "contact-sheet.png"
"""What `dalle2-train check .` leaves among the images."""
SIDECAR_EXTENSIONS = ("txt", "caption")
TEXT_TABLE = "captions.txt"
HASHED_IMAGES = 256
HASHED_BYTES = 1 << 16


@dataclass
class Listing:
    """Sorted paths relative to `root`, with forward slashes."""

    root: Path
    images: list[str] = field(default_factory=list)
    unsupported: list[str] = field(default_factory=list)
    sidecars: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    shards: list[str] = field(default_factory=list)


@dataclass
class Captioned:
    pairs: list[tuple[str, str]]
    """(image, caption); an image may have several."""
    origin: str
    expected: int
    """How many pairs there would be if nothing were wrong."""


def list_folder(root: Path, problems: Problems) -> Listing:
    listing = Listing(root)
    kinds = {
        **dict.fromkeys(EXTENSIONS, listing.images),
        **dict.fromkeys(UNSUPPORTED_EXTENSIONS, listing.unsupported),
        **dict.fromkeys(SIDECAR_EXTENSIONS, listing.sidecars),
        **dict.fromkeys(tables.EXTENSIONS, listing.tables),
    }
    visited: set[str] = set()

    def unreadable(error: OSError) -> None:
        problems.note(str(error.filename), f"cannot be listed ({error.strerror})")

    for folder, subfolders, files in os.walk(root, onerror=unreadable, followlinks=True):
        real = os.path.realpath(folder)
        # Links may loop, and a run kept inside the data has images of its own.
        if real in visited or (visited and "run.json" in files):
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not is_litter(name))
        prefix = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        for name in files:
            if is_litter(name) or name == CONTACT_SHEET:
                continue
            lower = name.lower()
            kind = listing.tables if lower == TEXT_TABLE else kinds.get(lower.rpartition(".")[2])
            if kind is not None:
                kind.append(prefix + name)
            elif is_shard(name):
                listing.shards.append(prefix + name)
    for paths in listing.images, listing.unsupported, listing.sidecars, listing.tables:
        paths.sort()
    return listing


class Folder(Store):
    """One row for each caption of each image, or for each image where there are no captions."""

    def __init__(self, listing: Listing, captioned: Captioned | None, problems: Problems) -> None:
        self.location, self.problems = str(listing.root), problems
        self.keys = [image for image, _ in captioned.pairs] if captioned else listing.images
        self.captions = [caption for _, caption in captioned.pairs] if captioned else None
        for name in listing.unsupported:
            problems.note(name, "has a format that is not supported; convert it to JPEG or PNG")
        if not self.keys:
            cause = f" ({problems.lines[0]})" if problems.lines else ""
            raise InputError(
                f"Found no usable pictures in {listing.root}{cause}. Give a folder of {FORMAT_NAMES} "
                "files, a caption table, .tar shards or stored embeddings."
            )
        problems.finish_listing(captioned.expected if captioned else len(self.keys))

        numbers: dict[str, int] = {}
        self.image_of_row = np.array([numbers.setdefault(key, len(numbers)) for key in self.keys])
        self.part_sizes = [len(self.keys)]
        self.has_captions = captioned is not None
        if captioned is None:
            self.summary = "pictures with no captions"
        elif len(numbers) < len(self.keys):
            self.summary = f"captions of {len(numbers):,} pictures, from {captioned.origin}"
        else:
            self.summary = f"pictures with captions from {captioned.origin}"
        self.fingerprint = self._fingerprint(list(numbers))

    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> Iterator[Sample]:
        for row in rows.tolist():
            key = self.keys[row]
            yield Sample(key, key, self.captions[row] if self.captions else None, f"{self.location}/{key}")

    def _fingerprint(self, images: list[str]) -> str:
        """All names, captions and file sizes, and the bytes of some images: reading all would be slow."""
        digest = hashlib.sha256()
        for texts in self.keys, self.captions or []:
            digest.update("\0".join(texts).encode(errors="backslashreplace"))
        stride = math.ceil(len(images) / HASHED_IMAGES)
        for number, image in enumerate(images):
            path = f"{self.location}/{image}"
            with suppress(OSError):  # It is named when it is read.
                digest.update(b"%d " % os.stat(path).st_size)  # noqa: PTH116
                if number % stride == 0:
                    with open(path, "rb") as file:  # noqa: PTH123
                        digest.update(file.read(HASHED_BYTES))
        return digest.hexdigest()[:16]
