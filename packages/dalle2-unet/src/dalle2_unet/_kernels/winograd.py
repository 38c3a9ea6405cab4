"""3x3 convolutions in a quarter of the multiplications, on a CPU in fp32 (Lavin and Gray, 2016).

The tiles and the kernel are transformed so that convolving them is one matrix product per position in a tile.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

from diffusion_core._kernels import kernels_apply

from . import TensorMap, packed
from .tiling import Tiling, kernel_transform

_NARROWEST = 64  # In narrower layers the transforms cost what they save.
_TILES_AT_ONCE = 64  # Few enough to stay in the cache, and enough to pay for reading the kernel.
_TILES_IN_ALL = 1024  # Transforming a kernel takes as long as a few hundred tiles save, and much memory.
_FEWEST_TRAINING_TILES = 128
_TRAINING_TILES = 4, 512  # Their side, and how many are transformed at once.
# The kernel's gradient comes from MKL, which leaves AVX-512 unused on AMD, unlike a plain convolution.
_TRAINING_GAINS = torch.backends.cpu.get_cpu_capability() == "AVX2"


def tile_side(layer: nn.Conv2d, x: Tensor, passes: int) -> int | None:
    """The side of the output tile that pays for a fixed kernel, if any does."""
    fewest = max(_TILES_AT_ONCE, _TILES_IN_ALL / passes)
    # Small tiles save less, so only wider layers repay their transforms.
    sides = (4, 2) if _width(layer) >= 128 else (4,)
    return next((side for side in sides if _tile_count(layer, x, side) >= fewest), None)


def pays_in_one_pass(layer: nn.Conv2d, x: Tensor) -> bool:
    """Whether the tiles repay transforming the kernel, which takes longer the wider it is."""
    fewest = max(_FEWEST_TRAINING_TILES, _width(layer))
    return _TRAINING_GAINS and _tile_count(layer, x, _TRAINING_TILES[0]) >= fewest


def _width(layer: nn.Conv2d) -> int:
    return min(layer.in_channels, layer.out_channels)


def _tile_count(layer: nn.Conv2d, x: Tensor, side: int) -> int:
    """How many tiles of that side `x` has, or zero if they do not fit it or do not suit the layer."""
    batch, _, height, width = x.shape
    suits = (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
    if not suits or _width(layer) < _NARROWEST or height % side or width % side:
        return 0
    return batch * height * width // side**2


def prepared(
    kernel: Tensor, bias: Tensor, shape: torch.Size, side: int, at_once: int = _TILES_AT_ONCE
) -> TensorMap:
    """The convolution by this kernel. One grouped 1x1 convolution makes all the products of a part."""
    tiling, (width_out, width_in) = Tiling.of(shape, side, at_once), kernel.shape[:2]
    transformed = (kernel_transform(side) @ kernel.reshape(-1, 9).T).view(-1, width_in, 1, 1)
    biases = bias.new_zeros(side + 2, side + 2, width_out)
    biases[1, 1] = bias  # What stands at position (1, 1) is added to every pixel of the tile.
    positions = (side + 2) ** 2
    row = (1, positions * width_in, 1, tiling.tiles)
    multiply = packed(transformed, biases.flatten(), row, (0, 0), (1, 1), (1, 1), positions)
    return lambda x: tiling.map(multiply, x, width_out)


class WinogradConvolution(torch.autograd.Function):
    """For a kernel that changes at every step. Like torch's own, it keeps only its input for backward."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return prepared(kernel, bias, x.shape, *_TRAINING_TILES)(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, kernel = ctx.saved_tensors
        grad_bias = grad.sum((0, 2, 3))
        if torch.is_grad_enabled() or not kernels_apply(grad):
            grad_x = conv2d_input(x.shape, kernel, grad, padding=1)
            return grad_x, conv2d_weight(x, kernel.shape, grad, padding=1), grad_bias
        mirrored, tiling = kernel.flip(2, 3).transpose(0, 1), Tiling.of(x.shape, *_TRAINING_TILES)
        grad_x = prepared(mirrored, x.new_zeros(x.shape[1]), grad.shape, *_TRAINING_TILES)(grad)
        transform = kernel_transform(tiling.side)
        grad_transformed = kernel.new_zeros(len(transform), *kernel.shape[:2])
        for outputs, inputs in zip(tiling.read(grad, margin=0), tiling.read(x), strict=True):
            grad_transformed.baddbmm_(outputs.permute(1, 2, 0), inputs.transpose(0, 1))
        return grad_x, (grad_transformed.flatten(1).T @ transform).view(kernel.shape), grad_bias
