"""Stored embeddings through embedding-reader, for training a prior in a loop of one's own."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from diffusion_core.errors import InputError

from ..batches.order import MIXED_BLOCKS, Order, in_pieces
from ..batches.sharing import Share
from ..embeddings.metadata import CAPTION_COLUMN
from ..embeddings.pairs import gaps
from ..threads import OpenParts
from .epochs import EpochCounter, worker_share
from .readers import read_rows

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader

Tokenizer = Callable[[list[str]], torch.Tensor]
Pair = tuple[np.ndarray, Any]

RUN_ROWS = 8192
"""Rows read by one call. A shuffled pass holds four such runs in memory."""
ROUNDING = 1e-6


class Run(NamedTuple):
    images: np.ndarray
    texts: np.ndarray
    is_usable: np.ndarray

    def pair(self, row: int) -> Pair:
        """Copied, so that a batch keeps no run in memory."""
        return self.images[row].copy(), copy.copy(self.texts[row])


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
        self._share = Share(batch_size, rank, world_size, seed=seed)
        if not text_conditioned and (text_reader is None or text_reader.count != image_reader.count):
            raise InputError("text_conditioned=False needs a text_reader with one row for each image.")
        if tokenizer is not None and not text_conditioned:
            raise InputError("A tokenizer needs captions. Set text_conditioned=True, or leave it out.")
        if not 0 <= start <= stop <= image_reader.count:
            raise InputError(f"Rows {start} to {stop} are not among the {image_reader.count} that there are.")
        self._image_reader, self._text_reader = image_reader, None if text_conditioned else text_reader
        self._tokenize = getattr(tokenizer, "tokenize", tokenizer)
        self._rows, self._shuffle, self._epochs = range(start, stop), shuffle, EpochCounter()

    def __len__(self) -> int:
        """The number of rows, of all ranks together."""
        return len(self._rows)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, for instance on resuming. Passes count themselves otherwise."""
        self._epochs.set(epoch)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, Any]]:
        return self._batches(self._epochs.next())

    def _batches(self, epoch: int) -> Iterator[tuple[torch.Tensor, Any]]:
        share, count = self._share, len(self)
        blocks = in_pieces([range(count)], RUN_ROWS)
        order = Order(blocks, (share.seed, epoch) if self._shuffle else None)
        spans = share.batches(count - count % share.world_size if self._shuffle else count)
        runs: OpenParts[Run] = OpenParts(MIXED_BLOCKS if self._shuffle else 1)
        for start, stop in spans[worker_share(len(spans))]:
            pairs = []
            for row in order.rows([(start, stop)]).tolist():
                number, place = divmod(row, RUN_ROWS)
                if runs.get(number, self._read).is_usable[place]:
                    pairs.append(runs.get(number, self._read).pair(place))
                elif self._shuffle and share.world_size > 1:
                    random = np.random.default_rng([share.seed, epoch, row])
                    pairs.append(self._stand_in(runs, number, random))
            if pairs:
                images, texts = zip(*pairs, strict=True)
                yield torch.from_numpy(np.array(images)), self._text(list(texts))

    def _stand_in(self, runs: OpenParts[Run], first: int, random: np.random.Generator) -> Pair:
        """A row to take the place of a gap, so that training ranks stay in step; from its run, if it can."""
        total = math.ceil(len(self) / RUN_ROWS)
        for number in range(first, first + total):
            run = runs.get(number % total, self._read)
            if run.is_usable.any():
                return run.pair(random.choice(np.flatnonzero(run.is_usable)))
        raise InputError(f"Rows {self._rows.start} to {self._rows.stop} are all gaps. Embed the data again.")

    def _text(self, texts: list[Any]) -> Any:
        if self._text_reader:
            return torch.from_numpy(np.array(texts))
        return self._tokenize(texts) if self._tokenize else texts

    def _read(self, number: int) -> Run:
        rows = self._rows[number * RUN_ROWS : (number + 1) * RUN_ROWS]
        images, metadata = read_rows(self._image_reader, rows)
        if self._text_reader:
            texts = read_rows(self._text_reader, rows)[0]
            return Run(images, texts, ~gaps(images) & ~gaps(texts))
        if CAPTION_COLUMN not in metadata:
            raise InputError(
                "The image reader has no captions. Make it with get_reader(True, img_url, meta_url)."
            )
        captions = metadata[CAPTION_COLUMN]
        return Run(images, captions.to_numpy(), ~gaps(images) & captions.notna().to_numpy())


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
