"""Saving and loading one model: its config as JSON, its tensors as safetensors."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from typing_extensions import Self

from .bases import Refer, differences, read_bases
from .config import Config, stated
from .errors import CheckpointError, InputError
from .files import PathLike, atomic_path, read_json, write_json
from .hub import Origin
from .lora import is_adapter, load_adapters, merge_adapters, networks, plain_name, ranks_of
from .model_folder import CONFIG_FILE, FORMAT_VERSION, WEIGHTS_FILE, locate
from .versions import read_stamped, stamp
from .weights import Weights, mark, uninitialized
from .weights import check_fit as check_fit
from .weights import load_weights as load_weights
from .weights import read_tensors as read_tensors
from .weights import write_tensors as write_tensors


class Pretrained(nn.Module):
    """A model that is its config plus its tensors."""

    config_class: type[Config]
    config: Any

    @classmethod
    def from_config(cls, config: Any, **parts: Any) -> Self:
        """Build the model with fresh weights. `parts` are what a config cannot hold, such as a CLIP."""
        return cls(**stated(config), **parts)

    def save_pretrained(self, folder: PathLike, *, refer: Refer = "none") -> None:
        """Write the config and the weights.

        With `refer="hub"`, tensors that equal those of the model's base on the Hub are left out, and loading
        fetches them from there. With `"any"`, the same holds for a base in a folder, which must then stay.
        """
        ranks = ranks_of(self)
        tensors = {plain_name(name) if ranks else name: tensor for name, tensor in self.state_dict().items()}
        nets = [net for net in self.modules() if hasattr(net, "config_class")] + [*networks(self).values()]
        adapted = any(hasattr(net, "peft_config") and not ranks_of(net) for net in nets)
        if adapted and any(".base_layer." in name for name in self.state_dict()):
            raise InputError(
                f"This {self._model_name()} has peft adapters, with which it would not load. On the result "
                "of get_peft_model, call merge_and_unload() first, or save_pretrained() for them alone."
            )
        tensors, bases = differences(self, tensors, refer, Path(folder))
        extra = {"bases": [base.to_dict() for base in bases], "lora": ranks}
        with atomic_path(Path(folder, WEIGHTS_FILE)) as draft:
            write_tensors(draft, tensors)
            self._write_record(folder, **{key: value for key, value in extra.items() if value})

    @classmethod
    def from_pretrained(cls, source: PathLike, *, subfolder: str = "", **parts: Any) -> Self:
        """Load from a folder or a Hugging Face Hub id. It arrives in eval mode, with any LoRA merged."""
        folder = locate(source, subfolder)
        config = cls.config_class.model_validate(cls._read_record(folder).get("config"))
        # Loading must not move the caller's random stream by drawing weights that it then overwrites.
        with torch.random.fork_rng(devices=[]), uninitialized():
            model = cls.from_config(config, **parts)
        load_saved(model, folder, merge=True)
        mark(model, Origin.of(folder))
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


def load_saved(
    model: nn.Module,
    folder: Path,
    *,
    partial: bool = False,
    merge: bool = False,
    only: str = "",
    base: nn.Module | None = None,
) -> set[str]:
    """Fill a model that has no adapters from what `save_pretrained` wrote, and from the bases named there.

    Stored adapters come back as layers that train on, or with `merge` are added to the weights. With
    `partial`, tensors that were not saved keep their values; their names are returned. `only` is a prefix of
    the names to load. `base` stands in for the named bases, and hands over its tensors.
    """
    record = read_stamped(folder / CONFIG_FILE, FORMAT_VERSION)
    own = Weights([folder / WEIGHTS_FILE])
    needed = {name: tensor.shape for name, tensor in model.state_dict().items() if name.startswith(only)}
    ranks = {path: rank for path, rank in record.get("lora", {}).items() if f"{path}.".startswith(only)}
    stored = [name for name in own.shapes if name.startswith(only)]
    adapters = [name for name in stored if ranks and is_adapter(name)]
    sources = [(own, {name: name for name in stored if not (ranks and is_adapter(name))})]
    shapes = {name: own.shapes[name] for name in sources[0][1]}
    given = {} if base is None else base.state_dict()
    given = {name: tensor for name, tensor in given.items() if name in needed and name not in shapes}
    shapes |= {name: tensor.shape for name, tensor in given.items()}
    bases = read_bases(record, folder, only) if base is None else []
    for each in bases:
        if each.used:
            weights, keys = each.open([name for name in needed if name not in shapes], folder)
            sources.append((weights, keys))
            shapes |= {name: weights.shapes[key] for name, key in keys.items()}
    remedy = "" if base is None else "Use the base that it was trained on."
    check_fit(
        shapes, {name: needed[name] for name in needed if name in shapes or not partial}, folder, remedy
    )
    if given:
        model.load_state_dict(given, strict=False, assign=True)
    for weights, keys in sources:
        for batch in weights.batches(keys):
            model.load_state_dict(batch, strict=len(batch) == len(needed) and not only)
    if base is None:
        inherit_origins(model, folder, only)
    if merge:
        merge_adapters(model, own.read(adapters), folder)
    else:
        load_adapters(model, ranks, own.read(adapters), folder)
    return needed.keys() - shapes.keys()


def inherit_origins(model: nn.Module, folder: Path, only: str = "") -> None:
    """Mark a model with the bases of the saved one, whose later state it holds."""
    for base in reversed(read_bases(read_json(folder / CONFIG_FILE), folder, only)):
        mark(model.get_submodule(base.path), base.origin)


def check_saved(folder: Path) -> None:
    """Raise if a file of the saved model is missing, cut or altered. Its bases are not looked at."""
    read_stamped(folder / CONFIG_FILE, FORMAT_VERSION)
    weights = Weights([folder / WEIGHTS_FILE])
    for _ in weights.batches({name: name for name in weights.shapes}):
        pass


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
