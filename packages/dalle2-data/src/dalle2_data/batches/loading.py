"""From row numbers to batches."""

import math
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ..config import Augmentation
from ..embeddings.joins import Join
from ..files.pictures import Frame, load_pixels
from ..problems import BadSample
from ..store import Sample, Store

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
U = TypeVar("U")

PIXEL_BUDGET = 2 << 30
BYTES_PER_ENTRY = 256


@dataclass
class Batch:
    images: "Tensor | None"
    """Floats in [0, 1], shaped (batch, channels, height, width)."""
    captions: list[str] | None
    image_embed: "Tensor | None"
    text_embed: "Tensor | None"
    keys: list[str]

    def __len__(self) -> int:
        return len(self.keys)


class PixelCache:
    """A folder's decoded pictures, for each frame that fits the budget. The oldest frame makes room."""

    def __init__(self, pictures: int) -> None:
        self._pictures, self._lock = pictures, threading.Lock()
        self._frames: dict[Frame, dict[str, np.ndarray]] = {}

    def of(self, frame: Frame) -> dict[str, np.ndarray] | None:
        if self._cost(frame) > PIXEL_BUDGET:
            return None
        with self._lock:
            self._frames[frame] = self._frames.pop(frame, {})
            while sum(map(self._cost, self._frames)) > PIXEL_BUDGET:
                del self._frames[next(iter(self._frames))]
            return self._frames[frame]

    def _cost(self, frame: Frame) -> int:
        return self._pictures * (math.prod((frame.channels, frame.height, frame.width)) + BYTES_PER_ENTRY)


class Loader:
    """Reads, joins and decodes samples. Several threads may use it at once."""

    def __init__(
        self,
        store: Store,
        frame: Frame | None,
        join: Join | None = None,
        cache: PixelCache | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.store, self.frame, self.join, self.augmentation = store, frame, join, augmentation
        crops = augmentation is not None and augmentation.crop_scale is not None
        self._cache = cache.of(frame) if cache and frame and not crops else None
        self._count = store.count

    def read(self, rows: np.ndarray, pictures: bool) -> list[Sample | None]:
        samples = self.store.read(rows, pictures)
        return self.join.attach(rows, samples) if self.join else samples

    def load(self, rows: np.ndarray, random: np.random.Generator | None = None) -> list[Sample | None]:
        samples = self.read(rows, pictures=self.frame is not None)
        if self.frame is not None:
            draws = random.random((len(rows), 5)) if random and self.augmentation else [None] * len(rows)
            samples = [
                s and self._decode(s, self.frame, draw) for s, draw in zip(samples, draws, strict=True)
            ]
        self.store.problems.judge(len(rows), self._count)
        return samples

    def _decode(self, sample: Sample, frame: Frame, draws: np.ndarray | None) -> Sample | None:
        pixels = None if self._cache is None else self._cache.get(sample.key)
        if pixels is None:
            assert sample.picture is not None
            try:
                pixels = load_pixels(sample.picture, frame, self.augmentation, draws)
            except BadSample as error:
                self.store.problems.skip(sample.name, str(error))
                return None
            if self._cache is not None:
                self._cache[sample.key] = pixels
        if self.augmentation and draws is not None and draws[4] < self.augmentation.flip_prob:
            pixels = pixels[..., ::-1]
        sample.pixels, sample.picture = pixels, None
        return sample


def collate(samples: Sequence[Sample]) -> Batch:
    import torch

    def stack(arrays: list[np.ndarray | None]) -> "Tensor | None":
        return (
            None if arrays[0] is None else torch.from_numpy(np.array(arrays).astype(np.float32, copy=False))
        )

    images = stack([sample.pixels for sample in samples])
    if images is not None:
        np.divide(images.numpy(), 255, out=images.numpy())  # NumPy stays off the threads that train.
    return Batch(
        images=images,
        captions=None if samples[0].caption is None else [sample.caption or "" for sample in samples],
        image_embed=stack([sample.image_embed for sample in samples]),
        text_embed=stack([sample.text_embed for sample in samples]),
        keys=[sample.key for sample in samples],
    )


def map_ahead(function: Callable[[T], U], items: Iterable[T], workers: int) -> Generator[U, None, None]:
    """`map`, in order, with `workers` threads working ahead. Decoding and reading release the GIL."""
    if workers == 0:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="dalle2-data")
    pending: deque[Future[U]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
