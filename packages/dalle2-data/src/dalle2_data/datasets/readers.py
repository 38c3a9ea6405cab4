"""embedding-reader, guarded against its silent faults."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..batches.order import MIXED_BLOCKS, in_pieces
from ..embeddings.metadata import CAPTION_COLUMN, MetadataFiles
from ..embeddings.pairs import check_aligned, pair_rows
from ..files.arrays import ArrayFiles, open_reader, read_rows
from ..files.names import as_url
from ..files.storage import find_in
from ..problems import Problems
from ..store import Sample, Store
from ..threads import OpenParts

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader

Run = tuple[np.ndarray, np.ndarray | None, list[Any]]
"""Consecutive image embeddings, text embeddings and captions."""
RUN_ROWS = 8192


def get_reader(
    text_conditioned: bool,
    img_url: PathLike,
    meta_url: PathLike | None = None,
    txt_url: PathLike | None = None,
) -> "EmbeddingReader | tuple[EmbeddingReader, EmbeddingReader]":
    """One reader of image embeddings with captions if `text_conditioned`, else (image reader, text reader).

    The files are checked first, because embedding-reader turns their faults into wrong rows.
    """
    needed, other_url = ("meta_url", meta_url) if text_conditioned else ("txt_url", txt_url)
    if other_url is None:
        raise InputError(f"text_conditioned={text_conditioned} needs {needed}. Give that folder.")
    folder, other = as_url(img_url), as_url(other_url)
    images = _checked_arrays(folder)
    count = sum(images.row_counts)
    if text_conditioned:
        _check_captions(other, images)
        return _open(
            folder, count, file_format="parquet_npy", meta_columns=[CAPTION_COLUMN], metadata_folder=other
        )
    check_aligned(images, _checked_arrays(other))
    return _open(folder, count), _open(other, count)


class ReaderRows(Store):
    """Rows `start` to `stop` of an image reader, with its captions or with the rows of a text reader."""

    def __init__(
        self, images: "EmbeddingReader", texts: "EmbeddingReader | None", start: int, stop: int
    ) -> None:
        self.location, self.problems = str(images.embeddings_folder), Problems()
        self._images, self._texts, self._runs = images, texts, in_pieces([range(start, stop)], RUN_ROWS)
        self.part_sizes = list(map(len, self._runs))
        self._open_runs: OpenParts[Run] = OpenParts(MIXED_BLOCKS)

    def read(self, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        return self.by_part(rows, self._read_part)

    def _read_part(self, part: int, rows: np.ndarray) -> Iterator[Sample | None]:
        images, texts, captions = self._open_runs.get(part, self._read_run)
        embeds = pair_rows(images[rows], None if texts is None else texts[rows])
        for row, pair in zip(rows.tolist(), embeds, strict=True):
            if pair and (texts is not None or isinstance(captions[row], str)):
                yield Sample("", "", captions[row], image_embed=pair.image, text_embed=pair.text)
            else:
                yield None

    def _read_run(self, part: int) -> Run:
        start, count = int(self._runs[part][0]), self.part_sizes[part]
        images, metadata = read_rows(self._images, start, count)
        if self._texts:
            return images, read_rows(self._texts, start, count)[0], [None] * count
        if CAPTION_COLUMN not in metadata:
            raise InputError("The image reader has no captions. Make it with get_reader(True, img, meta).")
        return images, None, metadata[CAPTION_COLUMN].tolist()


def _open(folder: str, count: int, **options: Any) -> "EmbeddingReader":
    reader = open_reader(folder, **options)
    if reader.count != count:
        raise InputError(f"{folder} holds hidden .npy files. Delete them.")
    return reader


def _find(folder: str, suffix: str) -> list[str]:
    """As embedding-reader finds and sorts them."""
    return sorted(find_in(folder, f"**/*{suffix}"))


def _checked_arrays(folder: str) -> ArrayFiles:
    files = ArrayFiles(_find(folder, ".npy"), capacity=0)
    filled = [header for header in files.headers if header.rows]
    if not filled:
        raise InputError(f"Found no embeddings in {folder}. Give the folder that holds the .npy files.")
    for header in filled:
        if header.url.rpartition("/")[0] != filled[0].url.rpartition("/")[0]:
            raise InputError(f"{folder} has .npy files in several folders. Give one, such as img_emb.")
        if header.dtype != filled[0].dtype or len(header.row_shape) != 1:
            raise InputError(
                f"{header.url} holds {header.dtype} rows of shape {header.row_shape}, but all must hold "
                f"{filled[0].dtype} vectors like {filled[0].url}. Convert it, or use open_source."
            )
    return files


def _check_captions(folder: str, images: ArrayFiles) -> None:
    metadata = MetadataFiles(_find(folder, ".parquet"), capacity=0)
    if not metadata.urls:
        raise InputError(f"Found no .parquet files in {folder}. Give the folder that holds the captions.")
    check_aligned(images, metadata)
    for array_url, url, count in zip(images.urls, metadata.urls, metadata.row_counts, strict=True):
        if count == 0:
            raise InputError(f"{array_url} is empty, which shifts the captions. Remove it and {url}.")
    if CAPTION_COLUMN not in metadata.columns:
        raise InputError(f"{metadata.urls[0]} has no {CAPTION_COLUMN} column. Use text embeddings instead.")
