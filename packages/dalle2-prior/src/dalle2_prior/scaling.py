"""Between CLIP's embeddings and the space in which the prior diffuses them."""

import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.layers import Standardizer

from .config import PriorConfig


class EmbeddingScaling(nn.Module):
    """A unit vector would drown in unit noise, so its features are brought to about unit variance."""

    def __init__(self, config: PriorConfig) -> None:
        super().__init__()
        width, standardize = config.net.embed_dim, config.standardize_embeds
        self.length = config.image_embed_scale or width**0.5
        self.image = Standardizer(width) if standardize else None
        self.text = Standardizer(width) if standardize else None
        # Standardised features already add up to a length of about the root of the width.
        self.factor = self.length / width**0.5 if standardize else self.length

    def forward(self, image_embed: Tensor) -> Tensor:
        return (self.image(image_embed) if self.image else image_embed) * self.factor

    def undo(self, scaled: Tensor) -> Tensor:
        return self.image.undo(scaled / self.factor) if self.image else scaled / self.factor

    def to_unit_length(self, scaled: Tensor) -> Tensor:
        """The scaled form of the unit vector in the same direction, as CLIP sees directions."""
        return self(F.normalize(self.undo(scaled), dim=-1))

    def condition(self, text_embed: Tensor) -> Tensor:
        return self.text(text_embed) if self.text else text_embed
