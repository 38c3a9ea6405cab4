"""The text that a user gives the prior, checked and turned into a backbone's condition."""

from typing import Any

from torch import Tensor

from diffusion_core.checks import check_tensor, check_text_length, warn_once
from diffusion_core.condition import Condition, drop

from .config import PriorBackboneConfig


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
    first: dict[str, Any] = {name: x[:1] for name, x in condition._asdict().items() if isinstance(x, Tensor)}
    return drop(condition._replace(batch=1, **first), text_prob=1.0)
