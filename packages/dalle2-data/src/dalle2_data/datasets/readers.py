"""embedding-reader, guarded against its silent faults."""

import contextlib
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..embeddings.metadata import CAPTION_COLUMN, MetadataFiles
from ..embeddings.pairs import check_aligned
from ..files.arrays import ArrayFiles
from ..files.names import as_url
from ..files.storage import find_in, retrying

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader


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


def read_rows(reader: "EmbeddingReader", rows: range) -> tuple[np.ndarray, Any]:
    """The embeddings, and a data frame of their metadata."""

    def read() -> list[tuple[np.ndarray, Any]]:
        # To its end, because the generator deadlocks when it is left early.
        return list(reader(len(rows), rows.start, rows.stop, parallel_pieces=2, show_progress=False))

    return retrying(str(reader.embeddings_folder), read, known_to_exist=True)[0]


def _open(folder: str, count: int, **options: Any) -> "EmbeddingReader":
    from embedding_reader import EmbeddingReader

    with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar has no switch.
        reader = retrying(folder, lambda: EmbeddingReader(folder, **options))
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
