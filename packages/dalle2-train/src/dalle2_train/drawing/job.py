"""What every drawing command does alike: load, seed, draw in batches, and save."""

import secrets
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dalle2_data import read_picture

from ..engine.hardware import make_accelerator
from .dalle2 import DALLE2
from .picture_files import PictureFolder, to_pil

LARGEST_BATCH = 64
BATCH_PIXELS_CPU, BATCH_PIXELS_GPU = 2**16, 2**20


class Item(NamedTuple):
    """One picture to draw."""

    prompt: str | None = None
    source: Path | None = None


class Job:
    def __init__(
        self,
        run: str,
        out: Path,
        seed: int | None,
        batch_size: int | None,
        device: str | None,
        clip: str | None,
    ) -> None:
        place = make_accelerator("fp32", device).device
        self.model = DALLE2.from_pretrained(run, clip=clip).to(place)
        self.size = self.model.decoder.config.stages[-1].size
        pixels = BATCH_PIXELS_CPU if place.type == "cpu" else BATCH_PIXELS_GPU
        self.batch_size = batch_size or min(max(pixels // (self.size[0] * self.size[1]), 1), LARGEST_BATCH)
        self.seed = secrets.randbelow(10**6) if seed is None else seed
        self.out, self.progress = out, sys.stderr.isatty()

    def read(self, path: Path, own_size: bool = False) -> Tensor:
        """The picture as a batch of one: at the model's size, or with `own_size` at its own."""
        return read_picture(path, None if own_size else self.size, self.model.decoder.config.channels)[None]

    def items(self, paths: Sequence[Path], prompt: str | None = None) -> list[Item]:
        """An item per file. A bad one is refused now, before any picture is drawn."""
        for path in paths:
            self.read(path)
        return [Item(prompt, path) for path in paths]

    def stack(self, items: Sequence[Item], own_size: bool = False) -> Tensor:
        paths = [item.source for item in items if item.source]
        pictures = {path: self.read(path, own_size) for path in set(paths)}
        return torch.cat([pictures[path] for path in paths])

    def draw(
        self,
        items: Sequence[Item],
        num: int,
        method: Callable[..., Tensor],
        *,
        together: bool = False,
        **settings: Any,
    ) -> Iterator[Path]:
        """Save `num` pictures per item from `method(some items, **options)`, and yield each file.

        The seeds count up from the job's. `settings` are what the files record of the command.
        With `together`, the pictures of an item are one call's, so that they can share work.
        """
        folder = PictureFolder(self.out, len(items) * num)
        items = [item for item in items for _ in range(num)]
        group = min(num, LARGEST_BATCH) if together else 1
        size = group * max(self.batch_size // group, 1)
        for start in range(0, len(items), size):
            batch = items[start : start + size]
            seeds = range(self.seed + start, self.seed + start + len(batch))
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            images = method(
                batch, generator=generators, max_batch_size=self.batch_size, progress=self.progress
            )
            for (prompt, source), seed, picture in zip(batch, seeds, to_pil(images), strict=True):
                record = {"prompt": prompt, "picture": source.name if source else None, **settings}
                yield folder.save(picture, prompt or (source.stem if source else ""), seed, record)
