"""Captions from tables: the column that names the images is found by what it holds."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from diffusion_core.errors import InputError

from ..files.images import is_image_name
from ..files.names import without_suffix
from ..files.storage import Unavailable
from ..layouts import columns
from ..layouts.columns import Absent, Certainty, LazyTable, Table, Unclear, known_columns, texts_of
from ..layouts.splits import Splits, split_named
from ..layouts.words import is_bookkeeping, plain, words_in
from ..problems import Problems
from ..reading import Reading
from .documents import parse_json, tables_in
from .matching import Finder, Names
from .store import Found, Listing
from .tables import JSON_EXTENSIONS, Delimited, kind_of, parquet_table, read_text, reading_table

IMAGE_WORDS = frozenset({"image", "img", "photo", "picture", "pic", "file", "stem"})
ID_WORDS = IMAGE_WORDS | {"id", "key", "uid"}
HASHED_NAME = re.compile(r"/((?![\d-]+$)[\da-f-]{16,})$")
CLASS_WORDS = frozenset({"classes", "categories", "synsets"})


@dataclass
class Rows:
    """What one table says about each image that it lists."""

    files: list[str]
    captions: list[list[str]]
    splits: list[str | None]
    certainty: Certainty | None
    """None if the table has no captions."""
    origin: str


class Tables:
    """Reads each of a folder's tables at most once."""

    def __init__(
        self, listing: Listing, helpers: Collection[str], reading: Reading, problems: Problems
    ) -> None:
        self._listing, self._helpers, self._reading, self._problems = listing, helpers, reading, problems
        self._rows: dict[str, Rows | None] = {}
        self.refusals: dict[str, InputError] = {}

    @cached_property
    def _names(self) -> Names:
        return Names(self._listing.images)

    @cached_property
    def _finder(self) -> Finder:
        return Finder(self._listing, self._helpers)

    def certainty(self, name: str) -> Certainty | None:
        rows = self.rows(name)
        return rows.certainty if rows else None

    def rows(self, name: str) -> Rows | None:
        """None if the file lists no images. If it could not be understood, `refusals` says why."""
        if name not in self._rows:
            self._rows[name] = None
            try:
                with reading_table(path := self._listing.root / name):
                    self._rows[name] = self._read(name, path)
            except Unavailable:
                raise
            except InputError as error:
                self.refusals[name] = error
        return self._rows[name]

    def found(self, names: Iterable[str], table_splits: Splits, image_splits: Splits) -> Found:
        tables = {name: rows for name in names if (rows := self.rows(name))}
        found = Found()
        if not tables:
            return found
        try:
            matched = self._match({name: rows.files for name, rows in tables.items()})
        except InputError as error:
            return Found(refusals={next(iter(tables)): error})
        for name, rows in tables.items():
            if any(matched[name]):
                _add(found, name, rows, matched[name], table_splits[name], image_splits)
            elif rows.files and rows.certainty is not None:
                found.refusals[name] = Unclear(
                    f"{name}: none of the files that it lists, such as {rows.files[0]!r:.80}, is under "
                    f"{self._listing.root}. Put the pictures there."
                )
        return found

    def _match(self, tables: dict[str, list[str]]) -> dict[str, list[str | None]]:
        matched = self._finder.match(tables)
        if lost := [name for name in tables if not any(matched[name])]:
            with suppress(InputError):  # With the other tables, whose images are not to be taken.
                return self._finder.match(tables | {name: list(map(_lasting, tables[name])) for name in lost})
        return matched

    def _read(self, name: str, path: Path) -> Rows | None:
        views, location = list(self._views(path)), str(path)
        for find in self._named_column, self._guessed_column, self._column_of_absent:
            for table in views:
                if (column := find(table, location)) is not None:
                    return self._rows_of(name, table, column)
        return None

    def _views(self, path: Path) -> Iterator[Table]:
        if (kind := kind_of(path.name)) == "parquet":
            yield parquet_table(path)
        elif kind in JSON_EXTENSIONS:
            document = parse_json(read_text(path))
            is_one_line = isinstance(document, dict) and kind != "json"
            yield from tables_in([document]) if is_one_line else ()
            yield from tables_in(document)
        else:
            lines, reading = Delimited(path, self._problems), self._reading
            wanted = ([name] if name else [] for name in (reading.image_column, reading.caption_column))
            if table := lines.with_known_header(*wanted) or lines.with_images(self._names.is_image):
                yield table

    def _paths(self, table: Table, name: str) -> Iterator[str]:
        with suppress(UnicodeDecodeError):  # A column of bytes.
            yield from map(self._names.path_in, table[name])

    def _file_columns(self, table: Table) -> list[str]:
        wanted = self._reading.image_column
        return known_columns(table, [wanted] if wanted else columns.FILE_COLUMNS)

    def _named_column(self, table: Table, location: str) -> str | None:
        names = self._file_columns(table)
        return next((name for name in names if any(map(self._names.knows, self._paths(table, name)))), None)

    def _column_of_absent(self, table: Table, location: str) -> str | None:
        """The images may lie outside the folder, or be missing."""
        names = self._file_columns(table)
        return next((name for name in names if any(map(is_image_name, self._paths(table, name)))), None)

    def _guessed_column(self, table: Table, location: str) -> str | None:
        examples = {
            name: path
            for name in islice(table, columns.MAX_COLUMNS)
            if (path := next(filter(self._names.knows, self._paths(table, name)), None))
        }
        if examples and self._reading.image_column:
            return columns.column_named(table, self._reading.image_column, location)
        if files := [name for name, path in examples.items() if is_image_name(path)]:
            local = [name for name in files if "://" not in examples[name]]
            return columns.choose_image_column(local or files[:1], location)
        # A width or a class can equal the name of an image by chance.
        ids = [name for name in examples if name == "1" or ID_WORDS.intersection(words_in(name))]
        names = [name for name, path in examples.items() if name in ids or not path.isdecimal()]
        return self._best_ids(table, names, location) if names[1:] else next(iter(names), None)

    def _best_ids(self, table: Table, names: list[str], location: str) -> str:
        """A row's own number names images too where those are numbered, so the first to fit will not do."""
        paths = {name: list(self._paths(table, name)) for name in names}
        known = {name: set(filter(self._names.knows, paths[name])) for name in names}
        names = [name for name in names if 2 * len(known[name]) > max(map(len, known.values()))]
        if worded := [name for name in names if not all(map(str.isdecimal, known[name]))]:
            return worded[0]
        names = [name for name in names if IMAGE_WORDS.intersection(words_in(name))] or names
        if any(paths[name] != paths[names[0]] for name in names):
            raise Unclear(
                f"{location} may name the pictures in the columns {columns.listed(names)}. "
                "Choose one with --image-column."
            )
        return names[0]

    def _rows_of(self, name: str, table: Table, image_column: str) -> Rows:
        location, reading = str(self._listing.root / name), self._reading
        rest: Table = LazyTable((each for each in table if each != image_column), table.__getitem__)
        rest = rest if reading.caption_column else columns.with_numbered_captions_joined(rest)
        caption = columns.find_caption_column(rest, reading.caption_column, location)
        cells = cells_of(table, image_column, () if reading.image_column else columns.FILE_COLUMNS)
        kept = [row for row, cell in enumerate(cells) if cell is not Absent]
        files = [self._names.path_in(cells[row]) for row in kept]
        split = next((table[each] for each in known_columns(table, ["split"])), None)
        splits = [split_named(columns.text_of(split[row])) or None if split else None for row in kept]
        if not caption or self._is_chance(name, image_column, files, caption.certainty):
            return Rows(files, [[]] * len(files), splits, None, name)
        cells = cells_of(rest, caption.name, () if reading.caption_column else columns.CAPTION_COLUMNS)
        texts = (texts_of(cells[row], caption.name) for row in kept)
        captions = [[each for text in row for each in reading.captions_in(text)] for row in texts]
        is_evident = caption.certainty == Certainty.NAME or len(table) == 2
        origin = name if is_evident else f"the column {caption.name!r:.40} of {name}"
        is_said = caption.certainty == Certainty.WORD and "caption" in name.lower()
        return Rows(files, captions, splits, Certainty.PROSE if is_said else caption.certainty, origin)

    def _is_chance(self, name: str, column: str, files: Sequence[str], certainty: Certainty) -> bool:
        """Whether this lists something else, such as classes or web pages, and names images by chance."""
        if certainty != Certainty.NAME and is_bookkeeping(name.rpartition("/")[2]):
            return True
        if self._reading.image_column or known_columns([column], columns.FILE_COLUMNS):
            return False
        known = set(filter(self._names.knows, files))
        is_few = 2 * len(known) < len(self._listing.images) - len(self._helpers)
        if any("://" in file for file in known):
            return is_few and 2 * len(known) < len(files)
        if certainty == Certainty.NAME or any(map(is_image_name, known)):
            return False
        is_numbered = all(map(str.isdecimal, known))
        return bool(CLASS_WORDS.intersection(words_in(name))) or (is_few and (is_numbered or len(known) < 2))


def _lasting(path: str) -> str:
    """What is left of a path when the image is converted, or is moved and has a hash for a name."""
    stem = without_suffix(path) if is_image_name(path) else path
    return found[1] if (found := HASHED_NAME.search(stem)) else stem


def cells_of(table: Table, name: str, alike: Sequence[str]) -> Sequence[Any]:
    """A column. Where a record lacks it, the record's first column among `alike` takes its place."""
    cells = table[name]
    for other in known_columns(table, alike):
        if other != name and Absent in cells:
            cells = [
                spare if cell is Absent else cell for cell, spare in zip(cells, table[other], strict=True)
            ]
        elif other != name and plain(other) == plain(name) and Absent not in table[other]:
            raise ValueError(f"two columns are named {name!r}")
    return cells


def _add(
    found: Found, name: str, rows: Rows, images: Sequence[str | None], split: str | None, folders: Splits
) -> None:
    if rows.certainty is not None:
        found.files.add(name)
        found.origins[rows.origin] = split
        found.certainty = max(found.certainty, rows.certainty)
    for file, captions, own_split, image in zip(rows.files, rows.captions, rows.splits, images, strict=True):
        # A bare name in test.csv is not the training image of that name.
        if image and split and "/" not in file and folders.get(image) not in (None, split):
            image = None
        if not image:
            if rows.certainty is not None and (file or captions):
                found.missing.append((name, file, own_split or split))
            continue
        if (named := own_split or split) and found.splits.get(image, "train") == "train":
            found.splits[image] = named
        if captions:
            found.captions.setdefault(image, []).extend(captions)
        elif rows.certainty is not None:
            found.faults[image] = f"has no caption in its table ({name})"
