"""The convolutions of a Unet."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.errors import ConfigError


class Conv(nn.Conv2d):
    """Padded so that the output's size is the input's, divided by the stride."""

    def __init__(
        self, width_in: int, width_out: int, kernel: int, stride: int = 1, *, standardize: bool = False
    ) -> None:
        super().__init__(width_in, width_out, kernel, stride, padding=(kernel - stride) // 2)
        self.standardize = standardize

    def zero_(self) -> "Conv":
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        return self

    def forward(self, input: Tensor) -> Tensor:
        kernel: Tensor = self.weight
        if self.standardize:
            kernel = F.layer_norm(kernel, kernel.shape[1:])
        return self._conv_forward(input, kernel, self.bias)


class CrossEmbed(nn.Module):
    """Convolutions side by side, smallest kernel first, give a half, a quarter, ... and the rest."""

    def __init__(self, width_in: int, width_out: int, kernels: Sequence[int], stride: int = 1) -> None:
        super().__init__()
        widths = [width_out // 2**number for number in range(1, len(kernels))]
        if 0 in widths:
            raise ConfigError(
                f"A width of {width_out} is too small for the kernel sizes {kernels}. Use fewer."
            )
        widths.append(width_out - sum(widths))
        self.convs = nn.ModuleList(
            Conv(width_in, width, kernel, stride)
            for width, kernel in zip(widths, sorted(kernels), strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([conv(x) for conv in self.convs], dim=1)
