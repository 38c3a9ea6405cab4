"""Writing one safetensors file from many processes.

A shard is a run of rows, and so a run of bytes in the file. Each process writes its own, and the result is an
ordinary file. `torch.distributed.checkpoint` writes a folder whose index is a pickle, and safetensors' own
writer needs every tensor in one process.
"""

import json
import math
import operator
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache, reduce
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, atomic_path
from diffusion_core.ranks import distributed

from .. import launcher, ranks
from ..shards import first_row, local, shard_count
from .checksum import PartialChecksum, stored_checksum

T = TypeVar("T")

_CHECKSUM_DIGITS = 20  # The header is laid out before its two checksums are known.


class StagingBuffer:
    """Host memory for one snapshot after another: the page faults of new memory take longer than a copy."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)  # NumPy asks for huge pages, which torch does not.

    def take(self, size: int) -> Tensor:
        if size > self._bytes.size:
            self._bytes = np.empty(size, np.uint8)
        return torch.from_numpy(self._bytes)

    def touch(self, size: int) -> None:
        """Has the page faults now. It may run in a thread."""
        self.take(size).numpy().fill(0)


class Snapshot:
    """This process's part of a file of `tensors`. With `together`, all processes make one and `write` it.

    Where several processes hold the same rows, they take turns, from the largest tensor to the smallest.
    """

    @torch.no_grad()
    def __init__(self, tensors: Mapping[str, Tensor], together: bool = False) -> None:
        self.together = together and distributed()
        self.rank, processes = (dist.get_rank(), dist.get_world_size()) if self.together else (0, 1)
        sizes = {name: tensor.numel() * tensor.element_size() for name, tensor in tensors.items()}
        self.entries: dict[str, dict[str, Any]] = {}
        self.size = 0
        # The widest types come first, so that every tensor is aligned.
        for name in sorted(tensors, key=lambda name: (-tensors[name].element_size(), name)):
            place = [self.size, self.size + sizes[name]]
            kind, shape = _type_name(tensors[name].dtype), list(tensors[name].shape)
            self.entries[name], self.size = {"dtype": kind, "shape": shape, "data_offsets": place}, place[1]
        self.pieces: dict[str, tuple[int, Tensor]] = {}  # Each begins so many bytes into its tensor.
        for turn, name in enumerate(sorted(tensors, key=lambda name: (-sizes[name], name))):
            tensor = tensors[name]
            shards = shard_count(tensor)
            if self.rank // shards == turn % (processes // shards) and local(tensor).numel():
                row = math.prod(tensor.shape[1:]) * tensor.element_size()
                self.pieces[name] = first_row(tensor) * row, local(tensor).detach()

    @property
    def own_size(self) -> int:
        return sum(rows.nbytes for _, rows in self.pieces.values())

    def freeze(self, buffer: StagingBuffer) -> None:
        """Copies this process's part to the host, so that training can go on while it is written."""
        room = buffer.take(self.own_size)
        for name in filter(self.pieces.__contains__, self.entries):
            offset, rows = self.pieces[name]
            place, room = room[: rows.nbytes], room[rows.nbytes :]
            self.pieces[name] = offset, place.view(rows.dtype).view(rows.shape).copy_(rows)

    def write(self, path: PathLike, record: Mapping[str, Any]) -> None:
        """Writes all of the file or none of it, with the main process's `record`. It may run in a thread."""
        target = Path(path)

        def begin() -> tuple[str, int]:
            draft = stack.enter_context(atomic_path(target))
            start = 8 * math.ceil((8 + len(self._header(record, 0)) + _CHECKSUM_DIGITS) / 8)
            with draft.open("wb") as file:
                file.truncate(start + self.size)
            draft.chmod(draft.parent.stat().st_mode & 0o666)
            return draft.name, start

        def finish() -> None:
            with draft.open("r+b") as file:
                file.write(
                    (start - 8).to_bytes(8, "little") + self._header(record, checksum).ljust(start - 8)
                )
            one_machine = not self.together or launcher.neighbours() == dist.get_world_size()
            if not one_machine and stored_checksum(draft) != checksum:
                raise CheckpointError(
                    f"{target} lacks what some machines wrote into it. What was saved before is intact. Give "
                    "--out a file system on which several machines can write to one file."
                )
            stack.close()

        try:
            with ExitStack() as stack:
                name, start = self._all(begin, main_only=True)[0]
                draft = target.with_name(name)
                checksum = reduce(operator.xor, self._all(lambda: self._write_pieces(draft, start)))
                self._all(finish, main_only=True)
        except OSError as error:
            raise CheckpointError(
                f"Cannot write {path} ({self.size / 1e6:,.1f} MB): {error.strerror}. What was saved before "
                "is intact. Free some space or fix the folder's permissions, then start again."
            ) from error

    def _all(self, action: Callable[[], T], main_only: bool = False) -> list[T]:
        if not self.together:
            return [action()]
        return ranks.results_of(None if main_only and self.rank else action, background=True)

    def _write_pieces(self, draft: Path, start: int) -> int:
        """Returns this process's term of the checksum."""
        checksum = PartialChecksum(first=self.rank == 0)
        # Asking to create them gets past a network file system's memory that they were not there.
        draft.parent.mkdir(parents=True, exist_ok=True)
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags & ~os.O_TRUNC, 0o666)) as file:
            for name, entry in sorted(self.entries.items()):
                checksum.add(name.encode() if self.rank == 0 else bytes(len(name.encode())))
                at, end = entry["data_offsets"]
                if name in self.pieces:
                    offset, rows = self.pieces.pop(name)
                    dense = rows.cpu().contiguous()
                    data = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
                    checksum.skip(offset)
                    checksum.add(data)
                    file.seek(start + at + offset)
                    file.write(data)
                    at += offset + len(data)
                checksum.skip(end - at)
            file.flush()
            os.fsync(file.fileno())
        return checksum.term

    def _header(self, record: Mapping[str, Any], checksum: int) -> bytes:
        text = json.dumps({**record, "tensors_crc32": checksum})
        metadata = {"record": text, "record_crc32": str(zlib.crc32(text.encode()))}
        return json.dumps({"__metadata__": metadata, **self.entries}, separators=(",", ":")).encode()


@cache
def _type_name(dtype: torch.dtype) -> str:
    return json.loads(save({"": torch.empty(0, dtype=dtype, device="cpu")})[8:])[""]["dtype"]
