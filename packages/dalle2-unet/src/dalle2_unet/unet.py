"""The Unet, which is the decoder's default backbone, and the levels of its U."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.backbone import Condition, join
from diffusion_core.checks import check_tensor
from diffusion_core.diffusion import Diffusion
from diffusion_core.errors import ConfigError, InputError
from diffusion_core.guidance import Guidance
from diffusion_core.successor import Successor

from ._kernels import channels_last
from .blocks import (
    CrossAttention,
    CrossEmbed,
    LevelReadout,
    LinearAttention,
    ResidualBlock,
    SpatialSelfAttention,
    downsample,
    padded_conv,
    upsample,
    zeroed,
)
from .conditioning import Conditioner, Context, Prepared
from .config.unet import Level, UnetConfig
from .prompt import condition_for
from .sketch import blend, sketch_loss


def _attention(config: UnetConfig, level: Level, width: int) -> nn.Module:
    if level.self_attn:
        return SpatialSelfAttention(config, width)
    return LinearAttention(config, width) if config.sparse_attn else nn.Identity()


def _block_count(config: UnetConfig, level: Level) -> int:
    return level.blocks - level.deepest if config.layout == "lean" else level.blocks + 1


class DownLevel(nn.Module):
    def __init__(self, config: UnetConfig, level: Level) -> None:
        super().__init__()
        self.lean, self.deepest = config.layout == "lean", level.deepest
        width = level.down_width
        halves_first = config.memory_efficient or (self.lean and level.number > 0)
        self.enter = downsample(config, level.outer_width, width) if halves_first else nn.Identity()
        self.blocks = nn.ModuleList(
            ResidualBlock(
                config, width, width, level.groups, attends=level.number > 0 and (self.lean or i > 0)
            )
            for i in range(_block_count(config, level))
        )
        self.attention = _attention(config, level, width)
        self.leave: nn.Module = nn.Identity()
        if not self.lean and (config.memory_efficient or level.deepest):
            self.leave = padded_conv(width, level.up_width, 1)
        elif not self.lean:
            self.leave = downsample(config, width, level.up_width)

    def forward(self, x: Tensor, context: Context, skips: list[Tensor]) -> Tensor:
        """Appends to `skips` what the matching `UpLevel` takes from it."""
        x = self.enter(x)
        for number, block in enumerate(self.blocks):
            x = block(x, context)
            if number > 0 and not self.lean:
                skips.append(x)
        x = self.attention(x)
        if not (self.lean and self.deepest):
            skips.append(x)
        return self.leave(x)


class Middle(nn.Module):
    def __init__(self, config: UnetConfig, level: Level) -> None:
        super().__init__()
        width = level.up_width
        self.before = ResidualBlock(config, width, width, level.groups, attends=True)
        self.attention = SpatialSelfAttention(config, width) if config.attend_at_middle else nn.Identity()
        self.after = ResidualBlock(config, width, width, level.groups, attends=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.after(self.attention(self.before(x, context)), context)


class UpLevel(nn.Module):
    def __init__(self, config: UnetConfig, level: Level) -> None:
        super().__init__()
        self.lean, self.deepest = config.layout == "lean", level.deepest
        self.skip_scale = 2**-0.5 if config.scale_skip_connection else 1
        width = level.up_width
        width_in = width if self.lean else width + level.down_width
        self.blocks = nn.ModuleList(
            ResidualBlock(config, width_in, width, level.groups, attends=level.number > 0)
            for _ in range(_block_count(config, level))
        )
        self.attention = _attention(config, level, width)
        doubles = level.number > 0 or config.memory_efficient
        self.leave = upsample(config, width, level.outer_width) if doubles else nn.Identity()

    def forward(self, x: Tensor, context: Context, skips: list[Tensor]) -> tuple[Tensor, Tensor]:
        """The level's output, before and after upsampling."""
        if self.lean and not self.deepest:
            x = x.add(skips.pop(), alpha=self.skip_scale)
        for block in self.blocks:
            if not self.lean:
                skip = skips.pop()
                x = torch.cat((x, skip if self.skip_scale == 1 else skip * self.skip_scale), dim=1)
            x = block(x, context)
        x = self.attention(x)
        return x, self.leave(x)


class Head(nn.Module):
    def __init__(self, config: UnetConfig) -> None:
        super().__init__()
        self.patch_size, top = config.patch_size, config.levels[0]
        read_levels = config.levels[::-1] if config.combine_upsample_fmaps else []
        self.readouts = nn.ModuleList(LevelReadout(level.up_width, config.dim) for level in read_levels)
        width = (top.outer_width if config.memory_efficient else top.up_width) + len(read_levels) * config.dim
        self.block = None
        if config.layout == "classic":
            self.block = ResidualBlock(config, width + config.stem_width, config.dim, top.groups)
            width = config.dim
        width += config.lowres_cond * config.channels * config.patch_size**2
        width_out = ((config.channels_out or config.channels) + 2 * config.sketches) * config.patch_size**2
        self.conv = zeroed(padded_conv(width, width_out, config.final_conv_kernel_size))

    def forward(
        self, x: Tensor, level_outputs: list[Tensor], stem: Tensor, lowres: Tensor | None, context: Context
    ) -> Tensor:
        parts = [x, *(read(y, *x.shape[2:]) for read, y in zip(self.readouts, level_outputs, strict=True))]
        if self.block:
            parts = [self.block(torch.cat((*parts, stem), dim=1), context)]
        if lowres is not None:
            parts.append(lowres)
        x = self.conv(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])
        return F.pixel_shuffle(x, self.patch_size) if self.patch_size > 1 else x


class Unet(Successor):
    """Takes the options of `UnetConfig`. Feature maps are channels-last throughout."""

    config_class = UnetConfig
    config: UnetConfig
    _their_keys = ("init_conv.",)

    def __init__(self, dim: int, **options: Any) -> None:
        super().__init__()
        if options.pop("sparse_attn_window", None):  # The examples of dalle2-pytorch pass it.
            warnings.warn("sparse_attn_window has no effect: sparse_attn sees all positions.", stacklevel=2)
        self.config = config = UnetConfig(dim=dim, **options)
        if config.cond_on_image_embeds and not config.image_embed_dim:
            raise ConfigError("cond_on_image_embeds needs image_embed_dim, which is None. Set it.")
        if config.cond_on_text_encodings and not config.text_embed_dim:
            raise ConfigError("cond_on_text_encodings needs text_embed_dim, which is None. Set it.")
        levels, width = config.levels, config.stem_width
        self.stem_block = (
            ResidualBlock(config, width, width, levels[0].groups) if config.memory_efficient else None
        )
        self.down = nn.ModuleList(DownLevel(config, level) for level in levels)
        self.middle = Middle(config, levels[-1])
        self.up = nn.ModuleList(UpLevel(config, level) for level in reversed(levels))
        self._build_ends()

    def prepare(self, condition: Condition) -> Prepared:
        """The modulation and the context tokens that hold for all steps."""
        # Rounding depends on the batch, and a pass must give the same with guidance as without.
        passes = zip(*map(self.conditioner.encode, condition.passes or [condition]), strict=True)
        return Prepared(*(None if parts[0] is None else torch.cat(parts) for parts in passes))

    def forward(
        self,
        x: Tensor,
        time: Tensor,
        *,
        self_cond: Tensor | None = None,
        disable_checkpoint: bool = False,
        condition: Prepared | None = None,
        **conditions: Any,
    ) -> Tensor:
        """(batch, channels, height, width) -> (batch, channels_out, height, width).

        `conditions` are `image_embed`, `text_encodings`, `lowres_cond_img`, `lowres_noise_level`,
        `image_cond_drop_prob` and `text_cond_drop_prob`. In their place, `condition` takes the result of
        `prepare`.
        """
        config = self.config
        self._check_image(x)
        if condition is None:
            condition = self.conditioner.encode(condition_for(config, len(x), **conditions))
        elif conditions:
            raise InputError(f"condition is given, and so is {', '.join(conditions)}. Pass only one of them.")
        recompute = config.checkpoint_during_training and self.training and not disable_checkpoint
        context, middle_context = self.conditioner(time, len(x), condition, recompute)

        noisy, inputs, lowres = x, [self._to_patches(x)], None
        if config.self_cond:
            self_cond = torch.zeros_like(x) if self_cond is None else self_cond
            inputs.append(self._to_patches(check_tensor("self_cond", self_cond, x.shape)))
        elif self_cond is not None:
            raise InputError("self_cond is given, but should be None for a Unet built without self_cond.")
        if condition.lowres is not None:
            lowres = self._to_patches(check_tensor("lowres_cond_img", condition.lowres, x.shape))
            inputs.append(lowres)
        if (sketch := condition.sketch) is not None:
            sketch = F.interpolate(sketch, x.shape[2:], mode="bilinear")
            inputs.append(self._to_patches(sketch))

        # With one channel the two layouts look alike, and the stem may answer in the wrong one.
        x = stem = channels_last(self.stem(torch.cat(inputs, dim=1)))
        if self.stem_block:
            x = self.stem_block(x, context)
        skips: list[Tensor] = []
        for level in self.down:
            x = level(x, context, skips)
        x = self.middle(x, middle_context)
        level_outputs = []
        for level in self.up:
            output, x = level(x, context, skips)
            if config.combine_upsample_fmaps:
                level_outputs.append(output)
        x = self.head(x, level_outputs, stem, lowres, context)
        return (x if sketch is None else blend(x, sketch, noisy)).contiguous()

    @property
    def has_own_loss(self) -> bool:
        return self.config.sketches

    def loss(self, diffusion: Diffusion, condition: Condition, clean: Tensor) -> Tensor:
        return sketch_loss(self, diffusion, condition, clean)

    def forward_with_cond_scale(
        self,
        x: Tensor,
        time: Tensor,
        *,
        cond_scale: float = 1.0,
        self_cond: Tensor | None = None,
        disable_checkpoint: bool = False,
        **conditions: Any,
    ) -> Tensor:
        """The output under classifier-free guidance. A learned variance comes from the conditional pass."""
        guidance, config = Guidance(cond_scale), self.config
        self._check_image(x)
        passes = [condition_for(config, len(x), **conditions)]
        if guidance.active:
            dropped: dict[str, Any] = conditions | {"image_cond_drop_prob": 1.0, "text_cond_drop_prob": 1.0}
            passes.append(condition_for(config, len(x), **dropped))
        both = self(
            guidance.repeat(x),
            guidance.repeat(time),
            self_cond=None if self_cond is None else guidance.repeat(self_cond),
            disable_checkpoint=disable_checkpoint,
            condition=self.prepare(join(passes, len(x))),
        )
        guided = config.channels if config.channels_out == 2 * config.channels else both.shape[1]
        return torch.cat((guidance.combine(both[:, :guided]), both[: len(x), guided:]), dim=1)

    def _check_image(self, x: Tensor) -> None:
        check_tensor("x", x, ("batch", self.config.channels, "height", "width"))
        multiple = self.config.size_multiple
        if x.shape[2] % multiple or x.shape[3] % multiple:
            raise InputError(
                f"x is {x.shape[2]} by {x.shape[3]}, but both should be multiples of {multiple}."
            )

    def _to_patches(self, image: Tensor) -> Tensor:
        size = self.config.patch_size
        patches = F.pixel_unshuffle(image, size) if size > 1 else image
        return channels_last(patches, self.dtype)

    def _build_ends(self) -> None:
        """The layers that depend on what goes in and what comes out."""
        config = self.config
        images_in = 1 + config.self_cond + config.lowres_cond + config.sketches
        width_in = images_in * config.channels * config.patch_size**2
        self.stem = (
            CrossEmbed(width_in, config.stem_width, config.init_cross_embed_kernel_sizes)
            if config.init_cross_embed
            else padded_conv(width_in, config.stem_width, config.init_conv_kernel_size)
        )
        self.head = Head(config)
        levels_attend = any(isinstance(module, CrossAttention) for module in self.up.modules())
        self.conditioner = Conditioner(config, levels_attend)

    @torch.no_grad()
    def configure(self, config: UnetConfig) -> None:
        """Apply the options that a Decoder filled in. Parameters keep their identity and their values.

        The first and last kernels may change size, and then keep the channels that overlap.
        """
        unchanged = dict(config) == dict(self.config)
        rebuilt = (key for end in (self.stem, self.head, self.conditioner) for key in end.state_dict())
        if not unchanged and any("base_layer" in key or "parametrizations" in key for key in rebuilt):
            raise ConfigError(
                "The Decoder must rebuild this Unet's first and last layers, which would lose their adapters "
                "or parametrizations. Build the Decoder first, then add them to decoder.unets[i]."
            )
        self.config = config
        if unchanged:
            return
        before, device, dtype = dict(self.named_parameters()), self.device, self.dtype
        self._build_ends()
        self.to(device, dtype).train(self.training)
        for name, fresh in list(self.named_parameters()):
            kept = before.get(name, fresh)
            if kept.shape != fresh.shape:
                overlap = tuple(slice(min(sizes)) for sizes in zip(kept.shape, fresh.shape, strict=True))
                fresh[overlap] = kept[overlap]
                kept.grad, kept.data = None, fresh.data
            owner, _, attribute = name.rpartition(".")
            setattr(self.get_submodule(owner), attribute, kept)
