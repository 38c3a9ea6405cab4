"""The options of augmentation. Importing them imports neither torch nor Pillow."""

from pydantic import Field, PositiveFloat, model_validator
from typing_extensions import Self

from diffusion_core.config import Config


class Augmentation(Config):
    """Seeded changes to training images. The defaults change nothing."""

    crop_scale: tuple[PositiveFloat, PositiveFloat] | None = None
    """Crop at a random place, keeping a share of the largest possible crop's area within this range."""
    crop_ratio: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    """Range of the random crop's width over its height, relative to the output's. 1 never distorts."""
    flip_prob: float = Field(default=0.0, ge=0, le=1)
    """Chance of a horizontal flip. Leave it at 0 when captions say "left" or "right"."""

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if self.crop_scale is None and self.crop_ratio != (1.0, 1.0):
            raise ValueError("crop_ratio needs a crop_scale, such as (0.75, 1.0)")
        if self.crop_scale and not self.crop_scale[0] <= self.crop_scale[1] <= 1:
            raise ValueError("crop_scale must be (low, high), with high at most 1")
        if self.crop_ratio[0] > self.crop_ratio[1]:
            raise ValueError("crop_ratio must be (low, high)")
        return self
