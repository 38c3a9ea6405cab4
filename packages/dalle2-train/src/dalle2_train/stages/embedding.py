"""Embedding with a run's CLIP, in the run's precision: a batch, or all the data once."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dalle2_data import Batch, Source
from dalle2_data.embeddings.writing import write_embeddings
from diffusion_core.clip import Clip, EmbeddedText

from ..engine import ranks
from ..engine.batches import to_device
from ..engine.runtime import Runtime
from ..engine.trackers.bar import Bar

BATCH_SIZE = 128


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
