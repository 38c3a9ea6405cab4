"""What the models' configs share. It imports no torch, so a wrong option is refused at once."""

from typing import Annotated, Literal

from pydantic import Field

from .config import Config

ClipSize = Literal["dim_latent", "image_size", "image_channels", "max_text_len"]
LossType = Literal["l1", "l2", "huber"]
ObjectiveName = Literal["noise", "x0", "v"]
SamplerName = Literal["ddpm", "ddim", "dpmpp_2m", "dpmpp_2m_sde"]
Schedule = Literal["cosine", "linear", "quadratic", "sigmoid", "jsd"]
Share = Annotated[float, Field(ge=0, le=1)]


def objective_name(predict_x_start: bool, predict_v: bool) -> ObjectiveName:
    """`predict_v` wins, because the prior has `predict_x_start` on by default."""
    return "v" if predict_v else "x0" if predict_x_start else "noise"


class ClipConditionedConfig(Config):
    clip_identity: str | None = None
    """Fingerprint of the CLIP whose embeddings the model is trained on; recorded when one is attached."""
    clip_adapter_overrides: dict[ClipSize, int] = {}  # noqa: RUF012
    """Sizes of an outside CLIP, where it does not state them or states them wrongly."""
