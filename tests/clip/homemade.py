"""A user's CLIP: no more than the `Clip` protocol asks for."""

import torch
import torch.nn.functional as F
from torch import nn


class HomemadeClip(nn.Module):
    image_size, image_channels, max_text_len = 8, 3, 16

    def __init__(self, dim_latent=16):
        super().__init__()
        self.config = {"dim_latent": dim_latent}  # Saved, and passed to the constructor on loading.
        self.dim_latent = dim_latent
        self.words, self.colours = nn.Embedding(256, dim_latent, padding_idx=0), nn.Linear(3, dim_latent)

    @property
    def identity(self):
        return f"homemade-{self.words.weight.sum():.2f}"

    def tokenize(self, text):
        lines = [text] if isinstance(text, str) else text
        return torch.tensor([list(line.encode()[:16].ljust(16, b"\0")) for line in lines])

    def embed_text(self, text):
        ids = text if torch.is_tensor(text) else self.tokenize(text)
        encodings = self.words(ids.to(self.words.weight.device))
        return F.normalize(encodings.sum(1), dim=-1), encodings

    def embed_image(self, image):
        return F.normalize(self.colours(image.mean((2, 3))), dim=-1), None
