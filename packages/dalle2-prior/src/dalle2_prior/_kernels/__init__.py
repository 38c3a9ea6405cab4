"""A linear layer for the few tokens of a large prior's step, whose work is mostly reading weights."""

import torch
from torch import Tensor

from diffusion_core._kernels import onednn_applies
from diffusion_core.layers import Linear

# With the weights as its left operand, MKL reads them where they lie, and does not first copy them in blocks.
# That was measured with AVX2, and pays for up to this many rows.
_MOST_ROWS = 8 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 0


class FewRowsLinear(Linear):
    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        sampling = not torch.is_grad_enabled() and onednn_applies(input, weight, bias)
        if not sampling or input.shape[:-1].numel() > _MOST_ROWS:
            return super().forward(input)
        rows = input.reshape(-1, input.shape[-1]).contiguous()
        product = (weight @ rows.T).T.contiguous().view(*input.shape[:-1], -1)
        return product if bias is None else product.add_(bias)
