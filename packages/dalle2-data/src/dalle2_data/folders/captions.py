"""Finding the captions of the pictures in a folder."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from diffusion_core.errors import InputError

from ..files.storage import in_parallel
from ..files.text import MAX_CAPTION_BYTES, decode_text, tidy_caption
from ..problems import Problems
from .listing import Listing
from .matching import Finder, fold, unique
from .tables import NotATable, read_table

FILES_PER_TASK = 4096
# Names that say nothing of what a picture shows: numbers, dates, camera folders, splits.
PLAIN_FOLDER = re.compile(
    r"[\d\W_]*|\d{3}[A-Z_][A-Z_\d]{4}|(?i:(dcim|camera|images?|imgs?|photos?|pictures?|data|train|training"
    r"|test|testing|val|valid|validation|part|batch|shard|folder|new folder)[\d\W_]*)"
)


@dataclass
class Captioned:
    pairs: list[tuple[str, str]]
    """(picture, caption); a picture may have several."""
    origin: str
    expected: int
    """How many pairs there would be if nothing were wrong."""


def find_captions(listing: Listing, problems: Problems) -> Captioned | None:
    """From metadata tables, sidecar files, other tables or folder names: the first that exists."""
    metadata = [name for name in listing.tables if Path(name).stem.lower() == "metadata"]
    # A photo album's export has a metadata.json too.
    metadata = [name for name in metadata if not _is_json(name) or _is_table(listing.root / name)]
    if metadata:
        try:
            return from_tables(listing, metadata, problems)
        except NotATable:
            if captioned := from_sidecars(listing, problems):
                return captioned
            raise
    if captioned := from_sidecars(listing, problems) or _from_other_tables(listing, problems):
        return captioned
    _note_strays(listing.sidecars, problems)
    return from_folder_names(listing) if _folders_have_meaning(listing) else None


def _is_json(name: str) -> bool:
    return name.lower().endswith(".json")


def _is_table(path: Path) -> bool:
    with suppress(NotATable):
        return bool(read_table(path))
    return False


def _note_strays(sidecars: Iterable[str], problems: Problems) -> None:
    for sidecar in sidecars:
        if not Path(sidecar).name.lower().startswith(("readme", "licen")):
            problems.note(sidecar, "is the caption of no picture beside it")


def from_sidecars(listing: Listing, problems: Problems) -> Captioned | None:
    exact = {name.rpartition(".")[0]: name for name in listing.sidecars}
    loose = unique((fold(stem), name) for stem, name in exact.items())
    stems = {picture.rpartition(".")[0] for picture in listing.pictures}

    def sidecar_of(picture: str) -> str | None:
        stem = picture.rpartition(".")[0]
        found = exact.get(picture) or exact.get(stem) or loose.get(fold(picture)) or loose.get(fold(stem))
        belongs_to_another = found and (owner := found.rpartition(".")[0]) != stem and owner in stems
        return None if belongs_to_another else found

    sidecars = [sidecar_of(picture) for picture in listing.pictures]
    if not any(sidecars):
        return None
    owners, pairs = Counter(sidecars), []
    captions = _read_captions(listing.root, [name for name in owners if name])
    for picture, sidecar in zip(listing.pictures, sidecars, strict=True):
        if sidecar is None:
            problems.skip(picture, "has no caption file beside it")
        elif owners[sidecar] > 1:
            problems.skip(picture, f"shares {sidecar} with another picture; name its caption {picture}.txt")
        elif isinstance(caption := captions[sidecar], str):
            pairs.append((picture, caption))
        else:
            problems.skip(picture, f"its caption file {sidecar} is unusable ({caption})")
    _note_strays((sidecar for sidecar in listing.sidecars if sidecar not in owners), problems)
    return Captioned(pairs, "the text files beside them", len(listing.pictures))


def _read_captions(root: Path, names: list[str]) -> dict[str, str | Exception]:
    """In threads, because a cold disk answers many requests at once about as soon as one."""

    def read(name: str) -> str | Exception:
        try:
            return _read_caption(f"{root}/{name}")
        except (OSError, ValueError) as error:
            return error

    chunks = [names[start : start + FILES_PER_TASK] for start in range(0, len(names), FILES_PER_TASK)]
    results = in_parallel(lambda chunk: list(map(read, chunk)), chunks, threads=8)
    return dict(zip(names, chain.from_iterable(results), strict=True))


def _read_caption(path: str) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib doubles the time to open a large folder)
        data = file.read(4096)
        if len(data) == 4096:
            data += file.read(MAX_CAPTION_BYTES)
    if len(data) > MAX_CAPTION_BYTES:
        raise ValueError("it is larger than 1 MiB")
    if caption := tidy_caption(decode_text(data)):
        return caption
    raise ValueError("it is empty")


def from_folder_names(listing: Listing) -> Captioned:
    def caption(picture: str) -> str:
        folder = posixpath.basename(posixpath.dirname(picture)) or listing.root.name
        return tidy_caption(folder.replace("_", " "))

    return Captioned([(p, caption(p)) for p in listing.pictures], "folder names", len(listing.pictures))


def _folders_have_meaning(listing: Listing) -> bool:
    names = {posixpath.basename(posixpath.dirname(picture)) for picture in listing.pictures}
    return len(names) > 1 and not any(PLAIN_FOLDER.fullmatch(name) for name in names)


def _from_other_tables(listing: Listing, problems: Problems) -> Captioned | None:
    stems = {picture.rpartition(".")[0] for picture in listing.pictures} | set(listing.pictures)
    usable = []
    # A name that says "caption" spares reading its neighbours, such as COCO's far larger files.
    for name in [name for name in listing.tables if "caption" in Path(name).name.lower()] or listing.tables:
        if name.count("/") > 1 or name.rpartition(".")[0] in stems:
            continue
        try:
            read_table(listing.root / name)
            usable.append(name)
        except InputError as error:
            is_json, is_sound = _is_json(name), isinstance(error, NotATable)
            if "caption" in name.lower() or not (is_json or is_sound):
                raise
            if not (is_json and is_sound):
                problems.note(name, f"is not used: {error}")
    return from_tables(listing, usable, problems) if usable else None


def from_tables(listing: Listing, names: list[str], problems: Problems) -> Captioned:
    pairs: dict[tuple[str, str], None] = {}
    finder, listed, bad = Finder(listing), set(), 0
    tables = {name: read_table(listing.root / name) for name in names}
    paths = {
        name: [posixpath.normpath(file.replace("\\", "/")) for file, _ in tables[name]] for name in names
    }
    beside = {name: finder.under(posixpath.dirname(name), paths[name]) for name in names}
    taken = {picture for found in beside.values() for picture in found}
    for name, rows in tables.items():
        found = beside[name]
        if not any(found):
            found = [None if picture in taken else picture for picture in finder.anywhere(name, paths[name])]
        if not any(found):
            example = f", such as {rows[0][0]!r:.80}," if rows else ""
            problems.note(name, f"none of the files that it lists{example} is under {listing.root}")
            continue
        listed.update(found)
        for (file, caption), picture in zip(rows, found, strict=True):
            if picture and caption:
                pairs[picture, caption] = None
                continue
            bad += 1
            if not file:
                problems.skip(name, f"the caption {caption!r:.60} has no file name")
            else:
                problems.skip(
                    file, f"has no caption in {name}" if picture else f"is in {name}, but not found"
                )
    for picture in listing.pictures if pairs else ():
        if picture not in listed:
            problems.note(picture, "is in no caption table, so it is left out")
    return Captioned(sorted(pairs), ", ".join(names[:3]) + (", ..." if names[3:] else ""), len(pairs) + bad)
