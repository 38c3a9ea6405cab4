"""Choosing held-out samples, and sharing them and their results among the processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dalle2_data import Batch, Source
from diffusion_core.clip import Clip, EmbeddedText
from diffusion_core.errors import InputError

from ..engine.batches import to_device
from ..engine.loop import seed_from
from ..engine.ranks import gather
from ..engine.runtime import Runtime
from .metrics import Pairs

# Every sample is compared with every other, so memory grows with the square of this.
MOST_COMPARED = 2000
_FIELDS = [field.name for field in fields(Batch)]


class Results(NamedTuple):
    samples: Batch
    columns: Mapping[Any, Tensor]
    """Each has a row per sample."""


def at_most(source: Source, count: int) -> Source:
    """About `count` samples, always the same ones, from all over `source`: its first ones may be alike."""
    return source.split(count)[1] if source.count > count else source


def identities(batch: Batch) -> list[tuple[str, str | None]]:
    """An image with several captions is several samples with one key."""
    return list(zip_longest(batch.keys, batch.captions or ()))


def embed_images(clip: Clip, images: Tensor) -> Tensor:
    """The embeddings are returned on the CPU. Generated images may not be finite."""
    return clip.embed_image(images.nan_to_num().clamp(0, 1))[0].float().cpu()


def embedded(batch: Batch, clip: Clip | None) -> Batch:
    """The batch without its images. Given a `clip`, its embeddings replace any that the data brings."""
    if clip and batch.images is not None:
        batch = replace(batch, image_embed=embed_images(clip, batch.images))
    if clip and batch.captions:
        batch = replace(batch, text_embed=clip.embed_text(batch.captions)[0].float().cpu())
    return replace(batch, images=None)


def embedded_text(batch: Batch, embed_text: Callable[[list[str]], EmbeddedText] | None) -> EmbeddedText:
    """The captions as a CLIP embeds them. Without one, stored text embeddings also serve as encodings."""
    if embed_text and batch.captions:
        return EmbeddedText(*embed_text(batch.captions))
    if (stored := batch.text_embed) is None:
        raise InputError("The model reads text, but the data has none. Give data with captions, and a CLIP.")
    return EmbeddedText(stored, stored if stored.ndim == 3 else stored[:, None])


def generators(batch: Batch, purpose: object) -> list[torch.Generator]:
    """A sample's noise depends neither on its batch nor on the number of processes."""
    return [torch.Generator().manual_seed(seed_from(purpose, *sample)) for sample in identities(batch)]


def take(batch: Batch, rows: Sequence[int]) -> Batch:
    def cut(column: Any) -> Any:
        if isinstance(column, Tensor):
            return column[list(rows)]
        return None if column is None else [column[row] for row in rows]

    return Batch(**{name: cut(getattr(batch, name)) for name in _FIELDS})


def joined(batches: Sequence[Batch]) -> Batch:
    def join(columns: list[Any]) -> Any:
        if isinstance(columns[0], Tensor):
            return torch.cat(columns)
        return None if columns[0] is None else [item for column in columns for item in column]

    return Batch(**{name: join([getattr(batch, name) for batch in batches]) for name in _FIELDS})


def mixed_order(batch: Batch) -> list[int]:
    """The rows in an order that looks random, and depends on the samples alone."""
    lots = [seed_from(*sample) for sample in identities(batch)]
    return sorted(range(len(batch)), key=lots.__getitem__)


def cut_up(batch: Batch, size: int) -> Iterator[Batch]:
    return (take(batch, range(at, min(at + size, len(batch)))) for at in range(0, len(batch), size))


def own_share(batch: Batch, size: int, runtime: Runtime) -> list[Batch]:
    """This process's part of what all hold, in batches that are the same for any number of processes."""
    return list(cut_up(batch, size))[runtime.process_index :: runtime.num_processes]


def own_scan(source: Source, size: int, runtime: Runtime, **reading: Any) -> Iterator[Batch]:
    """This process's part of `source`."""
    return source.scan(size, rank=runtime.process_index, world_size=runtime.num_processes, **reading)


def embed_source(clip: Clip | None, source: Source, batch_size: int, runtime: Runtime) -> Batch | None:
    """Give every process all usable samples of `source`, shuffled, with embeddings in place of images."""
    size = clip.image_size if clip and source.has_images else None
    channels = clip.image_channels if clip else 3
    batches = own_scan(source, batch_size, runtime, image_size=size, channels=channels)
    on_device = (replace(batch, images=to_device(batch.images, runtime.device)) for batch in batches)
    everyone = gathered([Results(embedded(batch, clip), {}) for batch in on_device])
    return everyone.samples if everyone else None


def gathered(own: Sequence[Results]) -> Results | None:
    """The results of all processes, some of which may have none, on the host and in a mixed order."""
    on_host = [Results(batch, {name: rows.cpu() for name, rows in columns.items()}) for batch, columns in own]
    if not (parts := gather(on_host)):
        return None
    samples = joined([part.samples for part in parts])
    order = mixed_order(samples)
    columns = {name: torch.cat([part.columns[name] for part in parts])[order] for name in parts[0].columns}
    return Results(take(samples, order), columns)


def pairs_of(samples: Batch) -> Pairs | None:
    if samples.image_embed is None or samples.text_embed is None or samples.text_embed.ndim != 2:
        return None
    return Pairs(samples.image_embed, samples.text_embed, samples.keys, samples.captions)


def compared(samples: Batch) -> Batch:
    return take(samples, range(min(len(samples), MOST_COMPARED)))
