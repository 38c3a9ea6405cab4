"""3x3 convolutions in a quarter of the multiplications, on a CPU in fp32 (Lavin and Gray, 2016).

The tiles and the kernel are transformed so that convolving them is one matrix product per position in a tile.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

from diffusion_core._kernels import TensorMap, kernels_apply, packed

from .tiles import Tiling, kernel_matrix, transform_kernel

_NARROWEST = 64  # For a prepared kernel: oneDNN's grouped products are slow in narrower layers.
_TILES_AT_ONCE = 64  # Enough to pay for reading the kernel.
_VALUES_AT_ONCE = 2**16  # Of tiles and channels: enough to pay for the calls, and few enough for the cache.
_TILES_IN_ALL = 1024  # Transforming a kernel takes as long as a few hundred tiles save, and much memory.
_STREAMED_TILES, _STREAMED_CHANNELS = range(32, _TILES_IN_ALL), 160
_NARROWEST_IN_TRAINING, _FEWEST_TRAINING_TILES = 8, 32
_SMALLEST_TRAINING_PRODUCT = 2**17  # Of tiles, inputs and outputs. Below it, the calls cost what they save.
_TRAINING_TILES = 4, 512  # Their side, and how many are transformed at once.
_SAVED_BYTES = 2**21  # The backward pass transforms a larger input or kernel again, to save memory.
# These products come from MKL, which leaves AVX-512 unused on AMD, unlike a plain convolution.
_TRAINING_GAINS = torch.backends.cpu.get_cpu_capability() == "AVX2"


def tile_side(layer: nn.Conv2d, x: Tensor, kept: bool = True) -> int | None:
    """The side of the output tile that pays for a prepared kernel, `kept` or used once, if any does."""
    fewest = _TILES_AT_ONCE if kept else _TILES_IN_ALL
    # Small tiles save less, so only wider layers repay their transforms.
    sides = (4, 2) if _width(layer) >= 128 else (4,) if _width(layer) >= _NARROWEST else ()
    return next((side for side in sides if _tile_count(layer, x, side) >= fewest), None)


def pays_in_one_pass(layer: nn.Conv2d, x: Tensor) -> bool:
    """Whether the tiles repay transforming the kernel, which takes longer the wider it is."""
    tiles, width = _tile_count(layer, x, _TRAINING_TILES[0]), _width(layer)
    return (
        _TRAINING_GAINS
        and width >= _NARROWEST_IN_TRAINING
        and tiles >= max(_FEWEST_TRAINING_TILES, width // 3)
        and tiles * layer.in_channels * layer.out_channels >= _SMALLEST_TRAINING_PRODUCT
    )


def _width(layer: nn.Conv2d) -> int:
    return min(layer.in_channels, layer.out_channels)


def _tile_count(layer: nn.Conv2d, x: Tensor, side: int) -> int:
    """How many tiles of that side `x` has, or zero if they do not fit it or do not suit the layer."""
    batch, _, height, width = x.shape
    suits = (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
    return batch * height * width // side**2 if suits and height % side == width % side == 0 else 0


def _centre(side: int) -> int:
    """The position (1, 1). What stands there is added to every pixel of the tile, as a bias is."""
    return side + 3


def prepared(kernel: Tensor, bias: Tensor, shape: torch.Size, side: int, scratch: Tensor) -> TensorMap:
    """The convolution by this kernel. One grouped 1x1 convolution makes all the products of a part."""
    at_once = max(_TILES_AT_ONCE, _VALUES_AT_ONCE // max(kernel.shape[:2]))
    tiling = Tiling.of(shape, side, at_once, by_position=False)
    transformed = transform_kernel(kernel, side, scratch)
    positions, width_out, width_in = transformed.shape
    biases = bias.new_zeros(positions, width_out)
    biases[_centre(side)] = bias
    row = (1, positions * width_in, 1, tiling.tiles)  # An image of one row, whose pixels are the tiles.
    geometry = (0, 0), (1, 1), (1, 1), positions
    grouped = packed(transformed.view(-1, width_in, 1, 1), biases.flatten(), row, *geometry)

    def multiply(tiles: Tensor) -> Tensor:
        products = grouped(tiles.view(1, 1, tiling.tiles, -1).permute(0, 3, 1, 2))
        return products.permute(0, 2, 3, 1).view(-1, width_out)

    return lambda x: tiling.write(map(multiply, tiling.read(x)), (len(x), width_out, *x.shape[2:]))


def streaming_side(layer: nn.Conv2d, x: Tensor) -> int | None:
    """The side of the tile for `streamed`, if the kernel is so much larger than the tiles that it pays."""
    sides = (4, 2) if _width(layer) >= 512 else (4,) if _width(layer) >= 256 else ()
    return next((side for side in sides if _tile_count(layer, x, side) in _STREAMED_TILES), None)


def streamed(kernel: Tensor, bias: Tensor, x: Tensor, side: int, scratch: Tensor) -> Tensor:
    """The convolution by a wide kernel that is not kept. It is transformed by slices, never whole."""
    tiling = Tiling.of(x.shape, side, _TILES_IN_ALL)
    positions, width_out = (side + 2) ** 2, len(kernel)

    def multiply(tiles: Tensor) -> Tensor:
        products = x.new_empty(positions, tiling.tiles, width_out)
        for part, place in zip(
            kernel.split(_STREAMED_CHANNELS), products.split(_STREAMED_CHANNELS, 2), strict=True
        ):
            place.copy_(tiles @ transform_kernel(part, side, scratch).mT)
        products[_centre(side)].add_(bias)
        return products

    return tiling.write(map(multiply, tiling.read(x)), (len(x), width_out, *x.shape[2:]))


class WinogradConvolution(torch.autograd.Function):
    """For a kernel that changes at every step."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        tiling = Tiling.of(x.shape, *_TRAINING_TILES)
        transformed = transform_kernel(kernel, tiling.side)

        def multiply(tiles: Tensor) -> Tensor:
            products = torch.bmm(tiles, transformed.mT)
            products[_centre(tiling.side)].add_(bias)
            return products

        saved = list(tiling.read(x)) if x.nbytes <= _SAVED_BYTES and ctx.needs_input_grad[1] else []
        ctx.save_for_backward(x, kernel, transformed if transformed.nbytes <= _SAVED_BYTES else None, *saved)
        return tiling.write(map(multiply, saved or tiling.read(x)), (len(x), len(kernel), *x.shape[2:]))

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        x, kernel, transformed, *saved = ctx.saved_tensors
        if torch.is_grad_enabled() or not kernels_apply(grad):
            grad_x = conv2d_input(x.shape, kernel, grad, padding=1)
            return grad_x, conv2d_weight(x, kernel.shape, grad, padding=1), grad.sum((0, 2, 3))
        wants_x, wants_kernel, _ = ctx.needs_input_grad
        tiling = Tiling.of(x.shape, *_TRAINING_TILES)
        if wants_x and transformed is None:
            transformed = transform_kernel(kernel, tiling.side)
        inputs = iter(saved or tiling.read(x))
        grad_bias, grad_transformed = x.new_zeros(len(kernel)), None

        def through(part: Tensor) -> Tensor:
            """A part of the gradient is transformed once, and serves the bias, the kernel and the input."""
            nonlocal grad_transformed
            grad_bias.add_(part[_centre(tiling.side)].sum(0))
            if grad_transformed is not None:
                grad_transformed.baddbmm_(part.mT, next(inputs))
            elif wants_kernel:
                grad_transformed = torch.bmm(part.mT, next(inputs))
            return torch.bmm(part, transformed) if wants_x else part

        grad_x = grad_kernel = None
        if wants_x:
            grad_x = tiling.write(map(through, tiling.read(grad, margin=0)), x.shape, margin=1)
        else:
            for part in tiling.read(grad, margin=0):
                through(part)
        if grad_transformed is not None:
            grad_kernel = (kernel_matrix(tiling.side).T @ grad_transformed.flatten(1)).T.reshape(kernel.shape)
        return grad_x, grad_kernel, grad_bias
