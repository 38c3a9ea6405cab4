"""A data set, or a split of one, whatever its kind."""

import copy
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, get_args

from diffusion_core.errors import InputError, unknown_name
from diffusion_core.files import PathLike

from .batches.augmentation import Augmentation
from .batches.delivery import Delivery, Tokenize
from .batches.loading import Batch, Loader, PixelCache, collate
from .batches.order import Order, Share, hold_out, hold_out_images
from .batches.stream import Stream
from .embeddings.joins import CheckedJoin, Join, open_join
from .files.images import RULES, Fit, Frame, ImageSize, Rules
from .files.names import as_url, is_local
from .store import Sample, Store
from .threads import map_ahead

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
Progress = Callable[[int, int], object] | None
"""It is called with (done, total)."""

READ_TOGETHER = 8


class Source:
    """What `open_source` returns. Its splits share its cache and its list of problems."""

    def __init__(
        self, store: Store, join: Join | None = None, *, fit: Fit = "crop", rules: Rules = RULES
    ) -> None:
        if fit not in get_args(Fit):
            raise InputError(unknown_name("fit", fit, get_args(Fit)))
        if rules not in get_args(Rules):
            raise InputError(f"rules is {rules!r}. Choose {RULES}, or 1 to read the data as version 0.1 did.")
        store.problems.announce()
        # These are private to the package: collect_stats and the two writers also read them.
        self._store, self._blocks, self._join = store, store.blocks(), join
        self._fit, self._rules = fit, rules
        self._joins: dict[str, Join] = {}
        images = store.image_of_row
        self._cache = None if images is None else PixelCache(int(images.max()) + 1)
        embedded = join.stored if join else store

        self.fingerprint = store.fingerprint
        """A hash that changes with the data and the split, but not when the data is moved."""
        self.has_images, self.has_captions = store.has_images, store.has_captions
        self.has_image_embed, self.has_text_embed = embedded.has_image_embed, embedded.has_text_embed
        self.clip_identity = embedded.clip_identity
        """The identity of the CLIP that made the data's stored embeddings, if it was recorded."""

    @property
    def count(self) -> int:
        return sum(map(len, self._blocks))

    @property
    def problems(self) -> list[str]:
        """One line for each problem met so far, starting with the file's name."""
        return self._store.problems.lines

    def __str__(self) -> str:
        joined = ", and stored embeddings" if self._join else ""
        return f"{self.count:,} {self._store.summary}{joined}"

    def split(self, held_out_count: int) -> tuple["Source", "Source"]:
        """Return (the rest, the held-out samples). All captions of an image stay on one side."""
        if not 0 <= held_out_count < self.count:
            raise InputError(f"Cannot hold out {held_out_count} of {self.count} samples. Hold out fewer.")
        rest, held = copy.copy(self), copy.copy(self)
        if (images := self._store.image_of_row) is None:
            rest._blocks, held._blocks = hold_out(self._blocks, held_out_count, self._store.images_at)
        else:
            (rows,) = self._blocks
            rest._blocks, held._blocks = hold_out_images(rows, images[rows], held_out_count)
        rest.fingerprint += f"-{held_out_count}"
        held.fingerprint += f"+{held_out_count}"
        return rest, held

    def stream(
        self,
        batch_size: int,
        *,
        image_size: ImageSize | None = None,
        channels: int = 3,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        embeddings: PathLike | None = None,
        augmentation: Augmentation | None = None,
        latents: PathLike | None = None,
        processes: bool = False,
        device: "torch.device | str | None" = None,
        tokenize: Tokenize | None = None,
    ) -> Stream:
        """Endless full batches, in a new order each epoch. Give every rank the same `seed`.

        `image_size=None` skips the images. `embeddings` is a folder of stored embeddings to join on, and
        `latents` one in the same layout that has each image's latents in their place.

        The `workers` are threads, or with `processes` those of torch's `DataLoader`. Images and embeddings
        arrive on `device`, to which images travel as bytes. `tokenize` turns the captions into `tokens`.
        """
        share = Share(batch_size, rank, world_size, workers, seed)
        if not self.count:
            raise InputError("This split holds no samples to stream. Hold out more.")
        loader = self._loader(image_size, channels, embeddings, augmentation, latents)
        delivery = Delivery(workers, processes, device, tokenize)
        return Stream(loader, self._blocks, self.fingerprint, share, delivery)

    def scan(
        self,
        batch_size: int,
        *,
        image_size: ImageSize | None = None,
        channels: int = 3,
        rank: int = 0,
        world_size: int = 1,
        workers: int = 0,
        embeddings: PathLike | None = None,
    ) -> Iterator[Batch]:
        """Every usable sample once across the ranks, in order. Batches may be short, but never empty."""
        share = Share(batch_size, rank, world_size, workers)
        loader, order = self._loader(image_size, channels, embeddings), Order(self._blocks)
        rows = (order.rows([span]) for span in share.batches(self.count))
        usable = (list(filter(None, samples)) for samples in map_ahead(loader.load, rows, workers))
        return (collate(samples) for samples in usable if samples)

    def _map(
        self, prepare: Callable[[Sample], T], order: Order, count: int, workers: int, progress: Progress
    ) -> Iterator[T | None]:
        """Apply `prepare` to the first `count` samples of `order`, in threads. An unusable one gives None."""
        loader = Loader(self._store, self._join)
        rows = (order.rows([span]) for span in Share(READ_TOGETHER).batches(count))
        batches = map_ahead(lambda rows: list(loader.prepare_each(rows, prepare)), rows, workers)
        for done, prepared in enumerate(chain.from_iterable(batches), 1):
            if progress:
                progress(done, count)
            yield prepared

    def _output_folder(self, folder: PathLike) -> Path:
        """Check that there are images to write from, and that `folder` is local."""
        self._require_images()
        if not is_local(as_url(folder)):
            raise InputError(f"Cannot write to {folder}. Give a local folder, and copy it afterwards.")
        return Path(as_url(folder))

    def _require_images(self) -> None:
        if not self.has_images:
            raise InputError(f"{self._store.location} holds embeddings and no pictures. Give the pictures.")

    def _loader(
        self,
        image_size: ImageSize | None,
        channels: int,
        embeddings: PathLike | None,
        augmentation: Augmentation | None = None,
        latents: PathLike | None = None,
    ) -> Loader:
        if image_size is not None:
            self._require_images()
        join = self._join
        if embeddings is not None:
            folder = as_url(embeddings)
            join = self._joins[folder] = self._joins.get(folder) or open_join(self._store, folder)
        encoded = None if latents is None else open_join(self._store, as_url(latents))
        if image_size is None and isinstance(join, CheckedJoin):
            # It holds the keys and captions too, so the images stay unread.
            return Loader(join.stored, latents=encoded)
        frame = None if image_size is None else Frame.of(image_size, channels, self._fit)
        return Loader(self._store, join, frame, self._cache, augmentation, self._rules, encoded)
