"""One checkpoint: a safetensors file with a JSON record and checksums in its header.

The command and the trainers share this one layout. Each engine is a part with a name, such as `unet2`. Its
tensors are stored as `PART/KIND/NAME`, where the kind is `model`, `ema`, `optimizer` or `counters`.
The record can be read without importing torch.
"""

from __future__ import annotations

import json
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from safetensors import SafetensorError, safe_open

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike
from diffusion_core.versions import check_stamp, stamp

from .checksum import stored_checksum

if TYPE_CHECKING:
    from torch import Tensor

    from ..engine import Engine

FORMAT_VERSION = 2
SUFFIX = ".safetensors"

Record = dict[str, Any]


class DamagedCheckpoint(CheckpointError):
    """The file is cut short or altered, as opposed to whole but unsuitable."""

    def __init__(self, path: PathLike, cause: str) -> None:
        super().__init__(f"{path} is damaged, or is not one of our checkpoints: {cause}. Use another copy.")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path, self.cause)


def read_record(path: PathLike, check_versions: bool = True) -> Record:
    """Everything in a checkpoint but its tensors."""
    if not Path(path).is_file():
        raise CheckpointError(f"There is no checkpoint file at {path}. Check the path.")
    try:
        with safe_open(path, "numpy") as file:
            header = file.metadata() or {}
    except SafetensorError as error:
        with Path(path).open("rb") as raw:
            if raw.read(4) == b"PK\x03\x04":
                raise CheckpointError(
                    f"{path} was written by torch.save. Convert it with: dalle2-train import FILE --out DIR"
                ) from error
        raise DamagedCheckpoint(path, str(error)) from error
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error}. Check its permissions.") from error
    text = header.get("record", "")
    if header.get("record_crc32") != str(zlib.crc32(text.encode())) or not text:
        raise DamagedCheckpoint(path, "its record is missing or fails its checksum")
    record = json.loads(text)
    if check_versions:
        check_stamp(record, FORMAT_VERSION, path)
    if _is_version_1_run(record):
        record["engines"] = {record["stage"]: record.pop("engine")}
    return record


def first_format_of(record: Record) -> int:
    """The format of the stage's first checkpoint, which each later one passes on."""
    return record.get("first_format") or record["format_version"]


def _is_version_1_run(record: Record) -> bool:
    """Version 1 had two layouts. That of the trainers is the one that version 2 kept."""
    return record.get("format_version") == 1 and "stage" in record


class Trainable(Protocol):
    """What the loop and the checkpoints need of a trainer."""

    model: Any
    engines: dict[str, Engine]


def write_checkpoint(path: PathLike, tensors: Mapping[str, Tensor], record: Record) -> None:
    """Writes all of the file or none of it."""
    from .writing import Snapshot

    Snapshot(tensors).write(path, stamp(FORMAT_VERSION) | record)


class Checkpoint(dict[str, "Tensor"]):
    """The tensors of a checkpoint whose checksums hold. They are mapped from the file, not copied."""

    def __init__(self, path: PathLike, checked: bool = False) -> None:
        """If another process has `checked` the file, this one reads only what it uses."""
        from safetensors.torch import load_file

        self.path, self.record = path, read_record(path)
        stored = load_file(path)
        if not checked and stored_checksum(path) != self.record["tensors_crc32"]:
            raise DamagedCheckpoint(path, "its tensors fail their checksum")
        # In version 1, a run left the stage's own part out of the names.
        own = f"{self.record['stage']}/" if _is_version_1_run(self.record) else ""
        for name, tensor in stored.items():
            self[name if name.startswith("discriminator/") else own + name] = tensor

    def under(self, prefix: str) -> dict[str, Tensor]:
        """The tensors under `prefix`, named without it."""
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
    tensors, common = contents_of(trainer)
    write_checkpoint(path, {**tensors, **(extra or {})}, common | record)


def contents_of(trainer: Trainable) -> tuple[dict[str, Tensor], Record]:
    """The live tensors of every engine, and what every checkpoint records."""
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
    return tensors, stamp(FORMAT_VERSION) | common


def load_checkpoint(
    checkpoint: Checkpoint,
    engines: Mapping[str, Engine],
    source: object,
    only_model: bool = False,
    strict: bool = True,
) -> None:
    """Checks every part before it changes any. `source` names the file in messages."""
    from diffusion_core.pretrained import check_fit

    states = []
    for part, engine in engines.items():
        kinds = {"model": checkpoint.weights(part, ema=False)}
        if engine.ema:
            kinds["ema"] = checkpoint.weights(part)
        if not only_model:
            kinds |= {kind: checkpoint.under(f"{part}/{kind}/") for kind in ("counters", "optimizer")}
        stored = {f"{kind}/{name}": tensor for kind, named in kinds.items() for name, tensor in named.items()}
        own = engine.state_dict(optimizer=bool(kinds.get("optimizer")))
        wanted = {name: tensor for name, tensor in own.items() if name.partition("/")[0] in kinds}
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
