"""Choosing held-out samples, and sharing them and their results among the processes of a job."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import zip_longest
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor

from dalle2_data import Batch, Source

from ..engine.ranks import gather
from ..engine.seeds import seed_from

_FIELDS = [field.name for field in fields(Batch)]


def at_most(source: Source, count: int) -> Source:
    """About `count` samples from all over `source`, always the same. Its first ones may be of one kind."""
    return source.split(count)[1] if source.count > count else source


def identities(batch: Batch) -> list[tuple[str, str | None]]:
    """A picture with several captions is several samples with one key."""
    return list(zip_longest(batch.keys, batch.captions or ()))


def generators(batch: Batch, purpose: object) -> list[torch.Generator]:
    """A sample's noise depends neither on its batch nor on the number of processes."""
    return [torch.Generator().manual_seed(seed_from(purpose, *sample)) for sample in identities(batch)]


def take(batch: Batch, rows: Sequence[int]) -> Batch:
    def cut(column: Any) -> Any:
        return column[list(rows)] if isinstance(column, Tensor) else column and [column[row] for row in rows]

    return Batch(**{name: cut(getattr(batch, name)) for name in _FIELDS})


def joined(batches: Sequence[Batch]) -> Batch:
    def join(columns: list[Any]) -> Any:
        if isinstance(columns[0], Tensor):
            return torch.cat(columns)
        return None if columns[0] is None else [item for column in columns for item in column]

    return Batch(**{name: join([getattr(batch, name) for batch in batches]) for name in _FIELDS})


def mixed_order(batch: Batch) -> list[int]:
    """The rows in an order that looks random, and depends on the samples alone."""
    ranks = [seed_from(*sample) for sample in identities(batch)]
    return sorted(range(len(batch)), key=ranks.__getitem__)


def cut_up(batch: Batch, size: int) -> Iterator[Batch]:
    return (take(batch, range(at, min(at + size, len(batch)))) for at in range(0, len(batch), size))


def own_share(batch: Batch, size: int, accelerator: Accelerator) -> list[Batch]:
    """This process's part of what all hold, in batches that are the same for any number of processes."""
    return list(cut_up(batch, size))[accelerator.process_index :: accelerator.num_processes]


def gathered(results: list[tuple[Batch, dict[str, Tensor]]]) -> tuple[Batch, dict[str, Tensor]] | None:
    """The samples of all processes, some of which may have none, with a row of each result per sample."""
    on_host = [(batch, {name: rows.cpu() for name, rows in named.items()}) for batch, named in results]
    if not (parts := gather(on_host)):
        return None
    samples = joined([batch for batch, _ in parts])
    order = mixed_order(samples)
    columns = {name: torch.cat([named[name] for _, named in parts])[order] for name in parts[0][1]}
    return take(samples, order), columns
