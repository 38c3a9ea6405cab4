"""The CRC-32 of each tensor's name and bytes, in order of name: of a file, or by its many writers."""

import json
import zlib
from functools import cache
from pathlib import Path
from typing import Any

from diffusion_core.files import PathLike

_BLOCK_BYTES = 2**22
_ONES, _POLYNOMIAL = 0xFFFFFFFF, 0xEDB88320


def stored_checksum(path: PathLike) -> int:
    """Of a safetensors file, which is read in blocks so that it never fills the memory."""
    checksum = 0
    with Path(path).open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        entries = json.loads(file.read(length))
        for name in sorted(entries.keys() - {"__metadata__"}):
            checksum = zlib.crc32(name.encode(), checksum)
            begin, end = entries[name]["data_offsets"]
            file.seek(8 + length + begin)
            for at in range(begin, end, _BLOCK_BYTES):
                checksum = zlib.crc32(file.read(min(_BLOCK_BYTES, end - at)), checksum)
    return checksum


class PartialChecksum:
    """One writer's term of a CRC-32. The CRC is linear, so the XOR of all terms is that of the whole message.

    Every writer passes over the whole message, and exactly one adds each byte. One of them is the `first`.
    """

    def __init__(self, first: bool) -> None:
        self._flip = self._register = _ONES if first else 0

    def add(self, data: Any) -> None:
        self._register = zlib.crc32(data, self._register ^ _ONES) ^ _ONES

    def skip(self, length: int) -> None:
        """As if that many zero bytes were added."""
        if length and self._register:
            self._register = _product(self._register, _power(length))

    @property
    def term(self) -> int:
        return self._register ^ self._flip


@cache
def _power(length: int) -> int:
    """x to the power of the bits in `length` bytes. A polynomial's highest bit is its constant term."""
    return 1 << 23 if length == 1 else _product(_power(length // 2), _power(length - length // 2))


def _product(left: int, right: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= right * (left >> bit & 1)
        right = right >> 1 ^ _POLYNOMIAL * (right & 1)
    return product
