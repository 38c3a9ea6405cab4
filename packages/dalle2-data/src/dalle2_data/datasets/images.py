"""Shards and their embeddings as a torch data set, for training loops of one's own."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, default_collate

from diffusion_core.errors import InputError, unknown_name
from diffusion_core.files import PathLike

from ..batches.loading import Loader
from ..batches.order import MIXED_BLOCKS, Order, cut
from ..embeddings.joins import open_join
from ..files.arrays import read_header
from ..files.names import as_url
from ..files.pictures import EXTENSIONS, decode
from ..files.text import decode_text
from ..opening import keyed_folder
from ..problems import BadSample, Problems
from ..shards.arrays import ShardArrays, ShardFiles
from ..shards.finding import Data, find_shards
from ..shards.store import Shards, read_array
from ..source import check_layout
from ..store import Sample
from .epochs import EpochCounter, this_rank, worker_share

Handler = Callable[[Exception], bool]

READ_TOGETHER = 32
MAX_STAND_INS = 256


class _Stop(Exception):
    """The handler asked for the pass to end."""


class ImageEmbeddingDataset(IterableDataset):
    """Yields (image, {"img": ..., "text": ...}, *extras), each sample once a pass across ranks and workers.

    The dictionary holds the embeddings that exist. A bad sample is skipped and named. A `handler` is given
    each problem instead: it raises, or returns True to go on or False to end the pass. With several ranks,
    all yield equally many samples: an uneven remainder waits for another pass, and another sample stands
    in for a bad one. `resample` chains passes without end. Samples are shuffled among at least
    `shuffle_num` of their neighbours, up to four shards. The rank comes from torch.distributed by default.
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
        if embedding_folder_url and img_embedding_folder_url:
            raise InputError("The folder of image embeddings is given under two names. Keep one.")
        self.rank = this_rank()[0] if rank is None else rank
        self.world_size = this_rank()[1] if world_size is None else world_size
        check_layout(1, self.rank, self.world_size, seed=seed)
        self.img_preproc, self.extra_keys, self.handler = img_preproc, list(extra_keys), handler
        self.resample, self.shuffle_shards, self.seed = resample, shuffle_shards, seed
        self.batch_size, self._epochs = 1, EpochCounter()

        places = img_embedding_folder_url or embedding_folder_url, text_embedding_folder_url
        image_folder, text_folder = (as_url(place) if place else None for place in places)
        shards, joined, arrays = find_shards(urls), keyed_folder(image_folder, text_folder), None
        if (image_folder or text_folder) and not joined:
            shards = _with_embeddings(shards, image_folder, text_folder, handler) if handler else shards
            arrays = ShardArrays(shards, image_folder, text_folder, index_width, shard_width)
        members = [key for key in self.extra_keys if key not in ("__key__", "__url__")]
        self._store = Shards(shards, Problems(), arrays, extra_fields=members)
        self._store.has_captions = False  # Here a caption is an extra key, needed only when asked for.
        for key in set(members) - self._store.fields:
            raise InputError(unknown_name("extra key", key, self._store.fields))
        self._loader = Loader(self._store, None, open_join(self._store, joined) if joined else None)
        self._mix = min(MIXED_BLOCKS, -(-(shuffle_num or 0) * len(shards) // self._store.count))
        if self._store.count < self.world_size:
            raise InputError(f"{self._store.count} samples are too few for {self.world_size} ranks.")
        if handler:
            for line in self.problems:
                handler(InputError(line))
            self._store.problems.listener = self._handle

    @property
    def problems(self) -> list[str]:
        """Those met in this process; DataLoader workers log theirs."""
        return self._store.problems.lines

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, for instance on resuming. Passes count themselves otherwise."""
        self._epochs.set(epoch)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self._passes(self._epochs.next())

    def _passes(self, epoch: int) -> Iterator[tuple[Any, ...]]:
        total = self._store.count
        share = total // self.world_size
        start, stop = worker_share(self.rank * share, (self.rank + 1) * share, self.batch_size)
        for lap in count() if self.resample else [0]:
            seed = (self.seed, epoch, lap)
            order = Order(self._store.blocks(), seed, self._mix, shuffle_blocks=self.shuffle_shards)
            # Starting further on each time leaves out another remainder, even with no shuffling.
            turn = (epoch + lap) * (total % self.world_size) % total
            spans, yielded = [(turn, total), (0, turn)], 0
            try:
                for at in range(start, stop, READ_TOGETHER):
                    rows = order.rows(cut(spans, at, min(at + READ_TOGETHER, stop)))
                    for row, item in zip(rows, self._items(rows), strict=True):
                        if item := item or (self.world_size > 1 and self._stand_in(row, seed)) or None:
                            yielded += 1
                            yield item
            except _Stop:
                return
            if not yielded:
                return

    def _items(self, rows: np.ndarray) -> Iterator[tuple[Any, ...] | None]:
        for row, sample in zip(rows, self._loader.read(rows, pictures=True), strict=True):
            yield self._item(row, sample) if sample else None
        self._store.problems.judge(len(rows), self._store.count)

    def _stand_in(self, row: int, seed: Sequence[int]) -> tuple[Any, ...]:
        """A sample from nearby, where the shard is open already, and from further away each time."""
        random = np.random.default_rng([*seed, row])
        for attempt in range(MAX_STAND_INS):
            reach = 8 << min(attempt // 4, 40)
            other = np.array([(row + random.integers(-reach, reach)) % self._store.count])
            if item := list(self._items(other))[0]:  # noqa: RUF015 (the generator must run to its end)
                return item
        raise InputError(
            f"Found no usable samples in {self._store.location}. Run `dalle2-train check` on it."
        )

    def _item(self, row: int, sample: Sample) -> tuple[Any, ...] | None:
        assert sample.picture is not None
        try:
            image = decode(sample.picture)
            known = {"__key__": sample.key, "__url__": self._store.url_of(row)} if self.extra_keys else {}
            extras = [known.get(key) or _decode_extra(key, sample.extras[key]) for key in self.extra_keys]
        except BadSample as error:
            self._store.problems.skip(sample.name, str(error))
            return None
        stored = {"img": sample.image_embed, "text": sample.text_embed}
        embeds = {name: torch.from_numpy(e.astype(np.float32)) for name, e in stored.items() if e is not None}
        return (self.img_preproc(image) if self.img_preproc else image, embeds, *extras)

    def _handle(self, line: str) -> None:
        if self.handler and not self.handler(InputError(line)):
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
    """Batches of an `ImageEmbeddingDataset`. Pictures still in PIL form become tensors."""
    check_layout(batch_size, 0, 1, num_workers)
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
    dataset.batch_size = batch_size
    pin_memory = torch.cuda.is_available()
    return DataLoader(
        dataset, batch_size, num_workers=num_workers, collate_fn=_collate, pin_memory=pin_memory
    )


def _collate(items: list[tuple[Any, ...]]) -> list[Any]:
    def collate(values: Sequence[Any]) -> Any:
        if isinstance(values[0], Image.Image):
            if len({image.size for image in values}) > 1:
                raise InputError("The pictures differ in size. Give an img_preproc that crops them to one.")
            return (
                torch.stack([torch.tensor(np.atleast_3d(image)).permute(2, 0, 1) for image in values]) / 255
            )
        return default_collate(list(values))

    images, embeds, *extras = zip(*items, strict=True)
    # JSON records have nulls and keys of their own, which do not stack.
    return [
        collate(images),
        collate(embeds),
        *(list(e) if isinstance(e[0], dict) else collate(e) for e in extras),
    ]


def _with_embeddings(shards: list[str], image: str | None, text: str | None, handler: Handler) -> list[str]:
    """The shards whose embedding files can be read; the handler decides about the others."""
    kinds = [ShardFiles(folder, of_text) for folder, of_text in ((image, False), (text, True)) if folder]
    kept = []
    for shard in shards:
        try:
            for files in kinds:
                read_header(files.of(shard))
            kept.append(shard)
        except InputError as error:
            if not handler(error):
                break
    if not kept:
        raise InputError(f"No shard has a readable embedding file in {image or text}. Check the path.")
    return kept


def _decode_extra(key: str, data: bytes) -> Any:
    """Plain formats are decoded; anything else, pickles included, stays bytes."""
    extension = key.rpartition(".")[2]
    decoders: dict[str, Callable[[bytes], Any]] = {
        **dict.fromkeys(("txt", "text", "caption"), decode_text),
        **dict.fromkeys(("cls", "index", "id"), int),
        **dict.fromkeys(EXTENSIONS, decode),
        "json": json.loads,
        "npy": read_array,
    }
    try:
        return decoders.get(extension, bytes)(data)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"has an unreadable .{key} member ({error})") from None
