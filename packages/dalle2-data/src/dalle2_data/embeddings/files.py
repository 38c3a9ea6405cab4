"""Embeddings in `.npy` files, which are never unpickled."""

import glob
import io
import math
import zlib
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr, suppress
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diffusion_core.errors import InputError

from ..files.names import base_name, file_number, is_local, is_web
from ..files.storage import COPY_BYTES, Blob, Damaged, open_file, retrying
from ..files.web import as_default, web_options
from ..threads import OpenParts, in_parallel
from .metadata import MetadataFiles

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader

HEADER_BYTES = 4096


def checksum(file: IO[bytes]) -> int:
    value = file.seek(0)
    while chunk := file.read(COPY_BYTES):
        value = zlib.crc32(chunk, value)
    return value


class Header(NamedTuple):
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
        with open_file(url, start_only=True) as file:
            return file.read(HEADER_BYTES), file.seek(0, io.SEEK_END)

    def refuse(reason: str) -> InputError:
        return Damaged(f"The embedding file {url} {reason}. Write it again, or restore it.")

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
        self._blobs: OpenParts[Blob] = OpenParts(capacity)
        self._unverified: dict[int, int] = {}

    def expect(self, checksums: dict[str, int]) -> None:
        """Each of these files is compared with its checksum when it is first read."""
        names = enumerate(map(base_name, self.urls))
        self._unverified = {part: checksums[name] for part, name in names if name in checksums}

    def verify(self) -> None:
        for part in list(self._unverified):
            self._open(part)

    def _open(self, part: int) -> Blob:
        blob = Blob(self.urls[part])
        if (expected := self._unverified.get(part)) is not None:
            with blob.open() as file:
                if checksum(file) != expected:
                    raise Damaged(
                        f"The embedding file {blob.url} was altered after it was written. Restore it, "
                        "or run the command that embedded it again."
                    )
            self._unverified.pop(part, None)
        return blob

    def read(self, part: int, rows: np.ndarray) -> np.ndarray:
        """Some rows of one file, in the stored dtype. embedding-reader can read only consecutive rows.

        A memory map would count as this process's memory, and would crash if the file were cut.
        """
        header = self.headers[part]
        row_bytes, pieces = header.row_bytes, []
        with self._blobs.get(part, self._open).open() as file:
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
        if is_plain and is_local(folder) and not glob.has_magic(folder):
            self.verify()
            with suppress(InputError):
                return read_rows(open_reader(folder, count), 0, count)[0]
        parts = [self.read(part, np.arange(rows)) for part, rows in enumerate(self.row_counts) if rows]
        return np.concatenate(parts, dtype=np.float32)


def open_reader(folder: str, count: int, **options: Any) -> "EmbeddingReader":
    from embedding_reader import EmbeddingReader

    web = as_default(web_options(folder)) if is_web(folder) else nullcontext()
    with web, redirect_stderr(io.StringIO()):  # Its progress bar has no switch.
        reader = retrying(folder, lambda: EmbeddingReader(folder, **options))
    if reader.count != count:  # It also finds hidden files, such as the remains of a killed write.
        raise InputError(f"{folder} holds hidden .npy files. Delete them.")
    return reader


def read_rows(reader: "EmbeddingReader", start: int, count: int) -> tuple[np.ndarray, Any]:
    """The embeddings, and a data frame of their metadata."""

    def read() -> list[tuple[np.ndarray, Any]]:
        # To its end, because the generator deadlocks when it is left early.
        return list(reader(count, start, start + count, parallel_pieces=2, show_progress=False))

    return retrying(str(reader.embeddings_folder), read, known_to_exist=True)[0]


class Embeds(NamedTuple):
    image: np.ndarray | None = None
    text: np.ndarray | None = None


class PairedFiles:
    """Image and text embeddings that pair up row for row. Either kind may be missing."""

    def __init__(self, image_urls: list[str], text_urls: list[str], capacity: int) -> None:
        self.images = ArrayFiles(image_urls, capacity) if image_urls else None
        self.texts = ArrayFiles(text_urls, capacity) if text_urls else None
        self.kinds = [files for files in (self.images, self.texts) if files]
        self.first = self.kinds[0]
        self.digests = [header.digest for files in self.kinds for header in files.headers]
        check_aligned(self.first, self.kinds[-1])

    def read(self, part: int, rows: np.ndarray) -> list[Embeds | None]:
        images = self.images.read(part, rows).astype(np.float32) if self.images else None
        texts = self.texts.read(part, rows).astype(np.float32) if self.texts else None
        return pair_rows(images, texts)


def pair_rows(images: np.ndarray | None, texts: np.ndarray | None) -> list[Embeds | None]:
    """Each row's embeddings; None where either has a gap."""
    has_gap = np.any([gaps(rows) for rows in (images, texts) if rows is not None], axis=0)
    return [
        None if gap else Embeds(None if images is None else images[i], None if texts is None else texts[i])
        for i, gap in enumerate(has_gap.tolist())
    ]


def gaps(embeddings: np.ndarray) -> np.ndarray:
    """Which rows hold no embedding: those that are all zero, or not finite."""
    largest = np.abs(embeddings).max(axis=tuple(range(1, embeddings.ndim)), initial=0)
    return (largest == 0) | ~np.isfinite(largest)


def check_aligned(files: ArrayFiles, others: ArrayFiles | MetadataFiles) -> None:
    numbers, other_numbers = list(map(file_number, files.urls)), list(map(file_number, others.urls))
    if numbers != other_numbers and (len(numbers), len(other_numbers)) != (1, 1):
        shared = set(numbers) & set(other_numbers)
        lone = [url for url in (*files.urls, *others.urls) if file_number(url) not in shared]
        cause = (
            f"{lone[0]} has no partner" if lone else f"those beside {files.urls[0]} are numbered otherwise"
        )
        raise InputError(
            f"Embeddings and their captions must pair up file for file, but {cause}. "
            "Restore the missing file, or remove the lone one."
        )
    for part, (rows, other_rows) in enumerate(zip(files.row_counts, others.row_counts, strict=True)):
        if rows != other_rows:
            raise InputError(
                f"{files.urls[part]} has {rows:,} rows, but {others.urls[part]} has {other_rows:,}. "
                "Embed them again."
            )
