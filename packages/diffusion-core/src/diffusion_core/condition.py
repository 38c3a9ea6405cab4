"""What a backbone is conditioned on, with condition dropout and the joining of guidance's two passes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Condition(NamedTuple):
    """Each tensor has one row per item of the noisy batch. What the backbone does not take is `None`.

    The embeddings and encodings of a dropped item are zeros, so a backbone needs the masks only if it
    learns a null embedding.
    """

    batch: int
    image_embed: Tensor | None = None  # (batch, width); in the decoder.
    text_embed: Tensor | None = None  # (batch, width); in the prior.
    text_encodings: Tensor | None = None  # (batch, tokens, width), zero at padding.
    lowres_image: Tensor | None = None  # For an upsampler; it has the shape of the noisy input.
    lowres_noise_level: Tensor | None = None  # (batch,): the timestep of the noise on that image.
    keep_image: Tensor | None = None  # (batch,): False where the image embedding is dropped.
    keep_text: Tensor | None = None  # (batch,): False where the text is dropped.
    # When sampling, the conditions of the guidance passes before their rows were repeated and joined.
    # A backbone with a costly `prepare` can work on these, and repeat its results instead.
    passes: tuple["Condition", ...] = ()


def drop(condition: Condition, image_prob: float = 0.0, text_prob: float = 0.0) -> Condition:
    """Drop each item's image embedding and text with these probabilities, and add the masks."""
    image, embed, encodings = condition.image_embed, condition.text_embed, condition.text_encodings
    keep_image = _keep_mask(image, image_prob)
    keep_text = _keep_mask(encodings if embed is None else embed, text_prob)
    return condition._replace(
        image_embed=_zero_dropped(image, keep_image),
        text_embed=_zero_dropped(embed, keep_text),
        text_encodings=_zero_dropped(encodings, keep_text),
        keep_image=keep_image,
        keep_text=keep_text,
    )


def join(passes: Sequence[Condition], batch: int) -> Condition:
    """One condition for all guidance passes. The rows of each pass are repeated to fill `batch`."""
    joined = {}
    for name in Condition._fields:
        parts = [getattr(each, name) for each in passes]
        if not isinstance(parts[0], Tensor):
            continue
        if name == "text_encodings":  # A negative text may have another length.
            length = max(part.shape[1] for part in parts)
            parts = [F.pad(part, (0, 0, 0, length - part.shape[1])) for part in parts]
        joined[name] = repeat_and_join(parts, batch)
    return Condition(batch * len(passes), **joined, passes=tuple(passes))


def repeat_and_join(parts: Sequence[Tensor], batch: int) -> Tensor:
    """Repeat each row of each part until that part has `batch` rows, and join the parts."""
    return torch.cat([x[:, None].expand(-1, batch // len(x), *x.shape[1:]).flatten(0, 1) for x in parts])


def cast(condition: Condition, dtype: torch.dtype) -> Condition:
    """With its embeddings and images in a backbone's dtype."""
    fields: dict[str, Any] = condition._asdict()
    floats = ("image_embed", "text_embed", "text_encodings", "lowres_image")
    changes = {name: fields[name].to(dtype) for name in floats if fields[name] is not None}
    return condition._replace(**changes, passes=tuple(cast(each, dtype) for each in condition.passes))


def _keep_mask(x: Tensor | None, drop_prob: float) -> Tensor | None:
    if x is None:
        return None
    if drop_prob in (0, 1):  # A certain outcome draws no random number.
        return (torch.zeros if drop_prob else torch.ones)(len(x), dtype=torch.bool, device=x.device)
    return torch.rand(len(x), device=x.device) >= drop_prob


def _zero_dropped(x: Tensor | None, keep: Tensor | None) -> Tensor | None:
    return x if x is None or keep is None else x.where(keep.view(-1, *[1] * (x.ndim - 1)), 0)
