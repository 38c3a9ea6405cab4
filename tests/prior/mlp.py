"""A user's backbone for the prior, written with public names alone."""

from torch import nn

from dalle2_prior import PriorBackboneConfig
from diffusion_core import sinusoidal_features


class MLPConfig(PriorBackboneConfig):
    kind: str = "mlp"
    image_embed_dim: int = 512
    dim: int = 256


class MLP(nn.Module):
    config_class = MLPConfig

    def __init__(self, **options):
        super().__init__()
        self.config = config = MLPConfig(**options)
        width, dim = config.image_embed_dim, config.dim
        self.text, self.noisy, self.time = nn.Linear(width, dim), nn.Linear(width, dim), nn.Linear(dim, dim)
        self.layers = nn.Sequential(nn.SiLU(), nn.Linear(dim, dim), nn.SiLU(), nn.Linear(dim, width))

    def prepare(self, condition):
        return self.text(condition.text_embed)

    def forward(self, x, times, condition):
        time = self.time(sinusoidal_features(times, self.config.dim).to(x.dtype))
        return self.layers(self.noisy(x) + time + condition)
