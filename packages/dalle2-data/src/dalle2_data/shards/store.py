"""WebDataset shards."""

import hashlib
import io
import json
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import numpy as np

from diffusion_core.errors import InputError

from ..batches.order import OPEN_PARTS
from ..files.arrays import gaps
from ..files.names import base_name, is_pipe
from ..files.storage import Denied, Missing, OpenParts, in_parallel, read_bytes
from ..files.text import decode_text, tidy_caption
from ..problems import BadSample, Problems
from ..store import Sample, Store, by_part
from .arrays import ShardArrays
from .tars import MAX_MEMBER_BYTES, PICTURE, Entry, Member, Tar

CAPTION_FIELDS = ("txt", "caption", "text")
IMAGE_EMBED_FIELDS = ("npy", "img_emb.npy", "image_emb.npy", "image_embed.npy")
TEXT_EMBED_FIELDS = ("text_emb.npy", "txt_emb.npy", "text_embed.npy")
HASHED_SAMPLES, HASHED_BYTES = 16, 4096


@dataclass
class Census:
    count: int
    checksum: int
    fields: Collection[str] = ()
    is_unreadable: bool = False


class Shards(Store):
    """`extra_fields` go into `Sample.extras` as bytes. No member is ever unpickled."""

    def __init__(
        self,
        urls: Sequence[str],
        problems: Problems,
        arrays: ShardArrays | None = None,
        with_captions: bool = True,
        extra_fields: Sequence[str] = (),
    ) -> None:
        self.urls, self.problems, self.arrays, self.extra_fields = urls, problems, arrays, extra_fields
        self.location = urls[0] + (f" and {len(urls) - 1:,} more shards" if urls[1:] else "")
        self._open_tars: OpenParts[tuple[Tar, np.ndarray | None]] = OpenParts(OPEN_PARTS)
        self._is_counted = False
        censuses = in_parallel(self._take_census, range(len(urls)), threads=8)
        self._is_counted = True
        self.part_sizes = [census.count for census in censuses]
        self._starts = np.cumsum([0, *self.part_sizes])
        unreadable = sum(census.is_unreadable for census in censuses)
        problems.opening_share = unreadable / len(urls)
        if not self.count or problems.opening_share > problems.max_bad_share:
            cause = (
                f"{unreadable} of {len(urls)} shards are unreadable ({problems.lines[0]})"
                if unreadable
                else ""
            )
            raise InputError(f"Cannot use {self.location}: {cause or 'found no pictures'}. Check the files.")

        tars = (self._tar(part)[0] for part in np.flatnonzero(self.part_sizes).tolist())
        if (first := next((tar for tar in tars if tar.entries), None)) is None:
            raise InputError(f"Cannot use {self.location}: found no pictures. Check the files.")
        fields = _field_names(first).union(*(census.fields for census in censuses))
        self._caption_field = next((f for f in CAPTION_FIELDS if f in fields), None) or _json_field(first)
        self.has_captions = with_captions and self._caption_field is not None
        from_files = (arrays.images, arrays.texts) if arrays else (None, None)
        self._embed_fields = [
            None if files else next((name for name in names if name in fields), None)
            for files, names in zip(from_files, (IMAGE_EMBED_FIELDS, TEXT_EMBED_FIELDS), strict=True)
        ]
        self._embed_shapes: dict[str, tuple[tuple[int, ...], str]] = {}
        self.has_image_embed = bool(from_files[0] or self._embed_fields[0])
        self.has_text_embed = bool(from_files[1] or self._embed_fields[1])
        self.fields = fields

        kinds = {"captions": self.has_captions, "no captions": not self.has_captions}
        kinds |= {"image embeddings": self.has_image_embed, "text embeddings": self.has_text_embed}
        shards = f"{len(urls):,} shard{'s' * (len(urls) > 1)}"
        self.summary = f"pictures in {shards}, with {', '.join(kind for kind in kinds if kinds[kind])}"
        embeddings = [header.digest for files in (arrays.kinds if arrays else ()) for header in files.headers]
        record = (self.has_captions, [(census.count, census.checksum) for census in censuses], embeddings)
        self.fingerprint = hashlib.sha256(repr(record).encode()).hexdigest()[:16]

    def url_of(self, row: int) -> str:
        return self.urls[int(np.searchsorted(self._starts, row, side="right")) - 1]

    def read(self, rows: np.ndarray, pictures: bool) -> list[Sample | None]:
        samples: list[Sample | None] = [None] * len(rows)
        for part, places, inner in by_part(self._starts, rows):
            tar, array_rows = self._tar(part)
            shard, present = base_name(self.urls[part]), inner < len(tar.entries)
            if (held := len(tar.entries)) != (stated := self.part_sizes[part]):
                self.problems.lose(shard, f"holds {held:,} samples, not {stated:,}", max(stated - held, 0))
            places, inner = places[present], inner[present]
            with tar.blob.open() as file:
                found = [self._sample(file, tar.entries[row], shard, pictures) for row in inner.tolist()]
            if self.arrays and array_rows is not None:
                pairs = self.arrays.read(part, array_rows[inner])
                found = [
                    sample and self._embed(sample, pair) for sample, pair in zip(found, pairs, strict=True)
                ]
            for place, sample in zip(places.tolist(), found, strict=True):
                samples[place] = sample
        return samples

    def _sample(self, file: IO[bytes], entry: Entry, shard: str, pictures: bool) -> Sample | None:
        def content(name: str) -> bytes:
            if name not in entry.fields:
                raise BadSample(f"has no .{name} member")
            return _read(file, entry.fields[name])

        sample = Sample(entry.key, f"{shard}: {entry.key}")
        try:
            if entry.is_ambiguous:
                raise BadSample("shares its key with another sample")
            if self.has_captions and self._caption_field:
                sample.caption = _caption(content(self._caption_field), self._caption_field)
            embeds = [name and self._array(content(name), name, sample.name) for name in self._embed_fields]
            sample.image_embed, sample.text_embed = (e if isinstance(e, np.ndarray) else None for e in embeds)
            sample.extras = {name: content(name) for name in self.extra_fields}
            sample.picture = content(PICTURE) if pictures else None
        except BadSample as error:
            self.problems.skip(sample.name, str(error))
            return None
        has_gap = any(isinstance(embed, np.ndarray) and gaps(embed[None])[0] for embed in embeds)
        return self._embed(sample, None) if has_gap else sample

    def _embed(
        self, sample: Sample, pair: tuple[np.ndarray | None, np.ndarray | None] | None
    ) -> Sample | None:
        if pair is None:
            self.problems.gap(sample.name)
            return None
        sample.image_embed = sample.image_embed if pair[0] is None else pair[0]
        sample.text_embed = sample.text_embed if pair[1] is None else pair[1]
        return sample

    def _array(self, data: bytes, field: str, name: str) -> np.ndarray:
        array = read_array(data)
        if array.dtype.kind != "f" or array.ndim == 0:
            raise BadSample(f"its .{field} holds {array.dtype} of shape {array.shape}, not an embedding")
        array = array[0] if array.ndim == 2 and len(array) == 1 else array
        shape, example = self._embed_shapes.setdefault(field, (array.shape, name))
        if array.shape != shape:
            raise InputError(
                f"Embeddings have mixed widths: {array.shape} in {name}, but {shape} in {example}. "
                "Embed all the data with one CLIP."
            )
        return array

    def _tar(self, part: int) -> tuple[Tar, np.ndarray | None]:
        return self._open_tars.get(part, self._open_tar)

    def _open_tar(self, part: int) -> tuple[Tar, np.ndarray | None]:
        tar = Tar(self.urls[part], known_to_exist=self._is_counted)
        if tar.damage:
            self.problems.note(base_name(self.urls[part]), tar.damage)
        return tar, self.arrays.rows_of(part, [entry.key for entry in tar.entries]) if self.arrays else None

    def _take_census(self, part: int) -> Census:
        """From img2dataset's statistics where they exist; otherwise the shard is read."""
        url = self.urls[part]
        if url.endswith(".tar") and not is_pipe(url):
            # A bucket that may not be listed denies access to what it does not have.
            with suppress(Missing, Denied, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
                statistics = read_bytes(f"{url.removesuffix('.tar')}_stats.json")
                return Census(max(0, int(json.loads(statistics)["successes"])), zlib.crc32(statistics))
        tar = self._tar(part)[0]
        checksum = zlib.crc32(repr(tar.entries).encode(errors="backslashreplace"))
        with tar.blob.open() as file:
            for entry in tar.entries[:: len(tar.entries) // HASHED_SAMPLES + 1]:
                for offset, size in entry.fields.values():
                    checksum = zlib.crc32(_read(file, (offset, min(size, HASHED_BYTES))), checksum)
        return Census(len(tar.entries), checksum, _field_names(tar), bool(tar.damage and not tar.entries))


def read_array(data: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # NumPy evaluates the header as a literal, which fails in many ways.
        raise BadSample(f"has an unreadable .npy member ({error})") from None


def _read(file: IO[bytes], member: Member) -> bytes:
    offset, size = member
    if size > MAX_MEMBER_BYTES:
        raise BadSample(f"has a member larger than {MAX_MEMBER_BYTES >> 20} MiB")
    file.seek(offset)
    return file.read(size)


def _field_names(tar: Tar) -> set[str]:
    return {name for entry in tar.entries for name in entry.fields}


def _json_field(tar: Tar) -> str | None:
    """ "json", if that is where the first samples keep their captions."""
    with tar.blob.open() as file:
        for entry in tar.entries[:HASHED_SAMPLES]:
            with suppress(KeyError, BadSample):
                return _caption(_read(file, entry.fields["json"]), "json") and "json"
    return None


def _caption(data: bytes, field: str) -> str:
    try:
        text: object = decode_text(data)
    except ValueError as error:
        raise BadSample(f"its .{field} member is unusable ({error})") from None
    if field == "json":
        try:
            text = json.loads(str(text))["caption"]
        except (ValueError, KeyError, TypeError, RecursionError):
            text = None
    if isinstance(text, str) and (caption := tidy_caption(text)):
        return caption
    raise BadSample(f"has no caption in its .{field} member")
