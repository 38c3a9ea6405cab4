"""The options of Karlo's and Kandinsky's networks."""

from typing import Any, ClassVar, Literal

from pydantic import JsonValue, PositiveInt, model_validator
from typing_extensions import Self

from ..config.unet import DecoderBackboneConfig
from .config import DiffusersUnet2DConfig


class ContextUnetConfig(DecoderBackboneConfig):
    """A `UNet2DConditionModel` whose attention takes one softmax over context and pixels."""

    _requires: ClassVar[dict[str, Any]] = {}  # What diffusers' config must say, beside the blocks.

    network: dict[str, Any]
    """diffusers' own config."""
    checkpoint_during_training: bool = False
    """Recompute the residual blocks in the backward pass, to save memory."""

    @property
    def size_multiple(self) -> int:
        return 2 ** (len(self.network["block_out_channels"]) - 1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        plain = {"mid_block_type": "UNetMidBlock2DSimpleCrossAttn", "cross_attention_norm": None}
        for name, value in (plain | {"only_cross_attention": False} | self._requires).items():
            if self.network.get(name) != value:
                raise ValueError(f"network.{name} is {self.network.get(name)!r:.60}, but should be {value}")
        for block in (*self.network["down_block_types"], *self.network["up_block_types"]):
            if not block.startswith(("Resnet", "SimpleCrossAttn")):
                raise ValueError(
                    f"network has a {block:.60}, but should have Resnet and SimpleCrossAttn blocks"
                )
        for name in ("lowres_cond", "self_cond"):
            if getattr(self, name):
                raise ValueError(f"{name} is on, but should be off: this network has no such input")
        return self


class KarloUnetConfig(ContextUnetConfig):
    _requires: ClassVar = {"class_embed_type": "identity", "encoder_hid_dim_type": None}

    kind: Literal["karlo-unet"] = "karlo-unet"
    """Which network this is."""
    cond_on_text_encodings: Literal[True] = True
    """It always reads the text."""
    num_image_tokens: PositiveInt = 4
    """Context tokens made from the image embedding."""


class KandinskyUnetConfig(ContextUnetConfig):
    _requires: ClassVar = {"encoder_hid_dim_type": "image_proj", "addition_embed_type": "image"}

    kind: Literal["kandinsky-unet"] = "kandinsky-unet"
    """Which network this is."""
    cond_on_text_encodings: Literal[False] = False
    """It never reads the text."""

    @property
    def inpaints(self) -> bool:
        """Whether it also takes the kept latents and their mask."""
        return self.network["in_channels"] == 2 * self.channels + 1


class KarloUpsamplerConfig(DiffusersUnet2DConfig):
    gains_conditioning: ClassVar = False

    kind: Literal["karlo-upsampler"] = "karlo-upsampler"  # type: ignore[assignment]
    """Which network this is."""
    last_network: dict[str, JsonValue]
    """diffusers' config of the network that takes the last step."""
