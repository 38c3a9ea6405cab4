"""An index of the samples in one shard, which lets a stream resume at any sample.

webdataset groups the members. Its tar reader cannot list them for us: it reads every byte, reports no
offsets, and ends silently at a cut.
"""

import gzip
import io
import math
import re
import zlib
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

from diffusion_core.errors import InputError

from ..files.images import EXTENSIONS, is_image_name
from ..files.names import is_litter, without_suffix
from ..files.storage import Blob
from ..problems import BadSample

MAX_MEMBER_BYTES = 512 << 20
BLOCK, MAX_NAME_BYTES, MAX_PADDING = 512, 1 << 16, 1 << 20
# The fields of a header, and the kinds of member.
NAME, SIZE, CHECKSUM, KIND = slice(0, 100), slice(124, 136), slice(148, 156), slice(156, 157)
MAGIC, PREFIX = slice(257, 263), slice(345, 500)
PLAIN_FILES, GNU_LONG_NAME, PAX_HEADER = b"07\0", b"L", b"x"
PAX_PATH = re.compile(rb"^\d+ path=(.*)$", re.MULTILINE)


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
    is_ambiguous: bool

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
            self.blob.replace(self._decompress)
        with self.blob.open() as file:
            self.entries = _group(self._list(file))

    def field_names(self) -> set[str]:
        return {name for entry in self.entries for name in entry.fields}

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

    def _list(self, file: IO[bytes]) -> list[tuple[str, Member]]:
        members: list[tuple[str, Member]] = []
        try:
            for member in _members(file):
                members.append(member)
        except ValueError:
            if not self.damage:
                self.damage = "is cut short or damaged" if members else "is not a readable tar file"
        return members


def _members(file: IO[bytes]) -> Iterator[tuple[str, Member]]:
    """The plain files of a ustar, pax or GNU archive. Raises ValueError if it is cut or damaged."""
    total, offset, long_name = file.seek(0, io.SEEK_END), 0, b""
    while True:
        file.seek(offset)
        header = file.read(BLOCK)
        if header == bytes(BLOCK):
            # An unfinished download may be all zeros from some point on, or have a hole.
            if total - offset > MAX_PADDING or file.read().strip(b"\0"):
                raise ValueError("early end")
            return
        checksum = sum(header) - sum(header[CHECKSUM]) + sum(b" " * 8)
        if len(header) < BLOCK or _number(header[CHECKSUM]) != checksum:
            raise ValueError("bad header")
        start, size, kind = offset + BLOCK, _number(header[SIZE]), header[KIND]
        if not 0 <= size <= total - start:
            raise ValueError("cut member")
        offset = start + math.ceil(size / BLOCK) * BLOCK
        if kind == GNU_LONG_NAME:
            long_name = file.read(min(size, MAX_NAME_BYTES)).rstrip(b"\0")
        elif kind == PAX_HEADER:
            path = PAX_PATH.search(file.read(min(size, MAX_NAME_BYTES)))
            long_name = path[1] if path else b""
        else:
            if kind in PLAIN_FILES:
                yield (long_name or _name(header)).decode(errors="surrogateescape"), Member(start, size)
            long_name = b""


def _name(header: bytes) -> bytes:
    prefix, name = header[PREFIX].partition(b"\0")[0], header[NAME].partition(b"\0")[0]
    return prefix + b"/" + name if prefix and header[MAGIC] == b"ustar\0" else name


def _number(digits: bytes) -> int:
    if digits[0] == 0x80:  # GNU's form for sizes of 8 GiB and more
        return int.from_bytes(digits[1:], "big")
    return int(digits.strip(b"\0 ") or b"0", 8)


def _group(members: Iterable[tuple[str, Member]]) -> list[Entry]:
    """Each image is a sample. webdataset joins only neighbours, so its members are first put beside it."""
    from webdataset.tariterators import group_by_keys

    named = [(name.removeprefix("./"), member) for name, member in members]
    images: dict[str, Member] = {}
    files: dict[tuple[str, str], Member] = {}
    repeated = set()
    for name, member in sorted(named, key=lambda each: not is_image_name(each[0])):
        if any(map(is_litter, name.split("/"))):
            continue
        key, suffix = _split_name(name, images)
        is_second_image = is_image_name(name) and images.setdefault(key, member) != member
        if is_second_image or (key, suffix) in files:
            repeated.add(key)
        if key in images and not is_second_image:
            files[key, suffix] = member
    names = sorted(files, key=lambda name: images[name[0]])
    entries = []
    for sample in group_by_keys(({"fname": n, "data": files[n], "__url__": ""} for n in names), keys=tuple):
        key, fields = sample["__key__"], {name[1:]: sample[name] for name in sample if name[0] == "."}
        entries.append(Entry(key, images[key], fields, key in repeated))
    return entries


def _split_name(name: str, keys: Container[str]) -> tuple[str, str]:
    """(key, suffix with its dot). webdataset's own rule would give img.v1.jpg and img.v2.jpg one key."""
    key = without_suffix(name)
    while key and key not in keys and not is_image_name(name):
        key = without_suffix(key)
    suffix = name[len(key) :].lower()
    extension, _, rest = suffix[1:].partition(".")
    return key, f".{rest}" if rest and extension in EXTENSIONS else suffix  # As in dog.jpg.txt
