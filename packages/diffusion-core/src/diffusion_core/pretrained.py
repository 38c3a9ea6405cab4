"""Saving and loading one model: its config as JSON, its tensors as safetensors."""

import errno
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from typing_extensions import Self

from .config import Config, stated
from .errors import CheckpointError, InputError
from .files import PathLike, atomic_path, write_json
from .model_folder import CONFIG_FILE, FORMAT_VERSION, WEIGHTS_FILE, locate
from .versions import read_stamped, stamp


class Pretrained(nn.Module):
    """A model that is its config plus its tensors."""

    config_class: ClassVar[type[Config]]
    config: Any

    @classmethod
    def from_config(cls, config: Any, **parts: Any) -> Self:
        """Build the model with fresh weights. `parts` are what a config cannot hold, such as a CLIP."""
        return cls(**stated(config), **parts)

    def save_pretrained(self, folder: PathLike) -> None:
        tensors = self.state_dict()
        adapted = (hasattr(net, "peft_config") for net in self.modules() if hasattr(net, "config_class"))
        if any(adapted) and any(".base_layer." in name for name in tensors):
            raise InputError(
                f"This {self._model_name()} has peft adapters, with which it would not load. On the result "
                "of get_peft_model, call merge_and_unload() first, or save_pretrained() for them alone."
            )
        with atomic_path(Path(folder, WEIGHTS_FILE)) as draft:
            write_tensors(draft, tensors)
            self._write_record(folder)

    @classmethod
    def from_pretrained(cls, source: PathLike, *, subfolder: str = "", **parts: Any) -> Self:
        """Load from a folder or a Hugging Face Hub id. The model arrives in eval mode."""
        folder = locate(source, subfolder)
        config = cls.config_class.model_validate(cls._read_record(folder).get("config"))
        # Loading must not move the caller's random stream by drawing weights that it then overwrites.
        with torch.random.fork_rng(devices=[]):
            model = cls.from_config(config, **parts)
        load_weights(model, read_tensors(folder / WEIGHTS_FILE), folder)
        return model.eval()

    def _write_record(self, folder: PathLike, **extra: object) -> None:
        packages = {base.__module__.partition(".")[0] for base in type(self).__mro__}
        record = {"model": self._model_name(), "config": self.config.to_dict(), **extra}
        write_json(Path(folder, CONFIG_FILE), stamp(FORMAT_VERSION, *packages) | record)

    @classmethod
    def _read_record(cls, folder: Path) -> dict[str, Any]:
        record = read_stamped(folder / CONFIG_FILE, FORMAT_VERSION)
        if record.get("model") != cls._model_name():
            raise CheckpointError(
                f"{folder} holds a {record.get('model')}, not a {cls._model_name()}. Load it with that class."
            )
        return record

    @classmethod
    def _model_name(cls) -> str:
        """The name of the class that declares the config, so that a user's subclass shares its files."""
        return next(base.__name__ for base in cls.__mro__ if "config_class" in vars(base))

    @property
    def device(self) -> torch.device:
        return device_of(self)

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self)


class Borrowed(NamedTuple):
    """Holds a module that is used, but stays out of its user's state dict, optimizer and copies."""

    module: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> "Borrowed":
        return self


def device_of(module: nn.Module) -> torch.device:
    tensor = next(itertools.chain(module.parameters(), module.buffers()), None)
    return torch.get_default_device() if tensor is None else tensor.device


def dtype_of(module: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in module.parameters() if weight.is_floating_point()), torch.float32)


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
