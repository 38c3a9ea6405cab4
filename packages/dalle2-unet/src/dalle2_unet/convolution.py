"""The convolutions of a Unet."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from diffusion_core.errors import ConfigError

from ._kernels import TensorMap
from ._kernels.convolution import convolve


class Conv2d(nn.Conv2d):
    """`torch.nn.Conv2d`, which on a CPU takes a faster algorithm where there is one."""

    def forward(self, input: Tensor, to_kernel: TensorMap = lambda weight: weight) -> Tensor:
        return convolve(self, input, to_kernel)


def padded_conv(width_in: int, width_out: int, kernel: int, stride: int = 1) -> Conv2d:
    """A convolution whose output has the size of its input, divided by the stride."""
    return Conv2d(width_in, width_out, kernel, stride, padding=(kernel - stride) // 2)


def zeroed(layer: Conv2d) -> Conv2d:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def standardized_conv(layer: nn.Module, x: Tensor) -> Tensor:
    """Apply a 3x3 convolution with weight standardization (Qiao et al., 2019)."""
    if isinstance(layer, Conv2d):
        return layer(x, _standardized)
    # An adapter such as LoRA wraps the layer. What must be standardized is their joint kernel, as it is after
    # a merge, and the response to one impulse per channel reveals that. The last image gives the bias.
    identity = next(layer.parameters()).new_ones(x.shape[1]).diag()
    impulses = F.pad(identity[..., None, None], (1, 1, 1, 1, 0, 0, 0, 1))
    with torch.autocast(x.device.type, enabled=False):
        responses = layer(impulses)
    kernel = (responses[:-1] - responses[-1]).transpose(0, 1).flip(2, 3)
    return F.conv2d(x, _standardized(kernel), responses[-1, :, 0, 0], padding=1)


def _standardized(kernel: Tensor) -> Tensor:
    return F.layer_norm(kernel, kernel.shape[1:])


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
            padded_conv(width_in, width, kernel, stride)
            for width, kernel in zip(widths, sorted(kernels), strict=True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([conv(x) for conv in self.convs], dim=1)
