"""One checkpoint: a safetensors file with a JSON record and checksums in its header."""

import zlib
from collections.abc import Iterator, Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, atomic_path
from diffusion_core.versions import stamp
from diffusion_core.weights import write_tensors

from .record import FORMAT_VERSION, DamagedCheckpoint, Record, header_of, read_record


def write_checkpoint(path: PathLike, tensors: Mapping[str, Tensor], record: Record) -> None:
    """Writes all of the file or none of it."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = header_of({**stamp(FORMAT_VERSION), **record, "tensors_crc32": _checksum(stored)})
    try:
        with atomic_path(path) as draft:
            write_tensors(draft, stored, header)
    except OSError as error:
        megabytes = sum(tensor.nbytes for tensor in stored.values()) / 1e6
        raise CheckpointError(
            f"Cannot write {path} ({megabytes:,.1f} MB): {error.strerror}. What was saved before is intact. "
            "Free some space or mend the folder's permissions, then start again."
        ) from error


class Checkpoint(Mapping[str, Tensor]):
    """A checkpoint whose checksums hold. Its tensors are read one at a time, when asked for."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.record = read_record(path)
        self._file = safe_open(path, "pt")
        self._names = dict.fromkeys(self._file.keys())
        if _checksum(self) != self.record["tensors_crc32"]:
            raise DamagedCheckpoint(path, "its tensors fail their checksum")

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def part(self, prefix: str) -> dict[str, Tensor]:
        """The tensors under `prefix`, named without it. They are mapped from the file, not copied."""
        return {name.removeprefix(prefix): self[name] for name in self if name.startswith(prefix)}

    def weights(self, prefix: str = "", ema: bool = True) -> dict[str, Tensor]:
        """A model's averaged weights if they are wanted and stored, and else its online ones."""
        averaged = self.part(f"{prefix}ema/") if ema else {}
        return averaged or self.part(f"{prefix}model/")


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    checksum = 0
    for name in sorted(tensors):
        tensor = tensors[name]
        checksum = zlib.crc32(name.encode(), checksum)
        if tensor.numel():
            flat = tensor.as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
