"""Rows of `.npy` files, read without loading the files and without unpickling."""

import io
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from diffusion_core.errors import InputError

from .storage import Blob, OpenParts, in_parallel, open_file, retrying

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
        is_first_version = np.lib.format.read_magic(head) == (1, 0)
        parse = (
            np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        )
        shape, by_columns, dtype = parse(head)
    except Exception as error:  # NumPy evaluates the header as a literal, which fails in many ways.
        raise refuse(f"is not a readable .npy file ({error})") from error
    if shape[:1] == (0,):
        return Header(url, 0, shape[1:], dtype, head.tell(), zlib.crc32(start))
    if dtype.kind != "f" or len(shape) < 2:
        raise refuse(f"should hold rows of floats, not {dtype} of shape {shape}")
    if by_columns:
        raise refuse("is in Fortran order; numpy.ascontiguousarray mends that")
    header = Header(url, shape[0], shape[1:], dtype, head.tell(), zlib.crc32(start))
    if size < header.offset + header.rows * header.row_bytes:
        raise refuse(f"is cut short of its {header.rows:,} rows")
    return header


class ArrayFiles:
    """Files of equally wide rows, whose headers are checked before any row is read."""

    def __init__(self, urls: Sequence[str], capacity: int) -> None:
        self.headers = in_parallel(read_header, urls)
        self.row_counts = [header.rows for header in self.headers]
        filled = [header for header in self.headers if header.rows]
        for header in filled:
            if header.row_shape != filled[0].row_shape:
                raise InputError(
                    f"Embeddings have mixed widths: {header.row_shape} in {header.url}, but "
                    f"{filled[0].row_shape} in {filled[0].url}. Embed all the data with one CLIP."
                )
        self.total_bytes = sum(header.rows * header.row_bytes for header in filled)
        self._blobs: OpenParts[Blob] = OpenParts(capacity)

    def read(self, part: int, rows: np.ndarray | None = None) -> np.ndarray:
        """Some rows of one file, or all of them, in the stored dtype."""
        header = self.headers[part]
        spans = [(0, header.rows)] if rows is None else [(row, 1) for row in rows.tolist()]
        row_bytes, pieces = header.row_bytes, []
        with self._blobs.get(part, lambda _: Blob(header.url)).open() as file:
            for start, length in spans:
                file.seek(header.offset + start * row_bytes)
                pieces.append(file.read(length * row_bytes))
        data, count = b"".join(pieces), header.rows if rows is None else len(rows)
        if len(data) != count * row_bytes:
            raise InputError(f"The embedding file {header.url} was cut while in use. Restore it.")
        return np.frombuffer(data, header.dtype).reshape(count, *header.row_shape)


def gaps(embeddings: np.ndarray) -> np.ndarray:
    """Which rows hold no embedding: those that are all zero, or not finite."""
    largest = np.abs(embeddings.reshape(len(embeddings), -1)).max(axis=1, initial=0)
    return (largest == 0) | ~np.isfinite(largest)
