"""One checkpoint: a safetensors file with a JSON record and checksums in its header.

The command and the trainers share this one layout. Each engine is a part with a name, such as `unet2`. Its
tensors are stored as `PART/KIND/NAME`, where the kind is `model`, `ema`, `optimizer` or `counters`.
"""

import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike, atomic_path
from diffusion_core.pretrained import check_fit, write_tensors
from diffusion_core.versions import stamp

from .record import FORMAT_VERSION, DamagedCheckpoint, Record, current_name, header_of, read_record

if TYPE_CHECKING:
    from ..engine import Engine


class Trainable(Protocol):
    """What the loop and the checkpoints need of a trainer."""

    model: Any
    engines: dict[str, "Engine"]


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


def clip_identity(trainer: Trainable) -> str | None:
    return getattr(getattr(trainer.model, "config", None), "clip_identity", None)


def save_checkpoint(
    path: PathLike, trainer: Trainable, record: Record, extra: Mapping[str, Tensor] | None = None
) -> None:
    """Writes the state of every engine, along with the caller's own `record` and `extra` tensors."""
    engines, config = trainer.engines, getattr(trainer.model, "config", None)
    tensors = {
        f"{part}/{name}": tensor
        for part, engine in engines.items()
        for name, tensor in engine.state_dict(optimizer=engine.step > 0).items()
    }
    common = {
        "step": max(engine.step for engine in engines.values()),
        "engines": {part: engine.config.model_dump(mode="json") for part, engine in engines.items()},
        "clip_identity": clip_identity(trainer),
        "metadata": {
            "model": type(trainer.model).__name__,
            "config": config.model_dump(mode="json") if config else None,
        },
    }
    write_checkpoint(path, {**tensors, **(extra or {})}, common | record)


def load_checkpoint(
    checkpoint: Checkpoint,
    engines: Mapping[str, "Engine"],
    source: object,
    only_model: bool = False,
    strict: bool = True,
) -> None:
    """Checks every part before it changes any. `source` names the file in messages."""
    states = []
    for part, engine in engines.items():
        stored, wanted = _stored_and_wanted(checkpoint, part, engine, only_model)
        try:
            check_fit(stored, wanted, f"The {part} of {source}")
        except CheckpointError as error:
            if strict:
                raise
            warnings.warn(f"{error} The tensors that do fit are loaded.", stacklevel=4)
        fitting = [name for name in stored if name in wanted and stored[name].shape == wanted[name].shape]
        states.append({name: stored[name] for name in fitting})
    for engine, state in zip(engines.values(), states, strict=True):
        engine.load_state_dict(state)


def _stored_and_wanted(
    checkpoint: Checkpoint, part: str, engine: "Engine", only_model: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    kinds = {"model": checkpoint.weights(part, ema=False)}
    if engine.ema:
        kinds["ema"] = checkpoint.weights(part)
    if not only_model:
        kinds |= {kind: checkpoint.under(f"{part}/{kind}/") for kind in ("counters", "optimizer")}
    stored = {f"{kind}/{name}": tensor for kind, named in kinds.items() for name, tensor in named.items()}
    own = engine.state_dict(optimizer=bool(kinds.get("optimizer")))
    return stored, {name: tensor for name, tensor in own.items() if name.partition("/")[0] in kinds}


def _checksum(names: Iterable[str], read: Callable[[str], Tensor]) -> int:
    checksum = 0
    for name in sorted(names):
        tensor = read(name)
        checksum = zlib.crc32(name.encode(), checksum)
        if tensor.numel():
            flat = tensor.as_strided((tensor.numel(),), (1,))
            checksum = zlib.crc32(flat.view(torch.uint8).numpy().data, checksum)
    return checksum
