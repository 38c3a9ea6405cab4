"""A guard against loading the predecessor's weights directly, which `strict=False` would skip in silence."""

from typing import Any, ClassVar

from .errors import CheckpointError
from .pretrained import Pretrained


class ForeignWeights(CheckpointError, RuntimeError):
    """Also a `RuntimeError`, which is what torch raises for a state dict that does not fit."""


class Successor(Pretrained):
    """A model that dalle2-pytorch has too, under the same name but with other names for its tensors."""

    _their_keys: ClassVar[tuple[str, ...]]  # How some keys of its state dict begin, and none of ours.
    _their_remedy: ClassVar[str] = (
        "Convert the file of the whole Decoder or DiffusionPrior with "
        "dalle2_train.import_checkpoint(path, config), or with `dalle2-train import`."
    )

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any, **options: Any) -> None:
        beginnings = tuple(prefix + each for each in self._their_keys)
        if found := next((key for key in state_dict if key.startswith(beginnings)), None):
            raise ForeignWeights(
                f"These weights are from dalle2-pytorch: a {self._model_name()} here has no {found}. "
                f"{self._their_remedy}"
            )
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)
