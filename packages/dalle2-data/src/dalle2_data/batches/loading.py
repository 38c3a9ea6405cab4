"""From row numbers to batches."""

import math
import mmap
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ..embeddings.joins import Join
from ..files.images import CENTRE, RULES, Crop, Frame, Rules, load_pixels
from ..problems import BadSample
from ..store import Sample, Store
from .augmentation import Augmentation

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")

PIXEL_BUDGET = 2 << 30


@dataclass
class Batch:
    """A field is None if the data does not have it, or if it was not requested."""

    images: "Tensor | None"
    """Floats in [0, 1], shaped (batch, channels, height, width)."""
    captions: list[str] | None
    image_embed: "Tensor | None"
    text_embed: "Tensor | None"
    keys: list[str]
    latents: "Tensor | None" = None
    """An autoencoder's stored latents, with one flat row for each image."""
    tokens: "Tensor | None" = None
    """What the stream's `tokenize` made of the captions."""

    def __len__(self) -> int:
        return len(self.keys)


class Pixels:
    """A data set's images in one frame. The memory is taken as it is filled, and forked workers share it."""

    def __init__(self, count: int, frame: Frame) -> None:
        self._frame, shape = frame, (count, frame.channels, frame.height, frame.width)
        self._images = np.frombuffer(mmap.mmap(-1, math.prod(shape)), np.uint8).reshape(shape)
        self._keys = np.frombuffer(mmap.mmap(-1, 8 * count), np.int64)  # A hash, once the image is there.

    def get(self, sample: Sample, rules: Rules) -> np.ndarray:
        number, key = sample.image_number, hash(sample.key) | 1
        if self._keys.item(number) != key:
            self._images[number] = load_pixels(sample.image, self._frame, CENTRE, rules)
            self._keys[number] = key
        return self._images[number]


class PixelCache:
    """Keeps decoded images for each size that fits the budget, and drops the least recently used size."""

    def __init__(self, image_count: int) -> None:
        self._image_count, self._lock = image_count, threading.Lock()
        self._frames: dict[Frame, Pixels] = {}

    def of(self, frame: Frame) -> Pixels | None:
        if self._cost(frame) > PIXEL_BUDGET:
            return None
        with self._lock:
            kept = self._frames.pop(frame, None)
            self._frames[frame] = kept or Pixels(self._image_count, frame)
            while sum(map(self._cost, self._frames)) > PIXEL_BUDGET:
                del self._frames[next(iter(self._frames))]
            return self._frames[frame]

    def _cost(self, frame: Frame) -> int:
        return self._image_count * frame.channels * frame.height * frame.width


class Loader:
    """Reads, joins and decodes samples. Several threads may use it at once."""

    def __init__(
        self,
        store: Store,
        join: Join | None = None,
        frame: Frame | None = None,
        cache: PixelCache | None = None,
        augmentation: Augmentation | None = None,
        rules: Rules = RULES,
        latents: Join | None = None,
    ) -> None:
        self._latents = latents
        self.store, self._join, self._frame, self._rules = store, join, frame, rules
        self._augmentation = augmentation or Augmentation()
        self._pixels = cache.of(frame) if cache and frame and not self._augmentation.crop_scale else None

    @property
    def bytes_per_image(self) -> int:
        return self._frame.channels * self._frame.height * self._frame.width if self._frame else 0

    def read(self, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        samples = self.store.by_part(rows, partial(self.store.read_part, with_images=with_images))
        if self._pixels and self.store.image_of_row is not None:
            for sample, number in zip(samples, self.store.image_of_row[rows].tolist(), strict=True):
                if sample:
                    sample.image_number = number
        samples = self._join.attach(rows, samples) if self._join else samples
        return self._latents.attach_latents(rows, samples) if self._latents else samples

    def prepare_each(
        self, rows: np.ndarray, prepare: Callable[[Sample], T], with_images: bool = True
    ) -> Iterator[T | None]:
        """Apply `prepare` to each sample. An unusable sample gives None, and too many raise an error."""
        for sample in self.read(rows, with_images):
            prepared = None
            if sample:
                try:
                    prepared = prepare(sample)
                except BadSample as error:
                    self.store.problems.skip(sample.name, str(error))
            yield prepared
        self.store.problems.judge(len(rows), self.store.count)

    def load(self, rows: np.ndarray, random: np.random.Generator | None = None) -> list[Sample | None]:
        """Read the samples, decode them if there is a frame, and augment them if there is a generator."""
        frame = self._frame
        decoded = partial(self._decoded, frame, random) if frame else lambda sample: sample
        return list(self.prepare_each(rows, decoded, with_images=frame is not None))

    def is_usable(self, row: int) -> bool:
        """Reading only the samples that failed before says nothing about their share, so this judges none."""
        (sample,) = self.read(np.array([row]), with_images=True)
        try:
            return bool(sample and self._frame and self._decoded(self._frame, None, sample))
        except BadSample:
            return False

    def _decoded(self, frame: Frame, random: np.random.Generator | None, sample: Sample) -> Sample:
        """torchvision's transforms use the global random state, so a run could not resume exactly."""
        options, crop = self._augmentation, CENTRE
        if random and options.crop_scale:
            ratio = np.exp(random.uniform(*np.log(options.crop_ratio)))
            crop = Crop(random.uniform(*options.crop_scale), ratio, x=random.random(), y=random.random())
        if self._pixels:
            pixels = self._pixels.get(sample, self._rules)
        else:
            pixels = load_pixels(sample.image, frame, crop, self._rules)
        is_flipped = random and options.flip_prob and random.random() < options.flip_prob
        sample.pixels, sample.image = pixels[..., ::-1] if is_flipped else pixels, b""
        return sample


def collate(samples: Sequence[Sample], as_bytes: bool = False) -> Batch:
    """With `as_bytes`, the images stay uint8, which is a quarter as much to move."""
    import torch

    if not samples:
        return Batch(None, None, None, None, [])

    def stack(arrays: list[np.ndarray | None]) -> "Tensor | None":
        if arrays[0] is None:
            return None
        return torch.from_numpy(np.array(arrays).astype(np.float32, copy=False))

    pixels, images = [sample.pixels for sample in samples], None
    if as_bytes and pixels[0] is not None:
        # In a worker, this stacks them straight into shared memory.
        arrays = [np.require(each, requirements=("C", "W")) for each in pixels if each is not None]
        images = torch.utils.data.default_collate(arrays)
    elif (images := stack(pixels)) is not None:
        np.divide(images.numpy(), 255, out=images.numpy())  # NumPy leaves torch's threads free.
    return Batch(
        images=images,
        captions=None if samples[0].caption is None else [sample.caption or "" for sample in samples],
        image_embed=stack([sample.image_embed for sample in samples]),
        text_embed=stack([sample.text_embed for sample in samples]),
        keys=[sample.key for sample in samples],
        latents=stack([sample.latents for sample in samples]),
    )
