"""Finding the captions of the images in a folder: in tables, in sidecar files or in folder names."""

import os
import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from diffusion_core.errors import InputError

from ..files.names import without_suffix
from ..files.text import MAX_CAPTION_BYTES, decode_text, tidy_caption
from ..problems import Problems
from ..threads import in_parallel
from .store import Captioned, Listing
from .tables import NotATable, Row, read_table

# Names that say nothing of what an image shows: numbers, dates, camera folders, splits.
PLAIN_FOLDER = re.compile(
    r"[\d\W_]*|\d{3}[A-Z_][A-Z_\d]{4}|(?i:(dcim|camera|images?|imgs?|photos?|pictures?|data|train|training"
    r"|test|testing|val|valid|validation|part|batch|shard|folder|new folder)[\d\W_]*)"
)
FILES_PER_TASK = 4096
USUAL_BYTES = 4096
MAX_UNCLEAR_SHARE = 0.1


def find_captions(listing: Listing, problems: Problems) -> Captioned | None:
    """From metadata tables, sidecar files, other tables or folder names: the first that exists."""
    try:
        if tables := _metadata_tables(listing, problems):
            return from_tables(listing, tables, problems)
    except NotATable:  # Metadata of another kind is an error only if nothing else has the captions.
        if captioned := _from_sidecars(listing, problems):
            return captioned
        raise
    if captioned := _from_sidecars(listing, problems):
        return captioned
    if tables := _other_tables(listing, problems):
        return from_tables(listing, tables, problems)
    _note_strays(listing.sidecars, problems)
    names = set(map(_folder_name, listing.images))
    have_meaning = len(names) > 1 and not any(map(PLAIN_FOLDER.fullmatch, names))
    return from_folder_names(listing) if have_meaning else None


def from_folder_names(listing: Listing) -> Captioned:
    folders = {image: _folder_name(image) or listing.root.name for image in listing.images}
    pairs = [(image, tidy_caption(folder.replace("_", " "))) for image, folder in folders.items()]
    return Captioned(pairs, "folder names", len(pairs))


def _metadata_tables(listing: Listing, problems: Problems) -> dict[str, list[Row]]:
    tables = {}
    for name in listing.tables:
        if Path(name).stem.lower() == "metadata":
            try:
                tables[name] = read_table(listing.root / name, problems)
            except NotATable:
                if not _is_json(name):  # A photo album's export has a metadata.json too.
                    raise
    return {name: rows for name, rows in tables.items() if rows or not _is_json(name)}


def _other_tables(listing: Listing, problems: Problems) -> dict[str, list[Row]]:
    # If a table has "caption" in its name, the others are not read. COCO's other files are very large.
    names = [name for name in listing.tables if "caption" in Path(name).name.lower()] or listing.tables
    image_names = {*listing.images, *map(without_suffix, listing.images)}
    tables = {}
    for name in names:
        if name.count("/") > 1 or without_suffix(name) in image_names:
            continue
        try:
            tables[name] = read_table(listing.root / name, problems)
        except InputError as error:
            # Tools leave JSON of all kinds, so it gets more leniency than a table that a person made.
            is_damaged = not isinstance(error, NotATable)
            if "caption" in name.lower() or (is_damaged and not _is_json(name)):
                raise
            if is_damaged or not _is_json(name):
                problems.note(name, f"is not used: {error}")
    return tables


def _folder_name(image: str) -> str:
    return posixpath.basename(posixpath.dirname(image))


def _is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def _from_sidecars(listing: Listing, problems: Problems) -> Captioned | None:
    sidecars = _sidecar_of_each(listing)
    if not any(sidecars):
        return None
    owners, pairs = Counter(sidecars), []
    captions = _read_captions(listing.root, [name for name in owners if name])
    for image, sidecar in zip(listing.images, sidecars, strict=True):
        if sidecar is None:
            problems.skip(image, "has no caption file beside it")
        elif owners[sidecar] > 1:
            problems.skip(image, f"shares {sidecar} with another picture; name its caption {image}.txt")
        elif isinstance(caption := captions[sidecar], str):
            pairs.append((image, caption))
        else:
            problems.skip(image, f"its caption file {sidecar} is unusable ({caption})")
    _note_strays((sidecar for sidecar in listing.sidecars if sidecar not in owners), problems)
    return Captioned(pairs, "the text files beside them", len(listing.images))


def _note_strays(sidecars: Iterable[str], problems: Problems) -> None:
    for sidecar in sidecars:
        if not Path(sidecar).name.lower().startswith(("readme", "licen")):
            problems.note(sidecar, "is the caption of no picture beside it")


def _sidecar_of_each(listing: Listing) -> list[str | None]:
    exact = {without_suffix(name): name for name in listing.sidecars}
    loose = _unique((_fold(stem), name) for stem, name in exact.items())
    stems = set(map(without_suffix, listing.images))

    def sidecar_of(image: str) -> str | None:
        stem = without_suffix(image)
        found = exact.get(image) or exact.get(stem) or loose.get(_fold(image)) or loose.get(_fold(stem))
        belongs_to_another = found and without_suffix(found) != stem and without_suffix(found) in stems
        return None if belongs_to_another else found

    return list(map(sidecar_of, listing.images))


def _read_captions(root: Path, names: list[str]) -> dict[str, str | Exception]:
    """Read in threads, because a cold disk serves many requests almost as fast as one."""
    chunks = [names[start : start + FILES_PER_TASK] for start in range(0, len(names), FILES_PER_TASK)]
    results = in_parallel(lambda chunk: [_read_caption(f"{root}/{name}") for name in chunk], chunks, 8)
    return dict(zip(names, chain.from_iterable(results), strict=True))


def _read_caption(path: str) -> str | Exception:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib doubles the time to open a large folder)
            data = file.read(USUAL_BYTES)  # Asking for the limit at once would allocate it for each file.
            if len(data) == USUAL_BYTES:
                data += file.read(MAX_CAPTION_BYTES)
        if len(data) > MAX_CAPTION_BYTES:
            return ValueError("it is larger than 1 MiB")
        return tidy_caption(decode_text(data)) or ValueError("it is empty")
    except (OSError, ValueError) as error:
        return error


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
        self.loose = _unique((key, image) for image in listing.images for key in _spellings(image))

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
                return relative if relative in self.exact else self.loose.get(_fold(relative))
        return relative if os.path.isfile(root / relative) else None  # noqa: PTH113 (Path raises on long names)

    def _by_ending(self, table: str, paths: list[str]) -> list[str | None]:
        """For bare names of images in a subfolder, and for full paths from another machine."""
        endings = [(key, p) for p in self.images for end in _endings(p) for key in _spellings(end)]
        by_ending = _unique(endings)
        repeated = {key for key, _ in endings} - by_ending.keys()
        # Where folders number their images alike, a name that occurs once may still be another folder's.
        unclear = [path for path in paths if _fold(path) in repeated]
        if len(unclear) > MAX_UNCLEAR_SHARE * len(paths):
            raise InputError(
                f"{table} lists {unclear[0]!r}, but several pictures under {self.root} have that name. "
                "Write each path with its folder."
            )

        def find(path: str) -> str | None:
            whole = (self.loose.get(ending) for ending in _endings(_fold(path)))
            return by_ending.get(_fold(path)) or next(filter(None, whole), None)

        found = [find(path) for path in paths]
        claimed_by = _unique((image, _fold(path)) for path, image in zip(paths, found, strict=True) if image)
        return [image if image in claimed_by else None for image in found]


def _fold(name: str) -> str:
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).casefold()


def _spellings(image: str) -> tuple[str, str]:
    folded = _fold(image)
    return folded, without_suffix(folded)


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[i:]) for i in range(len(parts))]


def _unique(items: Iterable[tuple[str, str]]) -> dict[str, str]:
    """A dictionary that leaves out keys with two different values."""
    found: dict[str, str] = {}
    ambiguous = {key for key, value in items if found.setdefault(key, value) != value}
    return {key: value for key, value in found.items() if key not in ambiguous}
