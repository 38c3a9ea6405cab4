"""Finding Parquet files, and what their footers and first rows say."""

import io
import json
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

from ..files.images import decode
from ..files.names import as_url, is_local, is_parquet, is_pipe, is_web
from ..files.storage import Data, expand, find, find_in, open_file, retrying
from ..problems import BadSample
from ..threads import in_parallel

T = TypeVar("T")

BUFFER_BYTES = 8 << 20
HASHED_BYTES = 1 << 16
ROWS_TRIED, IMAGES_TRIED = 1024, 8


class Footer(NamedTuple):
    groups: list[tuple[int, int]]
    """The rows and the bytes of each row group."""
    types: dict[str, str]
    class_names: dict[str, list[str]]
    checksum: int

    @property
    def rows(self) -> int:
        return sum(rows for rows, _ in self.groups)


def find_parquet(data: Data) -> list[str]:
    """The Parquet files that a path, folder, glob, brace range or URL stands for."""
    urls: list[str] = []
    for place in map(as_url, [data] if isinstance(data, str | os.PathLike) else data):
        is_literal = is_local(place) and os.path.exists(place)  # noqa: PTH110 (Path raises on long names)
        for pattern in [place] if is_literal else expand(place):
            if not is_literal and any(sign in pattern for sign in ("*" if is_web(pattern) else "*?[")):
                urls += filter(is_parquet, find(pattern))
            elif is_parquet(pattern) and not (is_literal and Path(pattern).is_dir()):
                urls.append(pattern)
            elif not is_pipe(pattern):
                urls += find_in(pattern, "**/*.parquet")
    return list(dict.fromkeys(urls))


def open_parquet(file: IO[bytes]) -> Any:
    import pyarrow.parquet as pq

    # With a buffer, a row group is read page by page instead of whole.
    return pq.ParquetFile(file, buffer_size=BUFFER_BYTES, pre_buffer=False)


def with_parquet(url: str, read: Callable[[Any], T]) -> T:
    def attempt() -> T:
        with open_file(url) as file:
            return read(open_parquet(file))

    return retrying(url, attempt, known_to_exist=True)


def read_footer(url: str) -> Footer | None:
    """None if the file is cut short, or is not Parquet."""
    import pyarrow as pa

    def read() -> Footer | None:
        with open_file(url) as file:
            try:
                parquet = open_parquet(file)
            except (pa.ArrowInvalid, OSError) as error:
                if isinstance(error, OSError) and "thrift" not in str(error).lower():
                    raise
                return None
            checksum = 0
            for start in 0, max(0, file.seek(0, io.SEEK_END) - HASHED_BYTES):
                file.seek(start)
                checksum = zlib.crc32(file.read(HASHED_BYTES), checksum)
        groups, schema = map(parquet.metadata.row_group, range(parquet.num_row_groups)), parquet.schema_arrow
        sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        return Footer(
            sizes, {field.name: str(field.type) for field in schema}, _class_names(schema), checksum
        )

    return retrying(url, read)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """`datasets` stores the names of a ClassLabel column in the schema."""
    names = {}
    with suppress(ValueError, KeyError, TypeError, AttributeError, IndexError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel":
                names[column] = [str(name).replace("_", " ") for name in feature["names"]]
    return names


def rows_of(
    parquet: Any, columns: Sequence[str], groups: Sequence[int] | None = None, batch_size: int = 16
) -> Iterator[dict[str, Any]]:
    import pyarrow as pa

    for group in range(parquet.num_row_groups) if groups is None else groups:
        for batch in parquet.iter_batches(batch_size, [group], list(columns), use_threads=False):
            yield from batch.to_pylist()
            if (
                batch.nbytes > BUFFER_BYTES // 2
            ):  # Arrow's allocator would keep the large pages that it freed.
                pa.default_memory_pool().release_unused()


def image_in(cell: Any) -> bytes | None:
    """Bytes, `datasets`' record of bytes and path, or a list of one of these."""
    cell = cell[0] if isinstance(cell, list) and len(cell) == 1 else cell
    cell = cell.get("bytes") if isinstance(cell, dict) else cell
    return cell if isinstance(cell, bytes) else None


def image_columns(url: str, footer: Footer) -> list[str]:
    """Bytes may also be text or arrays, so the first few are looked at."""

    def is_image(content: bytes) -> bool:
        with suppress(BadSample):
            return bool(decode(content, needed_side=1))
        return False

    def holds_images(parquet: Any, name: str) -> bool:
        cells = (image_in(row[name]) for row in islice(rows_of(parquet, [name]), ROWS_TRIED))
        return any(map(is_image, islice(filter(None, cells), IMAGES_TRIED)))

    names = [name for name, kind in footer.types.items() if "binary" in kind]
    return names and with_parquet(
        url, lambda parquet: [name for name in names if holds_images(parquet, name)]
    )


def holding_images(urls: Sequence[str]) -> tuple[list[str], int]:
    """The files that hold images, with those that are cut short, and the number of their rows."""
    holds: dict[str, bool] = {}  # Files with the same columns are alike, so one of each kind is looked into.
    kept, rows = [], 0
    for url, footer in zip(urls, in_parallel(read_footer, urls, threads=8), strict=True):
        if footer and footer.rows and str(footer.types) not in holds:
            holds[str(footer.types)] = bool(image_columns(url, footer))
        if not footer or holds.get(str(footer.types)):
            kept.append(url)
            rows += footer.rows if footer else 0
    return kept, rows
