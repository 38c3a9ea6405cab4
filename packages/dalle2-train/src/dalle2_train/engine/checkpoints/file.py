"""One checkpoint: a safetensors file with a JSON record and checksums in its header."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from safetensors import safe_open
from torch import Tensor

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, atomic_path
from diffusion_core.versions import stamp
from diffusion_core.weights import write_tensors

from .record import FORMAT_VERSION, DamagedCheckpoint, Record, current_name, header_of, read_record


def write_checkpoint(path: PathLike, tensors: Mapping[str, Tensor], record: Record) -> None:
    """Writes all of the file or none of it."""
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = header_of(
        {**stamp(FORMAT_VERSION), **record, "tensors_crc32": _checksum(stored, stored.__getitem__)}
    )
    try:
        with atomic_path(path) as draft:
            write_tensors(draft, stored, header)
    except OSError as error:
        megabytes = sum(tensor.nbytes for tensor in stored.values()) / 1e6
        raise CheckpointError(
            f"Cannot write {path} ({megabytes:,.1f} MB): {error.strerror}. What was saved before is intact. "
            "Free some space or fix the folder's permissions, then start again."
        ) from error


class Checkpoint(Mapping[str, Tensor]):
    """A checkpoint whose checksums hold. Its tensors are read one at a time, when asked for."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.record = read_record(path)
        self._file = safe_open(path, "pt")
        stored = self._file.keys()
        if _checksum(stored, self._file.get_tensor) != self.record["tensors_crc32"]:
            raise DamagedCheckpoint(path, "its tensors fail their checksum")
        self._names = {current_name(name, self.record): name for name in stored}

    def __getitem__(self, name: str) -> Tensor:
        return self._file.get_tensor(self._names[name])

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def under(self, prefix: str) -> dict[str, Tensor]:
        """The tensors under `prefix`, named without it. They are mapped from the file, not copied."""
        return {name.removeprefix(prefix): self[name] for name in self if name.startswith(prefix)}

    def weights(self, part: str | None = None, ema: bool = True) -> dict[str, Tensor]:
        """The weights of `part`, by default the first. Without stored EMA weights, the online ones."""
        part = part or self.record.get("stage") or next(iter(self.record["engines"]))
        return (self.under(f"{part}/ema/") if ema else {}) or self.under(f"{part}/model/")


def _checksum(names: Iterable[str], read: Callable[[str], Tensor]) -> int:
    checksum = 0
    for name in sorted(names):
        tensor = read(name)
        checksum = zlib.crc32(name.encode(), checksum)
        if tensor.numel():
            flat = tensor.as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
