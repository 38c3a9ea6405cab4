"""A 3x3 convolution in a quarter of the multiplications, for sampling on a CPU (Lavin and Gray, 2016)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# Where the polynomials are evaluated, besides infinity, for each side of an output tile.
# These round least in fp32 (Barabasz et al., 2020).
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
_NARROWEST = 128  # In narrower layers the transforms cost what they save.
_TILES_AT_ONCE = 64  # Few enough to stay in the cache, and enough to pay for reading the kernel.
_TILES_IN_ALL = 1024  # Transforming a kernel takes as long as a few hundred tiles save, and much memory.


def tile_side(x: Tensor, kernel: Tensor, passes: int) -> int | None:
    """The output tile that pays, if any: its larger kernel must serve enough tiles, at once and in all."""
    if kernel.shape[2:] != (3, 3) or min(kernel.shape[:2]) < _NARROWEST:
        return None
    batch, _, height, width = x.shape
    fits = (side for side in (4, 2) if not height % side and not width % side)
    fewest = max(_TILES_AT_ONCE, _TILES_IN_ALL / passes)
    return next((side for side in fits if batch * height * width >= fewest * side**2), None)


class WinogradKernel:
    """Tiles and kernel are transformed so that convolving them is one matrix product per tile position."""

    def __init__(self, kernel: Tensor, bias: Tensor, side: int, shape: torch.Size) -> None:
        self.side, self.bias = side, bias
        # Several small pictures go together, or bands of a large one. Packing is for one size of part.
        rows, columns = shape[2] // side, shape[3] // side
        self.items = _divisor(shape[0], _TILES_AT_ONCE / (rows * columns))
        self.rows = _divisor(rows, _TILES_AT_ONCE / columns)
        to_kernel, self.to_input, self.to_output = _transforms(side)
        transformed = (to_kernel @ kernel.reshape(-1, 9).T).view(-1, kernel.shape[1], 1, 1)
        # A grouped 1x1 convolution makes all the products in one call.
        self.geometry = (0, 0), (1, 1), (1, 1), (side + 2) ** 2
        size = (1, len(to_kernel) * kernel.shape[1], 1, self.items * self.rows * columns)
        self.packed = torch.ops.mkldnn._reorder_convolution_weight(transformed, *self.geometry, size)

    def __call__(self, x: Tensor) -> Tensor:
        side, (batch, _, height, width) = self.side, x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
        output = x.new_empty(batch, height, width, len(self.bias))
        # Views of both as (batch, tile rows, tile columns, rows, columns, channels).
        tiles = padded.unfold(1, side + 2, side).unfold(2, side + 2, side).movedim(3, -1)
        results = output.unfold(1, side, side).unfold(2, side, side).movedim(3, -1)
        for part, result in zip(self._parts(tiles), self._parts(results), strict=True):
            torch.add(self._convolve(part.flatten(3, 4).flatten(0, 2)).view_as(result), self.bias, out=result)
        return output.permute(0, 3, 1, 2)

    def _convolve(self, tiles: Tensor) -> Tensor:
        """(tiles, input positions, channels) -> (tiles, output positions, channels)."""
        count, positions, _ = tiles.shape
        tiles = torch.bmm(self.to_input.expand(count, -1, -1), tiles)
        row = tiles.view(1, 1, count, -1).permute(0, 3, 1, 2)
        row = torch.ops.mkldnn._convolution_pointwise(row, self.packed, None, *self.geometry, "none", [], "")
        return torch.bmm(
            self.to_output.expand(count, -1, -1), row.permute(0, 2, 3, 1).view(count, positions, -1)
        )

    def _parts(self, tiles: Tensor) -> list[Tensor]:
        return [band for items in tiles.split(self.items) for band in items.split(self.rows, dim=1)]


def _divisor(whole: int, at_least: float) -> int:
    return next(n for n in range(min(math.ceil(at_least), whole), whole + 1) if whole % n == 0)


def _transforms(side: int) -> list[Tensor]:
    """Toom-Cook: evaluate at the points, multiply, interpolate; transposed, to correlate; and in 2-D."""
    points = torch.tensor(_POINTS[side], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]
        return torch.cat((torch.linalg.vander(points, N=terms), at_infinity))

    matrices = evaluation(3), evaluation(side + 2).inverse().T, evaluation(side).T
    return [torch.kron(m.contiguous(), m.contiguous()).float() for m in matrices]
