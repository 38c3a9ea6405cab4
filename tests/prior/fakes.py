import torch
import torch.nn.functional as F
from torch import nn

from dalle2_prior import DiffusionPrior, DiffusionPriorNetwork
from diffusion_core.clip import EmbeddedImage, EmbeddedText

WIDTH = 16
NETWORK = {"dim": WIDTH, "depth": 2, "heads": 2, "dim_head": 8, "max_text_len": 5}


class FakeClip(nn.Module):
    dim_latent, image_size, image_channels, max_text_len = WIDTH, 4, 3, 5

    def __init__(self, identity="fake"):
        super().__init__()
        self.identity = identity
        self.words = nn.Embedding(256, WIDTH, padding_idx=0)
        self.pixels = nn.Linear(3, WIDTH)

    def tokenize(self, text):
        texts = [text] if isinstance(text, str) else text
        return torch.tensor([list(t.encode()[:5].ljust(5, b"\0")) for t in texts])

    def embed_text(self, text):
        encodings = self.words(text if isinstance(text, torch.Tensor) else self.tokenize(text))
        return EmbeddedText(F.normalize(encodings.sum(1), dim=-1), encodings)

    def embed_image(self, image):
        return EmbeddedImage(F.normalize(self.pixels(image.mean((2, 3))), dim=-1), None)


def make_network(**options):
    torch.manual_seed(0)
    return DiffusionPriorNetwork(**NETWORK | options)


def make_prior(net=None, **options):
    return DiffusionPrior(make_network(**net or {}), **{"timesteps": 8} | options)


def seed(number):
    return torch.Generator().manual_seed(number)


def unit_vectors(count, number=0, width=WIDTH):
    return F.normalize(torch.randn(count, width, generator=seed(number), device="cpu"), dim=-1)


def texts(count=3, number=1):
    """Embeddings and encodings, the last token of which is padding."""
    encodings = F.pad(torch.randn(count, 3, WIDTH, generator=seed(number)), (0, 0, 0, 1))
    return {"text_embed": unit_vectors(count, number), "text_encodings": encodings}


def record_passes(prior, output=None):
    """The (noisy, times, self_cond) of each pass of the network, which `output` replaces if given."""
    passes, forward = [], prior.net.forward

    def recorded(noisy, times, condition, self_cond=None):
        passes.append((noisy, times, self_cond))
        return (
            output(*passes[-1]) if output else forward(noisy, times, condition=condition, self_cond=self_cond)
        )

    prior.net.forward = recorded
    return passes
