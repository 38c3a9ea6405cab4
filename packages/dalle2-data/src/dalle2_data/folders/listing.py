"""The files under a folder, by kind."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from ..files.images import EXTENSIONS as IMAGE_EXTENSIONS
from ..files.images import UNSUPPORTED_EXTENSIONS
from ..files.names import is_litter, is_shard
from ..problems import Problems
from . import tables

CONTACT_SHEET = "contact-sheet.png"
"""What `dalle2-train check .` leaves among the images."""
SIDECAR_EXTENSIONS = ("txt", "caption")
TEXT_TABLE = "captions.txt"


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
        **dict.fromkeys(IMAGE_EXTENSIONS, listing.images),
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
