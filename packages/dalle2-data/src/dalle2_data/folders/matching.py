"""Matching the file names that people write to the pictures in a folder."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable

from diffusion_core.errors import InputError

from .listing import Listing

MAX_UNCLEAR_SHARE = 0.1


class Finder:
    """Matches a table's file names to pictures.

    One rule serves a whole table, so a row whose picture is missing cannot take a namesake from elsewhere.
    """

    def __init__(self, listing: Listing) -> None:
        self.root, self.real_root, self.pictures = listing.root, listing.root.resolve(), listing.pictures
        self.exact = set(listing.pictures)
        self.loose = unique((key, picture) for picture in listing.pictures for key in _spellings(picture))

    def under(self, folder: str, paths: list[str]) -> list[str | None]:
        joined = [posixpath.normpath(posixpath.join(folder, path)) for path in paths]
        found, spelled_out = [self._at(path) for path in joined], self.exact.intersection(joined)
        # "A.png" may stand for a.png, but not when another row names that.
        return [None if p in spelled_out and p != path else p for path, p in zip(joined, found, strict=True)]

    def anywhere(self, table: str, paths: list[str]) -> list[str | None]:
        for folder in "", table.rpartition(".")[0]:  # The latter for train.csv beside train/.
            if any(found := self.under(folder, paths)):
                return found
        return self._by_ending(table, paths)

    def _at(self, path: str) -> str | None:
        if path in self.exact:
            return path
        for root in self.root, self.real_root:  # The system follows ".." from where a link leads.
            relative = os.path.relpath(root / path, root).replace(os.sep, "/")
            if not relative.startswith("../"):
                return relative if relative in self.exact else self.loose.get(fold(relative))
        return relative if os.path.isfile(root / relative) else None  # noqa: PTH113 (Path raises on long names)

    def _by_ending(self, table: str, paths: list[str]) -> list[str | None]:
        """For bare names of pictures in a subfolder, and for full paths from another machine."""
        endings = [(key, p) for p in self.pictures for end in _endings(p) for key in _spellings(end)]
        by_ending = unique(endings)
        repeated = {key for key, _ in endings} - by_ending.keys()
        # Where folders number their pictures alike, a name that occurs once may still be another folder's.
        if len(unclear := [path for path in paths if fold(path) in repeated]) > MAX_UNCLEAR_SHARE * len(
            paths
        ):
            raise InputError(
                f"{table} lists {unclear[0]!r}, but several pictures under {self.root} have that name. "
                "Write each path with its folder."
            )

        def find(path: str) -> str | None:
            whole = (self.loose.get(ending) for ending in _endings(fold(path)))
            return by_ending.get(fold(path)) or next(filter(None, whole), None)

        found = [find(path) for path in paths]
        claimed_by = unique(
            (picture, fold(path)) for path, picture in zip(paths, found, strict=True) if picture
        )
        return [picture if picture in claimed_by else None for picture in found]


def fold(name: str) -> str:
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).casefold()


def _spellings(picture: str) -> tuple[str, str]:
    folded = fold(picture)
    return folded, folded.rpartition(".")[0]


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def unique(items: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A dictionary that leaves out keys with two different values."""
    found: dict[str, str] = {}
    ambiguous = {key for key, value in items if found.setdefault(key, value) != value}
    return {key: value for key, value in found.items() if key not in ambiguous}
