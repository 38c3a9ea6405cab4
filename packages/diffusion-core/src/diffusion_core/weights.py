"""Named tensors in a safetensors file."""

import errno
import os
import re
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from .errors import CheckpointError


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    # safetensors takes neither channels-last nor shared storage.
    dense, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        whole = storage.nbytes() == tensor.nbytes and storage.data_ptr() not in storages
        dense[name] = tensor if whole else tensor.clone()  # Copying all would double the memory.
        storages.add(dense[name].untyped_storage().data_ptr())
    try:
        save_file(dense, path, metadata)
    except SafetensorError as error:  # A full disk, say. Only the message holds the system's error number.
        found = re.search(r"(?:os error|code:) (\d+)", str(error))
        number = int(found[1]) if found else errno.EIO
        raise OSError(number, os.strerror(number), str(path)) from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # It may leave the file readable by its owner alone.


def read_tensors(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"{path} is missing or damaged ({error}). Copy it again.") from error


def check_fit(stored: Mapping[str, Tensor], needed: Mapping[str, Tensor], source: object) -> None:
    """Name the first tensor that is absent from either side, or differs in shape."""
    for name in {**needed, **stored}:
        has, needs = (tuple(side[name].shape) if name in side else "absent" for side in (stored, needed))
        if has != needs:
            raise CheckpointError(
                f"{source} does not fit: {name} is {has} in the file and {needs} in the model. "
                "Use the settings that it was saved with."
            )


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Load every tensor, or none."""
    check_fit(tensors, model.state_dict(), source)
    model.load_state_dict(tensors)
