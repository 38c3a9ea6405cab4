"""The convolution and its gradients, for a kernel that changes at every step."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .tiling import Tiling, tile_count
from .transforms import kernel_transform, transformed_kernel

_SIDE = 4
_TILES_AT_ONCE = 512
_FEWEST_TILES = 128
# The products here are MKL's, which leaves AVX-512 unused on AMD processors, unlike a plain convolution.
_PROCESSOR_GAINS = torch.backends.cpu.get_cpu_capability() == "AVX2"


def pays_in_one_pass(x: Tensor, kernel: Tensor) -> bool:
    """Whether the tiles repay transforming the kernel, which takes longer the wider it is."""
    return _PROCESSOR_GAINS and tile_count(x, kernel, _SIDE) >= max(_FEWEST_TILES, min(kernel.shape[:2]))


class WinogradConvolution(torch.autograd.Function):
    """Keeps only its input for the backward pass, as the plain convolution does."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        tiling = Tiling(x.shape, _SIDE, _TILES_AT_ONCE)
        matrices, output = transformed_kernel(kernel, _SIDE).mT, tiling.empty(x, len(kernel))
        for place in tiling.places():
            products = tiling.read(x, *place).transpose(0, 1) @ matrices
            products[_SIDE + 3] += bias  # Position (1, 1), which is added to every pixel of the tile.
            tiling.write(products.transpose(0, 1), output, *place)
        return output

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convolves `grad` with the mirrored kernel, and takes the kernel's gradient from the same tiles."""
        x, kernel = ctx.saved_tensors
        tiling = Tiling(x.shape, _SIDE, _TILES_AT_ONCE)
        matrices = transformed_kernel(kernel.flip(2, 3), _SIDE)
        grad_x, grad_matrices = tiling.empty(x, x.shape[1]), torch.zeros_like(matrices)
        for place in tiling.places():
            tiles = tiling.read(grad, *place).transpose(0, 1)
            tiling.write((tiles @ matrices).transpose(0, 1), grad_x, *place)
            grad_matrices.baddbmm_(tiles.mT, tiling.read_as_output(x, *place).transpose(0, 1))
        grad_mirrored = grad_matrices.flatten(1).T @ kernel_transform(_SIDE)
        return grad_x, grad_mirrored.view(kernel.shape).flip(2, 3), grad.sum((0, 2, 3))
