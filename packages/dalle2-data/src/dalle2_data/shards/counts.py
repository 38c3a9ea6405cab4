"""How many samples a shard holds, which must be known before they are shared among the ranks."""

import json
import zlib
from collections.abc import Collection
from typing import NamedTuple

from diffusion_core.versions import check_stamp

from ..files.names import is_pipe
from ..files.storage import Denied, Missing, read_bytes
from .tars import Member, Tar

FORMAT_VERSION = 1
"""The version of the statistics files that `write_shards` writes."""
HASHED_SAMPLES, HASHED_BYTES = 16, 4096


class ShardCount(NamedTuple):
    samples: int
    checksum: int
    fields: Collection[str] = ()
    is_unreadable: bool = False


def count_from_stats(url: str) -> ShardCount | None:
    """Use the statistics file that img2dataset leaves beside a shard, so that the shard stays unread."""
    if is_pipe(url) or not url.endswith(".tar"):
        return None
    stats_url = f"{url.removesuffix('.tar')}_stats.json"
    try:
        content = read_bytes(stats_url)
    except (Missing, Denied):  # A bucket that may not be listed denies access to what it does not have.
        return None
    try:
        stats = json.loads(content)
        samples = max(0, int(stats["successes"]))
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
    if "packages" in stats:  # Only the files that we write have a version.
        check_stamp(stats, FORMAT_VERSION, stats_url)
    return ShardCount(samples, zlib.crc32(content))


def count_from_index(tar: Tar) -> ShardCount:
    contents = [(entry.key, entry.fields) for entry in tar.entries]
    checksum = zlib.crc32(json.dumps(contents).encode())
    with tar.blob.open() as file:
        for entry in tar.entries[:: len(tar.entries) // HASHED_SAMPLES + 1]:
            for offset, size in entry.fields.values():
                checksum = zlib.crc32(Member(offset, min(size, HASHED_BYTES)).read(file), checksum)
    return ShardCount(len(tar.entries), checksum, tar.field_names(), bool(tar.damage and not tar.entries))
