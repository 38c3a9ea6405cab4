"""Taking a batch of feature maps through the transforms, in parts that stay in the cache."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .transforms import Part, input_transform, output_transform, transposed_output_transform

_NARROWEST = 64  # In narrower layers the transforms cost what they save.


def tile_count(x: Tensor, kernel: Tensor, side: int) -> int:
    """How many tiles of that side `x` has; none if they do not fit it, or do not suit the kernel."""
    batch, _, height, width = x.shape
    if kernel.shape[2:] != (3, 3) or min(kernel.shape[:2]) < _NARROWEST or height % side or width % side:
        return 0
    return batch * height * width // side**2


class Tiling:
    """Equal parts of at least `at_once` tiles. Transformed, a part is (tiles, positions, channels)."""

    def __init__(self, shape: torch.Size, side: int, at_once: int) -> None:
        self.batch, _, self.height, self.width = shape
        rows, columns = self.height // side, self.width // side
        items = _divisor(self.batch, at_once / (rows * columns))
        self.part = Part(side, items, _divisor(rows, at_once / columns), columns)
        self.tiles, self.positions = math.prod(self.part[1:]), (side + 2) ** 2

    def places(self) -> Iterator[tuple[slice, slice]]:
        """The items and the rows of pixels of each part."""
        band = self.part.rows * self.part.side
        for first in range(0, self.batch, self.part.items):
            for top in range(0, self.height, band):
                yield slice(first, first + self.part.items), slice(top, top + band)

    def empty(self, like: Tensor, channels: int) -> Tensor:
        shape = self.batch, channels, self.height, self.width
        return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)

    def read(self, x: Tensor, items: slice, rows: slice) -> Tensor:
        transform = input_transform(self.part, rows.start == 0, rows.stop == self.height)
        pixels = x[items, :, max(rows.start - 1, 0) : rows.stop + 1].permute(0, 2, 3, 1)
        return transform(pixels).view(self.tiles, self.positions, -1)

    def read_as_output(self, x: Tensor, items: slice, rows: slice) -> Tensor:
        pixels = x[items, :, rows].permute(0, 2, 3, 1)
        return transposed_output_transform(self.part)(pixels).view(self.tiles, self.positions, -1)

    def write(self, products: Tensor, output: Tensor, items: slice, rows: slice) -> None:
        positions_first = not products.is_contiguous()
        transform = output_transform(self.part, positions_first)
        pixels = output[items, :, rows].permute(0, 2, 3, 1)
        pixels.copy_(transform(products.transpose(0, 1) if positions_first else products).view_as(pixels))


def _divisor(whole: int, at_least: float) -> int:
    return next(n for n in range(min(math.ceil(at_least), whole), whole + 1) if whole % n == 0)
