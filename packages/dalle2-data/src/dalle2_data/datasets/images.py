"""Shards and their embeddings as a torch data set, for training loops of one's own."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from webdataset import DataPipeline, FluidInterface

from diffusion_core.errors import InputError
from diffusion_core.files import PathLike
from diffusion_core.ranks import distributed

from ..batches.loading import Loader
from ..batches.order import MIXED_BLOCKS, Order, Share, cut
from ..embeddings.files import read_header
from ..embeddings.joins import open_join
from ..embeddings.store import keyed_root
from ..files.images import channels_first, decode
from ..files.names import as_url
from ..files.storage import Data, find_shards
from ..problems import Problems
from ..shards.arrays import ShardArrays, file_finder
from ..shards.store import Shards
from ..shards.tars import decode_member
from ..store import Sample
from .passes import Passes

Item = tuple[Any, ...]
Handler = Callable[[Exception], bool]

READ_TOGETHER = 32


class _Stop(Exception):
    """The handler asked for the pass to end."""


class ImageEmbeddingDataset(Passes, DataPipeline, FluidInterface):
    """A webdataset pipeline of (image, {"img": ..., "text": ...}, *extras), shared among ranks and workers.

    Each sample comes once in a pass, and `resample` repeats passes without end. The dictionary holds the
    embeddings that exist. Samples are shuffled among at least `shuffle_num` neighbours, up to four shards.
    A bad sample is skipped and logged. If there is a `handler`, it receives each problem instead, and can
    raise, return True to continue, or return False to end the pass. All ranks yield equally many samples:
    a remainder waits for another pass, and a bad sample is replaced by a random one. The rank comes from
    torch.distributed unless it is given.
    """

    def __init__(
        self,
        urls: Data,
        img_embedding_folder_url: PathLike | None = None,
        text_embedding_folder_url: PathLike | None = None,
        index_width: int | None = None,
        img_preproc: Callable[[Image.Image], Any] | None = None,
        extra_keys: Sequence[str] = (),
        handler: Handler | None = None,
        resample: bool = False,
        shuffle_shards: bool = True,
        *,
        embedding_folder_url: PathLike | None = None,
        shard_width: int | None = None,
        shuffle_num: int | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        DataPipeline.__init__(self, self._laps)
        if embedding_folder_url and img_embedding_folder_url:
            raise InputError("The folder of image embeddings is given under two names. Keep one.")
        if rank is None:
            rank = dist.get_rank() if distributed() else int(os.environ.get("RANK", 0))
        if world_size is None:
            launched = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
            world_size = dist.get_world_size() if distributed() else launched
        Passes.__init__(self, Share(1, rank, world_size, seed=seed))
        self._preprocess, self._extra_keys, self._handler = img_preproc, list(extra_keys), handler
        self._resample, self._shuffle_shards = resample, shuffle_shards

        folders = img_embedding_folder_url or embedding_folder_url, text_embedding_folder_url
        images, texts = (as_url(folder) if folder else None for folder in folders)
        shards, keyed, arrays = find_shards(urls), keyed_root(images, texts), None
        if (images or texts) and not keyed:
            shards = _with_embeddings(shards, images, texts, handler) if handler else shards
            arrays = ShardArrays(shards, images, texts, index_width, shard_width)
        self._store = store = Shards(shards, Problems(), arrays)
        store.choose_extras([key for key in extra_keys if key not in ("__key__", "__url__")])
        self._loader = Loader(store, open_join(store, keyed) if keyed else None)
        self._mix = min(MIXED_BLOCKS, math.ceil((shuffle_num or 0) * len(shards) / store.count))
        if store.count < world_size:
            raise InputError(f"{store.count} samples are too few for {world_size} ranks.")
        if handler:
            for line in self.problems:
                handler(InputError(line))
            self._store.problems.listener = self._handle
        else:
            store.problems.announce()

    @property
    def problems(self) -> list[str]:
        """The problems found in this process. DataLoader workers log their own."""
        return self._store.problems.lines

    def _laps(self) -> Iterator[Item]:
        size, rank = self._share.batch_size, self._share.rank
        each = self._store.count // self._share.world_size
        epoch, batches = self._begin(math.ceil(each / size))
        mine = range(rank * each, (rank + 1) * each)[batches.start * size : batches.stop * size]
        with suppress(_Stop):
            for lap in count() if self._resample else [0]:
                item = None
                for item in self._lap(epoch, lap, mine):
                    yield item
                if item is None:  # This worker has nothing, and would spin for ever.
                    return

    def _lap(self, epoch: int, lap: int, mine: range) -> Iterator[Item]:
        total, seed = self._store.count, (self._share.seed, epoch, lap)
        order = Order(self._store.blocks(), seed, self._mix, shuffle_blocks=self._shuffle_shards)
        # Each pass starts further on, so that different samples are left over even without shuffling.
        turn = (epoch + lap) * (total % self._share.world_size) % total
        for start in mine[::READ_TOGETHER]:
            spans = cut([(turn, total), (0, turn)], start, min(start + READ_TOGETHER, mine.stop))
            yield from self._read(self._item, order, spans, seed)

    def _item(self, sample: Sample) -> Item:
        image = decode(sample.image)
        extras = {key: decode_member(key, data) for key, data in sample.extras.items()}
        extras |= {"__key__": sample.key, "__url__": sample.shard}
        rows = ("img", sample.image_embed), ("text", sample.text_embed)
        embeds = {name: torch.from_numpy(row.astype(np.float32)) for name, row in rows if row is not None}
        prepared = self._preprocess(image) if self._preprocess else image
        return (prepared, embeds, *(extras[key] for key in self._extra_keys))

    def _handle(self, line: str) -> None:
        if self._handler and not self._handler(InputError(line)):
            raise _Stop


def create_image_embedding_dataloader(
    tar_url: Data,
    num_workers: int,
    batch_size: int,
    img_embeddings_url: PathLike | None = None,
    text_embeddings_url: PathLike | None = None,
    index_width: int | None = None,
    shuffle_num: int | None = None,
    shuffle_shards: bool = True,
    resample_shards: bool = False,
    img_preproc: Callable[[Image.Image], Any] | None = None,
    extra_keys: Sequence[str] = (),
    handler: Handler | None = None,
    *,
    embeddings_url: PathLike | None = None,
    shard_width: int | None = None,
    seed: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
) -> DataLoader:
    """Batches of an `ImageEmbeddingDataset`. Images still in PIL form become tensors."""
    dataset = ImageEmbeddingDataset(
        tar_url,
        img_embeddings_url,
        text_embeddings_url,
        index_width,
        img_preproc,
        extra_keys,
        handler,
        resample_shards,
        shuffle_shards,
        embedding_folder_url=embeddings_url,
        shard_width=shard_width,
        shuffle_num=shuffle_num,
        seed=seed,
        rank=rank,
        world_size=world_size,
    )
    dataset._share = replace(dataset._share, batch_size=batch_size, workers=num_workers)
    pin_memory = torch.cuda.is_available()
    return DataLoader(
        dataset, batch_size, num_workers=num_workers, collate_fn=_collate, pin_memory=pin_memory
    )


def _collate(items: list[Item]) -> list[Any]:
    images, embeds, *extras = map(list, zip(*items, strict=True))
    # JSON records have nulls and keys of their own, which do not stack.
    extras = [values if isinstance(values[0], dict) else _stack(values) for values in extras]
    return [_stack(images), default_collate(embeds), *extras]


def _stack(values: list[Any]) -> Any:
    if not isinstance(values[0], Image.Image):
        return default_collate(values)
    if len({image.size for image in values}) > 1:
        raise InputError("The pictures differ in size. Give an img_preproc that crops them to one.")
    return torch.stack([torch.tensor(channels_first(image)) for image in values]) / 255


def _with_embeddings(shards: list[str], image: str | None, text: str | None, handler: Handler) -> list[str]:
    """The shards whose embedding files can be read; the handler decides about the others."""
    finders = [file_finder(folder, of_text) for folder, of_text in ((image, False), (text, True)) if folder]
    kept = []
    for shard in shards:
        try:
            for file_of in finders:
                read_header(file_of(shard))
            kept.append(shard)
        except InputError as error:
            if not handler(error):
                break
    if not kept:
        raise InputError(f"No shard has a readable embedding file in {image or text}. Check the path.")
    return kept
