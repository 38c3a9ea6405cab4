"""Finding the captions of the images in a folder: in tables, in sidecar files or in folder names."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from diffusion_core.errors import InputError

from ..files.names import without_suffix
from ..files.text import MAX_CAPTION_BYTES, decode_text, tidy_caption
from ..problems import Problems
from ..threads import in_parallel
from .matching import fold, from_tables, unique
from .store import Captioned, Listing
from .tables import NotATable, Row, read_table

# Names that say nothing of what an image shows: numbers, dates, camera folders, splits.
PLAIN_FOLDER = re.compile(
    r"[\d\W_]*|\d{3}[A-Z_][A-Z_\d]{4}|(?i:(dcim|camera|images?|imgs?|photos?|pictures?|data|train|training"
    r"|test|testing|val|valid|validation|part|batch|shard|folder|new folder)[\d\W_]*)"
)
FILES_PER_TASK = 4096
USUAL_BYTES = 4096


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
    def caption(image: str) -> str:
        return tidy_caption((_folder_name(image) or listing.root.name).replace("_", " "))

    pairs = [(image, caption(image)) for image in listing.images]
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
        promises_captions = "caption" in name.lower()
        # Tools leave JSON of all kinds, so it gets more leniency than a table that a person made.
        try:
            tables[name] = read_table(listing.root / name, problems)
        except NotATable as error:
            if promises_captions:
                raise
            if not _is_json(name):
                problems.note(name, f"is not used: {error}")
        except InputError as error:
            if promises_captions or not _is_json(name):
                raise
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
    loose = unique((fold(stem), name) for stem, name in exact.items())
    stems = set(map(without_suffix, listing.images))

    def sidecar_of(image: str) -> str | None:
        stem = without_suffix(image)
        found = exact.get(image) or exact.get(stem) or loose.get(fold(image)) or loose.get(fold(stem))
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
