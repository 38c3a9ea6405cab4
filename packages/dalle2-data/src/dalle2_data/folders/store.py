"""The files under a folder, and its images as numbered samples."""

import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import numpy as np

from diffusion_core.errors import InputError

from ..files.images import FORMAT_NAMES, RULES, Rules, extensions, unsupported_extensions
from ..files.names import extension_of, is_litter, is_shard, may_hold_captions
from ..files.storage import NOT_A_FILE
from ..layouts.columns import Certainty
from ..layouts.helpers import find_copies
from ..problems import Problems
from ..store import Sample, Store
from . import tables

T = TypeVar("T")

CONTACT_SHEET = "contact-sheet.png"
"""What `dalle2-train check .` leaves among the images."""
SIDECAR_EXTENSIONS = ("txt", "caption")
TEXT_TABLE = "captions.txt"
UNFINISHED_EXTENSIONS = ("part", "partial", "crdownload", "download", "incomplete", "aria2")
ARCHIVE_EXTENSIONS = ("zip", "7z", "rar", "gz", "bz2", "xz", "zst")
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
    others: list[str] = field(default_factory=list)
    """Any other file that could hold captions."""


@dataclass
class Found:
    """What some files say about the images."""

    captions: dict[str, list[str]] = field(default_factory=dict)
    faults: dict[str, str] = field(default_factory=dict)
    """Why an image has no caption, although a file should give it one."""
    splits: dict[str, str] = field(default_factory=dict)
    missing: list[tuple[str, str, str | None]] = field(default_factory=list)
    """The table, the file name and the split of each row whose image is not there."""
    files: set[str] = field(default_factory=set)
    """The files that were used."""
    refusals: dict[str, InputError] = field(default_factory=dict)
    """Why a file could not be used."""
    origins: dict[str, str | None] = field(default_factory=dict)
    """Where the captions come from, in words, and the split that each place is for."""
    from_side_files: bool = False
    certainty: Certainty = Certainty.NAME
    """Of the least certain column that was taken for captions."""

    def fill(self, other: "Found") -> None:
        """Take from `other` what is still lacking."""
        self.refusals |= other.refusals
        _fill(self.splits, other.splits)
        if not other.captions.keys() <= self.captions.keys() or (other.faults and not self.captions):
            _fill(self.captions, other.captions)
            _fill(self.faults, other.faults)
            self.missing += other.missing
            self.files |= other.files
            self.origins |= other.origins
            self.from_side_files |= other.from_side_files
            self.certainty = max(self.certainty, other.certainty)


def _fill(known: dict[str, T], more: dict[str, T]) -> None:
    """In place, because a data set may have thousands of tables."""
    for key, value in more.items():
        known.setdefault(key, value)


@dataclass
class Samples:
    images: list[str]
    """An image is listed once for each of its captions."""
    captions: list[str] | None = None
    origin: str = ""
    bad: int = 0
    """How many more there would be if nothing were wrong."""
    left_out: str = ""

    @classmethod
    def of(cls, pairs: Sequence[tuple[str, str]], origin: str, bad: int = 0) -> "Samples":
        return cls([image for image, _ in pairs], [caption for _, caption in pairs], origin, bad)


def list_folder(root: Path, problems: Problems, rules: Rules = RULES) -> Listing:
    listing = Listing(root)
    kinds = {
        **dict.fromkeys(unsupported_extensions(rules), listing.unsupported),
        **dict.fromkeys(extensions(rules), listing.images),
        **dict.fromkeys(SIDECAR_EXTENSIONS, listing.sidecars),
        **dict.fromkeys(tables.EXTENSIONS, listing.tables),
    }
    for name, entry in _walk(root, problems):
        extension = extension_of(entry.name)
        kind = listing.tables if entry.name.lower() == TEXT_TABLE else kinds.get(extension)
        is_broken = entry.is_symlink() and not os.path.exists(entry)  # noqa: PTH110
        if is_broken and (rules > 1 or kind is not listing.images):
            problems.note(name, "is a link to a file that is not there")
        elif not is_broken and not entry.is_file():  # Opening a FIFO would wait for ever.
            problems.note(name, NOT_A_FILE)
        elif kind is not None:
            kind.append(name)
        elif is_shard(name):
            listing.shards.append(name)
        elif extension in UNFINISHED_EXTENSIONS:
            problems.note(name, "is an unfinished download, so it is left out")
        elif may_hold_captions(name):
            listing.others.append(name)
    copies = find_copies(listing.images)
    for name in sorted(copies):
        problems.note(name, "lies beside the same picture in another format, so it is left out")
    listing.images = [name for name in listing.images if name not in copies]
    for paths in listing.images, listing.unsupported, listing.sidecars, listing.tables, listing.others:
        paths.sort()
    return listing


def _walk(root: Path, problems: Problems) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Unlike `os.walk`, this tells files from pipes and devices without a system call for each."""
    visited, pending = set[str](), [""]
    while pending:
        folder = root / (prefix := pending.pop())
        try:
            entries = [entry for entry in os.scandir(folder) if not is_litter(entry.name)]
        except OSError as error:
            problems.note(str(folder), f"cannot be listed ({error.strerror})")
            continue
        # Links may loop, and a run kept inside the data has images of its own.
        if (real := os.path.realpath(folder)) in visited or (prefix and (folder / "run.json").is_file()):
            continue
        visited.add(real)
        folders = {e.name for e in entries if (os.path.isdir(e) if e.is_symlink() else e.is_dir())}  # noqa: PTH112
        pending += [f"{prefix}{name}/" for name in sorted(folders, reverse=True)]
        yield from (
            (prefix + e.name, e) for e in entries if e.name not in folders and e.name != CONTACT_SHEET
        )


class Folder(Store):
    """One row for each caption of each image, or for each image where there are no captions."""

    def __init__(self, listing: Listing, samples: Samples, problems: Problems) -> None:
        self.location, self.problems = str(listing.root), problems
        self.keys, self.captions = samples.images, samples.captions
        for name in listing.unsupported:
            problems.note(name, "has a format that is not supported; convert it to JPEG or PNG")
        if not self.keys:
            raise no_pictures(listing, problems)
        problems.finish_listing(len(self.keys) + samples.bad)

        numbers: dict[str, int] = {}
        self.image_of_row = np.array([numbers.setdefault(key, len(numbers)) for key in self.keys])
        self.part_sizes = [len(self.keys)]
        self.has_captions = self.captions is not None
        if not self.has_captions:
            self.summary = "pictures with no captions"
        elif len(numbers) < len(self.keys):
            self.summary = f"captions of {len(numbers):,} pictures, from {samples.origin}"
        else:
            self.summary = f"pictures with captions from {samples.origin}"
        self.summary += samples.left_out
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


def no_pictures(listing: Listing, problems: Problems) -> InputError:
    cause = f" ({problems.lines[0]})" if problems.lines else ""
    remedy = f"Give a folder of {FORMAT_NAMES} files, a caption table, shards, Parquet or stored embeddings"
    if archive := next((name for name in listing.others if extension_of(name) in ARCHIVE_EXTENSIONS), None):
        cause, remedy = "", f"Unpack {archive} first"
    return InputError(f"Found no usable pictures in {listing.root}{cause}. {remedy}.")
