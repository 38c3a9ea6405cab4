"""The options that the Decoder reads from any backbone, and those of our Unet."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from diffusion_core.options import KindConfig, OddSize

Numbers = Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
EvenSize = Annotated[int, Field(gt=0, multiple_of=2)]

COMBINER_GROUPS = 8
_PER_LEVEL = ("self_attn", "resnet_groups", "num_resnet_blocks")


class DecoderBackboneConfig(KindConfig):
    """Extend it with a `kind` and your own options.

    If image sides must be multiples of some number, add that as the option or property `size_multiple`.
    """

    _completed_later: ClassVar = ("channels", "cond_on_image_embeds", "lowres_cond", "lowres_noise_cond")

    channels: PositiveInt = 3
    """Channels of the image, or of its latents. A Decoder sets it, if left out."""
    channels_out: PositiveInt | None = None
    """Channels of the output; by default `channels`. A learned variance needs twice as many."""
    cond_on_image_embeds: bool = True
    """Take a CLIP image embedding."""
    image_embed_dim: PositiveInt | None = None
    """Width of that embedding."""
    cond_on_text_encodings: bool = False
    """Take the caption's token encodings."""
    text_embed_dim: PositiveInt | None = None
    """Width of those encodings."""
    lowres_cond: bool = False
    """Take a low-resolution image. A Decoder turns it on for all but its first network."""
    lowres_noise_cond: bool = False
    """Take the level of the noise on that image. A Decoder sets it from `use_noise_for_lowres_cond`."""
    self_cond: bool = False
    """Take the previous estimate of the clean image (Chen et al., 2022)."""


class Level(NamedTuple):
    """One resolution of a Unet."""

    number: int  # 0 is the largest.
    deepest: bool
    outer_width: int  # What the level receives on the way down, and hands back on the way up.
    down_width: int
    up_width: int
    blocks: int
    groups: int
    self_attn: bool


class UnetConfig(DecoderBackboneConfig):
    kind: Literal["unet"] = "unet"
    """Which network this is. Another kind has options of its own."""
    dim: PositiveInt
    """The base width."""
    dim_mults: Numbers = (1, 2, 4, 8)
    """Each level's width, in multiples of `dim`. Each level halves the resolution."""

    cond_on_image_embeds: bool = False
    """Take a CLIP image embedding. A Decoder turns it on for its first Unet."""
    num_image_tokens: PositiveInt = 4
    """Context tokens made from the image embedding."""
    add_image_embeds_to_time: bool = True
    """Let the image embedding modulate every block, as the time does."""
    image_embed_mlp: bool = False
    """Give the image embedding a second linear layer on its way to the modulation."""
    sketch_size: PositiveInt | None = None
    """Side of a sketch from the image embedding alone, which the Unet corrects. Use `predict_x_start`."""
    sketch_dim: PositiveInt = 1024
    """Width of the layer that draws the sketch."""
    sketch_ratio: PositiveInt = 1
    """The sketch learns from the whole batch, and the Unet from one image in this many, or 16 if more."""
    max_text_len: PositiveInt = 256
    """Text positions that the middle blocks attend to; encodings are cut or padded to this length."""
    cond_dim: PositiveInt | None = None
    """Width of the context tokens; by default `dim`."""
    num_time_tokens: PositiveInt = 2
    """Context tokens made from the time."""

    cross_attn: bool = True
    """Attend to context tokens inside the blocks. Without it, conditions act by modulation alone."""
    self_attn: bool | tuple[bool, ...] = False
    """Self-attention at the end of a level: one value, or one per level."""
    sparse_attn: bool = False
    """Linear attention at each level that has no self-attention."""
    attend_at_middle: bool = True
    """Self-attention between the two middle blocks."""
    attn_dim_head: PositiveInt = 32
    """Width of a head of self-attention or linear attention."""
    attn_heads: PositiveInt = 16
    """Heads of self-attention or linear attention."""
    cosine_sim_cross_attn: bool = False
    """Cross-attention's logits are 16 times the cosine."""
    cosine_sim_self_attn: bool = False
    """Self-attention's logits are 16 times the cosine."""
    self_attn_scale: PositiveFloat | None = None
    """Replaces the factor on self-attention's logits: 1 / `attn_dim_head`, or 16 for the cosine."""
    sparse_attn_scale_values: bool = True
    """Linear attention scales each value to a length of 1 over the number of positions."""

    layout: Literal["classic", "lean"] = "classic"
    """`classic` joins a skip to every block and has extra blocks at each level and in the head. `lean` has
    `num_resnet_blocks` each way (the middle's count as the deepest level's) and adds one skip per level."""
    num_resnet_blocks: PositiveInt | Numbers = 2
    """Residual blocks: one number, or one per level."""
    resnet_groups: PositiveInt | Numbers = 8
    """Groups of the group norms: one number, or one per level."""
    resnet_weight_standardization: bool = False
    """Standardise the blocks' kernels (Qiao et al., 2019)."""
    resnet_pre_norm: bool = False
    """Blocks run norm, SiLU, convolution, and not convolution, norm, SiLU."""
    zero_init_residual: bool = False
    """Every residual branch starts at zero, which allows higher learning rates."""
    memory_efficient: bool = False
    """Each level halves the resolution before its blocks, and not after them."""
    scale_skip_connection: bool = False
    """Divide skips by the root of 2."""
    patch_size: PositiveInt = 1
    """Fold squares of this many pixels a side into channels before the stem, and unfold them at the end."""
    init_dim: PositiveInt | None = None
    """Width of the stem in the classic layout; by default `dim`."""
    init_cross_embed: bool = True
    """The stem is several convolutions side by side."""
    init_cross_embed_kernel_sizes: Annotated[tuple[OddSize, ...], Field(min_length=1)] = (3, 7, 15)
    """Their kernel sizes, all odd."""
    init_conv_kernel_size: OddSize = 7
    """The stem's odd kernel size, without `init_cross_embed`."""
    cross_embed_downsample: bool = False
    """Downsample with several strided convolutions side by side."""
    cross_embed_downsample_kernel_sizes: Annotated[tuple[EvenSize, ...], Field(min_length=1)] = (2, 4)
    """Their kernel sizes, all even."""
    pixel_unshuffle_downsample: bool = True
    """Otherwise downsample by pixel-unshuffle and a 1x1 convolution; if off, by a strided 4x4 one."""
    pixel_shuffle_upsample: bool = True
    """Upsample by a 1x1 convolution and pixel-shuffle; if off, by doubling and a 3x3 convolution."""
    transposed_conv_upsample: bool = False
    """Upsample by a transposed 4x4 convolution, whatever `pixel_shuffle_upsample` says."""
    combine_upsample_fmaps: bool = False
    """The head also sees the output of every level."""
    final_conv_kernel_size: OddSize = 1
    """The odd kernel size of the last convolution."""
    checkpoint_during_training: bool = False
    """Recompute each block in the backward pass, to save memory."""

    @property
    def sketches(self) -> bool:
        return self.cond_on_image_embeds and self.sketch_size is not None

    @property
    def stem_width(self) -> int:
        return self.dim * self.dim_mults[0] if self.layout == "lean" else self.init_dim or self.dim

    @property
    def modulation_dim(self) -> int:
        return 4 * self.dim

    @property
    def context_dim(self) -> int:
        return self.cond_dim or self.dim

    @property
    def size_multiple(self) -> int:
        """What a picture's height and width must be multiples of."""
        return self.patch_size * 2 ** (len(self.dim_mults) - 1 + self.memory_efficient)

    @property
    def levels(self) -> list[Level]:
        widths = [self.stem_width, *(self.dim * mult for mult in self.dim_mults)]
        widens_first = self.memory_efficient or self.layout == "lean"

        def at(option: Any, number: int) -> Any:
            return option[number] if isinstance(option, tuple) else option

        return [
            Level(
                number=number,
                deepest=number == len(self.dim_mults) - 1,
                outer_width=widths[number],
                down_width=widths[number + widens_first],
                up_width=widths[number + 1],
                blocks=at(self.num_resnet_blocks, number),
                groups=at(self.resnet_groups, number),
                self_attn=at(self.self_attn, number),
            )
            for number in range(len(self.dim_mults))
        ]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.cond_on_text_encodings and not self.cross_attn:
            raise ValueError("cond_on_text_encodings needs cross_attn, which is False. Set it.")
        if not self.add_image_embeds_to_time and (self.image_embed_mlp or not self.cross_attn):
            raise ValueError("image_embed_mlp and cross_attn=False need add_image_embeds_to_time. Set it.")
        for name in _PER_LEVEL:
            if isinstance(value := getattr(self, name), tuple) and len(value) != len(self.dim_mults):
                raise ValueError(f"{name} is {value}, but should hold one value for each of dim_mults.")
        if self.layout == "lean" and (self.memory_efficient or self.init_dim):
            raise ValueError("the lean layout has no memory_efficient or init_dim. Use patch_size and dim.")
        normed = [(w, level.groups) for level in self.levels for w in (level.down_width, level.up_width)]
        if self.layout == "classic":
            normed += [(width, self.levels[0].groups) for width in (self.dim, self.stem_width)]
        for width, groups in normed:
            if width % groups:
                raise ValueError(f"resnet_groups is {groups}, but should divide the width {width}.")
        if self.combine_upsample_fmaps and self.dim % COMBINER_GROUPS:
            raise ValueError(f"dim is {self.dim}, but combine_upsample_fmaps needs a multiple of 8.")
        return self
