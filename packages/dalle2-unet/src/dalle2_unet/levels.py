"""The parts of a Unet's U: a level on the way down, the middle, a level on the way up, and the head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .attention import LinearAttention, SpatialSelfAttention
from .blocks import LevelReadout, ResidualBlock, Upsample, downsample, padded_conv, zeroed
from .conditioning import Context
from .config.unet import Level, UnetConfig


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
        self.leave = Upsample(config, width, level.outer_width) if doubles else nn.Identity()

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
        width_out = (config.channels_out or config.channels) * config.patch_size**2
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
