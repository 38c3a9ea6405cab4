"""What all trainers share: a model, its engines by name, and saving and loading them."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.clip import Clip, EmbeddedImage, EmbeddedText, Text, check_same_clip
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike

from ..checkpoints.file import Checkpoint, check_fit, write_checkpoint
from ..checkpoints.remote import download
from ..engine.batches import to_device
from ..engine.engine import Engine
from ..engine.seeds import seeded
from .extras import pack, unpack


class Averaged(nn.Module):
    """Stands for the averaged model, and also has it as `ema_model`, as ema-pytorch's wrapper does."""

    def __init__(self, ema_model: nn.Module) -> None:
        super().__init__()
        self.ema_model = ema_model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.ema_model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        model = vars(self).get("_modules", {}).get("ema_model")
        return model if name == "ema_model" else getattr(model, name)


class Trainer(nn.Module):
    """Call it as its model to add a batch's gradient, then `update`. After `eval()` a call only measures."""

    def __init__(self, model: nn.Module, engines: Mapping[str, Engine]) -> None:
        super().__init__()
        self._engines = dict(engines)
        self._first = next(iter(engines.values()))
        self.accelerator = self._first.accelerator
        self.model: Any = model.to(self._first.device)
        self.train()

    @property
    def device(self) -> torch.device:
        return self._first.device

    @property
    def step(self) -> Tensor:
        """The number of updates so far; the most that any of the trainer's models has had."""
        return torch.tensor(max(engine.step for engine in self._engines.values()))

    def save(self, path: PathLike, overwrite: bool = True, **extra: Any) -> None:
        """Writes all that training needs to go on, and `extra`, to one file. Only the main process does."""
        if not self.accelerator.is_main_process:
            return
        if not overwrite and Path(path).exists():
            raise CheckpointError(f"{path} exists. Choose another path, or pass overwrite=True.")
        tensors = {
            f"{part}/{name}": tensor
            for part, engine in self._engines.items()
            for name, tensor in engine.state_dict(optimizer=engine.step > 0).items()
        }
        record = {
            "step": int(self.step),
            "engines": {part: each.config.model_dump(mode="json") for part, each in self._engines.items()},
            "clip_identity": self._clip_identity(),
            "metadata": {
                "model": type(self.model).__name__,
                "config": self.model.config.model_dump(mode="json"),
            },
            "extra": {name: pack(value, tensors, name) for name, value in extra.items()},
        }
        write_checkpoint(path, tensors, record)

    def load(self, path: PathLike, only_model: bool = False, strict: bool = True) -> dict[str, Any]:
        """Reads a file or URL that `save` wrote, and returns its extras.

        `only_model` takes the weights and their average, and leaves optimizer and schedule as they are.
        Without `strict`, tensors that do not fit are named in a warning and left out.
        """
        return self._load(path, self._engines, only_model, strict)

    def _load(
        self, path: PathLike, parts: Iterable[str], only_model: bool, strict: bool, stored_lr: bool = False
    ) -> dict[str, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint = Checkpoint(download(str(path), Path(scratch)))
            record = checkpoint.record
            check_same_clip(**{str(path): record["clip_identity"], "the model's CLIP": self._clip_identity()})
            # All is checked before anything is changed.
            states = {part: self._state_for(part, checkpoint, only_model, strict) for part in parts}
            for part, state in states.items():
                engine = self._engines[part]
                # A file from a run that diverged gets a fresh chance.
                engine.load_state_dict(state | {"counters/skipped_in_a_row": torch.tensor(0)})
                if stored_lr and not only_model:
                    settings = record.get("engine") or record["engines"][part]
                    engine.config = engine.config.replace(lr=settings["lr"])
            return {name: unpack(value, checkpoint) for name, value in record.get("extra", {}).items()}

    def _state_for(
        self, part: str, checkpoint: Checkpoint, only_model: bool, strict: bool
    ) -> dict[str, Tensor]:
        engine = self._engines[part]
        # A checkpoint of `fit` holds one stage, whose tensors have no prefix.
        stored = checkpoint.part("" if checkpoint.record.get("stage") == part else f"{part}/")
        if not any(name.startswith("ema/") for name in stored):
            weights = {name: tensor for name, tensor in stored.items() if name.startswith("model/")}
            stored |= {"ema/" + name.removeprefix("model/"): tensor for name, tensor in weights.items()}
        kinds: tuple[str, ...] = ("model/", "ema/") if engine.average else ("model/",)
        if not only_model:
            kinds += ("counters/", "optimizer/")
        untrained = not any(name.startswith("optimizer/") for name in stored)
        wanted = engine.state_dict(optimizer=not (only_model or untrained))
        wanted = {name: tensor for name, tensor in wanted.items() if name.startswith(kinds)}
        stored = {name: tensor for name, tensor in stored.items() if name.startswith(kinds)}
        try:
            check_fit(stored, wanted, f"The {part} of {checkpoint.path}")
        except CheckpointError as error:
            if strict:
                raise
            warnings.warn(f"{error} What does fit is loaded.", stacklevel=4)
        return {k: tensor for k, tensor in stored.items() if k in wanted and tensor.shape == wanted[k].shape}

    def _loss(self, engine: Engine, /, *args: Any, **kwargs: Any) -> float:
        args = tuple(map(_from_numpy, args))
        kwargs = {name: _from_numpy(value) for name, value in kwargs.items()}
        # Scripts tend to give every rank one seed, which would have them all draw the same noise.
        several, rank = self.accelerator.num_processes > 1, self.accelerator.process_index
        with seeded(int(torch.randint(2**31, ())) + rank, self.device) if several else nullcontext():
            loss = float((engine.backward if self.training else engine.loss)(*args, **kwargs))
        # The loss has waited for the device already. The counters are the same on every rank.
        if self.training:
            engine.check_health()
        return loss

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` without gradients, with its arguments on the trainer's device."""
        args = tuple(to_device(_from_numpy(value), self.device) for value in args)
        kwargs = {name: to_device(_from_numpy(value), self.device) for name, value in kwargs.items()}
        with torch.no_grad():
            return function(*args, **kwargs)

    def _clip_identity(self) -> str | None:
        return getattr(self.model.config, "clip_identity", None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        for engine in self._engines.values():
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


def _from_numpy(value: Any) -> Any:
    return torch.from_numpy(value) if isinstance(value, np.ndarray) else value
