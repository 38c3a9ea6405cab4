"""Matching the file names that people write in tables to the images in a folder."""

import os
import posixpath
import unicodedata
from collections.abc import Iterable

from diffusion_core.errors import InputError

from ..files.names import without_suffix
from ..problems import Problems
from .store import Captioned, Listing
from .tables import Row

MAX_UNCLEAR_SHARE = 0.1


def from_tables(listing: Listing, tables: dict[str, list[Row]], problems: Problems) -> Captioned:
    pairs, listed, bad = set(), set(), 0
    for name, images in _images_of_rows(listing, tables).items():
        rows = tables[name]
        if not any(images):
            example = f", such as {rows[0].file!r:.80}," if rows else ""
            problems.note(name, f"none of the files that it lists{example} is under {listing.root}")
            continue
        listed.update(images)
        for (file, caption), image in zip(rows, images, strict=True):
            if image and caption:
                pairs.add((image, caption))
                continue
            bad += 1
            if not file:
                problems.skip(name, f"the caption {caption!r:.60} has no file name")
            elif not image:
                problems.skip(file, f"is in {name}, but not found")
            else:
                problems.skip(file, f"has no caption in {name}")
    for image in listing.images:
        if pairs and image not in listed:
            problems.note(image, "is in no caption table, so it is left out")
    names = list(tables)
    return Captioned(sorted(pairs), ", ".join(names[:3]) + (", ..." if names[3:] else ""), len(pairs) + bad)


def _images_of_rows(listing: Listing, tables: dict[str, list[Row]]) -> dict[str, list[str | None]]:
    """Look beside each table first. Failing that, look elsewhere among the images of no other table."""
    finder = Finder(listing)
    paths = {
        name: [posixpath.normpath(row.file.replace("\\", "/")) for row in rows]
        for name, rows in tables.items()
    }
    found = {name: finder.under(posixpath.dirname(name), paths[name]) for name in tables}
    taken = {image for images in found.values() for image in images}
    for name in tables:
        if not any(found[name]):
            found[name] = [None if each in taken else each for each in finder.anywhere(name, paths[name])]
    return found


class Finder:
    """Uses one rule for a whole table, so that a missing image is never replaced by one of the same name."""

    def __init__(self, listing: Listing) -> None:
        self.root, self.real_root, self.images = listing.root, listing.root.resolve(), listing.images
        self.exact = set(listing.images)
        self.loose = unique((key, image) for image in listing.images for key in _spellings(image))

    def under(self, folder: str, paths: list[str]) -> list[str | None]:
        joined = [posixpath.normpath(posixpath.join(folder, path)) for path in paths]
        spelled_out = self.exact.intersection(joined)

        def find(path: str) -> str | None:
            image = path if path in spelled_out else self._loosely(path)
            # "A.png" may stand for a.png, but not when another row names that.
            return None if image != path and image in spelled_out else image

        return list(map(find, joined))

    def anywhere(self, table: str, paths: list[str]) -> list[str | None]:
        for folder in "", without_suffix(table):  # The latter for train.csv beside train/.
            if any(found := self.under(folder, paths)):
                return found
        return self._by_ending(table, paths)

    def _loosely(self, path: str) -> str | None:
        for root in self.root, self.real_root:  # The system follows ".." from where a link leads.
            relative = os.path.relpath(root / path, root).replace(os.sep, "/")
            if not relative.startswith("../"):
                return relative if relative in self.exact else self.loose.get(fold(relative))
        return relative if os.path.isfile(root / relative) else None  # noqa: PTH113 (Path raises on long names)

    def _by_ending(self, table: str, paths: list[str]) -> list[str | None]:
        """For bare names of images in a subfolder, and for full paths from another machine."""
        endings = [(key, p) for p in self.images for end in _endings(p) for key in _spellings(end)]
        by_ending = unique(endings)
        repeated = {key for key, _ in endings} - by_ending.keys()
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
