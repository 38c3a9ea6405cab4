"""Saving and loading one model: its config as JSON, its tensors as safetensors."""

import errno
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from typing_extensions import Self

from .config import Config
from .errors import CheckpointError
from .files import PathLike, atomic_path, read_json, write_json
from .versions import check_stamp, stamp

FORMAT_VERSION = 1
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


class Pretrained(nn.Module):
    """A model that is its config plus its tensors."""

    config_class: ClassVar[type[Config]]
    config: Any

    @classmethod
    def from_config(cls, config: Any, **parts: Any) -> Self:
        """Build the model with fresh weights. `parts` are what a config cannot hold, such as a CLIP."""
        return cls(**{name: getattr(config, name) for name in config.model_fields_set}, **parts)

    def save_pretrained(self, folder: PathLike) -> None:
        packages = {base.__module__.partition(".")[0] for base in type(self).__mro__}
        record = stamp(FORMAT_VERSION, *packages) | {
            "model": self._kind(),
            "config": self.config.model_dump(mode="json"),
        }
        with atomic_path(Path(folder, WEIGHTS_FILE)) as draft:
            write_tensors(draft, self.state_dict())
            write_json(Path(folder, CONFIG_FILE), record)

    @classmethod
    def from_pretrained(cls, source: PathLike, *, subfolder: str = "", **parts: Any) -> Self:
        """Load from a folder or a Hugging Face Hub id. The model arrives in eval mode."""
        folder = locate(source, subfolder)
        record = read_json(folder / CONFIG_FILE)
        check_stamp(record, FORMAT_VERSION, folder)
        if record.get("model") != cls._kind():
            raise CheckpointError(
                f"{folder} holds a {record.get('model')}, not a {cls._kind()}. Load it with that class."
            )
        # Loading must not move the caller's random stream by drawing weights that it then overwrites.
        with torch.random.fork_rng(devices=[]):
            model = cls.from_config(cls.config_class.model_validate(record.get("config")), **parts)
        load_weights(model, read_tensors(folder / WEIGHTS_FILE), folder)
        return model.eval()

    @classmethod
    def _kind(cls) -> str:
        """The name of the class that declares the config, so that a user's subclass shares its files."""
        return next(base.__name__ for base in cls.__mro__ if "config_class" in vars(base))

    @property
    def device(self) -> torch.device:
        return next(itertools.chain(self.parameters(), self.buffers())).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; each submodule's mode comes back, even after an exception."""
    modes = [(part, part.training) for part in module.modules()]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for part, training in modes:
            part.training = training


def locate(source: PathLike, subfolder: str = "") -> Path:
    """The local folder for a path or a Hub id, which is downloaded if need be."""
    if Path(source).is_dir():
        return Path(source, subfolder)
    hub_id = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    # "runs/typo" beside a folder "runs" is a mistyped path, and should not be sent to the Hub.
    if not hub_id or Path(source).parent.is_dir():
        raise CheckpointError(f"{source} is not a folder. Give a saved model's folder, or a Hub id.")
    from huggingface_hub import snapshot_download

    patterns = [Path(subfolder, f"*.{suffix}").as_posix() for suffix in ("json", "safetensors")]
    try:
        return Path(snapshot_download(str(source), allow_patterns=patterns), subfolder)
    except Exception as error:  # The Hub client's errors differ between its HTTP back ends.
        raise CheckpointError(
            f"{source} is not a folder, and the Hub did not serve it ({type(error).__name__}). "
            "Check the name, your connection and your access."
        ) from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # safetensors takes neither channels-last nor shared storage.
    dense, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        whole = storage.nbytes() == tensor.nbytes and storage.data_ptr() not in storages
        dense[name] = tensor if whole else tensor.clone()  # Copying all would double the memory.
        storages.add(dense[name].untyped_storage().data_ptr())
    try:
        save_file(dense, path)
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


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], source: object) -> None:
    """Load every tensor, or none and name the first that does not fit."""
    needed = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    stored = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    for name in needed | stored:
        if needed.get(name) != stored.get(name):
            raise CheckpointError(
                f"{source} does not fit its config: {name} is {stored.get(name, 'absent')} in the file "
                f"and {needed.get(name, 'absent')} in the model. Use the config that it was saved with."
            )
    model.load_state_dict(tensors)
