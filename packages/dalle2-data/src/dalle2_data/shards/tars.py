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
from typing import IO, Any, NamedTuple

import numpy as np

from diffusion_core.errors import InputError

from ..files.images import Rules, decode, extensions
from ..files.names import extension_of, is_litter, may_hold_captions
from ..files.storage import Blob
from ..files.text import decode_text
from ..problems import BadSample
from ..reading import Reading
from .keys import find_keys

MAX_MEMBER_BYTES = 512 << 20
MAX_PADDING = 1 << 20
# webdataset writes one before each member, doubling the time to list a tar. Equal ones are checked once.
TIMESTAMP_HEADER = re.compile(rb"(.{156}x.{355})\d+ mtime=[\d.]+\n\0", re.DOTALL)
CAPTION_FIELDS = ("txt", "caption", "text")
MAX_STRAYS = 100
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
    caption: int = 0
    """Which of the image's captions this sample has."""

    def read(self, file: IO[bytes], name: str) -> bytes:
        if name not in self.fields:
            raise BadSample(f"has no .{name} member")
        return self.fields[name].read(file)


class Tar:
    """`entries` are the samples, in stored order. `damage` says why there may have been more.

    `strays` are some of the members that belong to no sample.
    """

    def __init__(self, url: str, reading: Reading, known_to_exist: bool = True) -> None:
        self.blob = Blob(url, known_to_exist)
        self.damage: str | None = None
        with self.blob.open() as file:
            is_compressed = file.read(2) == b"\x1f\x8b"
        if is_compressed:
            self.blob = Blob(url, fill=self._decompress)
        with self.blob.open() as file:
            self.entries = self._group(self._list(file), reading)
        self.field_names = {name for entry in self.entries for name in entry.fields}

    def _group(self, members: Iterable[tuple[str, Member]], reading: Reading) -> list[Entry]:
        from webdataset.tariterators import group_by_keys

        copies = defaultdict(list)  # webdataset refuses a name that is repeated.
        for name, member in members:
            if not any(map(is_litter, name.split("/"))):
                copies[name].append(member)
        samples, keys = find_keys(list(copies), reading, self.blob.url)
        self.strays = [name for name in copies if name not in keys and may_hold_captions(name)][:MAX_STRAYS]
        places: dict[str, Member] = {}
        for name in copies:
            if name in samples:
                places.setdefault(samples[name], copies[name][0])
        # webdataset groups only neighbours, so the members are put in the order of their images.
        names = sorted(keys, key=lambda name: (places[keys[name][0]], name not in samples))
        contents = ((name, [(member, name in samples) for member in copies[name]]) for name in names)
        files = ({"fname": name, "data": data, "__url__": ""} for name, data in contents)
        return [_entry(sample, reading.rules) for sample in group_by_keys(files, keys=keys.get, lcase=False)]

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


def _entry(sample: dict[str, Any], rules: Rules) -> Entry:
    """The sample's image comes first."""
    files = [
        (name[1:].lower(), member, is_sample)
        for name in sample
        if name[0] == "."
        for member, is_sample in sample[name]
    ]
    entry = Entry(sample["__key__"], files[0][1], {files[0][0]: files[0][1]})
    for suffix, member, is_sample in files[1:]:
        extension, _, rest = suffix.partition(".")
        field = rest if rest and extension in extensions(rules) else suffix  # As in dog.jpg.txt
        entry.is_ambiguous |= is_sample or field in entry.fields
        if not is_sample:
            entry.fields[field] = max(member, entry.fields.get(field, member))  # The last that was stored.
    return entry


def decode_member(field: str, data: bytes, as_text: bool = False) -> Any:
    """Plain formats are decoded. Anything else stays bytes, so no member is ever unpickled."""
    kind = "txt" if as_text else extension_of(field)
    if kind in extensions():
        return decode(data)
    try:
        return DECODERS.get(kind, bytes)(data)
    except Exception as error:  # NumPy evaluates an array's header as a literal, which fails in many ways.
        raise BadSample(f"has an unreadable .{field} member ({error})") from None


def first_of(names: Collection[str], fields: Collection[str]) -> str | None:
    return next((name for name in names if name in fields), None)
