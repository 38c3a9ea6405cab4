"""Embedding the data once, shared out among the processes."""

import time
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from pathlib import Path

from accelerate import Accelerator
from torch import Tensor

from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Batch, Source, write_embeddings

from ...engine import ranks
from ...engine.batches import to_device
from ...trackers.bar import Bar

_BATCH_SIZE = 128


def embed_once(
    source: Source,
    clip: ClipModel,
    folder: Path,
    accelerator: Accelerator,
    workers: int,
    console: bool = True,
) -> None:
    """Write the embeddings that `folder` lacks."""

    def embed(batch: Batch) -> tuple[Tensor, Tensor | None]:
        images = clip.embed_image(to_device(batch.images, clip.device)).image_embed
        return images, clip.embed_text(batch.captions).text_embed if batch.captions else None

    ranks.wait()  # The first wait sets up the connections, and must not be the long one.
    with closing(Bar()) as bar:
        write_embeddings(
            source,
            folder,
            embed,
            clip.identity,
            image_size=clip.image_size,
            batch_size=_BATCH_SIZE,
            rank=accelerator.process_index,
            world_size=accelerator.num_processes,
            workers=workers,
            progress=_shown_on(bar) if console and accelerator.is_main_process else None,
        )
    ranks.wait()
    ranks.see_files(folder, folder.glob("*/[!.]*") if accelerator.is_local_main_process else [])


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
