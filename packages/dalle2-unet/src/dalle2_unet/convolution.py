"""The convolutions of a Unet."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.cpu import onednn_applies
from diffusion_core.errors import ConfigError

from .packing import Convolve, packed_convolution
from .winograd.sampling import WinogradKernel, tile_side
from .winograd.training import WinogradConvolution, pays_in_one_pass


class Conv(nn.Conv2d):
    """Padded so that the output's size is the input's, divided by the stride."""

    def __init__(
        self, width_in: int, width_out: int, kernel: int, stride: int = 1, *, standardize: bool = False
    ) -> None:
        super().__init__(width_in, width_out, kernel, stride, padding=(kernel - stride) // 2)
        self.standardize = standardize
        # Within `fixed_kernels`: the passes to expect, and the kernel for one input shape.
        self.passes = 0
        self.prepared: dict[torch.Size, Convolve] = {}

    def zero_(self) -> "Conv":
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        return self

    def forward(self, input: Tensor) -> Tensor:
        if onednn_applies(input, self.weight):
            # Read once: another thread that samples with this model may finish at any time.
            if (passes := self.passes) and not torch.is_grad_enabled():
                return self._prepared_for(input, passes)(input)
            if pays_in_one_pass(input, self.weight):
                return WinogradConvolution.apply(input, self._kernel(), self.bias)
        return self._conv_forward(input, self._kernel(), self.bias)

    def _prepared_for(self, like: Tensor, passes: int) -> Convolve:
        prepared = self.prepared
        if like.shape not in prepared:
            prepared = self.prepared = {like.shape: self._prepare(like, passes)}
        return prepared[like.shape]

    def _prepare(self, like: Tensor, passes: int) -> Convolve:
        kernel, bias = self._kernel(), cast(Tensor, self.bias)
        if side := tile_side(like, kernel, passes):
            return WinogradKernel(kernel, bias, side, like.shape)
        return packed_convolution(kernel, bias, like.shape, int(self.padding[0]), self.stride[0])

    def _kernel(self) -> Tensor:
        return F.layer_norm(self.weight, self.weight.shape[1:]) if self.standardize else self.weight


@contextmanager
def fixed_kernels(module: nn.Module, passes: int) -> Iterator[None]:
    """While weights do not change, keep each kernel in the form that is fastest for `passes` on a CPU.

    Torch otherwise repacks a kernel at every call, which for wide layers takes longer than convolving.
    """
    convs = [part for part in module.modules() if isinstance(part, Conv)]
    try:
        for conv in convs:
            conv.passes = passes
        yield
    finally:
        for conv in convs:
            conv.passes, conv.prepared = 0, {}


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
