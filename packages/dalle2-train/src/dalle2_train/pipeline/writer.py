"""What the generating commands do: they call the pipeline in seeded batches, and write PNG files."""

import secrets
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dalle2_data import read_picture
from dalle2_data.files.images import Frame, fit, open_image
from diffusion_core.errors import InputError

from .dalle2 import DALLE2
from .image_files import OutputFolder, to_pil

_LARGEST_BATCH = 64
_BATCH_PIXELS_CPU, _BATCH_PIXELS_GPU = 2**16, 2**20
_Sample = Callable[..., Tensor]  # Takes a batch of images or prompts, and the options.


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
        def sample(texts: list[str], **options: Any) -> Tensor:
            return self.model(texts if prompts else None, batch_size=len(texts), **options)

        return self._write(sample, [_Item(prompt) for prompt in prompts] or [_Item()], num, self.batch_size)

    def variations(self, files: Sequence[Path], num: int) -> Iterator[Path]:
        # The variations of an image come from one call, so that they share its inversion.
        group = min(num, _LARGEST_BATCH)
        per_call = group * max(self.batch_size // group, 1)
        return self._write(self.model.variations, [_Item(source=file) for file in files], num, per_call)

    def interpolate(self, start: Path, end: Path, frames: int) -> Iterator[Path]:
        folder = OutputFolder(self.out, frames)
        first, last = self._read([start, end])
        images = self.model.interpolate(first, last, frames, **self._keywords([self.seed]))
        record = {"start": start.name, "end": end.name, "frames": frames, **self.options}
        for image in to_pil(images):
            yield folder.save(image, f"{start.stem} to {end.stem}", self.seed, record)

    def edit(self, file: Path, target: str) -> Iterator[Path]:
        return self._write(partial(self.model.edit, target_text=target), [_Item(target, file)], 1, 1)

    def inpaint(self, file: Path, mask: Path, prompt: str | None, num: int) -> Iterator[Path]:
        keep = read_mask(mask, file, self.size)

        def sample(images: Tensor, **options: Any) -> Tensor:
            return self.model.inpaint(images, keep.expand(len(images), -1, -1), prompt, **options)

        return self._write(sample, [_Item(prompt, file)], num, self.batch_size, mask=mask.name)

    def upscale(self, files: Sequence[Path], num: int) -> Iterator[Path]:
        # One at a time, because each image's own size decides at which stage it enters.
        return self._write(self.model.upscale, [_Item(source=file) for file in files], num, 1, resize=False)

    def _fitting_batch_size(self) -> int:
        pixels = _BATCH_PIXELS_CPU if self.model.decoder.device.type == "cpu" else _BATCH_PIXELS_GPU
        return min(max(pixels // (self.size[0] * self.size[1]), 1), _LARGEST_BATCH)

    def _read(self, files: Sequence[Path], resize: bool = True) -> Tensor:
        size, channels = self.size if resize else None, self.model.decoder.config.channels
        images = {file: read_picture(file, size, channels) for file in set(files)}
        return torch.stack([images[file] for file in files])

    def _keywords(self, seeds: Sequence[int]) -> dict[str, Any]:
        return self.options | {
            "generator": [torch.Generator().manual_seed(seed) for seed in seeds],
            "max_batch_size": self.batch_size,
            "progress": sys.stderr.isatty(),
        }

    def _write(
        self,
        sample: _Sample,
        items: Sequence[_Item],
        num: int,
        per_call: int,
        resize: bool = True,
        **notes: Any,
    ) -> Iterator[Path]:
        """`num` images per item. The seeds count up from the writer's, and the files also record `notes`."""
        for file in [item.source for item in items if item.source]:
            self._read([file])  # A bad file is refused before any image is generated.
        folder = OutputFolder(self.out, len(items) * num)
        items = [item for item in items for _ in range(num)]
        for start in range(0, len(items), per_call):
            batch = items[start : start + per_call]
            seeds = range(self.seed + start, self.seed + start + len(batch))
            files = [item.source for item in batch if item.source]
            inputs = self._read(files, resize) if files else [item.prompt for item in batch]
            images = sample(inputs, **self._keywords(seeds))
            for (prompt, source), seed, image in zip(batch, seeds, to_pil(images), strict=True):
                record = {"prompt": prompt, "picture": source and source.name, **notes, **self.options}
                yield folder.save(image, prompt or (source.stem if source else ""), seed, record)


def read_mask(path: Path, image: Path, size: tuple[int, int]) -> Tensor:
    """(1, height, width), True where `image` is kept, cropped and scaled as that is.

    The file marks what to inpaint by transparency or, if it has none, by white on black.
    """
    mask, (width, height) = open_image(path, channels=4), open_image(image).size
    if abs(mask.width * height / (mask.height * width) - 1) > 0.02:
        raise InputError(
            f"The mask {path} is {mask.width} by {mask.height} pixels, but should have the shape of its "
            f"image, {width} by {height}."
        )
    alpha, grey = np.asarray(mask.getchannel("A")), np.asarray(mask.convert("L"))
    hole = alpha < 128 if (alpha < 128).any() else grey >= 128
    # A pixel that is partly in the hole is inpainted, so that no rim of the old content stays.
    keep = torch.tensor(fit(Image.fromarray(hole).convert("L"), Frame.of(size, 1))) < 0.1 * 255
    if keep.all() or not keep.any():
        raise InputError(
            f"The mask {path} marks {'nothing' if keep.all() else 'all'} of the image's middle, which the "
            "model sees. Make the part to inpaint white on black, or transparent."
        )
    return keep
