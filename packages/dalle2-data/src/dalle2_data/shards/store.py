"""Shards as numbered samples. They are counted on opening, so that the ranks can share them out."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import partial
from itertools import repeat
from typing import IO

import numpy as np

from diffusion_core.errors import InputError, unknown_name

from ..batches.order import OPEN_PARTS
from ..embeddings.files import Embeds, gaps
from ..files.names import base_name
from ..problems import BadSample, Problems
from ..reading import Reading
from ..store import Sample, Store, fingerprint_of, spread
from ..threads import OpenParts
from .arrays import ShardArrays
from .captions import ShardCaptions
from .counts import ShardCount, count_shards
from .tars import Entry, Member, Tar, decode_member, first_of

IMAGE_EMBED_FIELDS = ("npy", "img_emb.npy", "image_emb.npy", "image_embed.npy")
TEXT_EMBED_FIELDS = ("text_emb.npy", "txt_emb.npy", "text_embed.npy")
NO_PICTURES = "holds no pictures, so it is not used; if it has the captions of others, unpack them all"
HASHED_SAMPLES, HASHED_BYTES = 16, 4096


class Shards(Store):
    may_change = True  # A shard can be packed anew beside its old statistics.

    def __init__(
        self,
        urls: Sequence[str],
        problems: Problems,
        arrays: ShardArrays | None = None,
        reading: Reading | None = None,
        left_out: str = "",
    ) -> None:
        """Without `reading`, the caller reads the members itself, and each image is one sample."""
        self._reading, self._has_several = reading or Reading(), False
        self._urls, self.problems, self._arrays = urls, problems, arrays
        self.location = urls[0] + (f" and {len(urls) - 1:,} more shards" if urls[1:] else "")
        self._open_shards: OpenParts[tuple[Tar, np.ndarray]] = OpenParts(OPEN_PARTS)
        options = astuple(self._reading)
        counts = count_shards(urls, self._count_samples, options, use_stats=True)
        self.part_sizes = [count.samples for count in counts]
        unreadable = sum(count.is_unreadable for count in counts)
        problems.opening_share = unreadable / len(counts)
        if problems.opening_share > problems.max_bad_share or (unreadable and not self.count):
            raise InputError(
                f"Cannot use {self.location}: {unreadable} of {len(counts)} shards are unreadable "
                f"({problems.lines[0]}). Check the files."
            )
        tars = (self._shard(part)[0] for part in np.flatnonzero(self.part_sizes).tolist())
        if not (first := next((tar for tar in tars if tar.entries), None)):
            raise InputError(f"Cannot use {self.location}: found no pictures. Check the files.")

        self._fields = first.field_names.union(*(count.fields for count in counts))
        self._extra_fields: Sequence[str] = ()
        self._captions = ShardCaptions(self._fields, first, self._reading)
        # Embedding files beside the shards take the place of members.
        image_files, text_files = (arrays.files.images, arrays.files.texts) if arrays else (None, None)
        self._image_field = None if image_files else first_of(IMAGE_EMBED_FIELDS, self._fields)
        self._text_field = None if text_files else first_of(TEXT_EMBED_FIELDS, self._fields)
        self._first_embeddings: dict[str, tuple[tuple[int, ...], str]] = {}

        self.has_captions = self._reads_captions = bool(self._captions.fields)
        self.has_image_embed = bool(image_files or self._image_field)
        self.has_text_embed = bool(text_files or self._text_field)
        if reading and reading.captions == "auto" and not self.has_captions:
            self._captions.note_unused(self._fields, first, problems)
        # A stored text embedding belongs to one caption.
        if reading and not (arrays or self.has_text_embed) and self._captions.are_several(first):
            self._has_several, self._open_shards = True, OpenParts(OPEN_PARTS)
            options += self._captions.fields, self._captions.key
            counts = count_shards(urls, self._count_samples, options, use_stats=False)
            self.part_sizes = [count.samples for count in counts]
            vars(self).pop("_starts", None)

        kinds = ["captions" if self.has_captions else "no captions"]
        kinds += ["image embeddings"] * self.has_image_embed + ["text embeddings"] * self.has_text_embed
        shards = f"{len(urls):,} shard{'s' if urls[1:] else ''}"
        self.summary = (
            f"{'samples' if self._has_several else 'pictures'} in {shards}, with {', '.join(kinds)}{left_out}"
        )
        contents = [(count.samples, count.checksum) for count in counts]
        choices = [item for item in self._reading.choices.items() if item[0] not in ("captions", "split")]
        digests = arrays.files.digests if arrays else []
        self.fingerprint = fingerprint_of(self.has_captions, contents, digests, *choices)

    def images_in(self, part: int) -> np.ndarray | None:
        if not self._has_several:
            return None
        return np.array([entry.image.offset for entry in self._shard(part)[0].entries])

    def choose_extras(self, fields: Sequence[str]) -> None:
        """From now on, read these members into `Sample.extras`, and no captions."""
        for field in fields:
            if field not in self._fields:
                raise InputError(unknown_name("extra key", field, self._fields))
        self._extra_fields, self._reads_captions = fields, False

    def read_part(self, part: int, rows: np.ndarray, with_images: bool) -> list[Sample | None]:
        (tar, array_rows), shard = self._shard(part), self._urls[part]
        held, stated = len(tar.entries), self.part_sizes[part]
        if held != stated:
            reason = f"does not hold the samples that were counted ({held:,}, not {stated:,})"
            self.problems.lose(base_name(shard), reason, max(stated - held, 0))
        present = rows[rows < held]
        entries = [tar.entries[row] for row in present.tolist()]
        stored = self._arrays.read(part, array_rows[present]) if self._arrays else repeat(Embeds())
        with tar.blob.open() as file:
            samples = list(map(partial(self._sample, file, shard, with_images), entries, stored))
        return spread(samples, rows < held)

    def _sample(
        self, file: IO[bytes], shard: str, with_images: bool, entry: Entry, stored: Embeds | None
    ) -> Sample | None:
        """`stored` is what the shard's embedding files hold for it, or None for a gap."""
        name = f"{base_name(shard)}: {entry.key}"
        try:
            if entry.is_ambiguous:
                raise BadSample("shares its key with another sample")
            captions = self._captions.read(file, entry) if self._reads_captions else []
            fields = filter(None, [self._image_field, self._text_field])
            embeds: dict[str | None, np.ndarray] = {f: self._embedding(file, entry, f, name) for f in fields}
            extras = {field: entry.read(file, field) for field in self._extra_fields}
            image = entry.image.read(file) if with_images else b""
        except BadSample as error:
            self.problems.skip(name, str(error))
            return None
        if stored is None or any(gaps(embed[None])[0] for embed in embeds.values()):
            self.problems.gap(name)
            return None
        if captions[1:] and not self._has_several:
            self.problems.note(name, "has several captions, of which only the first is used")
        caption = captions[entry.caption] if captions else None
        sample = Sample(entry.key, name, caption, image, shard=shard, extras=extras)
        sample.image_embed = embeds.get(self._image_field, stored.image)
        sample.text_embed = embeds.get(self._text_field, stored.text)
        return sample

    def _embedding(self, file: IO[bytes], entry: Entry, field: str, name: str) -> np.ndarray:
        array = decode_member(field, entry.read(file, field))
        if array.dtype.kind != "f" or array.ndim == 0:
            raise BadSample(f"its .{field} holds {array.dtype} of shape {array.shape}, not an embedding")
        if array.ndim == 2 and len(array) == 1:  # Saved as a batch of one.
            array = array[0]
        shape, example = self._first_embeddings.setdefault(field, (array.shape, name))
        if array.shape != shape:
            raise InputError(
                f"Embeddings have mixed widths: {array.shape} in {name}, but {shape} in {example}. "
                "Embed all the data with one CLIP."
            )
        return array

    def _shard(self, part: int, known_to_exist: bool = True) -> tuple[Tar, np.ndarray]:
        """The tar, and each entry's row in the shard's embedding files, if it has such."""

        def open_shard(part: int) -> tuple[Tar, np.ndarray]:
            tar = Tar(self._urls[part], reading=self._reading, known_to_exist=known_to_exist)
            if self._has_several:
                counts = zip(tar.entries, self._captions.counts(tar, tar.entries), strict=True)
                tar.entries = [replace(entry, caption=i) for entry, count in counts for i in range(count)]
            if tar.damage:
                self.problems.note(base_name(self._urls[part]), tar.damage)
            elif tar.strays and not tar.entries:
                self.problems.warn(base_name(self._urls[part]), NO_PICTURES)
            keys = [entry.key for entry in tar.entries]
            return tar, self._arrays.rows_of(part, keys) if self._arrays else np.empty(0)

        return self._open_shards.get(part, open_shard)

    def _count_samples(self, part: int) -> ShardCount:
        tar, _ = self._shard(part, known_to_exist=False)
        checksum = zlib.crc32(json.dumps([(entry.key, entry.fields) for entry in tar.entries]).encode())
        with tar.blob.open() as file:
            for entry in tar.entries[:: len(tar.entries) // HASHED_SAMPLES + 1]:
                for offset, size in entry.fields.values():
                    checksum = zlib.crc32(Member(offset, min(size, HASHED_BYTES)).read(file), checksum)
        is_unreadable, is_sound = bool(tar.damage and not tar.entries), bool(tar.entries and not tar.damage)
        return ShardCount(len(tar.entries), checksum, tar.field_names, is_unreadable, is_sound)
