"""A prior's network without attention: residual layers that the text and the time modulate (Li et al., 2024).

The transformer's heads share one narrow value, through which the whole embedding must pass. This network has
no such bottleneck and computes one token in place of four, so it learns a wide embedding far sooner.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.backbone import Condition
from diffusion_core.layers import Linear, sinusoidal_features
from diffusion_core.pretrained import Pretrained

from .config import PriorMLPConfig

_TIME_FEATURES = 64


class Layer(nn.Module):
    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = Linear(dim, 2 * hidden), Linear(hidden, dim)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
        value, gate = self.up(torch.addcmul(shift, F.layer_norm(x, x.shape[1:]), 1 + gain)).chunk(2, dim=1)
        return x + self.down(value * F.silu(gate))


class PriorMLP(Pretrained):
    """Takes the options of `PriorMLPConfig`."""

    config_class = PriorMLPConfig
    config: PriorMLPConfig

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self.config = config = PriorMLPConfig(**options)
        dim, width = config.dim, config.embed_dim
        self.from_text, self.from_noisy = Linear(width, dim), Linear(width, dim)
        self.null_text = nn.Parameter(torch.zeros(dim))
        hidden, modulation = Linear(_TIME_FEATURES, _TIME_FEATURES), Linear(_TIME_FEATURES, 3 * dim + width)
        self.time = nn.Sequential(hidden, nn.SiLU(), modulation)
        self.layers = nn.ModuleList(Layer(dim, dim * config.ff_mult) for _ in range(config.depth))
        self.out = Linear(dim, width)
        for layer in (modulation, self.out):
            nn.init.zeros_(layer.weight)

    def prepare(self, condition: Condition) -> Tensor:
        assert condition.keep_text is not None
        return torch.where(condition.keep_text[:, None], self.from_text(condition.text_embed), self.null_text)

    def forward(self, noisy: Tensor, times: Tensor, *, condition: Tensor) -> Tensor:
        time = self.time(sinusoidal_features(times, _TIME_FEATURES).to(noisy.dtype))
        gain, shift, trust, kept = time.split([self.config.dim] * 3 + [noisy.shape[1]], dim=1)
        # The time says how far to trust the noisy input, and how much of it passes straight through.
        x = torch.addcmul(condition, self.from_noisy(noisy), trust)
        for layer in self.layers:
            x = layer(x, gain, shift)
        return torch.addcmul(self.out(F.layer_norm(x, x.shape[1:])), noisy, kept)
