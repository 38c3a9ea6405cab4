"""The texts and images that a user gives the prior: embedded, checked, and scaled for diffusion."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.backbone import Condition, drop, rows_of
from diffusion_core.checks import check_pixel_range, check_tensor, check_text_length, warn_once
from diffusion_core.clip import ClipConditioned, Text
from diffusion_core.errors import InputError
from diffusion_core.layers import Standardizer

from .config import PriorBackboneConfig, PriorConfig


def embed_text(
    prior: ClipConditioned,
    text: Text | None,
    embed: Tensor | None,
    encodings: Tensor | None,
    role: str = "text",
) -> tuple[Tensor, Tensor | None]:
    reads_encodings = prior.config.reads_text_encodings
    if encodings is not None and not reads_encodings:
        warn_once(prior, f"{role}_encodings is not read: this prior has only the text embedding.")
    if (clip := _clip_for(prior, role, text, embed)) is not None:
        with torch.no_grad():
            embed, embedded = clip.embed_text(text)
        encodings = embedded if encodings is None else encodings
    if reads_encodings and encodings is None:
        raise InputError(
            f"{role}_encodings is missing, but this prior reads it. Pass it or {role}, or build the "
            "prior with condition_on_text_encodings=False."
        )
    encodings = encodings if reads_encodings else None
    return checked_text(prior, prior.config.net, "batch", embed, encodings, role)


def embed_image(prior: ClipConditioned, batch: int, image: Tensor | None, embed: Tensor | None) -> Tensor:
    if (clip := _clip_for(prior, "image", image, embed)) is not None:
        image = check_tensor("image", image, (batch, "channels", "height", "width"))
        check_pixel_range(prior, "image", image)
        with torch.no_grad():
            embed, _ = clip.embed_image(image)
    return check_tensor("image_embed", embed, (batch, prior.config.net.embed_dim))


def _clip_for(prior: ClipConditioned, name: str, raw: object, embed: object) -> Any:
    """The CLIP that must embed `raw`, or `None` if `embed` is given in its place."""
    if (raw is None) == (embed is None):
        found = "neither was" if raw is None else "both were"
        raise InputError(f"Give either {name} or {name}_embed: {found} given.")
    if raw is not None and prior.clip is None:
        raise InputError(f"{name} was given, but the prior has no CLIP. Pass clip=, or give {name}_embed.")
    return None if raw is None else prior.clip


def checked_text(
    owner: object,
    config: PriorBackboneConfig,
    batch: int | str,
    embed: object,
    encodings: object,
    role: str = "text",
) -> tuple[Tensor, Tensor | None]:
    """Check the text embedding, and the encodings, which may be absent and are cut to `max_text_len`."""
    embed = check_tensor(f"{role}_embed", embed, (batch, config.embed_dim))
    name, read = f"{role}_encodings", None
    if encodings is not None and config.max_text_len:
        read = check_tensor(name, encodings, (len(embed), "tokens", config.encodings_dim))
        check_text_length(owner, name, read, config.max_text_len)
        read = read[:, : config.max_text_len]
    elif encodings is not None:
        warn_once(owner, f"{name} is not read, since the network has max_text_len=0.")
    return embed, read


def text_condition(embed: Tensor, encodings: Tensor | None, drop_prob: float = 0.0) -> Condition:
    return drop(Condition(len(embed), text_embed=embed, text_encodings=encodings), text_prob=drop_prob)


def without_text(condition: Condition) -> Condition:
    """The unconditional pass of guidance. It has one row, since it is the same for all items."""
    return drop(rows_of(condition, slice(1)), text_prob=1.0)


class EmbeddingScaling(nn.Module):
    """A unit vector would drown in unit noise, so its features are brought to about unit variance."""

    def __init__(self, config: PriorConfig) -> None:
        super().__init__()
        width, standardize = config.net.embed_dim, config.standardize_embeds
        self.length = config.image_embed_scale or width**0.5
        self.image = Standardizer(width) if standardize else None
        self.text = Standardizer(width) if standardize is True else None
        # Standardised features already add up to a length of about the root of the width.
        self.factor = self.length / width**0.5 if standardize else self.length

    def forward(self, image_embed: Tensor) -> Tensor:
        return (self.image(image_embed) if self.image else image_embed) * self.factor

    def undo(self, scaled: Tensor) -> Tensor:
        return self.image.undo(scaled / self.factor) if self.image else scaled / self.factor

    def to_unit_length(self, scaled: Tensor) -> Tensor:
        """The scaled form of the unit vector in the same direction, as CLIP sees directions."""
        return self(F.normalize(self.undo(scaled), dim=-1))
