"""The Parquet files that hold each stored embedding's key and caption."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from diffusion_core.errors import InputError
from diffusion_core.files import atomic_path

from ..files.storage import Blob, open_file, retrying
from ..files.text import storable, tidy_caption
from ..threads import OpenParts, in_parallel

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Table

KEY_COLUMN, CAPTION_COLUMN = "image_path", "caption"
ROWS_AT_ONCE = 16_384


class Record(NamedTuple):
    """A field is "" if the file does not have it."""

    key: str = ""
    caption: str = ""


class Footer(NamedTuple):
    rows: int
    columns: list[str]


class MetadataFiles:
    """Files with the same columns, which are checked before any row is read."""

    def __init__(self, urls: Sequence[str], capacity: int) -> None:
        footers = in_parallel(read_footer, urls)
        self.urls, self.row_counts = urls, [footer.rows for footer in footers]
        filled = {url: footer.columns for url, footer in zip(urls, footers, strict=True) if footer.rows}
        self.columns = sorted(set().union(*filled.values()) & {KEY_COLUMN, CAPTION_COLUMN})
        for url, columns in filled.items():
            if missing := set(self.columns) - set(columns):
                raise InputError(
                    f"{url} has no {min(missing)} column, but the files beside it do. Embed it again."
                )
        self._tables: OpenParts[Table] = OpenParts(capacity)

    def read(self, part: int, rows: np.ndarray) -> list[Record]:
        if not self.columns:
            return [Record()] * len(rows)
        return _records(self._tables.get(part, self._read_table).take(rows))

    def __iter__(self) -> Iterator[Record]:
        for part in np.flatnonzero(self.row_counts).tolist():
            for batch in self._read_table(part).to_batches(ROWS_AT_ONCE):
                yield from _records(batch)

    def _read_table(self, part: int) -> "Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with Blob(self.urls[part]).open() as file:
                return pq.ParquetFile(file).read(self.columns, use_threads=False).combine_chunks()
        except (OSError, pa.ArrowException) as error:
            raise _unreadable(self.urls[part], error) from error


def read_footer(url: str) -> Footer:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def read() -> Footer:
        with open_file(url) as file:
            try:
                table = pq.ParquetFile(file)
            except pa.ArrowInvalid as error:
                raise _unreadable(url, error) from error
            return Footer(table.metadata.num_rows, table.schema_arrow.names)

    return retrying(url, read)


def write_metadata(path: Path, records: Sequence[Record], has_captions: bool) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = {KEY_COLUMN: [storable(record.key) for record in records]}
    if has_captions:
        columns[CAPTION_COLUMN] = [storable(record.caption) for record in records]
    with atomic_path(path) as draft:
        pq.write_table(pa.table(columns), draft)


def _records(table: "Table | RecordBatch") -> list[Record]:
    def text(cell: object) -> str:
        return "" if cell is None else str(cell)

    rows = table.to_pylist()
    return [Record(text(row.get(KEY_COLUMN)), tidy_caption(text(row.get(CAPTION_COLUMN)))) for row in rows]


def _unreadable(url: str, error: Exception) -> InputError:
    return InputError(f"{url} is not a readable Parquet file ({error}). Restore it.")
