"""A Unet's conditioning: the part that is prepared once, and the timestep that joins it at each step."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.backbone import Condition, cast
from diffusion_core.checks import check_tensor, check_text_length
from diffusion_core.layers import sinusoidal_features

from .config.unet import UnetConfig
from .sketch import Sketcher


class Prepared(NamedTuple):
    """All that depends on neither the time nor the noisy picture. Absent parts are `None`."""

    modulation: Tensor | None  # (batch, modulation_dim)
    tokens: Tensor | None  # (batch, tokens, context_dim): the image's
    middle_tokens: Tensor | None  # The image's, then the text's.
    lowres: Tensor | None  # (batch, channels, height, width)
    sketch: Tensor | None = None  # (batch, channels, sketch_size, sketch_size)


class Context(NamedTuple):
    """What the blocks read during one pass."""

    modulation: Tensor  # (batch, modulation_dim), after its SiLU
    tokens: Tensor | None
    recompute: bool


class ImageConditioner(nn.Module):
    """An image embedding as context tokens and as modulation. A dropped one takes learned values."""

    def __init__(self, config: UnetConfig, embed_dim: int) -> None:
        super().__init__()
        self.to_tokens = self.to_modulation = None
        if config.cross_attn:
            self.null_tokens = nn.Parameter(torch.randn(config.num_image_tokens, config.context_dim))
            self.to_tokens = nn.Linear(embed_dim, self.null_tokens.numel())
        if config.add_image_embeds_to_time:
            width = config.modulation_dim
            self.to_modulation = nn.Sequential(nn.Linear(embed_dim, width), nn.GELU())
            if config.image_embed_mlp:
                self.to_modulation.append(nn.Linear(width, width))
            initial = torch.zeros if config.image_embed_mlp else torch.randn
            self.null_modulation = nn.Parameter(initial(width))

    def forward(self, embed: Tensor, keep: Tensor) -> tuple[Tensor | None, Tensor | None]:
        tokens = modulation = None
        if self.to_tokens:
            tokens = self.to_tokens(embed).unflatten(1, self.null_tokens.shape)
            tokens = torch.where(keep[:, None, None], tokens, self.null_tokens)
        if self.to_modulation:
            modulation = torch.where(keep[:, None], self.to_modulation(embed), self.null_modulation)
        return tokens, modulation


class TextConditioner(nn.Module):
    """Token encodings as context. Padding, and all of a dropped text, take a learned token per position."""

    def __init__(self, config: UnetConfig, encodings_dim: int) -> None:
        super().__init__()
        self.to_tokens = nn.Linear(encodings_dim, config.context_dim)
        self.null_tokens = nn.Parameter(torch.randn(config.max_text_len, config.context_dim))

    def forward(self, encodings: Tensor) -> Tensor:
        positions = len(self.null_tokens)
        check_text_length(self, "text_encodings", encodings, positions)
        encodings = encodings[:, :positions]
        keep = (encodings != 0).any(-1)
        padding = (0, 0, 0, positions - encodings.shape[1])
        tokens = F.pad(self.to_tokens(encodings), padding)
        return torch.where(F.pad(keep[..., None], padding), tokens, self.null_tokens)


class Conditioner(nn.Module):
    """Builds only the layers that the options use, so that every parameter gets a gradient."""

    def __init__(self, config: UnetConfig, levels_attend: bool) -> None:
        super().__init__()
        self.config = config
        width = config.modulation_dim
        self.time = nn.Linear(config.dim, width)
        self.time_to_modulation = nn.Linear(width, width)
        self.time_to_tokens = self.norm = self.middle_norm = self.image = self.text = self.noise_level = None
        if config.cross_attn:
            self.time_to_tokens = nn.Linear(width, config.num_time_tokens * config.context_dim)
            self.middle_norm = nn.LayerNorm(config.context_dim)
        if levels_attend:
            self.norm = nn.LayerNorm(config.context_dim)
        if config.cond_on_image_embeds and config.image_embed_dim:
            self.image = ImageConditioner(config, config.image_embed_dim)
        self.sketcher = None
        if self.image and config.image_embed_dim and config.sketch_size:
            sizes = config.image_embed_dim, config.sketch_dim, config.channels, config.sketch_size
            self.sketcher = Sketcher(*sizes)
        if config.cond_on_text_encodings and config.text_embed_dim:
            self.text = TextConditioner(config, config.text_embed_dim)
        if config.lowres_noise_cond:
            self.noise_level = nn.Sequential(nn.Linear(config.dim, width), nn.GELU(), nn.Linear(width, width))

    def encode(self, condition: Condition, sketch: Tensor | None = None) -> Prepared:
        """`sketch` is the sketcher's result, if the caller has it already."""
        condition = cast(condition, self.time.weight.dtype)
        image_tokens = text_tokens = modulation = None
        if self.image:
            image_tokens, modulation = self.image(condition.image_embed, condition.keep_image)
        if self.text:
            text_tokens = self.text(condition.text_encodings)
        if self.noise_level:
            level = self._features("lowres_noise_level", condition.lowres_noise_level, condition.batch)
            modulation = self.noise_level(level) + (0 if modulation is None else modulation)
        middle_tokens = _normed(self.middle_norm, _join([image_tokens, text_tokens]))
        if self.sketcher and sketch is None:
            sketch = self.sketcher(condition.image_embed)
        tokens = _normed(self.norm, image_tokens)
        return Prepared(modulation, tokens, middle_tokens, condition.lowres_image, sketch)

    def forward(
        self, time: Tensor, batch: int, condition: Prepared, recompute: bool
    ) -> tuple[Context, Context]:
        """The contexts of the levels and of the middle."""
        hidden = F.gelu(self.time(self._features("time", time, batch)))
        modulation = self.time_to_modulation(hidden)
        modulation = F.silu(modulation if condition.modulation is None else modulation + condition.modulation)
        tokens = None
        if self.time_to_tokens:
            tokens = self.time_to_tokens(hidden).unflatten(1, (self.config.num_time_tokens, -1))
        level_tokens = _join([_normed(self.norm, tokens), condition.tokens])
        middle_tokens = _join([_normed(self.middle_norm, tokens), condition.middle_tokens])
        return Context(modulation, level_tokens, recompute), Context(modulation, middle_tokens, recompute)

    def _features(self, name: str, times: Tensor | None, batch: int) -> Tensor:
        kind = "float" if isinstance(times, Tensor) and times.is_floating_point() else "integer"
        times = check_tensor(name, times, (batch,), kind)
        return sinusoidal_features(times, self.config.dim).to(self.time.weight.dtype)


def _normed(norm: nn.LayerNorm | None, tokens: Tensor | None) -> Tensor | None:
    return None if norm is None or tokens is None else norm(tokens)


def _join(parts: list[Tensor | None]) -> Tensor | None:
    present = [part for part in parts if part is not None]
    return torch.cat(present, dim=1) if present else None
