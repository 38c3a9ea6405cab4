"""What all trainers share: a model, its engines by name, and the calls that scripts make on them."""

import os
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.clip import Clip, EmbeddedImage, EmbeddedText, Text, check_same_clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike
from diffusion_core.seeds import seeded

from ..engine.batches import to_device
from ..engine.checkpoints.file import Record, clip_identity, load_checkpoint, save_checkpoint
from ..engine.checkpoints.remote import fetched
from ..engine.engine import Engine
from ..layout import unet_number


class EMAModel(nn.Module):
    """Stands for the model with EMA weights, and also has it as `ema_model`, like ema-pytorch's wrapper."""

    def __init__(self, ema_model: nn.Module) -> None:
        super().__init__()
        self.ema_model = ema_model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.ema_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("_modules", {}).get("ema_model")
        return model if name == "ema_model" else getattr(model, name)


class Trainer(nn.Module):
    """Call it like its model to add a batch's gradient, then call `update`.

    After `eval()`, a call only computes the loss.
    """

    def __init__(self, model: nn.Module, engines: Mapping[str, Engine]) -> None:
        super().__init__()
        self.engines = dict(engines)
        self.engine = next(iter(engines.values()))  # The only one, or the first.
        self.accelerator = self.engine.runtime.accelerator
        self.model: Any = model
        self.train()

    @property
    def device(self) -> torch.device:
        return self.engine.device

    def forward(self, *args: Any, max_batch_size: int | None = None, **kwargs: Any) -> float:
        return self._loss(self.engine, *args, max_batch_size=max_batch_size, **kwargs)

    def update(self) -> None:
        self.engine.update()

    def save(self, path: PathLike, overwrite: bool = True, **extra: Any) -> None:
        """Writes all that training needs to go on, and `extra`, to one file. Only the main process does."""
        if not self.accelerator.is_main_process:
            return
        if not overwrite and Path(path).exists():
            raise CheckpointError(f"{path} exists. Choose another path, or pass overwrite=True.")
        tensors: dict[str, Tensor] = {}
        packed = {name: _pack(value, tensors, name) for name, value in extra.items()}
        save_checkpoint(path, self, {"extra": packed}, tensors)

    def load(self, path: PathLike, only_model: bool = False, strict: bool = True) -> dict[str, Any]:
        """Reads a file or URL that `save` or the command wrote, and returns its extras.

        `only_model` loads the weights and the EMA weights, and leaves the optimizer and the schedule alone.
        Without `strict`, tensors that do not fit are named in a warning and left out.
        """
        return self._load(path, only_model, strict)["extra"]

    def _load(self, path: PathLike, only_model: bool, strict: bool, part: str | None = None) -> Record:
        """Loads `part`, or else all parts. Returns the file's record, with its extras unpacked."""
        with fetched(str(path)) as checkpoint:
            record = checkpoint.record
            check_same_clip(**{str(path): record["clip_identity"], "the model's CLIP": clip_identity(self)})
            if part is None and unet_number(record.get("stage", "")) and record["stage"] in self.engines:
                part = record["stage"]  # The command saves each Unet in a file of its own.
            engines = self.engines if part is None else {part: self.engines[part]}
            load_checkpoint(checkpoint, engines, path, only_model, strict)
            for engine in engines.values():  # A file from a run that diverged gets a fresh chance.
                engine.load_state_dict({"counters/skipped_in_a_row": torch.tensor(0)})
            extra = {name: _unpack(value, checkpoint) for name, value in record.get("extra", {}).items()}
        return record | {"extra": extra}

    def _loss(self, engine: Engine, /, *args: Any, **kwargs: Any) -> float:
        # Scripts tend to give every rank one seed, which would have them all draw the same noise.
        several, rank = self.accelerator.num_processes > 1, self.accelerator.process_index
        with seeded(int(torch.randint(2**31, ())) + rank, self.device) if several else nullcontext():
            if not self.training:
                return float(engine.loss(*args, **kwargs))
            loss = float(engine.backward(*args, **kwargs))
        engine.check_health()  # This costs nothing more, since the loss has waited for the device.
        return loss

    @torch.no_grad()
    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` without gradients, with its arguments on the trainer's device."""
        return function(*(to_device(each, self.device) for each in args), **to_device(kwargs, self.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for engine in self.engines.values():
            engine.follow_module()
        return self


class EmbeddingTrainer(Trainer):
    """A trainer whose model has a CLIP."""

    def embed_text(self, text: Text) -> EmbeddedText:
        return self._call(self._clip().embed_text, text)

    def embed_image(self, image: Tensor) -> EmbeddedImage:
        return self._call(self._clip().embed_image, image)

    def _clip(self) -> Clip:
        if self.model.clip is None:
            raise InputError(f"This {type(self.model).__name__} has no CLIP to embed with. Give it clip=.")
        return self.model.clip


def _pack(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    """An extra of `save` as JSON, so that nothing is pickled. The tensors in it are added to `tensors`."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    elif isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        key = f"extra/{len(tensors)}"
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, Mapping):
        return {"dict": [_pack(pair, tensors, name)["tuple"] for pair in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_pack(item, tensors, name) for item in value]}
    raise InputError(
        f"{name} holds a {type(value).__name__}, which cannot be saved. "
        "Give numbers, strings, tensors, configs, or lists and dicts of them."
    )


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content].clone()
    if kind == "dict":
        return {_unpack(key, tensors): _unpack(item, tensors) for key, item in content}
    items = [_unpack(item, tensors) for item in content]
    return items if kind == "list" else tuple(items)
