"""The JSON record in a checkpoint's header, which is read without torch."""

import json
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from diffusion_core.errors import CheckpointError
from diffusion_core.files import PathLike
from diffusion_core.versions import check_stamp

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


def header_of(record: Record) -> dict[str, str]:
    text = json.dumps(record)
    return {"record": text, "record_crc32": str(zlib.crc32(text.encode()))}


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


def current_name(stored_name: str, record: Record) -> str:
    """A tensor's name in today's layout. In version 1, a run left out the name of the stage's own part."""
    unnamed = _is_version_1_run(record) and not stored_name.startswith("discriminator/")
    return f"{record['stage']}/{stored_name}" if unnamed else stored_name


def _is_version_1_run(record: Record) -> bool:
    """Version 1 had two layouts. That of the trainers is the one that version 2 kept."""
    return record.get("format_version") == 1 and "stage" in record
