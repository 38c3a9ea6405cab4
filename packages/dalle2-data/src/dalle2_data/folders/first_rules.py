"""The samples that version 0.1 found in a folder. A run that began with them must keep them to resume."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from diffusion_core.errors import InputError

from ..files.names import extension_of, without_suffix
from ..files.storage import Unavailable
from ..files.text import tidy_caption
from ..layouts.columns import CAPTION_COLUMNS, FILE_COLUMNS, Absent, Table, known_columns, table_of, text_of
from ..layouts.words import PLAIN_FOLDER
from ..problems import Problems
from ..reading import Reading
from .captions import folder_name
from .documents import are_records, coco_table, is_coco, parse_json
from .matching import Finder
from .side_files import match_beside, read_texts
from .store import Listing, Samples
from .table_captions import cells_of
from .tables import JSON_EXTENSIONS, Delimited, parquet_table, read_text, reading_table

Rows = list[tuple[str, str]]


def first_samples(
    listing: Listing, reading: Reading, problems: Problems, table: str | None = None
) -> Samples:
    """From metadata tables, text files, other tables or folder names: the first that exists."""
    if reading.captions == "auto" and (samples := _captioned(listing, problems, table)):
        return samples
    names = [folder_name(image) for image in listing.images]
    have_meaning = len(set(names)) > 1 and not any(map(PLAIN_FOLDER.fullmatch, set(names)))
    if reading.captions == "none" or (reading.captions == "auto" and not have_meaning):
        return Samples(listing.images)
    captions = [tidy_caption((name or listing.root.name).replace("_", " ")) for name in names]
    return Samples(listing.images, captions, "folder names")


def _captioned(listing: Listing, problems: Problems, table: str | None) -> Samples | None:
    def read(names: list[str]) -> dict[str, Rows]:
        return {name: rows for name in names if (rows := _rows(listing.root / name, problems)) is not None}

    names = [table] if table else [name for name in listing.tables if Path(name).stem.lower() == "metadata"]
    tables = {name: rows for name, rows in read(names).items() if rows or extension_of(name) != "json"}
    if tables and all(name in tables or extension_of(name) == "json" for name in names):
        return _from_tables(listing, tables)
    if any(files := match_beside(listing.images, listing.sidecars)):
        texts = read_texts(
            listing.root, [name for name, count in Counter(files).items() if name and count == 1]
        )
        captions = {name: tidy_caption(text) for name, text in texts.items() if isinstance(text, str)}
        pairs = [
            (image, captions.get(file or "", "")) for image, file in zip(listing.images, files, strict=True)
        ]
        return Samples.of([pair for pair in pairs if pair[1]], "the text files beside them")
    names = [name for name in listing.tables if "caption" in Path(name).name.lower()] or listing.tables
    taken = {*listing.images, *map(without_suffix, listing.images)}
    tables = read([name for name in names if name.count("/") < 2 and without_suffix(name) not in taken])
    return _from_tables(listing, tables) if tables else None


def _from_tables(listing: Listing, tables: dict[str, Rows]) -> Samples:
    images = Finder(listing).match({name: [file for file, _ in rows] for name, rows in tables.items()})
    matched = (pair for name, rows in tables.items() for pair in zip(images[name], rows, strict=True))
    pairs = {(image, caption) for image, (_, caption) in matched if image and caption}
    return Samples.of(sorted(pairs), ", ".join(list(tables)[:3]))


def _rows(path: Path, problems: Problems) -> Rows | None:
    """None unless the table has both columns under known names, and only text in them."""
    try:
        with reading_table(path), suppress(IndexError):
            table = _table(path, problems)
            known = FILE_COLUMNS, CAPTION_COLUMNS
            files, captions = (cells_of(table, known_columns(table, names)[0], names) for names in known)
            rows = (
                (_text(file).strip(), tidy_caption(_text(caption)))
                for file, cell in zip(files, captions, strict=True)
                if file is not Absent
                for caption in ((cell or [""]) if isinstance(cell, list) else [cell])
            )
            return list(filter(any, rows))
    except Unavailable:
        raise
    except InputError:
        pass
    return None


def _table(path: Path, problems: Problems) -> Table:
    if path.suffix.lower() == ".parquet":
        return parquet_table(path)
    if extension_of(path.name) not in JSON_EXTENSIONS:
        return Delimited(path, problems).with_known_header() or {}
    if is_coco(document := parse_json(read_text(path))):
        return coco_table(document)
    records = [document] if isinstance(document, dict) and path.suffix.lower() != ".json" else document
    return table_of(records) if are_records(records) else {}


def _text(cell: Any) -> str:
    if isinstance(cell, dict | list):
        raise ValueError("a cell is not text")
    return text_of(cell)
