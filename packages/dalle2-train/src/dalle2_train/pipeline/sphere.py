"""Spherical interpolation, which keeps embeddings at unit length and noise at its variance."""

import torch
import torch.nn.functional as F
from torch import Tensor


def slerp(start: Tensor, end: Tensor, share: float | Tensor) -> Tensor:
    """Turn each item of `start` towards `end` by `share` of the angle between them: a number, or one each."""
    a, b = start.flatten(1).float(), end.flatten(1).float()
    share = torch.as_tensor(share, device=a.device, dtype=a.dtype).reshape(-1, 1)
    unit_a, unit_b = F.normalize(a, dim=1), F.normalize(b, dim=1)
    # The angle in half turns. Unlike the arc cosine, this form and sinc stay exact as it nears zero.
    apart, together = ((unit_a + sign * unit_b).norm(dim=1, keepdim=True) for sign in (-1, 1))
    angle = (2 / torch.pi * torch.atan2(apart, together)).clamp(max=0.999)
    weight_a, weight_b = (s * torch.sinc(s * angle) / torch.sinc(angle) for s in (1 - share, share))
    return (weight_a * a + weight_b * b).unflatten(1, start.shape[1:])
