"""Stored embeddings through embedding-reader, for training a prior in a loop of one's own."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from diffusion_core.errors import InputError

from ..batches.loading import Loader, collate
from ..batches.order import Order, Share
from .passes import EpochCounter, read_spans, worker_share
from .readers import ReaderRows

if TYPE_CHECKING:
    from embedding_reader import EmbeddingReader

Tokenizer = Callable[[list[str]], torch.Tensor]

ROUNDING = 1e-6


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
        self._loader = Loader(
            ReaderRows(image_reader, None if text_conditioned else text_reader, start, stop)
        )
        self._tokenize = getattr(tokenizer, "tokenize", tokenizer)
        self._shuffle, self._epochs = shuffle, EpochCounter()

    def __len__(self) -> int:
        """The number of rows, of all ranks together."""
        return self._loader.store.count

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch of the next pass, for example when resuming. Otherwise it goes up by itself."""
        self._epochs.set(epoch)

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        share, count, epoch = self._share, len(self), self._epochs.next()
        seed = (share.seed, epoch) if self._shuffle else None
        order = Order(self._loader.store.blocks(), seed)
        spans = share.batches(count - count % share.world_size if self._shuffle else count)
        stand_in_seed = seed if share.world_size > 1 else None
        for span in spans[worker_share(len(spans))]:
            if samples := list(read_spans(self._loader, lambda each: each, order, [span], stand_in_seed)):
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
