"""Finding the captions of the images in a folder."""

import posixpath
import re
from pathlib import Path

from diffusion_core.errors import InputError

from ..files.names import without_suffix
from ..files.text import tidy_caption
from ..problems import Problems
from .listing import Captioned, Listing
from .matching import from_tables
from .sidecars import from_sidecars, note_strays
from .tables import NotATable, Row, read_table

# Names that say nothing of what an image shows: numbers, dates, camera folders, splits.
PLAIN_FOLDER = re.compile(
    r"[\d\W_]*|\d{3}[A-Z_][A-Z_\d]{4}|(?i:(dcim|camera|images?|imgs?|photos?|pictures?|data|train|training"
    r"|test|testing|val|valid|validation|part|batch|shard|folder|new folder)[\d\W_]*)"
)


def find_captions(listing: Listing, problems: Problems) -> Captioned | None:
    """From metadata tables, sidecar files, other tables or folder names: the first that exists."""
    try:
        if tables := _metadata_tables(listing, problems):
            return from_tables(listing, tables, problems)
    except NotATable:  # Metadata of another kind is an error only if nothing else has the captions.
        if captioned := from_sidecars(listing, problems):
            return captioned
        raise
    if captioned := from_sidecars(listing, problems):
        return captioned
    if tables := _other_tables(listing, problems):
        return from_tables(listing, tables, problems)
    note_strays(listing.sidecars, problems)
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
