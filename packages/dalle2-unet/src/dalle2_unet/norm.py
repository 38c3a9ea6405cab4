"""Group norm, modulation and SiLU as one layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class NormAct(nn.GroupNorm):
    def forward(self, input: Tensor, modulation: Tensor | None = None) -> Tensor:
        """`modulation` is (batch, 2 * width): each item's scale, less one, and then its shift."""
        x = super().forward(input)
        if modulation is not None:
            scale, shift = modulation[..., None, None].chunk(2, dim=1)
            x = torch.addcmul(shift, x, 1 + scale)
        return F.silu(x, inplace=not torch.is_grad_enabled())
