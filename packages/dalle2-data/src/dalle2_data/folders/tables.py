"""Reading a table from CSV, TSV, plain text, JSON, JSON Lines or Parquet."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from diffusion_core.errors import InputError

from ..files.images import FIRST_EXTENSIONS
from ..files.names import extension_of
from ..files.storage import read_file
from ..files.text import MAX_CAPTION_BYTES, decode_text
from ..layouts.columns import CAPTION_COLUMNS, FILE_COLUMNS, LazyTable, Table, known_columns, numbered_table
from ..problems import BadSample, Problems

EXTENSIONS = frozenset({"csv", "tsv", "jsonl", "ndjson", "json", "parquet"})
JSON_EXTENSIONS = ("json", "jsonl", "ndjson", "jsonlines")
DELIMITERS = ",\t;|"
MAX_TITLE_ROWS, MAX_HEADER_LENGTH, SEARCHED_LINES = 30, 1 << 16, 1000
MAX_TABLE_BYTES = 4 << 30
# A name and the rest of its line, as in "a b.jpg: a dog" or "0001 a dog".
NAME_AND_TEXT = re.compile(r"\s*(.{1,255}?\.[A-Za-z]{3,4}(?:#\d+)?|\S+?)(?:\s*[:=]\s*|\s+-\s+|\s+)(.*)")

Lines = Iterator[tuple[int, list[str]]]  # Each row's line number and cells.
IsImage = Callable[[str], bool]


@contextmanager
def reading_table(path: Path) -> Iterator[None]:
    """Turns each way in which a table can be damaged into one error."""
    usual_limit = csv.field_size_limit(MAX_CAPTION_BYTES)
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, EOFError, RecursionError, csv.Error, zlib.error, BadSample) as error:
        raise InputError(f"Cannot read the table {path}: {error}. Mend it or save it again.") from error
    finally:
        csv.field_size_limit(usual_limit)  # The limit belongs to the whole process.


def kind_of(name: str) -> str:
    """A table's extension, which any but Parquet's may have `.gz` after."""
    return extension_of(name if name.endswith(".parquet.gz") else name.removesuffix(".gz"))


def read_text(path: Path) -> str:
    content = read_file(str(path), MAX_TABLE_BYTES)
    if path.suffix == ".gz":
        with gzip.open(io.BytesIO(content)) as file:
            if file.seek(MAX_TABLE_BYTES + 1) > MAX_TABLE_BYTES:  # This keeps nothing in memory.
                raise ValueError("it unpacks to more than 4 GiB")
        content = gzip.decompress(content)
    return decode_text(content)


def parquet_table(path: Path) -> Table:
    import pyarrow.parquet as pq

    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError("it is larger than 4 GiB; data of that size belongs in shards")
    names = pq.read_schema(path).names
    if len(set(names)) < len(names):
        raise ValueError("two columns have the same name")

    def fetch(name: str) -> list[object]:
        with pq.ParquetFile(path) as file:
            return file.read([name]).column(name).to_pylist()

    return LazyTable(names, fetch)


class Delimited:
    """The lines of a text file, as a table."""

    def __init__(self, path: Path, problems: Problems) -> None:
        text = read_text(path).replace("\0", "")
        self._lines = [line.rstrip(" \n") + "\n" for line in io.StringIO(text, newline=None)]
        self._note = partial(problems.note, path.name)

    def with_known_header(self, files: Sequence[str] = (), captions: Sequence[str] = ()) -> Table | None:
        """The table under the first line that names a column of files and one of captions."""
        for number, line in enumerate(self._lines[:MAX_TITLE_ROWS], 1):
            for delimiter in DELIMITERS:
                header = _cells(line, delimiter)
                known = files or FILE_COLUMNS, captions or CAPTION_COLUMNS
                if all(columns := [known_columns(header, names) for names in known]):
                    return self._under(header, number, delimiter, [header.index(c[0]) for c in columns])
        return None

    def with_images(self, is_image: IsImage) -> Table | None:
        """The first line that names an image shows the delimiter, and a header can only lie above it."""
        for number, line in enumerate(self._lines[:SEARCHED_LINES]):
            for delimiter in "\t|;,":
                if len(cells := _cells(line, delimiter)) > 1 and any(map(is_image, cells)):
                    return self._around(number, delimiter, is_image)
            if any(map(is_image, [line, *_name_and_text(line[:MAX_HEADER_LENGTH])[:1]])):
                rows = ([line] if is_image(line) else _name_and_text(line) for line in self._lines)
                return numbered_table(list(rows))
        return None

    def _around(self, first: int, delimiter: str, is_image: IsImage) -> Table:
        cells = _cells(self._lines[first], delimiter)
        above = [_cells(line, delimiter) for line in self._lines[: min(first, MAX_TITLE_ROWS)]]
        headers = [row for row in above if len(_trimmed(row)) > 1]
        named = [row for row in headers if known_columns(row, (*FILE_COLUMNS, *CAPTION_COLUMNS))]
        if headers:
            header = (named or headers)[-1]
            return self._under(header, above.index(header) + 1, delimiter, range(len(header)))
        rows = [_trimmed(row) for _, row in self._rows(first, delimiter)]
        if delimiter == "," and len({len(row) for row in rows if row}) > 1 and is_image(cells[0]):
            rows = [[*row[:1], ", ".join(row[1:])] for row in rows]  # Captions with commas and no quotes.
        return numbered_table(rows)

    def _under(self, header: list[str], start: int, delimiter: str, telling: Iterable[int]) -> Table:
        width, rows, telling = len(_trimmed(header)), [], list(telling)
        for number, cells in self._rows(start, delimiter):
            if len(cells := _trimmed(cells)) > width:
                raise ValueError(
                    f"line {number} has {len(cells)} cells under {width} headings; "
                    f"put captions that contain {delimiter!r} in double quotes"
                )
            cells += [""] * (len(header) - len(cells))
            if any(cells[column] != header[column] for column in telling):  # Joined files repeat it.
                rows.append(cells)
        # Spaces tell columns of the same name apart, and a search by name still finds both.
        places = {name + " " * header[:place].count(name): place for place, name in enumerate(header[:width])}
        return LazyTable(places, lambda name: [row[places[name]] for row in rows])

    def _rows(self, start: int, delimiter: str) -> Lines:
        """A row with a stray quote is read on its own, so that it never changes or swallows other rows."""
        lines, read = self._lines, partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
        file_name = re.compile(rf"(?im)\.({'|'.join(FIRST_EXTENSIONS)}) *({re.escape(delimiter)}|$)")
        while start < len(lines):
            reader = read((lines[i] for i in range(start, len(lines))), strict=True)
            try:
                cells, used = next(reader), reader.line_num
                if used > 1 and any("\n" in cell and file_name.search(cell) for cell in cells):
                    raise csv.Error("a quote is never closed")
            except csv.Error as error:
                if reader.line_num > 1 and delimiter != "\t":
                    raise ValueError(f"line {start + 1}: {error}; check its quotes") from None
                self._note(f"has a stray quote, which may change a caption (line {start + 1})")
                # Tab-separated files are often written with no quoting at all.
                line = lines[start].rstrip("\n")
                cells, used = line.split("\t") if delimiter == "\t" else next(read([line])), 1
            yield start + 1, cells
            start += used


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:MAX_HEADER_LENGTH]], delimiter=delimiter, skipinitialspace=True))


def _name_and_text(line: str) -> list[str]:
    found = NAME_AND_TEXT.match(line)
    return list(found.groups()) if found else []


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)]
