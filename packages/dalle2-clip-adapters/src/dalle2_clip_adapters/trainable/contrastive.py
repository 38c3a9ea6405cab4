"""The contrastive loss, over the pairs of all processes."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from diffusion_core.ranks import distributed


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


def caption_keys(ids: Tensor) -> Tensor:
    """One 64-bit polynomial hash per row of zero-padded ids: equal for equal captions."""
    powers = ids.new_full(ids.shape[1:], 6364136223846793005).cumprod(0)
    return (ids * powers).sum(1)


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
