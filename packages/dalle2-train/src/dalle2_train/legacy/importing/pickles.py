"""Read a file written by `torch.save` without running it, one tensor at a time."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from diffusion_core.errors import CheckpointError

_CHUNK_BYTES = 2**24


class Inert:
    """Stands for every object that a pickle asks for: it keeps what it was given and does nothing."""

    arguments: tuple = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any, **_: Any) -> "Inert":
        return Inert(*arguments)

    def _discard(self, *_: Any) -> None:
        pass

    __setitem__ = append = extend = add = _discard


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that is still on disk."""

    archive: zipfile.ZipFile
    member: zipfile.ZipInfo
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def outline(self) -> Tensor:
        """Its shape, as a tensor that takes no memory."""
        return torch.empty(self.shape, device="meta")

    def read(self) -> Tensor:
        archive, member, dtype = self.archive, self.member, self.dtype
        with _reporting_damage(archive.filename), archive.open(member) as file:
            if 0 in self.shape:
                return torch.empty(self.shape, dtype=dtype)
            # Only the span that this tensor covers is kept: many tensors may share one large storage.
            span = 1 + sum((size - 1) * step for size, step in zip(self.shape, self.stride, strict=True))
            if (self.offset + span) * dtype.itemsize > member.file_size:
                raise EOFError(f"{member.filename} is shorter than its tensor")
            file.seek(self.offset * dtype.itemsize)
            data = bytearray(span * dtype.itemsize)
            for start in range(0, len(data), _CHUNK_BYTES):
                file.readinto(memoryview(data)[start : start + _CHUNK_BYTES])  # type: ignore[attr-defined]
            return torch.frombuffer(data, dtype=dtype).as_strided(self.shape, self.stride)


Tensors = dict[str, StoredTensor]


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(file)
        self.archive, self.folder = archive, folder

    def find_class(self, module: str, name: str) -> Any:
        """Nothing is imported. Each stand-in is made anew, since a pickle can set attributes on it."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and name.endswith("Storage"):
            return torch.serialization.StorageType(name).dtype
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *arguments: self._tensor(*arguments[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type(f"{module}.{name}", (Inert,), {})

    def persistent_load(self, identity: Any) -> Any:
        return identity

    def _tensor(self, storage: tuple, offset: int, shape: tuple, stride: tuple) -> StoredTensor:
        _, dtype, key, *_ = storage
        member = self.archive.getinfo(f"{self.folder}/data/{key}")
        layout = int(offset), tuple(map(int, shape)), tuple(map(int, stride))
        return StoredTensor(self.archive, member, dtype, *layout)


@contextmanager
def _reporting_damage(path: Path | str | None) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise CheckpointError(
            f"{path} is cut short or damaged ({error}). Copy or download it again."
        ) from None


def _check_is_archive(path: Path) -> None:
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise CheckpointError(f"{path} {found}. Name a .pth file saved by dalle2-pytorch.")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from None
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(
            f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`."
        )
    if not start.startswith(b"PK"):
        found = "is not in the zip format of `torch.save`" if start else "is empty"
        raise CheckpointError(f"{path} {found}. Name a .pth file saved by dalle2-pytorch.")


@contextmanager
def open_pickle(path: Path) -> Iterator[Any]:
    """What the file holds: plain data, `StoredTensor`s readable inside the context, and `Inert` objects."""
    _check_is_archive(path)
    with _reporting_damage(path):
        archive = zipfile.ZipFile(path)
    with archive:
        name = next((name for name in archive.namelist() if name.endswith("/data.pkl")), None)
        if name is None:
            raise CheckpointError(f"{path} is a zip file that `torch.save` did not write. Unpack it first.")
        with _reporting_damage(path), archive.open(name) as file:
            content = _Unpickler(file, archive, name.removesuffix("/data.pkl")).load()
        yield content
