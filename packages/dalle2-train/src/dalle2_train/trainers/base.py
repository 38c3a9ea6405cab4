"""What all trainers share: a model, its engines by name, and the calls that scripts make on them."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from diffusion_core.clip import Clip, EmbeddedImage, EmbeddedText, Text
from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.files import PathLike

from ..engine.batches import to_device
from ..engine.engine import Engine
from ..engine.seeds import seeded
from .saving import load_engines, save_engines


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
        self._engine = next(iter(engines.values()))  # The only one, or the first.
        self.accelerator = self._engine.accelerator
        self.model: Any = model.to(self._engine.device)
        self.train()

    @property
    def device(self) -> torch.device:
        return self._engine.device

    def save(self, path: PathLike, overwrite: bool = True, **extra: Any) -> None:
        """Writes all that training needs to go on, and `extra`, to one file. Only the main process does."""
        if not self.accelerator.is_main_process:
            return
        if not overwrite and Path(path).exists():
            raise CheckpointError(f"{path} exists. Choose another path, or pass overwrite=True.")
        save_engines(path, self.model, self._engines, extra)

    def load(self, path: PathLike, only_model: bool = False, strict: bool = True) -> dict[str, Any]:
        """Reads a file or URL that `save` wrote, and returns its extras.

        `only_model` takes the weights and their average, and leaves optimizer and schedule as they are.
        Without `strict`, tensors that do not fit are named in a warning and left out.
        """
        extra, _ = load_engines(path, self.model, self._engines, only_model, strict)
        return extra

    def _loss(self, engine: Engine, /, *args: Any, **kwargs: Any) -> float:
        args = tuple(map(_from_numpy, args))
        kwargs = {name: _from_numpy(value) for name, value in kwargs.items()}
        # Scripts tend to give every rank one seed, which would have them all draw the same noise.
        several, rank = self.accelerator.num_processes > 1, self.accelerator.process_index
        with seeded(int(torch.randint(2**31, ())) + rank, self.device) if several else nullcontext():
            if not self.training:
                return float(engine.loss(*args, **kwargs))
            loss = float(engine.backward(*args, **kwargs))
        engine.check_health()  # Free, since the loss has waited for the device.
        return loss

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` without gradients, with its arguments on the trainer's device."""
        args = tuple(to_device(_from_numpy(value), self.device) for value in args)
        kwargs = {name: to_device(_from_numpy(value), self.device) for name, value in kwargs.items()}
        with torch.no_grad():
            return function(*args, **kwargs)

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
