"""The part shared by adapters that wrap a model which the user built."""

from typing import Any

from torch import nn
from typing_extensions import Self

from diffusion_core.errors import InputError

from ..base import ClipModel


class Wrapper(ClipModel):
    """Such a model does not record how it was built, so `from_pretrained` needs `model=` to load into."""

    model: Any
    _marks_ends = False  # These libraries pool a class token of their own.

    def __init__(self, model: nn.Module, expected: type) -> None:
        super().__init__()
        if not isinstance(model, expected):
            raise InputError(
                f"model is a {type(model).__name__}, but {self._model_name()} takes a "
                f"{expected.__module__.partition('.')[0]}.{expected.__name__}."
            )
        self.model = model

    @classmethod
    def from_config(cls, config: Any, **parts: Any) -> Self:
        if "model" not in parts:
            name = cls._model_name()
            raise InputError(
                f"This {name} holds weights without an architecture. Load it with "
                f"{name}.from_pretrained(folder, model=...), with a model built like the one saved."
            )
        return super().from_config(config, **parts)
