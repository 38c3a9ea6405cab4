"""The contrastive loss over the pairs of all processes, and the losses that train one encoder alone."""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.ranks import distributed

from .encoders import INIT_STD, TextEncoder

MASKED_SHARE = 0.15
SIMCLR_TEMPERATURE = 0.1
RECONSTRUCTED_SIDE = 16


class _AllGather(torch.autograd.Function):
    """`all_gather` with gradients. torch's own is deprecated, and its successor is private."""

    @staticmethod
    def forward(ctx: Any, local: Tensor) -> Tensor:
        parts = [local.new_empty(local.shape) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, local.contiguous())
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # Every process's loss used this process's rows.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


class Peers:
    """The processes that share their negatives. Each must bring a batch of the same size.

    Each scores only its own rows, against everybody's. The mean of their gradients, which is what
    DistributedDataParallel takes, is then the gradient of one process with the whole batch.
    """

    def __init__(self, enabled: bool) -> None:
        self.several = enabled and distributed()

    def gather(self, local: Tensor) -> Tensor:
        return _AllGather.apply(local) if self.several else local

    def own_rows(self, local: Tensor) -> Tensor:
        """Where the rows of `local` lie in `gather(local)`."""
        first = dist.get_rank() * len(local) if self.several else 0
        return torch.arange(first, first + len(local), device=local.device)


def contrastive_loss(logits: Tensor, matches: Tensor, negatives: Tensor, decoupled: bool = False) -> Tensor:
    """InfoNCE, or the decoupled loss of Yeh et al. (2021), which has only negatives in its denominator.

    logits and the boolean negatives are (anchors, candidates); matches is each anchor's own candidate.
    An anchor without negatives adds nothing.
    """
    logits = logits.float()
    positive = logits.gather(1, matches[:, None]).squeeze(1)
    margin = logits.masked_fill(~negatives, -1e4).logsumexp(1) - positive
    return ((margin if decoupled else F.softplus(margin)) * negatives.any(1)).mean()


def token_similarity(
    anchors: Tensor,
    candidates: Tensor,
    anchor_mask: Tensor | None = None,
    candidate_mask: Tensor | None = None,
) -> Tensor:
    """FILIP (Yao et al., 2021): the mean over an anchor's tokens of each one's best match in a candidate.

    (anchors, tokens, dim) and (candidates, tokens, dim), of unit length, to (anchors, candidates).
    """
    cosines = torch.einsum("aid,cjd->acij", anchors, candidates)
    if candidate_mask is not None:
        cosines = cosines.masked_fill(~candidate_mask[None, :, None], -1)
    best = cosines.max(-1).values
    if anchor_mask is None:
        return best.mean(-1)
    return (best * anchor_mask[:, None]).sum(-1) / anchor_mask.sum(-1, keepdim=True)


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


class Reconstruction(nn.Module):
    """Redraws a picture from its embedding. The map is linear, so that a decoder soon reads it too."""

    def __init__(self, dim: int, channels: int, side: int) -> None:
        super().__init__()
        self.side = min(side, RECONSTRUCTED_SIDE)
        self.to_pixels = nn.Linear(dim, channels * self.side**2)
        nn.init.zeros_(self.to_pixels.weight)

    def forward(self, embed: Tensor, images: Tensor) -> Tensor:
        """The squared error, as a share of the pictures' variance, which differs much between collections."""
        target = F.adaptive_avg_pool2d(images.float(), self.side).flatten(1) * 2 - 1
        redrawn = self.to_pixels(F.normalize(embed, dim=-1) * embed.shape[1] ** 0.5)
        return F.mse_loss(redrawn.float(), target) / target.var(0, correction=0).mean().clamp_min(0.01)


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
