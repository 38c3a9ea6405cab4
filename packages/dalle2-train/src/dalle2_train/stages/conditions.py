"""Where a batch's embeddings come from: the run's own files, the data, or the CLIP on the fly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from diffusion_core.clip import Clip, EmbeddedText

from ..evaluation.batches import embedded_text
from .embedding import BATCH_SIZE, Embedder

_STATISTICS_BATCHES = 64


@dataclass(frozen=True)
class Conditions:
    embedder: Embedder | None = None
    folder: Path | None = None
    on_the_fly: bool = False

    @property
    def clip(self) -> Clip | None:
        return self.embedder.clip if self.embedder else None

    def reading(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """Keywords for the data's readers, when the model itself needs images of `size`, or none."""
        if self.clip and self.on_the_fly:
            height, width = size or (1, 1)
            scale = max(self.clip.image_size / min(height, width), 1)
            size = round(height * scale), round(width * scale)
        return {"image_size": size, "embeddings": self.folder}

    def image_embed(self, batch: Batch) -> Tensor | None:
        return self.embedder.images(batch) if self.embedder and self.on_the_fly else batch.image_embed

    def text_embed(self, batch: Batch) -> Tensor:
        if batch.text_embed is not None and not self.on_the_fly:
            return batch.text_embed
        return self.text(batch).text_embed

    def text(self, batch: Batch) -> EmbeddedText:
        return embedded_text(batch, self.embedder.text if self.embedder else None)

    def sample(self, source: Source, *parts: Callable[[Batch], Any]) -> list[Tensor]:
        """Each part of a seeded sample of the data, the same in every process, for statistics."""
        count = min(_STATISTICS_BATCHES, math.ceil(source.count / BATCH_SIZE))
        batches = islice(source.stream(BATCH_SIZE, **self.reading()), count)
        rows = [[part(batch) for part in parts] for batch in batches]
        return [torch.cat(column) for column in zip(*rows, strict=True)]
