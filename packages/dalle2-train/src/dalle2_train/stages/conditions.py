"""Where a batch's embeddings come from: the run's own files, the data, or the CLIP on the fly."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dalle2_data import Batch, Source
from dalle2_data.embeddings.writing import write_embeddings
from diffusion_core.clip import Clip, EmbeddedText

from ..engine import ranks
from ..engine.bar import Bar
from ..engine.batches import to_device
from ..engine.runtime import Runtime
from ..evaluation.batches import embedded_text

BATCH_SIZE = 128
_STATISTICS_BATCHES = 64


@dataclass(frozen=True)
class Embedder:
    """Whatever the precision of the CLIP's layers, its results are fp32 and of unit length."""

    clip: Clip
    runtime: Runtime

    def __post_init__(self) -> None:
        if isinstance(self.clip, nn.Module):
            self.clip.to(self.runtime.device).eval()

    def images(self, batch: Batch) -> Tensor:
        with torch.no_grad(), self.runtime.autocast():
            embed, _ = self.clip.embed_image(to_device(batch.images, self.runtime.device))
        return F.normalize(embed.float(), dim=-1)

    def text(self, captions: Sequence[str]) -> EmbeddedText:
        with torch.no_grad(), self.runtime.autocast():
            embed, encodings = self.clip.embed_text(captions)
        return EmbeddedText(F.normalize(embed.float(), dim=-1), encodings.float())

    def write(self, source: Source, folder: Path, workers: int, console: bool = True) -> None:
        """Writes the embeddings that `folder` lacks, shared out among the processes."""
        runtime = self.runtime

        def embed(batch: Batch) -> tuple[Tensor, Tensor | None]:
            return self.images(batch), self.text(batch.captions).text_embed if batch.captions else None

        ranks.wait()  # The first wait sets up the connections, and must not be the long one.
        with closing(Bar()) as bar:
            write_embeddings(
                source,
                folder,
                embed,
                self.clip.identity,
                image_size=self.clip.image_size,
                batch_size=BATCH_SIZE,
                rank=runtime.process_index,
                world_size=runtime.num_processes,
                workers=workers,
                progress=_shown_on(bar) if console and runtime.is_main_process else None,
            )
        ranks.wait()
        ranks.see_files(folder, folder.glob("*/[!.]*") if runtime.is_local_main_process else [])


def _shown_on(bar: Bar) -> Callable[[int, int], None]:
    began_at, began_with = 0.0, 0

    def progress(done: int, total: int) -> None:
        nonlocal began_at, began_with
        # The first count includes what earlier commands did, so the pace is measured from there.
        if done <= began_with or not began_with:
            began_at, began_with = time.monotonic(), done
            return
        left = (time.monotonic() - began_at) / (done - began_with) * (total - done)
        bar.show(
            done / total, f"embed: {done:,} of {total:,} pictures, {timedelta(seconds=round(left))} left"
        )

    return progress


@dataclass(frozen=True)
class Conditions:
    """Gives a batch its embeddings. `folder` holds the run's own, if it has embedded the data once."""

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
