"""Losses that train one encoder without the other."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .contrastive import Peers, contrastive_loss
from .encoders import INIT_STD, TextEncoder

MASKED_SHARE = 0.15
SIMCLR_TEMPERATURE = 0.1


def random_views(images: Tensor) -> Tensor:
    """Square pictures, cropped and relit. No flips or new hues: captions name sides and colours."""

    def uniform(low: float, high: float) -> Tensor:
        return torch.empty(len(images), device=images.device).uniform_(low, high)

    side, pixels = uniform(0.5, 1), images.shape[-1]
    centres = (torch.arange(pixels, device=images.device) * 2 + 1) / pixels - 1
    x, y = (side[:, None] * centres + (uniform(-1, 1) * (1 - side))[:, None] for _ in "xy")
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), dim=-1)
    views = F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)

    brightness, contrast, saturation = (uniform(0.6, 1.4).view(-1, 1, 1, 1) for _ in range(3))
    views = views.mean(1, keepdim=True).lerp(views, saturation)
    views = views.mean((1, 2, 3), keepdim=True).lerp(views, contrast)
    return (views * brightness).clamp(0, 1).to(images.dtype)


def mlp(dim: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(dim, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Linear(hidden, dim)
    )


class SimCLR(nn.Module):
    """Chen et al. (2020): each view must find the other view of its picture among all views."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.projector = mlp(dim, dim)

    def forward(self, pooled: Tensor) -> Tensor:
        """pooled is (2 x batch, dim): all first views, then all second ones."""
        peers = Peers(self.training)
        views = F.normalize(self.projector(pooled), dim=-1)
        logits = views @ peers.gather(views).T / SIMCLR_TEMPERATURE
        own = peers.own_rows(views)
        other = own.roll(len(own) // 2)
        columns = torch.arange(logits.shape[1], device=logits.device)
        return contrastive_loss(logits, other, (columns != own[:, None]) & (columns != other[:, None]))


class SimSiam(nn.Module):
    """Chen and He (2020): each view predicts the other, through which no gradient flows."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.projector = nn.Sequential(mlp(dim, dim), nn.BatchNorm1d(dim, affine=False))
        self.predictor = mlp(dim, math.ceil(dim / 4))

    def forward(self, pooled: Tensor) -> Tensor:
        """pooled is (2 x batch, dim): all first views, then all second ones."""
        views = self.projector(pooled)
        other = views.detach().roll(len(views) // 2, dims=0)
        return 1 - F.cosine_similarity(self.predictor(views).float(), other.float()).mean()


class MaskedLanguageModel(nn.Module):
    """Devlin et al. (2018): hide 15% of each text's tokens, at least one, and predict them."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.mask_vector = nn.Parameter(torch.randn(dim) * INIT_STD)
        self.head = nn.Sequential(nn.Linear(dim, dim), nn.GELU(), nn.LayerNorm(dim))

    def forward(self, encoder: TextEncoder, ids: Tensor, mask: Tensor) -> Tensor:
        words = F.pad(mask[:, 2:], (1, 1))  # neither start nor end
        # A fixed number of draws keeps every shape independent of the data; spare ones weigh nothing.
        draws = math.ceil(MASKED_SHARE * ids.shape[1])
        places = (torch.rand(ids.shape, device=ids.device) + 2 * words).topk(draws).indices
        used = torch.arange(draws, device=ids.device) < MASKED_SHARE * words.sum(1, keepdim=True)

        hidden = torch.zeros_like(mask).scatter(1, places, used)
        vectors = torch.where(hidden[..., None], self.mask_vector, encoder.tokens(ids))
        encodings = encoder.contextualize(vectors, mask).take_along_dim(places[..., None], dim=1)
        logits = F.linear(self.head(encodings), encoder.tokens.weight)
        targets = ids.gather(1, places).flatten()
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets, reduction="none")
        return (losses * used.flatten()).sum() / used.sum().clamp(min=1)
