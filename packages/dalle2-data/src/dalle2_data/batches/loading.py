"""From row numbers to batches."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ..embeddings.joins import Join
from ..files.images import CENTRE, Crop, Frame, load_pixels
from ..problems import BadSample
from ..store import Sample, Store
from .augmentation import Augmentation

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

PIXEL_BUDGET = 2 << 30
BYTES_PER_ENTRY = 256


@dataclass
class Batch:
    """What the data lacks, or was not asked for, is None."""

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
        return self._pictures * (frame.channels * frame.height * frame.width + BYTES_PER_ENTRY)


class Loader:
    """Reads, joins and decodes samples. Several threads may use it at once."""

    def __init__(
        self,
        store: Store,
        join: Join | None = None,
        frame: Frame | None = None,
        cache: PixelCache | None = None,
        augmentation: Augmentation | None = None,
    ) -> None:
        self.store, self._join, self._frame = store, join, frame
        self._augmentation = augmentation or Augmentation()
        self._pixels = cache.of(frame) if cache and frame and not self._augmentation.crop_scale else None

    def read(self, rows: np.ndarray, pictures: bool) -> list[Sample | None]:
        samples = self.store.read(rows, pictures)
        return self._join.attach(rows, samples) if self._join else samples

    def prepare_each(
        self, rows: np.ndarray, prepare: Callable[[Sample], T], pictures: bool = True
    ) -> Iterator[T | None]:
        """None for a sample that is unusable, or that `prepare` finds so. Too many of those are an error."""
        for sample in self.read(rows, pictures):
            prepared = None
            if sample:
                try:
                    prepared = prepare(sample)
                except BadSample as error:
                    self.store.problems.skip(sample.name, str(error))
            yield prepared
        self.store.problems.judge(len(rows), self.store.count)

    def load(self, rows: np.ndarray, random: np.random.Generator | None = None) -> list[Sample | None]:
        """Samples with their pixels, if there is a frame; augmented, if there is a generator."""

        def prepare(sample: Sample) -> Sample:
            if self._frame:
                sample.pixels, sample.picture = self._augmented(sample, self._frame, random), b""
            return sample

        return list(self.prepare_each(rows, prepare, pictures=self._frame is not None))

    def _augmented(self, sample: Sample, frame: Frame, random: np.random.Generator | None) -> np.ndarray:
        if self._pixels is None:
            pixels = load_pixels(sample.picture, frame, _draw_crop(self._augmentation, random))
        elif sample.key in self._pixels:
            pixels = self._pixels[sample.key]
        else:
            pixels = self._pixels[sample.key] = load_pixels(sample.picture, frame)
        flip_prob = self._augmentation.flip_prob
        return pixels[..., ::-1] if random and flip_prob and random.random() < flip_prob else pixels


def _draw_crop(augmentation: Augmentation, random: np.random.Generator | None) -> Crop:
    """Not torchvision's, which draws from the global random state and so could not be resumed."""
    if random is None or augmentation.crop_scale is None:
        return CENTRE
    ratio = np.exp(random.uniform(*np.log(augmentation.crop_ratio)))
    return Crop(random.uniform(*augmentation.crop_scale), ratio, x=random.random(), y=random.random())


def collate(samples: Sequence[Sample]) -> Batch:
    import torch

    def stack(arrays: list[np.ndarray | None]) -> "Tensor | None":
        if arrays[0] is None:
            return None
        return torch.from_numpy(np.array(arrays).astype(np.float32, copy=False))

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
