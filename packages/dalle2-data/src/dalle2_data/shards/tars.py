"""The samples in one shard: an index, which lets a stream resume at any sample, and their decoding.

webdataset groups the members, and `tarfile`, which webdataset reads with, lists them. webdataset's own loop
over a tar cannot serve: it reads every byte, reports no offsets, and ends silently at a cut.
"""

import gzip
import io
import json
import re
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np

from diffusion_core.errors import InputError

from ..files.images import EXTENSIONS, decode, is_image_name
from ..files.names import is_litter, without_suffix
from ..files.storage import Blob
from ..files.text import decode_text, tidy_caption
from ..problems import BadSample

MAX_MEMBER_BYTES = 512 << 20
MAX_PADDING = 1 << 20
# webdataset writes one before each member, doubling the time to list a tar. Equal ones are checked once.
TIMESTAMP_HEADER = re.compile(rb"(.{156}x.{355})\d+ mtime=[\d.]+\n\0", re.DOTALL)
CAPTION_FIELDS = ("txt", "caption", "text")
JSON_SAMPLES_TRIED = 16
DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(CAPTION_FIELDS, decode_text),
    **dict.fromkeys(("cls", "index", "id"), int),
    "json": lambda data: json.loads(decode_text(data)),
    "npy": lambda data: np.lib.format.read_array(io.BytesIO(data), allow_pickle=False),
}


class Member(NamedTuple):
    offset: int
    size: int

    def read(self, file: IO[bytes]) -> bytes:
        if self.size > MAX_MEMBER_BYTES:
            raise BadSample(f"has a member larger than {MAX_MEMBER_BYTES >> 20} MiB")
        file.seek(self.offset)
        return file.read(self.size)


@dataclass(slots=True)
class Entry:
    key: str
    image: Member
    fields: dict[str, Member]
    """By what follows the key in a member's name, such as "txt" or "jpg"."""
    is_ambiguous: bool = False

    def read(self, file: IO[bytes], name: str) -> bytes:
        if name not in self.fields:
            raise BadSample(f"has no .{name} member")
        return self.fields[name].read(file)


class Tar:
    """`entries` are the samples, in stored order. `damage` says why there may have been more."""

    def __init__(self, url: str, known_to_exist: bool = True) -> None:
        self.blob = Blob(url, known_to_exist)
        self.damage: str | None = None
        with self.blob.open() as file:
            is_compressed = file.read(2) == b"\x1f\x8b"
        if is_compressed:
            self.blob = Blob(url, fill=self._decompress)
        with self.blob.open() as file:
            self.entries = _group(self._list(file))
        self.field_names = {name for entry in self.entries for name in entry.fields}

    def _decompress(self, target: IO[bytes]) -> None:
        try:
            with self.blob.open() as content, gzip.open(content) as plain:
                while chunk := plain.read1(1 << 20):  # Unlike read, it hands over all that precedes a cut.
                    target.write(chunk)
        except EOFError:
            self.damage = "is cut short"
        except (gzip.BadGzipFile, zlib.error) as error:
            self.damage = f"is damaged ({error})"
            target.truncate(0)  # Any byte may be wrong, those of captions too.
        except OSError as error:
            raise InputError(
                f"Cannot unpack {self.blob.url}: {error}. Set TMPDIR to a larger disk."
            ) from error

    def _list(self, file: IO[bytes]) -> Iterator[tuple[str, Member]]:
        """The plain files that precede any cut or damage."""
        total, is_tar, checked = file.seek(0, io.SEEK_END), False, set[bytes]()
        file.seek(0)
        damaged = suppress(tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError)
        with damaged, tarfile.TarFile(fileobj=file, encoding="utf-8") as archive:
            for info in archive:
                if not 0 <= info.size <= total - info.offset_data:
                    break
                if info.isreg() and not info.issparse():
                    is_tar = True
                    yield info.name.removeprefix("./"), Member(info.offset_data, info.size)
                file.seek(archive.offset)
                if timestamp := TIMESTAMP_HEADER.match(file.read(2 * tarfile.BLOCKSIZE)):
                    archive.offset = file.tell() if timestamp[1] in checked else archive.offset
                    checked.add(timestamp[1])
            else:
                # tarfile stops silently at a bad header, and at the zeros in an unfinished download.
                padding = total - file.seek(archive.offset)
                if tarfile.BLOCKSIZE <= padding <= MAX_PADDING and not file.read().strip(b"\0"):
                    return
        self.damage = self.damage or ("is cut short or damaged" if is_tar else "is not a readable tar file")


def _group(members: Iterable[tuple[str, Member]]) -> list[Entry]:
    """Each image is a sample, and other members join it by name."""
    from webdataset.tariterators import group_by_keys

    copies, images = defaultdict(list), dict[str, Member]()  # webdataset refuses a name that is repeated.
    for name, member in members:
        if not any(map(is_litter, name.split("/"))):
            copies[name].append(member)
            if is_image_name(name):
                images.setdefault(without_suffix(name), member)

    @cache
    def split(name: str) -> tuple[str, str]:
        """(key, suffix). webdataset's own rule would give img.v1.jpg and img.v2.jpg one key."""
        key = without_suffix(name)
        while key and key not in images:
            key = without_suffix(key)
        return key, name[len(key) :]

    # webdataset groups only neighbours, so the members are put in the order of their images.
    names = [name for name in copies if split(name)[0]]
    names.sort(key=lambda name: (images[split(name)[0]], not is_image_name(name)))
    files = ({"fname": name, "data": copies[name], "__url__": ""} for name in names)
    return list(map(_entry, group_by_keys(files, keys=split, lcase=False)))


def _entry(sample: dict[str, Any]) -> Entry:
    files = [(name[1:].lower(), member) for name in sample if name[0] == "." for member in sample[name]]
    entry = Entry(sample["__key__"], files[0][1], dict(files[:1]))
    for suffix, member in files[1:]:
        extension, _, rest = suffix.partition(".")
        field = rest if rest and extension in EXTENSIONS else suffix  # As in dog.jpg.txt
        entry.is_ambiguous |= suffix in EXTENSIONS or field in entry.fields
        if suffix not in EXTENSIONS:
            entry.fields[field] = max(member, entry.fields.get(field, member))  # The last that was stored.
    return entry


def decode_member(field: str, data: bytes) -> Any:
    """Plain formats are decoded. Anything else stays bytes, so no member is ever unpickled."""
    kind = field.rpartition(".")[2]
    if kind in EXTENSIONS:
        return decode(data)
    try:
        return DECODERS.get(kind, bytes)(data)
    except Exception as error:  # NumPy evaluates an array's header as a literal, which fails in many ways.
        raise BadSample(f"has an unreadable .{field} member ({error})") from None


def first_of(names: Collection[str], fields: Collection[str]) -> str | None:
    return next((name for name in names if name in fields), None)


def find_caption_field(fields: Collection[str], tar: Tar) -> str | None:
    """A text member, or else the JSON one if the first samples of `tar` keep their captions there."""
    if field := first_of(CAPTION_FIELDS, fields):
        return field
    with tar.blob.open() as file:
        for entry in tar.entries[:JSON_SAMPLES_TRIED]:
            with suppress(BadSample):
                read_caption(file, entry, "json")
                return "json"
    return None


def read_caption(file: IO[bytes], entry: Entry, field: str) -> str:
    content = decode_member(field, entry.read(file, field))
    if field == "json":
        content = content.get("caption") if isinstance(content, dict) else None
    if isinstance(content, str) and (caption := tidy_caption(content)):
        return caption
    raise BadSample(f"has no caption in its .{field} member")
