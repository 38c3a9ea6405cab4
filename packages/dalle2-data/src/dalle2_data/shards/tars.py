"""An index of the samples in one WebDataset shard, so that any of them can be read alone."""

import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

from diffusion_core.errors import InputError

from ..files.names import is_litter
from ..files.pictures import EXTENSIONS
from ..files.storage import Blob

MAX_MEMBER_BYTES = 512 << 20
PICTURE = "picture"
BLOCK, MAX_NAME_BYTES, MAX_PADDING = 512, 1 << 16, 1 << 20
PAX_PATH = re.compile(rb"^\d+ path=(.*)$", re.MULTILINE)

Member = tuple[int, int]
"""Offset and size."""


@dataclass(slots=True)
class Entry:
    key: str
    fields: dict[str, Member] = field(default_factory=dict)
    """By what follows the key in a member's name, such as "txt"; the picture is also under `PICTURE`."""
    is_ambiguous: bool = False


class Tar:
    """`entries` are the samples, in stored order. `damage` says why there may have been more."""

    def __init__(self, url: str, known_to_exist: bool = True) -> None:
        self.blob = Blob(url, known_to_exist)
        self.damage: str | None = None
        with self.blob.open() as file:
            is_compressed = file.read(2) == b"\x1f\x8b"
        if is_compressed:
            self.blob.transform(self._decompress)
        with self.blob.open() as file:
            self.entries = _group(self._list(file))

    def _decompress(self, content: IO[bytes], target: IO[bytes]) -> None:
        try:
            with gzip.open(content) as plain:
                while chunk := plain.read1(1 << 20):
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
            self.damage = self.damage or (
                "is cut short or damaged" if members else "is not a readable tar file"
            )
        return members


def _members(file: IO[bytes]) -> Iterator[tuple[str, Member]]:
    """The plain files of a ustar, pax or GNU archive. Raises ValueError unless it ends as an archive should.

    Not `tarfile`, which ends silently at a cut, and spends as long on a sample's headers as on its decoding.
    """
    total, offset, long_name = file.seek(0, io.SEEK_END), 0, b""
    while True:
        file.seek(offset)
        header = file.read(BLOCK)
        if header == bytes(BLOCK):
            # An unfinished download may be all zeros from some point on, or have a hole.
            if total - offset > MAX_PADDING or file.read().strip(b"\0"):
                raise ValueError("early end")
            return
        if len(header) < BLOCK or _number(header[148:156]) != sum(header) - sum(header[148:156]) + 256:
            raise ValueError("bad header")
        start, size, kind = offset + BLOCK, _number(header[124:136]), header[156:157]
        if not 0 <= size <= total - start:
            raise ValueError("cut member")
        offset = start + -(-size // BLOCK) * BLOCK
        if kind == b"L":
            long_name = file.read(min(size, MAX_NAME_BYTES)).rstrip(b"\0")
        elif kind == b"x":
            path = PAX_PATH.search(file.read(min(size, MAX_NAME_BYTES)))
            long_name = path[1] if path else b""
        else:
            prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
            name = long_name or (prefix and prefix + b"/") + header[:100].partition(b"\0")[0]
            long_name = b""
            if kind in b"07\0":
                yield name.decode(errors="surrogateescape"), (start, size)


def _number(digits: bytes) -> int:
    if digits[0] == 0x80:  # GNU's form for sizes of 8 GiB and more
        return int.from_bytes(digits[1:], "big")
    return int(digits.strip(b"\0 ") or b"0", 8)


def _group(members: Iterable[tuple[str, Member]]) -> list[Entry]:
    """Each picture is a sample, keyed by all of its name before the last dot; other members join by name."""
    entries: dict[str, Entry] = {}
    others = []
    for name, member in members:
        name = name.removeprefix("./")
        if any(map(is_litter, name.split("/"))):
            continue
        key, _, extension = name.rpartition(".")
        if extension.lower() in EXTENSIONS:
            entry = entries.get(key) or entries.setdefault(key, Entry(key))
            _add(entry, PICTURE, member)
            entry.fields[extension.lower()] = member
        else:
            others.append((name, member))
    for name, member in others:
        key = name.rpartition(".")[0]
        while key and key not in entries:
            key = key.rpartition(".")[0]
        if key:
            kind = name[len(key) + 1 :].lower()
            extension, _, rest = kind.partition(".")  # As in dog.jpg.txt
            _add(entries[key], rest if rest and extension in EXTENSIONS else kind, member)
    return list(entries.values())


def _add(entry: Entry, name: str, member: Member) -> None:
    entry.is_ambiguous |= name in entry.fields
    entry.fields[name] = member
