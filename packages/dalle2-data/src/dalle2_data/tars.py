"""An index of the samples in one WebDataset shard, so that any of them can be read alone."""

import gzip
import io
import tarfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO

from diffusion_core.errors import InputError

from .pictures import EXTENSIONS
from .storage import Blob
from .text import is_litter

MAX_MEMBER_BYTES = 512 << 20
PICTURE = "picture"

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
        size, members, end = file.seek(0, io.SEEK_END), [], 0
        file.seek(0)
        try:
            with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
                while (member := archive.next()) and member.offset_data + member.size <= size:
                    end = archive.offset
                    if member.isfile() and not member.issparse():
                        members.append((member.name, (member.offset_data, member.size)))
        except (tarfile.TarError, ValueError):
            pass
        # tarfile stops as silently at a cut or a bad header as at the block of zeros that ends an archive.
        file.seek(end)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            self.damage = self.damage or ("is cut short or damaged" if end else "is not a readable tar file")
        return members


def _group(members: Iterable[tuple[str, Member]]) -> list[Entry]:
    """Each picture is a sample, keyed by all of its name before the last dot; other members join by name."""
    entries: dict[str, Entry] = {}
    others = []
    for name, member in members:
        name = name.removeprefix("./")
        if any(is_litter(part) for part in name.split("/")):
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
            _add(entries[key], name[len(key) + 1 :].lower(), member)
    return list(entries.values())


def _add(entry: Entry, name: str, member: Member) -> None:
    entry.is_ambiguous |= name in entry.fields
    entry.fields[name] = member
