"""Reads what W&B's offline client would upload."""

import struct

_BLOCK, _HEADER = 32768, 7


def records(folder):
    """The files are LevelDB logs: pieces with a 7-byte header that never cross a block's end."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, position, pending = path.read_bytes(), _HEADER, b""
        while position + _HEADER <= len(content):
            if _BLOCK - position % _BLOCK < _HEADER:
                position += _BLOCK - position % _BLOCK
                continue
            _, length, kind = struct.unpack_from("<IHB", content, position)
            pending += content[position + _HEADER : position + _HEADER + length]
            position += _HEADER + length
            if kind in (1, 4):  # A whole record, or its last piece.
                yield Record.FromString(pending)
                pending = b""
