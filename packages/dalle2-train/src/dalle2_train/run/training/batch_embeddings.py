"""Where a batch's embeddings come from: the run's own files, the data, or the CLIP on the fly."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dalle2_clip_adapters.base import ClipModel
from dalle2_data import Batch, Source
from diffusion_core.clip import check_same_clip
from diffusion_core.errors import InputError

from ...engine.batches import to_device

_BATCH_SIZE = 128
_STATISTICS_BATCHES = 64
# Resizing by another library moves an embedding a little; another CLIP gives a cosine near 0.
_SAME_CLIP_COSINE = 0.7


@dataclass(frozen=True)
class Conditions:
    clip: ClipModel | None
    folder: Path | None = None
    on_the_fly: bool = False

    def reading(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """Keywords for the data's readers, when the model itself needs pictures of `size` or none."""
        if self.clip and self.on_the_fly:
            height, width = size or (1, 1)
            scale = max(self.clip.image_size / min(height, width), 1)
            size = round(height * scale), round(width * scale)
        return {"image_size": size, "embeddings": self.folder}

    @torch.no_grad()
    def image_embed(self, batch: Batch) -> Tensor | None:
        if self.clip and self.on_the_fly:
            return self.clip.embed_image(to_device(batch.images, self.clip.device)).image_embed
        return batch.image_embed

    @torch.no_grad()
    def text(self, batch: Batch, encodings: bool) -> dict[str, Tensor | None]:
        """`text_embed` and, if asked for, `text_encodings`. Stored text embeddings can stand for either."""
        stored = None if self.on_the_fly and batch.captions else batch.text_embed
        if self.clip and batch.captions and (encodings or stored is None):
            embed, tokens = self.clip.embed_text(batch.captions)
        elif stored is not None:
            embed, tokens = stored, stored if stored.ndim == 3 else stored[:, None]
        else:
            raise InputError(
                "The model reads text, but the data has no text embeddings. Give captions and --clip."
            )
        return {"text_embed": embed, "text_encodings": tokens} if encodings else {"text_embed": embed}

    def sample(self, source: Source, *parts: Callable[[Batch], Any]) -> list[Tensor]:
        """Each part of a seeded sample of the data, the same in every process, for statistics."""
        batches = iter(source.stream(_BATCH_SIZE, **self.reading()))
        count = min(_STATISTICS_BATCHES, -(-source.count // _BATCH_SIZE))
        rows = [[part(batch) for part in parts] for batch in (next(batches) for _ in range(count))]
        return [torch.cat(column) for column in zip(*rows, strict=True)]


@torch.no_grad()
def check_stored_embeddings(source: Source, clip: ClipModel) -> None:
    """Refuse embeddings that `clip` did not make. Outside files do not say which did, so compare a few."""
    check_same_clip(**{"--clip": clip.identity, "the data's embeddings": source.clip_identity})
    batch = next(source.scan(8, image_size=clip.image_size if source.has_images else None))
    stored, fresh = batch.image_embed, None
    if batch.images is not None:
        fresh = clip.embed_image(batch.images.to(clip.device)).image_embed
    elif batch.captions and batch.text_embed is not None:
        stored, fresh = batch.text_embed, clip.embed_text(batch.captions).text_embed
    if stored is None or stored.shape[-1] != clip.dim_latent:
        mismatch = "have another width than"
    elif fresh is not None and F.cosine_similarity(stored.to(fresh), fresh).mean() < _SAME_CLIP_COSINE:
        mismatch = "differ from"
    else:
        return
    raise InputError(
        f"The data's embeddings {mismatch} those of this CLIP. Give the --clip that made them, "
        "or embed anew with --set data.embeddings=once."
    )
