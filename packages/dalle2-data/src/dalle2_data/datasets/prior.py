"""Stored embeddings through embedding-reader, for training a prior in a loop of one's own."""

import contextlib
import copy
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike

from ..batches.order import Order, even_batches
from ..embeddings.store import CAPTION_COLUMN, check_aligned, read_footer
from ..files.arrays import ArrayFiles, gaps
from ..files.names import as_url
from ..files.storage import find_in, in_parallel, retrying
from ..source import check_layout
from .epochs import EpochCounter, worker_share

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader

Tokenizer = Callable[[list[str]], torch.Tensor]
Pair = tuple[np.ndarray, Any]

RUN_ROWS = 8192
"""Rows read by one call. A shuffled pass holds four such runs in memory."""


def get_reader(
    text_conditioned: bool,
    img_url: PathLike,
    meta_url: PathLike | None = None,
    txt_url: PathLike | None = None,
) -> "EmbeddingReader | tuple[EmbeddingReader, EmbeddingReader]":
    """One reader of image embeddings with captions if `text_conditioned`, else (image reader, text reader).

    The files are checked first, because embedding-reader turns their faults into wrong rows.
    """
    from embedding_reader import EmbeddingReader

    needed, other_url = ("meta_url", meta_url) if text_conditioned else ("txt_url", txt_url)
    if other_url is None:
        raise InputError(f"text_conditioned={text_conditioned} needs {needed}. Give that folder.")
    folder, other = as_url(img_url), as_url(other_url)
    urls, rows = _checked_arrays(folder)
    if text_conditioned:
        _check_captions(other, urls, rows)
    else:
        check_aligned(urls, rows, *_checked_arrays(other))
    with contextlib.redirect_stderr(io.StringIO()):  # Its progress bar has no switch.
        if text_conditioned:
            options = {
                "file_format": "parquet_npy",
                "meta_columns": [CAPTION_COLUMN],
                "metadata_folder": other,
            }
            reader = retrying(folder, lambda: EmbeddingReader(folder, **options))
            return _counting(reader, rows)
        images, texts = (retrying(url, lambda url=url: EmbeddingReader(url)) for url in (folder, other))  # type: ignore[misc]
        return _counting(images, rows), _counting(texts, rows)


def _counting(reader: "EmbeddingReader", rows: list[int]) -> "EmbeddingReader":
    if reader.count != sum(rows):
        raise InputError(f"{reader.embeddings_folder} holds hidden .npy files. Delete them.")
    return reader


def _checked_arrays(folder: str) -> tuple[list[str], list[int]]:
    urls = sorted(find_in(folder, "**/*.npy"))  # As embedding-reader finds and sorts them.
    files = ArrayFiles(urls, capacity=0)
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
    return urls, files.row_counts


def _check_captions(folder: str, array_urls: list[str], rows: list[int]) -> None:
    urls = sorted(find_in(folder, "**/*.parquet"))
    if not urls:
        raise InputError(f"Found no .parquet files in {folder}. Give the folder that holds the captions.")
    footers = in_parallel(read_footer, urls)
    check_aligned(array_urls, rows, urls, [count for count, _ in footers])
    for array_url, url, (count, columns) in zip(array_urls, urls, footers, strict=True):
        if count == 0:
            raise InputError(f"{array_url} is empty, which shifts the captions. Remove it and {url}.")
        if CAPTION_COLUMN not in columns:
            raise InputError(f"{url} has no {CAPTION_COLUMN} column. Use text embeddings instead.")


class Run(NamedTuple):
    images: np.ndarray
    texts: np.ndarray
    usable: np.ndarray

    def pair(self, row: int) -> Pair:
        return self.images[row].copy(), copy.copy(self.texts[row])


def _stand_ins(runs: list[Run], count: int, seed: list[int]) -> list[Pair]:
    """Rows to take the place of gaps, so that training ranks stay in step."""
    usable = np.flatnonzero(np.concatenate([np.pad(r.usable, (0, RUN_ROWS - len(r.usable))) for r in runs]))
    chosen = np.random.default_rng(seed).choice(usable, count).tolist() if len(usable) else []
    return [runs[place // RUN_ROWS].pair(place % RUN_ROWS) for place in chosen]


class PriorEmbeddingDataset(IterableDataset):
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
        check_layout(batch_size, rank, world_size, seed=seed)
        if not text_conditioned and (text_reader is None or text_reader.count != image_reader.count):
            raise InputError("text_conditioned=False needs a text_reader with one row for each image.")
        if tokenizer is not None and not text_conditioned:
            raise InputError("A tokenizer needs captions. Set text_conditioned=True, or leave it out.")
        if not 0 <= start <= stop <= image_reader.count:
            raise InputError(f"Rows {start} to {stop} are not among the {image_reader.count} that there are.")
        self.text_conditioned, self.batch_size, self.start, self.stop = (
            text_conditioned,
            batch_size,
            start,
            stop,
        )
        self.image_reader, self.text_reader, self.tokenizer = image_reader, text_reader, tokenizer
        self.shuffle, self.seed, self.rank, self.world_size = shuffle, seed, rank, world_size
        self._epochs = EpochCounter()

    def __len__(self) -> int:
        """The number of rows, of all ranks together."""
        return self.stop - self.start

    def set_start(self, start: int) -> None:
        """Begin each pass at row `start`, until `reset`."""
        self._first_start, self.start = getattr(self, "_first_start", self.start), min(start, self.stop)

    def reset(self) -> None:
        self.start = getattr(self, "_first_start", self.start)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, for instance on resuming. Passes count themselves otherwise."""
        self._epochs.set(epoch)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, Any]]:
        return self._batches(self._epochs.next())

    def _batches(self, epoch: int) -> Iterator[tuple[torch.Tensor, Any]]:
        rows = range(self.start, self.stop)
        runs = [rows[at : at + RUN_ROWS] for at in range(0, len(rows), RUN_ROWS)]
        order = Order(runs, (self.seed, epoch) if self.shuffle else None)
        count = len(rows) - len(rows) % self.world_size if self.shuffle else len(rows)
        spans = even_batches(count, self.batch_size, self.rank, self.world_size)
        held: dict[int, Run] = {}
        for start, stop in spans[slice(*worker_share(0, len(spans), 1))]:
            pairs: list[Pair] = []
            for window in range(order.window_at(start), order.window_at(stop - 1) + 1):
                numbers = [(run[0] - self.start) // RUN_ROWS for run in order.windows[window]]
                if numbers != list(held):
                    held.clear()  # Before reading, so that two windows are never in memory together.
                    held.update((number, self._read(runs[number])) for number in numbers)
                span = max(start, order.starts[window]), min(stop, order.starts[window + 1])
                places = zip(*np.divmod(order.rows([span]) - self.start, RUN_ROWS), strict=True)
                pairs += [held[number].pair(row) for number, row in places if held[number].usable[row]]
            if self.shuffle and self.world_size > 1 and len(pairs) < stop - start:
                pairs += _stand_ins(list(held.values()), stop - start - len(pairs), [self.seed, epoch, start])
            if pairs:
                images, texts = zip(*pairs, strict=True)
                yield torch.from_numpy(np.array(images)), self._text(list(texts))

    def _text(self, texts: list[Any]) -> Any:
        if not self.text_conditioned:
            return torch.from_numpy(np.array(texts))
        return texts if self.tokenizer is None else getattr(self.tokenizer, "tokenize", self.tokenizer)(texts)

    def _read(self, run: range) -> Run:
        images, metadata = _read_to_end(self.image_reader, run)
        if not self.text_conditioned:
            texts = _read_to_end(self.text_reader, run)[0]
            return Run(images, texts, ~gaps(images) & ~gaps(texts))
        if CAPTION_COLUMN not in metadata:
            raise InputError(
                "The image reader has no captions. Make it with get_reader(True, img_url, meta_url)."
            )
        captions = metadata[CAPTION_COLUMN]
        return Run(images, captions.to_numpy(), ~gaps(images) & captions.notna().to_numpy())


def _read_to_end(reader: "EmbeddingReader", run: range) -> tuple[np.ndarray, Any]:
    """embedding-reader deadlocks when its generator is left early."""

    def read() -> list[tuple[np.ndarray, Any]]:
        return list(reader(len(run), run.start, run.stop, parallel_pieces=2, show_progress=False))

    return retrying(str(reader.embeddings_folder), read, known_to_exist=True)[0]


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
    if min(train_split, eval_split) < 0 or train_split + eval_split > 1 + 1e-9:
        raise InputError(
            f"The splits {train_split} and {eval_split} must be shares that add up to 1 at most."
        )
    total = min(int(num_data_points), int(image_reader.count))
    train_stop, eval_stop = (int(total * share + 1e-6) for share in (train_split, train_split + eval_split))
    if not 0 <= start <= train_stop:
        raise InputError(f"start is {start}, but the training split has rows 0 to {train_stop}.")

    def loader(first: int, stop: int, shuffle: bool) -> DataLoader:
        dataset = PriorEmbeddingDataset(
            text_conditioned,
            batch_size,
            first,
            stop,
            image_reader,
            text_reader,
            tokenizer=tokenizer,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
        )
        return DataLoader(dataset, batch_size=None)

    return (
        loader(start, train_stop, True),
        loader(train_stop, eval_stop, False),
        loader(eval_stop, total, False),
    )
