"""What the prior and the decoder need from a CLIP, and how they hold one."""

import hashlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from typing_extensions import Self

from .errors import InputError
from .pretrained import Borrowed
from .successor import Successor

Text = Tensor | str | Sequence[str]


class EmbeddedText(NamedTuple):
    text_embed: Tensor  # (batch, dim_latent), unit length, except in a released model
    text_encodings: Tensor  # (batch, tokens, width), zero at padding


class EmbeddedImage(NamedTuple):
    image_embed: Tensor  # (batch, dim_latent), unit length
    image_encodings: Tensor | None  # (batch, patches, width)


class Clip(Protocol):
    """An encoder of texts and images. Images are (batch, channels, height, width), in [0, 1]."""

    @property
    def dim_latent(self) -> int: ...
    @property
    def image_size(self) -> int: ...
    @property
    def image_channels(self) -> int: ...
    @property
    def max_text_len(self) -> int: ...
    @property
    def identity(self) -> str:
        """A fingerprint of the weights that survives casts, saving and loading."""

    def tokenize(self, text: str | Sequence[str], /) -> Tensor: ...
    def embed_text(self, text: Text, /) -> EmbeddedText: ...
    def embed_image(self, image: Tensor, /) -> EmbeddedImage: ...


def fingerprint(module: nn.Module) -> str:
    """A short hash of a module's tensors as they are now, in whatever layout and on whatever device."""
    digest = hashlib.sha256()
    for _, tensor in sorted(module.state_dict().items()):
        digest.update(tensor.detach().to("cpu", torch.float32).contiguous().numpy().tobytes())
    return digest.hexdigest()[:16]


def check_same_clip(**identities: str | None) -> None:
    """Refuse parts that belong to different CLIPs. `None` is unknown, and fits any."""
    known = {part: identity for part, identity in identities.items() if identity is not None}
    if len(set(known.values())) > 1:
        parts = " and ".join(f"{part} has identity {identity}" for part, identity in known.items())
        raise InputError(
            f"These parts belong to different CLIPs: {parts}. Their embeddings do not match, "
            "so use the one CLIP that they were trained with."
        )


class ClipConditioned(Successor):
    """A model that may carry a frozen CLIP, which moves with it but is never trained or saved with it."""

    _frozen = Borrowed(None)
    _their_keys = ("unets.0.", "net.causal_transformer.", "clip.")

    @property
    def clip(self) -> Clip | None:
        if isinstance(clip := self._frozen.module, nn.Module) and clip.training:
            clip.eval()
        return self._frozen.module

    def attach_clip(self, clip: Clip | None) -> None:
        """Use `clip` from now on, unless the model was trained with another."""
        if clip is not None:
            if missing := [method for method in ("embed_text", "embed_image") if not hasattr(clip, method)]:
                raise InputError(
                    f"clip is a {type(clip).__name__} without {missing[0]}. Wrap an outside model in an "
                    "adapter from dalle2_clip_adapters, such as OpenClipAdapter, XClipAdapter or CoCaAdapter."
                )
            identity = getattr(clip, "identity", None)
            check_same_clip(clip=identity, **{f"the {self._model_name()}'s CLIP": self.config.clip_identity})
            self.config = self.config.replace(clip_identity=identity or self.config.clip_identity)
        self._frozen = Borrowed(clip)
        if isinstance(clip, nn.Module):
            clip.eval().requires_grad_(False)

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """The CLIP's weights are not in it. Its identity is, in the metadata that `torch.save` keeps."""
        state = super().state_dict(*args, **options)
        if own := getattr(state, "_metadata", {}).get(options.get("prefix", "")[:-1]):
            own["clip_identity"] = self.config.clip_identity
        return state

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        saved = metadata.get("clip_identity")
        # The CLIP's weights may have been loaded since it was attached, so it is asked again.
        if saved not in (None, self.config.clip_identity) and getattr(self.clip, "identity", saved) != saved:
            warnings.warn(
                f"These weights were saved beside another CLIP than this {self._model_name()}'s, and a state "
                "dict does not hold the CLIP. Save that too, with clip.save_pretrained(folder), and build "
                "the model with clip=load_clip(folder).",
                stacklevel=2,
            )
        super()._load_from_state_dict(state, prefix, metadata, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if isinstance(clip := self.clip, nn.Module):
            clip._apply(fn)
        return super()._apply(fn, recurse)
