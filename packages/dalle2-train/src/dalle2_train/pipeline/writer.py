"""What the generating commands do: they call the pipeline in seeded batches, and write PNG files."""

import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dalle2_data import read_picture

from .dalle2 import DALLE2
from .image_files import OutputFolder, to_pil
from .mask import read_mask

_LARGEST_BATCH = 64
_BATCH_PIXELS_CPU, _BATCH_PIXELS_GPU = 2**16, 2**20


class _Item(NamedTuple):
    """The inputs of one image."""

    prompt: str | None = None
    source: Path | None = None


class ImageWriter:
    """Each method yields the files that it saves. `options` go to the model, and into the files' record."""

    def __init__(
        self, model: DALLE2, out: Path, seed: int | None, batch_size: int | None, options: Mapping[str, Any]
    ) -> None:
        self.model, self.out = model, out
        self.size = model.decoder.config.stages[-1].size
        self.seed = secrets.randbelow(10**6) if seed is None else seed
        self.batch_size = batch_size or self._fitting_batch_size()
        self.options = {name: value for name, value in options.items() if value is not None}

    def generate(self, prompts: Sequence[str], num: int) -> Iterator[Path]:
        def sample(batch: Sequence[_Item], **options: Any) -> Tensor:
            texts = [item.prompt for item in batch] if prompts else None
            return self.model(texts, batch_size=len(batch), **options)

        return self._write([_Item(prompt) for prompt in prompts] or [_Item()], num, sample, self.batch_size)

    def variations(self, files: Sequence[Path], num: int) -> Iterator[Path]:
        def sample(batch: Sequence[_Item], **options: Any) -> Tensor:
            return self.model.variations(self._read(batch, self.size), **options)

        # The variations of an image come from one call, so that they share its inversion.
        group = min(num, _LARGEST_BATCH)
        return self._write(self._items(files), num, sample, group * max(self.batch_size // group, 1))

    def interpolate(self, start: Path, end: Path, frames: int) -> Iterator[Path]:
        folder = OutputFolder(self.out, frames)
        first, last = self._read([_Item(source=start), _Item(source=end)], self.size)
        images = self.model.interpolate(first, last, frames, **self._keywords([self.seed]))
        record = {"start": start.name, "end": end.name, "frames": frames, **self.options}
        for image in to_pil(images):
            yield folder.save(image, f"{start.stem} to {end.stem}", self.seed, record)

    def edit(self, file: Path, target: str) -> Iterator[Path]:
        def sample(batch: Sequence[_Item], **options: Any) -> Tensor:
            return self.model.edit(self._read(batch, self.size), target_text=target, **options)

        return self._write([_Item(target, file)], 1, sample, 1)

    def inpaint(self, file: Path, mask: Path, prompt: str | None, num: int) -> Iterator[Path]:
        keep = read_mask(mask, file, self.size)

        def sample(batch: Sequence[_Item], **options: Any) -> Tensor:
            images = self._read(batch, self.size)
            return self.model.inpaint(images, keep.expand(len(batch), -1, -1), prompt, **options)

        return self._write([_Item(prompt, file)], num, sample, self.batch_size, mask=mask.name)

    def upscale(self, files: Sequence[Path], num: int) -> Iterator[Path]:
        def sample(batch: Sequence[_Item], **options: Any) -> Tensor:
            return self.model.upscale(self._read(batch, size=None), **options)

        # One at a time, because each image's own size decides at which stage it enters.
        return self._write(self._items(files), num, sample, 1)

    def _fitting_batch_size(self) -> int:
        pixels = _BATCH_PIXELS_CPU if self.model.decoder.device.type == "cpu" else _BATCH_PIXELS_GPU
        return min(max(pixels // (self.size[0] * self.size[1]), 1), _LARGEST_BATCH)

    def _items(self, files: Sequence[Path]) -> list[_Item]:
        """A bad file is refused now, before any image is generated."""
        items = [_Item(source=path) for path in files]
        for item in items:
            self._read([item], self.size)
        return items

    def _read(self, batch: Sequence[_Item], size: tuple[int, int] | None) -> Tensor:
        paths, channels = [item.source for item in batch if item.source], self.model.decoder.config.channels
        images = {path: read_picture(path, size, channels) for path in set(paths)}
        return torch.stack([images[path] for path in paths])

    def _keywords(self, seeds: Sequence[int]) -> dict[str, Any]:
        return self.options | {
            "generator": [torch.Generator().manual_seed(seed) for seed in seeds],
            "max_batch_size": self.batch_size,
            "progress": sys.stderr.isatty(),
        }

    def _write(
        self, items: Sequence[_Item], num: int, sample: Callable[..., Tensor], per_call: int, **notes: Any
    ) -> Iterator[Path]:
        """`num` images per item. The seeds count up from the writer's, and the files also record `notes`."""
        folder = OutputFolder(self.out, len(items) * num)
        items = [item for item in items for _ in range(num)]
        for start in range(0, len(items), per_call):
            batch = items[start : start + per_call]
            seeds = range(self.seed + start, self.seed + start + len(batch))
            images = sample(batch, **self._keywords(seeds))
            for (prompt, source), seed, image in zip(batch, seeds, to_pil(images), strict=True):
                record = {"prompt": prompt, "picture": source and source.name, **notes, **self.options}
                yield folder.save(image, prompt or (source.stem if source else ""), seed, record)
