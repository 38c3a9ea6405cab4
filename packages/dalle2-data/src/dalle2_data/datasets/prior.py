"""Stored embeddings for training a prior in a loop of one's own, read with a guarded embedding-reader."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..batches.loading import Loader, collate
from ..batches.order import MIXED_BLOCKS, Order, Share, in_pieces
from ..embeddings.files import ArrayFiles, check_aligned, open_reader, pair_rows, read_rows
from ..embeddings.metadata import CAPTION_COLUMN, MetadataFiles
from ..embeddings.store import METADATA, read_manifest
from ..files.names import as_url, is_local
from ..files.storage import find_in
from ..problems import Problems
from ..store import Sample, Store
from ..threads import OpenParts
from .passes import Passes

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader

Tokenizer = Callable[[list[str]], torch.Tensor]

ROUNDING = 1e-6
RUN_ROWS = 8192
MAX_VERIFIED_BYTES = 8 << 30


class PriorEmbeddingDataset(Passes, IterableDataset):
    """Batches of (image embeddings, text) from rows `start` to `stop`, shared among ranks and workers.

    With `shuffle`, each pass has a new order and ranks get equally many rows, so a remainder of fewer than
    `world_size` is left out; without it every row comes once, in order. Zero rows are skipped.
    """

    def __init__(
        self,
        text_conditioned: bool,
        batch_size: int,
        start: int,
        stop: int,
        image_reader: "EmbeddingReader",
        text_reader: "EmbeddingReader | None" = None,
        *,
        tokenizer: Tokenizer | None = None,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__(Share(batch_size, rank, world_size, seed=seed))
        if not text_conditioned and (text_reader is None or text_reader.count != image_reader.count):
            raise InputError("text_conditioned=False needs a text_reader with one row for each image.")
        if tokenizer is not None and not text_conditioned:
            raise InputError("A tokenizer needs captions. Set text_conditioned=True, or leave it out.")
        if not 0 <= start <= stop <= image_reader.count:
            raise InputError(f"Rows {start} to {stop} are not among the {image_reader.count} that there are.")
        rows = ReaderRows(image_reader, None if text_conditioned else text_reader, start, stop)
        self._loader, self._shuffle = Loader(rows), shuffle
        self._tokenize = getattr(tokenizer, "tokenize", tokenizer)

    def __len__(self) -> int:
        """The number of rows, of all ranks together."""
        return self._loader.store.count

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        share, count = self._share, len(self)
        spans = share.batches(count - count % share.world_size if self._shuffle else count)
        epoch, mine = self._begin(len(spans))
        seed = (share.seed, epoch) if self._shuffle else None
        order = Order(self._loader.store.blocks(), seed)
        for span in spans[mine]:
            if samples := list(self._read(lambda sample: sample, order, [span], seed)):
                batch = collate(samples)
                text: Any = batch.text_embed if batch.captions is None else batch.captions
                yield batch.image_embed, self._tokenize(text) if self._tokenize else text


def make_splits(
    text_conditioned: bool,
    batch_size: int,
    num_data_points: float,
    train_split: float,
    eval_split: float,
    image_reader: "EmbeddingReader",
    text_reader: "EmbeddingReader | None" = None,
    start: int = 0,
    rank: int = 0,
    world_size: int = 1,
    *,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
) -> tuple[DataLoader, DataLoader, DataLoader]:
    """Train, eval and test loaders over consecutive shares of the first `num_data_points` rows.

    The test split takes what the others leave. Training is shuffled, and leaves out the rows before `start`.
    """
    if min(train_split, eval_split) < 0 or train_split + eval_split > 1 + ROUNDING:
        raise InputError(
            f"The splits {train_split} and {eval_split} must be shares that add up to 1 at most."
        )
    total = min(int(num_data_points), int(image_reader.count))
    train_stop, eval_stop = (
        min(int(total * share + ROUNDING), total) for share in (train_split, train_split + eval_split)
    )
    if not 0 <= start <= train_stop:
        raise InputError(f"start is {start}, but the training split has rows 0 to {train_stop}.")

    options: dict[str, Any] = {"tokenizer": tokenizer, "seed": seed, "rank": rank, "world_size": world_size}

    def loader(first: int, stop: int, shuffle: bool = False) -> DataLoader:
        dataset = PriorEmbeddingDataset(
            text_conditioned, batch_size, first, stop, image_reader, text_reader, shuffle=shuffle, **options
        )
        return DataLoader(dataset, batch_size=None)

    return loader(start, train_stop, shuffle=True), loader(train_stop, eval_stop), loader(eval_stop, total)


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
    if not text_conditioned:
        check_aligned(images, _checked_arrays(other))
        return open_reader(folder, count), open_reader(other, count)
    metadata = MetadataFiles(_find(other, ".parquet"), capacity=0)
    if not metadata.urls:
        raise InputError(f"Found no .parquet files in {other}. Give the folder that holds the captions.")
    check_aligned(images, metadata)
    for array_url, url, rows in zip(images.urls, metadata.urls, metadata.row_counts, strict=True):
        if rows == 0:
            raise InputError(f"{array_url} is empty, which shifts the captions. Remove it and {url}.")
    if CAPTION_COLUMN not in metadata.columns:
        raise InputError(f"{metadata.urls[0]} has no {CAPTION_COLUMN} column. Use text embeddings instead.")
    captions = {"file_format": "parquet_npy", "meta_columns": [CAPTION_COLUMN], "metadata_folder": other}
    return open_reader(folder, count, **captions)


class ReaderRows(Store):
    """Rows `start` to `stop` of an image reader, with its captions or with the rows of a text reader."""

    def __init__(
        self, images: "EmbeddingReader", texts: "EmbeddingReader | None", start: int, stop: int
    ) -> None:
        self.location, self.problems = str(images.embeddings_folder), Problems()
        self._images, self._texts, self._runs = images, texts, in_pieces([range(start, stop)], RUN_ROWS)
        self.part_sizes = list(map(len, self._runs))
        self._open_runs: OpenParts[tuple[np.ndarray, np.ndarray | None, list[Any]]] = OpenParts(MIXED_BLOCKS)

    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> Iterator[Sample | None]:
        images, texts, captions = self._open_runs.get(part, self._read_run)
        embeds = pair_rows(images[rows], None if texts is None else texts[rows])
        for row, pair in zip(rows.tolist(), embeds, strict=True):
            if pair and (texts is not None or isinstance(captions[row], str)):
                yield Sample("", "", captions[row], image_embed=pair.image, text_embed=pair.text)
            else:
                yield None

    def _read_run(self, part: int) -> tuple[np.ndarray, np.ndarray | None, list[Any]]:
        """Consecutive image embeddings, text embeddings and captions."""
        start, count = int(self._runs[part][0]), self.part_sizes[part]
        images, metadata = read_rows(self._images, start, count)
        if self._texts:
            return images, read_rows(self._texts, start, count)[0], [None] * count
        if CAPTION_COLUMN not in metadata:
            raise InputError("The image reader has no captions. Make it with get_reader(True, img, meta).")
        return images, None, metadata[CAPTION_COLUMN].tolist()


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
    root, size = filled[0].url.rsplit("/", 2)[0], sum(header.rows * header.row_bytes for header in filled)
    if is_local(root) and size <= MAX_VERIFIED_BYTES and read_manifest(root):
        files.expect(MetadataFiles(_find(f"{root}/{METADATA}", ".parquet"), capacity=0).checksums)
        files.verify()
    return files
