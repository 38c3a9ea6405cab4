"""Shards as numbered samples."""

from collections.abc import Sequence
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from diffusion_core.errors import InputError, unknown_name

from ..batches.order import OPEN_PARTS
from ..embeddings.pairs import Embeds, gaps
from ..files.names import base_name
from ..problems import BadSample, Problems
from ..store import Sample, Store, fingerprint_of, spread
from ..threads import OpenParts, in_parallel
from .arrays import ShardArrays
from .counts import ShardCount, count_from_index, count_from_stats
from .members import (
    IMAGE_EMBED_FIELDS,
    TEXT_EMBED_FIELDS,
    EmbeddingField,
    find_caption_field,
    first_of,
    read_caption,
)
from .tars import Entry, Tar


class OpenShard(NamedTuple):
    tar: Tar
    array_rows: np.ndarray
    """Each entry's row in the shard's embedding files, if it has such."""


class Shards(Store):
    may_change = True  # A shard can be packed anew beside its old statistics.

    def __init__(
        self,
        urls: Sequence[str],
        problems: Problems,
        arrays: ShardArrays | None = None,
        with_captions: bool = True,
    ) -> None:
        self._urls, self.problems, self._arrays = urls, problems, arrays
        self.location = urls[0] + (f" and {len(urls) - 1:,} more shards" if urls[1:] else "")
        self._open_shards: OpenParts[OpenShard] = OpenParts(OPEN_PARTS)
        counts = in_parallel(self._count_samples, range(len(urls)), threads=8)
        self.part_sizes = [count.samples for count in counts]
        self._check_readable(counts)

        first = self._first_tar()
        self._fields = first.field_names().union(*(count.fields for count in counts))
        self._extra_fields: Sequence[str] = ()
        self._caption_field = find_caption_field(self._fields, first) if with_captions else None
        # Embedding files beside the shards take the place of members.
        image_files, text_files = (arrays.files.images, arrays.files.texts) if arrays else (None, None)
        self._image_field = None if image_files else self._embedding_field(IMAGE_EMBED_FIELDS)
        self._text_field = None if text_files else self._embedding_field(TEXT_EMBED_FIELDS)

        self.has_captions = self._caption_field is not None
        self.has_image_embed = bool(image_files or self._image_field)
        self.has_text_embed = bool(text_files or self._text_field)
        kinds = ["captions" if self.has_captions else "no captions"]
        kinds += ["image embeddings"] * self.has_image_embed + ["text embeddings"] * self.has_text_embed
        self.summary = f"pictures in {len(urls):,} shard{'s' if urls[1:] else ''}, with {', '.join(kinds)}"
        contents = [(count.samples, count.checksum) for count in counts]
        self.fingerprint = fingerprint_of(self.has_captions, contents, arrays.files.digests if arrays else [])

    def choose_extras(self, fields: Sequence[str]) -> None:
        """From now on, read these members into `Sample.extras`, and no captions."""
        for field in fields:
            if field not in self._fields:
                raise InputError(unknown_name("extra key", field, self._fields))
        self._extra_fields, self._caption_field = fields, None

    def read(self, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        return self.by_part(rows, partial(self._read_part, with_images=with_images))

    def _read_part(self, part: int, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        (tar, array_rows), shard = self._shard(part), self._urls[part]
        held, stated = len(tar.entries), self.part_sizes[part]
        if held != stated:
            reason = f"holds {held:,} samples, not {stated:,}"
            self.problems.lose(base_name(shard), reason, max(stated - held, 0))
        present = rows[rows < held]
        with tar.blob.open() as file:
            samples = [self._sample(file, tar.entries[row], shard, with_images) for row in present.tolist()]
        if self._arrays:
            samples = list(map(self._with_embeds, samples, self._arrays.read(part, array_rows[present])))
        return spread(samples, rows < held)

    def _sample(self, file: IO[bytes], entry: Entry, shard: str, with_images: bool) -> Sample | None:
        name = f"{base_name(shard)}: {entry.key}"
        try:
            if entry.is_ambiguous:
                raise BadSample("shares its key with another sample")
            sample = Sample(
                entry.key,
                name,
                caption=read_caption(file, entry, self._caption_field) if self._caption_field else None,
                image_embed=self._image_field.read(file, entry, name) if self._image_field else None,
                text_embed=self._text_field.read(file, entry, name) if self._text_field else None,
                shard=shard,
                extras={field: entry.read(file, field) for field in self._extra_fields},
                image=entry.image.read(file) if with_images else b"",
            )
        except BadSample as error:
            self.problems.skip(name, str(error))
            return None
        if any(
            embed is not None and gaps(embed[None])[0] for embed in (sample.image_embed, sample.text_embed)
        ):
            self.problems.gap(name)
            return None
        return sample

    def _with_embeds(self, sample: Sample | None, embeds: Embeds | None) -> Sample | None:
        if sample is None:
            return None
        if embeds is None:
            self.problems.gap(sample.name)
            return None
        sample.image_embed = sample.image_embed if embeds.image is None else embeds.image
        sample.text_embed = sample.text_embed if embeds.text is None else embeds.text
        return sample

    def _shard(self, part: int, known_to_exist: bool = True) -> OpenShard:
        def open_shard(part: int) -> OpenShard:
            tar = Tar(self._urls[part], known_to_exist=known_to_exist)
            if tar.damage:
                self.problems.note(base_name(self._urls[part]), tar.damage)
            keys = [entry.key for entry in tar.entries]
            return OpenShard(tar, self._arrays.rows_of(part, keys) if self._arrays else np.empty(0))

        return self._open_shards.get(part, open_shard)

    def _count_samples(self, part: int) -> ShardCount:
        stated = count_from_stats(self._urls[part])
        return stated or count_from_index(self._shard(part, known_to_exist=False).tar)

    def _check_readable(self, counts: list[ShardCount]) -> None:
        unreadable = sum(count.is_unreadable for count in counts)
        share = self.problems.opening_share = unreadable / len(counts)
        if share > self.problems.max_bad_share or (unreadable and not self.count):
            raise InputError(
                f"Cannot use {self.location}: {unreadable} of {len(counts)} shards are unreadable "
                f"({self.problems.lines[0]}). Check the files."
            )

    def _first_tar(self) -> Tar:
        for part in np.flatnonzero(self.part_sizes).tolist():
            if (tar := self._shard(part).tar).entries:
                return tar
        raise InputError(f"Cannot use {self.location}: found no pictures. Check the files.")

    def _embedding_field(self, names: Sequence[str]) -> EmbeddingField | None:
        field = first_of(names, self._fields)
        return EmbeddingField(field) if field else None
