"""What the models' configs share. It imports no torch, so a wrong option is refused at once."""

from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, Field, PositiveInt

from .config import Config
from .errors import ConfigError

ClipSize = Literal["dim_latent", "image_size", "image_channels", "max_text_len"]
LossType = Literal["l1", "l2", "huber"]
ObjectiveName = Literal["noise", "x0", "v"]
SamplerName = Literal["ddpm", "ddim", "dpmpp_2m", "dpmpp_2m_sde"]
Schedule = Literal["cosine", "linear", "quadratic", "sigmoid", "jsd"]
Share = Annotated[float, Field(ge=0, le=1)]
SomeConfig = TypeVar("SomeConfig", bound=Config)


def _odd(size: int) -> int:
    if size % 2 == 0:
        raise ValueError(f"the kernel size is {size}, but should be odd")
    return size


OddSize = Annotated[PositiveInt, AfterValidator(_odd)]


def objective_name(predict_x_start: bool, predict_v: bool) -> ObjectiveName:
    """`predict_v` wins, because the prior has `predict_x_start` on by default."""
    return "v" if predict_v else "x0" if predict_x_start else "noise"


class ClipConditionedConfig(Config):
    clip_identity: str | None = None
    """Fingerprint of the CLIP whose embeddings the model is trained on; recorded when one is attached."""
    clip_adapter_overrides: dict[ClipSize, int] = {}  # noqa: RUF012
    """Sizes of an outside CLIP, where it does not state them or states them wrongly."""


def clip_size(config: ClipConditionedConfig, clip: object, name: ClipSize) -> int | None:
    """One of the CLIP's sizes, with the overrides applied; `None` if nobody states it."""
    return config.clip_adapter_overrides.get(name, getattr(clip, name, None))


def with_widths(config: SomeConfig, path: str, **widths: int | None) -> SomeConfig:
    """A copy of the config at `path` with those `widths` that are known. A stated width must agree."""
    known = {name: width for name, width in widths.items() if width}
    for name, width in known.items():
        if name in config.model_fields_set and getattr(config, name) not in (None, width):
            raise ConfigError(
                f"{path}.{name} is {getattr(config, name)}, but the CLIP or the stored embeddings give "
                f"{width}. Set it to {width}, or use the CLIP that the model is meant for."
            )
    return config.replace(**known)
