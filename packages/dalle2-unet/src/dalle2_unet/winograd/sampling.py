"""The convolution for a kernel that stays the same over many passes."""

import torch
from torch import Tensor

from ..packing import packed_convolution
from .tiling import Tiling, tile_count
from .transforms import transformed_kernel

_TILES_AT_ONCE = 64  # Few enough to stay in the cache, and enough to pay for reading the kernel.
_TILES_IN_ALL = 1024  # Transforming a kernel takes as long as a few hundred tiles save, and much memory.


def tile_side(x: Tensor, kernel: Tensor, passes: int) -> int | None:
    """The output tile that pays, if any: its larger kernel must serve enough tiles, at once and in all."""
    fewest = max(_TILES_AT_ONCE, _TILES_IN_ALL / passes)
    # Small tiles save less, so only wider layers repay their transforms.
    sides = (4, 2) if min(kernel.shape[:2]) >= 128 else (4,)
    return next((side for side in sides if tile_count(x, kernel, side) >= fewest), None)


class WinogradKernel:
    """Transformed, and packed for oneDNN, whose grouped 1x1 convolution makes all products in one call."""

    def __init__(self, kernel: Tensor, bias: Tensor, side: int, shape: torch.Size) -> None:
        self.tiling = tiling = Tiling(shape, side, _TILES_AT_ONCE)
        self.width_out, width_in = kernel.shape[:2]
        transformed = transformed_kernel(kernel, side).view(-1, width_in, 1, 1)
        # What stands at position (1, 1) is added to every pixel of the tile.
        biases = bias.new_zeros(side + 2, side + 2, self.width_out)
        biases[1, 1] = bias
        row = (1, tiling.positions * width_in, 1, tiling.tiles)
        self.multiply = packed_convolution(transformed, biases.flatten(), row, groups=tiling.positions)

    def __call__(self, x: Tensor) -> Tensor:
        tiling, output = self.tiling, self.tiling.empty(x, self.width_out)
        for place in tiling.places():
            row = tiling.read(x, *place).view(1, 1, tiling.tiles, -1).permute(0, 3, 1, 2)
            products = self.multiply(row).permute(0, 2, 3, 1).view(tiling.tiles, tiling.positions, -1)
            tiling.write(products, output, *place)
        return output
