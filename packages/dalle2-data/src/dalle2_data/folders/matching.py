"""Matching the names in tables with the images in a folder."""

import os
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import Any
from urllib.parse import unquote

from diffusion_core.errors import InputError

from ..files.images import is_image_name
from ..files.names import without_suffix
from ..layouts.columns import text_of
from .store import Listing

MAX_UNCLEAR_SHARE = 0.1
# Downloads are often renamed to their row's number, which some address has too by chance.
SHORT_NUMBER = re.compile(r"/\d{1,5}(\.\w+)?$")
CAPTION_NUMBER = re.compile(r"(?<=\.)([A-Za-z]{3,4})#\w+$")


class Names:
    """Tells quickly whether a cell could name one of the images, wherever that lies."""

    def __init__(self, images: Iterable[str]) -> None:
        stems = {without_suffix(image.rpartition("/")[2]) for image in images}
        self._stems = set(map(fold, stems))
        self._padded = unique((stem.lstrip("0"), stem) for stem in stems if stem.isdecimal())

    def path_in(self, cell: Any) -> str:
        """Without the `#2` that numbers a caption or the query of a URL, and with a number's lost zeros."""
        if isinstance(cell, list):
            cell = cell[0] if len(cell) == 1 else None
        if isinstance(cell, dict):
            cell = cell.get("path")
        path = text_of(cell).strip()
        if path.isdecimal():
            return path if path in self._stems else self._padded.get(path.lstrip("0"), path)
        if "://" in path:
            path = unquote(path.partition("?")[0])
            return "" if SHORT_NUMBER.search(path) else path
        return CAPTION_NUMBER.sub(r"\1", path) if "#" in path else path

    def knows(self, path: str) -> bool:
        name = fold(path.replace("\\", "/").rpartition("/")[2])
        return name in self._stems or (is_image_name(name) and without_suffix(name) in self._stems)

    def is_image(self, cell: str) -> bool:
        """An image that was not downloaded still counts, if its name cannot be mistaken for a longer text."""
        path = self.path_in(cell)
        return self.knows(path) or (is_image_name(path) and not re.search(r"[\s,;|]", path))


class Finder:
    """Uses one rule for a whole table, so that a missing image is never replaced by one of the same name."""

    def __init__(self, listing: Listing, helpers: Collection[str] = ()) -> None:
        """A helper image is found only by its whole path."""
        self.root, self.real_root = listing.root, listing.root.resolve()
        self.images = [image for image in listing.images if image not in helpers]
        self.exact = set(listing.images)
        self.loose = unique((key, image) for image in listing.images for key in _spellings(image))

    def match(self, tables: dict[str, list[str]]) -> dict[str, list[str | None]]:
        """Look beside each table first. Failing that, look elsewhere among the images of no other table."""
        paths = {
            name: [posixpath.normpath(file.replace("\\", "/")) for file in files]
            for name, files in tables.items()
        }
        found = {name: self._under(posixpath.dirname(name), paths[name]) for name in tables}
        taken = {image for images in found.values() for image in images}
        for name in tables:
            if not any(found[name]):
                found[name] = [None if each in taken else each for each in self._anywhere(name, paths[name])]
        return found

    def _under(self, folder: str, paths: list[str]) -> list[str | None]:
        joined = [posixpath.normpath(posixpath.join(folder, path)) for path in paths]
        spelled_out = self.exact.intersection(joined)

        def find(path: str) -> str | None:
            image = path if path in spelled_out else self._loosely(path)
            # "A.png" may stand for a.png, but not when another row names that.
            return None if image != path and image in spelled_out else image

        return list(map(find, joined))

    def _anywhere(self, table: str, paths: list[str]) -> list[str | None]:
        for folder in "", without_suffix(table):  # The latter for train.csv beside train/.
            if any(found := self._under(folder, paths)):
                return found
        return self._by_ending(table, paths)

    def _loosely(self, path: str) -> str | None:
        if not (path.startswith(("..", "/")) or ":" in path):
            return path if path in self.exact else self.loose.get(fold(path))
        for root in self.root, self.real_root:  # The system follows ".." from where a link leads.
            relative = os.path.relpath(root / path, root).replace(os.sep, "/")
            if not relative.startswith("../"):
                return relative if relative in self.exact else self.loose.get(fold(relative))
        return relative if os.path.isfile(root / relative) else None  # noqa: PTH113 (Path raises on long names)

    def _by_ending(self, table: str, paths: list[str]) -> list[str | None]:
        """For bare names of images in a subfolder, and for full paths from another machine."""
        by_ending, repeated = self._endings
        # Where folders number their images alike, a name that occurs once may still be another folder's.
        unclear = [path for path in paths if fold(path) in repeated]
        if len(unclear) > MAX_UNCLEAR_SHARE * len(paths):
            raise InputError(
                f"{table} lists {unclear[0]!r}, but several pictures under {self.root} have that name. "
                "Write each path with its folder."
            )

        def find(path: str) -> str | None:
            whole = (self.loose.get(ending) for ending in _endings(fold(path)))
            return by_ending.get(fold(path)) or next(filter(None, whole), None)

        found = [find(path) for path in paths]
        claimed_by = unique((image, fold(path)) for path, image in zip(paths, found, strict=True) if image)
        return [image if image in claimed_by else None for image in found]

    @cached_property
    def _endings(self) -> tuple[dict[str, str], set[str]]:
        """The image of each ending of a path, and the endings that several images have."""
        endings = [(key, p) for p in self.images for end in _endings(p) for key in _spellings(end)]
        by_ending = unique(endings)
        return by_ending, {key for key, _ in endings} - by_ending.keys()


def fold(name: str) -> str:
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).casefold()


def _spellings(image: str) -> tuple[str, str]:
    folded = fold(image)
    return folded, without_suffix(folded)


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def unique(items: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A dictionary that leaves out keys with two different values."""
    found: dict[str, str] = {}
    ambiguous = {key for key, value in items if found.setdefault(key, value) != value}
    return {key: value for key, value in found.items() if key not in ambiguous}
