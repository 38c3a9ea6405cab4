"""Rows of `.npy` files, read without loading the files and without unpickling."""

import glob
import io
import math
import zlib
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from diffusion_core.errors import InputError

from ..threads import OpenParts, in_parallel
from .storage import Blob, open_file, retrying

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader

HEADER_BYTES = 4096


@dataclass(frozen=True)
class Header:
    url: str
    rows: int
    row_shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    digest: int
    """A checksum of the file's beginning."""

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize


def read_header(url: str) -> Header:
    def read() -> tuple[bytes, int]:
        with open_file(url) as file:
            return file.read(HEADER_BYTES), file.seek(0, io.SEEK_END)

    def refuse(reason: str) -> InputError:
        return InputError(f"The embedding file {url} {reason}. Write it again, or restore it.")

    start, size = retrying(url, read)
    head = io.BytesIO(start)
    try:
        if np.lib.format.read_magic(head) == (1, 0):
            shape, by_columns, dtype = np.lib.format.read_array_header_1_0(head)
        else:
            shape, by_columns, dtype = np.lib.format.read_array_header_2_0(head)
    except Exception as error:  # NumPy evaluates the header as a literal, which fails in many ways.
        raise refuse(f"is not a readable .npy file ({error})") from error
    is_empty = shape[:1] == (0,)
    if not is_empty and (dtype.kind != "f" or len(shape) < 2):
        raise refuse(f"should hold rows of floats, not {dtype} of shape {shape}")
    if not is_empty and by_columns:
        raise refuse("is in Fortran order; numpy.ascontiguousarray mends that")
    header = Header(url, shape[0], shape[1:], dtype, head.tell(), zlib.crc32(start))
    if size < header.offset + header.rows * header.row_bytes:
        raise refuse(f"is cut short of its {header.rows:,} rows")
    return header


class ArrayFiles:
    """Files of equally wide rows, whose headers are checked before any row is read."""

    def __init__(self, urls: Sequence[str], capacity: int) -> None:
        self.urls, self.headers = urls, in_parallel(read_header, urls)
        self.row_counts = [header.rows for header in self.headers]
        filled = [header for header in self.headers if header.rows]
        for header in filled:
            if header.row_shape != filled[0].row_shape:
                raise InputError(
                    f"Embeddings have mixed widths: {header.row_shape} in {header.url}, but "
                    f"{filled[0].row_shape} in {filled[0].url}. Embed all the data with one CLIP."
                )
        self.size = sum(header.rows * math.prod(header.row_shape) for header in filled)
        """How many numbers they hold."""
        self._blobs: OpenParts[Blob] = OpenParts(capacity)

    def read(self, part: int, rows: np.ndarray) -> np.ndarray:
        """Some rows of one file, in the stored dtype. embedding-reader can read only consecutive rows.

        A memory map would count as this process's memory, and would crash if the file were cut.
        """
        header = self.headers[part]
        row_bytes, pieces = header.row_bytes, []
        with self._blobs.get(part, lambda _: Blob(header.url)).open() as file:
            for row in rows.tolist():
                file.seek(header.offset + row * row_bytes)
                pieces.append(file.read(row_bytes))
        data = b"".join(pieces)
        if len(data) != len(rows) * row_bytes:
            raise InputError(f"The embedding file {header.url} was cut while in use. Restore it.")
        return np.frombuffer(data, header.dtype).reshape(len(rows), *header.row_shape)

    def read_all(self) -> np.ndarray:
        """Every row as float32, through embedding-reader wherever that gives the right rows."""
        folder, count = self.urls[0].rpartition("/")[0], sum(self.row_counts)
        # It searches by a glob, sorts names as strings, and takes the first file's dtype for all.
        layouts = {(header.dtype, len(header.row_shape)) for header in self.headers}
        is_plain = layouts == {(self.headers[0].dtype, 1)} and list(self.urls) == sorted(self.urls)
        if is_plain and not glob.has_magic(folder):
            with suppress(InputError):  # It also finds hidden files, such as the remains of a killed write.
                if (reader := open_reader(folder)).count == count:
                    return read_rows(reader, 0, count)[0]
        parts = [self.read(part, np.arange(rows)) for part, rows in enumerate(self.row_counts) if rows]
        return np.concatenate(parts, dtype=np.float32)


def open_reader(folder: str, **options: Any) -> "EmbeddingReader":
    from embedding_reader import EmbeddingReader

    with redirect_stderr(io.StringIO()):  # Its progress bar has no switch.
        return retrying(folder, lambda: EmbeddingReader(folder, **options))


def read_rows(reader: "EmbeddingReader", start: int, count: int) -> tuple[np.ndarray, Any]:
    """The embeddings, and a data frame of their metadata."""

    def read() -> list[tuple[np.ndarray, Any]]:
        # To its end, because the generator deadlocks when it is left early.
        return list(reader(count, start, start + count, parallel_pieces=2, show_progress=False))

    return retrying(str(reader.embeddings_folder), read, known_to_exist=True)[0]
