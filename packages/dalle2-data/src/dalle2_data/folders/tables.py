"""Caption tables: CSV, TSV, JSON Lines, JSON (COCO too) and Parquet."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from diffusion_core.errors import InputError

from ..files.images import EXTENSIONS as IMAGE_EXTENSIONS
from ..files.text import MAX_CAPTION_BYTES, decode_text, tidy_caption
from ..problems import Problems

EXTENSIONS = frozenset({"csv", "tsv", "jsonl", "ndjson", "json", "parquet"})
# In order of preference; letter case, spaces and punctuation are ignored.
FILE_COLUMNS = (
    *("file_name", "file_path", "image_path", "image_file", "image_file_name", "image_name", "img_path"),
    *("image", "img", "file", "path", "picture", "photo", "image_id", "name"),
)
CAPTION_COLUMNS = (
    *("caption", "captions", "text", "prompt", "description", "image_caption", "caption_text", "alt_text"),
    *("alt", "txt", "sentence", "comment", "title", "label"),
)
DELIMITERS = ",\t;|"
MAX_TITLE_ROWS, MAX_HEADER_LENGTH = 30, 1 << 16
MAX_TABLE_BYTES = 4 << 30

Lines = Iterator[tuple[int, list[str]]]  # Each row's line number and cells.


class Row(NamedTuple):
    """A field is "" if its cell is empty."""

    file: str
    caption: str


class NotATable(InputError):
    """A file is readable, but does not pair images with captions."""


def read_table(path: Path, problems: Problems) -> list[Row]:
    """One row for each caption."""
    suffix, usual_limit = path.suffix.lower(), csv.field_size_limit(MAX_CAPTION_BYTES)
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise ValueError("it is larger than 4 GiB; data of that size belongs in shards")
        if suffix == ".parquet":
            cells = _parquet_cells(path)
        elif suffix in (".csv", ".tsv", ".txt"):
            cells = _delimited_cells(decode_text(path.read_bytes()), path, problems)
        else:
            cells = _json_cells(decode_text(path.read_bytes()), path)
        return [row for name, captions in cells for row in _rows(name, captions)]
    except InputError:
        raise
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"Cannot read the table {path}: {error}. Mend it or save it again.") from error
    finally:
        csv.field_size_limit(usual_limit)  # The limit belongs to the whole process.


def _rows(name: Any, captions: Any) -> Iterator[Row]:
    for caption in (captions or [""]) if isinstance(captions, list) else [captions]:
        row = Row(_text(name).strip(), tidy_caption(_text(caption)))
        if row.file or row.caption:
            yield row


def _text(cell: Any) -> str:
    if isinstance(cell, dict | list):
        raise ValueError(f"file names and captions must be text, but one is {cell!r:.100}")
    if isinstance(cell, float):  # pandas makes an empty cell NaN, and the whole numbers around it floats.
        return "" if math.isnan(cell) else str(cell).removesuffix(".0")
    if isinstance(cell, bytes):
        return cell.decode()
    return "" if cell is None else str(cell)


def _plain(column: object) -> str:
    return re.sub(r"[\W_]", "", str(column)).casefold()


def _find_columns(names: Sequence[object]) -> tuple[int, int] | None:
    plain = [_plain(name) for name in names]
    files = [plain.index(name) for name in map(_plain, FILE_COLUMNS) if name in plain]
    captions = [plain.index(name) for name in map(_plain, CAPTION_COLUMNS) if name in plain]
    if not (files and captions):
        return None
    for column in files[0], captions[0]:
        if plain.count(plain[column]) > 1:
            raise ValueError(f"two columns are named {names[column]!r}")
    return files[0], captions[0]


def _no_columns(path: Path, names: Iterable[object]) -> NotATable:
    found = ", ".join(f"{name!r:.40}" for name in islice(names, 8)) or "none"
    return NotATable(
        f"{path} needs a column of file names and one of captions, but its columns are: {found}. "
        "Name them file_name and caption."
    )


def _parquet_cells(path: Path) -> Iterable[tuple[Any, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pq.ParquetFile(path) as file:
        names = file.schema_arrow.names
        if not (found := _find_columns(names)):
            raise _no_columns(path, names)
        columns = [names[column] for column in found]
        if pa.types.is_struct(file.schema_arrow.field(columns[0]).type):
            raise InputError(
                f"{path} holds the pictures themselves. Save them as files with a table of their names and "
                "captions, or as WebDataset shards."
            )
        table = file.read(columns)
    return zip(table[columns[0]].to_pylist(), table[columns[1]].to_pylist(), strict=True)


def _delimited_cells(text: str, path: Path, problems: Problems) -> Iterator[tuple[str, str]]:
    lines = [line.rstrip(" \n") + "\n" for line in io.StringIO(text.replace("\0", ""), newline=None)]
    for number, line in enumerate(lines[:MAX_TITLE_ROWS], 1):
        for delimiter in DELIMITERS:
            header = next(csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True))
            if columns := _find_columns(header):
                rows = _csv_rows(lines, number, delimiter, partial(problems.note, path.name))
                return _body_cells(rows, header, columns, delimiter)
    raise _no_columns(path, re.split(f"[{DELIMITERS}]", text.lstrip()[:1000].partition("\n")[0].strip()))


def _csv_rows(lines: list[str], start: int, delimiter: str, note: Callable[[str], object]) -> Lines:
    """A row with a stray quote is read on its own, so that it never changes or swallows other rows."""
    read = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    file_name = re.compile(rf"(?im)\.({'|'.join(IMAGE_EXTENSIONS)}) *({re.escape(delimiter)}|$)")
    while start < len(lines):
        reader = read((lines[i] for i in range(start, len(lines))), strict=True)
        try:
            cells, used = next(reader), reader.line_num
            if used > 1 and any("\n" in cell and file_name.search(cell) for cell in cells):
                raise csv.Error("a quote is never closed")
        except csv.Error as error:
            if reader.line_num > 1 and delimiter != "\t":
                raise ValueError(f"line {start + 1}: {error}; check its quotes") from None
            note(f"line {start + 1} has a stray quote, which may change its caption")
            # Tab-separated files are often written with no quoting at all.
            line = lines[start].rstrip("\n")
            cells, used = line.split("\t") if delimiter == "\t" else next(read([line])), 1
        yield start + 1, cells
        start += used


def _body_cells(rows: Lines, header: list[str], columns: tuple[int, int], delimiter: str) -> Iterator[tuple]:
    width = max(i + 1 for i, name in enumerate(header) if name.strip())
    for number, cells in rows:
        while cells and not cells[-1].strip():
            cells.pop()
        if len(cells) > width:
            raise ValueError(
                f"line {number} has {len(cells)} cells under {width} headings; "
                f"put captions that contain {delimiter!r} in double quotes"
            )
        cells += [""] * (width - len(cells))
        if any(cells[column] != header[column] for column in columns):  # Joined files repeat their header.
            yield cells[columns[0]], cells[columns[1]]


def _json_cells(text: str, path: Path) -> Iterable[tuple[Any, Any]]:
    records = list(_json_values(text))
    if len(records) == 1:
        (whole,) = records
        if isinstance(whole, list):
            records = whole
        elif isinstance(whole, dict) and {"images", "annotations"} <= set(whole):
            return _coco_cells(whole, path)
        elif path.suffix.lower() == ".json":  # Such as a data set's name and description.
            raise NotATable(f"{path} is neither a list of records nor COCO's captions. Make it one of these.")
    return _record_cells(records, path)


def _record_cells(records: list[Any], path: Path) -> Iterator[tuple[Any, Any]]:
    if not all(isinstance(record, dict) for record in records):
        raise _no_columns(path, [])
    columns = {keys: _find_columns(keys) for keys in dict.fromkeys(map(tuple, records))}
    if not any(columns.values()):
        raise _no_columns(path, records[0] if records else [])
    for record in records:
        values = list(record.values())
        if found := columns[tuple(record)]:
            yield values[found[0]], values[found[1]]
        elif found := _find_columns([*record, "label"]):  # A file with no caption, to be named later.
            yield values[found[0]], None


def _json_values(text: str) -> Iterator[Any]:
    """One value for a JSON file, and one for each line of JSON Lines."""
    decoder, space = json.JSONDecoder(strict=False), re.compile(r"[\s\ufeff\x1a]*")
    position = 0
    while (gap := space.match(text, position)) and gap.end() < len(text):
        value, position = decoder.raw_decode(text, gap.end())
        yield value


def _coco_cells(coco: dict[str, Any], path: Path) -> list[tuple[Any, Any]]:
    try:
        if not any("caption" in note for note in coco["annotations"]):
            raise NotATable(f"{path} has COCO annotations with no captions. Use the captions file.")
        names = {str(image["id"]): image["file_name"] for image in coco["images"]}
        if len(names) < len({(str(image["id"]), image["file_name"]) for image in coco["images"]}):
            raise ValueError("two of its images have the same id")
        return [(names.get(str(note["image_id"])), note.get("caption")) for note in coco["annotations"]]
    except (KeyError, TypeError) as error:
        raise ValueError(f"an entry lacks the COCO field {error}") from None
