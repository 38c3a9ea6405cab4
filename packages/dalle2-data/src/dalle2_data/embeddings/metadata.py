"""The keys and captions of stored embeddings, in Parquet files."""

import json
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from diffusion_core.errors import InputError

from ..files.storage import Blob, Damaged, open_file, retrying
from ..files.text import tidy_caption
from ..threads import OpenParts, in_parallel

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Table

COLUMNS = KEY_COLUMN, CAPTION_COLUMN = "image_path", "caption"
ROWS_AT_ONCE = 16_384
CHECKSUMS = b"dalle2_data.crc32"
"""In the footer of each metadata file that we write: the checksums of its `.npy` files, by name."""


class Record(NamedTuple):
    """A field is "" if the file does not have it."""

    key: str = ""
    caption: str = ""


class MetadataFiles:
    """Files with the same columns, which are checked before any row is read."""

    def __init__(self, urls: Sequence[str], capacity: int) -> None:
        footers = in_parallel(read_footer, urls)
        self.urls, self.row_counts = urls, [footer.rows for footer in footers]
        self.checksums = {name: value for footer in footers for name, value in footer.checksums.items()}
        filled = {url: footer.columns for url, footer in zip(urls, footers, strict=True) if footer.rows}
        self.columns = sorted(set().union(*filled.values()) & set(COLUMNS))
        for url, columns in filled.items():
            if missing := set(self.columns) - set(columns):
                raise InputError(
                    f"{url} has no {min(missing)} column, but the files beside it do. Embed it again."
                )
        self._tables: OpenParts[Table] = OpenParts(capacity)

    def read(self, part: int, rows: np.ndarray) -> list[Record]:
        if not self.columns:
            return [Record()] * len(rows)
        return list(_records(self._tables.get(part, self._read_table).take(rows)))

    def read_gaps(self) -> np.ndarray:
        """Which rows of the first file have no key."""
        return self._read_table(0)[KEY_COLUMN].to_numpy() == ""

    def __iter__(self) -> Iterator[Record]:
        for part in np.flatnonzero(self.row_counts).tolist():
            for batch in self._read_table(part).to_batches(ROWS_AT_ONCE):
                yield from _records(batch)

    def _read_table(self, part: int) -> "Table":
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with Blob(self.urls[part]).open() as file:
                table = pq.ParquetFile(file, page_checksum_verification=True)
                return table.read(self.columns, use_threads=False).combine_chunks()
        except (OSError, pa.ArrowException) as error:
            raise _unreadable(self.urls[part], error) from error


class Footer(NamedTuple):
    rows: int
    columns: list[str]
    checksums: dict[str, int]


def read_footer(url: str) -> Footer:
    import pyarrow.parquet as pq

    def read() -> Footer:
        with open_file(url) as file:
            try:
                table = pq.ParquetFile(file)
                checksums = json.loads((table.schema_arrow.metadata or {}).get(CHECKSUMS, "{}"))
            except (ValueError, OSError) as error:
                # Damaged Thrift data is an OSError too, but so is a failed read, which is tried again.
                if isinstance(error, OSError) and "thrift" not in str(error):
                    raise
                raise _unreadable(url, error) from error
            return Footer(table.metadata.num_rows, table.schema_arrow.names, checksums)

    return retrying(url, read)


def _records(table: "Table | RecordBatch") -> Iterator[Record]:
    for row in table.to_pylist():
        key, caption = ("" if row.get(name) is None else str(row[name]) for name in COLUMNS)
        yield Record(key, tidy_caption(caption))


def _unreadable(url: str, error: Exception) -> InputError:
    return Damaged(f"{url} is not a readable Parquet file ({error}). Restore it.")
