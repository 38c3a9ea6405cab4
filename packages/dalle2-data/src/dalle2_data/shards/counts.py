"""How many samples a shard holds, which must be known before any is dealt out."""

import json
import zlib
from collections.abc import Collection
from typing import NamedTuple

from ..files.names import is_pipe
from ..files.storage import Denied, Missing, read_bytes
from .tars import Member, Tar

HASHED_SAMPLES, HASHED_BYTES = 16, 4096


class Census(NamedTuple):
    samples: int
    checksum: int
    fields: Collection[str] = ()
    is_unreadable: bool = False


def census_from_statistics(url: str) -> Census | None:
    """From the file that img2dataset leaves beside a shard, which spares reading the shard."""
    if is_pipe(url) or not url.endswith(".tar"):
        return None
    try:
        statistics = read_bytes(f"{url.removesuffix('.tar')}_stats.json")
    except (Missing, Denied):  # A bucket that may not be listed denies access to what it does not have.
        return None
    try:
        return Census(max(0, int(json.loads(statistics)["successes"])), zlib.crc32(statistics))
    except (ValueError, KeyError, TypeError, OverflowError):
        return None


def census_from_contents(tar: Tar) -> Census:
    contents = [(entry.key, entry.fields) for entry in tar.entries]
    checksum = zlib.crc32(json.dumps(contents).encode())
    with tar.blob.open() as file:
        for entry in tar.entries[:: len(tar.entries) // HASHED_SAMPLES + 1]:
            for offset, size in entry.fields.values():
                checksum = zlib.crc32(Member(offset, min(size, HASHED_BYTES)).read(file), checksum)
    return Census(len(tar.entries), checksum, tar.field_names(), bool(tar.damage and not tar.entries))
