"""Winograd's linear maps between pixels and tiles, applied in parts that stay in the cache."""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import TensorMap

# Where the polynomials are evaluated, besides infinity, for each side of an output tile.
# These round least in fp32 (Barabasz et al., 2020).
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
_OUTSIDE = -1  # The number of a pixel in the zero padding.


class Tiling(NamedTuple):
    """The tiles that are transformed at once: those of several small images, or a band of a large one."""

    side: int
    items: int
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: torch.Size, side: int, at_once: int) -> "Tiling":
        """Cut feature maps of that shape into equal parts of at least `at_once` tiles."""
        rows, columns = shape[2] // side, shape[3] // side
        items = _divisor(shape[0], at_once / (rows * columns))
        return cls(side, items, _divisor(rows, at_once / columns), columns)

    @property
    def tiles(self) -> int:
        return self.items * self.rows * self.columns

    def read(self, x: Tensor, margin: int = 1) -> Iterator[Tensor]:
        """Each part as (tiles, positions, channels). Without a margin, `x` is transformed as an output."""
        for items, top, bottom in self._places(x):
            down, across = _to_tiles(self, margin, top == 0, bottom == x.shape[2])
            pixels = x[items, :, max(top - margin, 0) : bottom + margin].permute(0, 2, 3, 1)
            yield across(down(pixels)).view(self.tiles, -1, x.shape[1])

    def map(self, multiply: TensorMap, x: Tensor, channels: int) -> Tensor:
        """`multiply` takes each part as an image of one row, whose pixels are the transformed tiles."""
        output = x.new_empty(len(x), *x.shape[2:], channels)
        down, across = _to_pixels(self)
        for (items, top, bottom), tiles in zip(self._places(x), self.read(x), strict=True):
            products = multiply(tiles.view(1, 1, self.tiles, -1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
            pixels = across(down(products.view(-1, channels)))
            output[items, top:bottom] = pixels.view(self.items, bottom - top, -1, channels)
        return output.permute(0, 3, 1, 2).detach()  # Autograd forbids changing a view in place later.

    def _places(self, x: Tensor) -> Iterator[tuple[slice, int, int]]:
        band = self.rows * self.side
        for first in range(0, len(x), self.items):
            for top in range(0, x.shape[2], band):
                yield slice(first, first + self.items), top, top + band


class _Mix:
    """Applies `matrix`, (outputs, n), to each of the `windows`, (..., n), of numbered rows.

    An embedding bag does so straight from the image: nothing is padded or copied, and zeros cost nothing.
    """

    def __init__(self, matrix: Tensor, windows: Tensor) -> None:
        sources, weights = torch.broadcast_tensors(windows[..., None, :], matrix.float())
        used = (sources != _OUTSIDE) & (weights.abs() > 1e-9)
        self.sources, self.weights = sources[used].int(), weights[used]
        self.starts = F.pad(used.sum(-1).flatten().cumsum(0), (1, 0)).int()
        self.numbers = _numbered(*used.shape[:-1])  # Of the rows that come out.

    def __call__(self, x: Tensor) -> Tensor:
        bags = self.sources, x.flatten(0, -2).contiguous(), self.starts
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=self.weights, include_last_offset=True)


@cache
def kernel_transform(side: int) -> Tensor:
    """The matrix, (positions, 9), that transforms a flattened 3x3 kernel."""
    matrix = _toom_cook(side)[0]
    return torch.kron(matrix, matrix).float()


@lru_cache(maxsize=128)
def _to_tiles(tiling: Tiling, margin: int, at_top: bool, at_bottom: bool) -> tuple[_Mix, _Mix]:
    """A part's pixels, with the margin above and below unless it is at an edge -> (tiles, positions)."""
    side, items, rows, columns = tiling
    matrix, window = _toom_cook(side)[1] if margin else _toom_cook(side)[2].T, side + 2 * margin
    above, below = margin * at_top, margin * at_bottom
    pixels = _numbered(items, rows * side + 2 * margin - above - below, columns * side)
    down = _Mix(matrix, F.pad(pixels, (0, 0, above, below), value=_OUTSIDE).unfold(1, window, side))
    padded = F.pad(down.numbers, (0, 0, margin, margin), value=_OUTSIDE)
    return down, _Mix(matrix, padded.unfold(2, window, side))


@lru_cache(maxsize=64)
def _to_pixels(tiling: Tiling) -> tuple[_Mix, _Mix]:
    """(tiles, positions) -> a part's pixels."""
    matrix = _toom_cook(tiling.side)[2]
    down = _Mix(matrix, _numbered(*tiling[1:], tiling.side + 2, tiling.side + 2).mT)
    return down, _Mix(matrix, down.numbers.movedim(-1, 2))


def _toom_cook(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices for the kernel, the input and the output. They are transposed, so as to correlate."""
    points = torch.tensor(_POINTS[side], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]
        return torch.cat((torch.linalg.vander(points, N=terms), at_infinity))

    return evaluation(3), evaluation(side + 2).inverse().T, evaluation(side).T


def _numbered(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


def _divisor(whole: int, at_least: float) -> int:
    return next(n for n in range(min(math.ceil(at_least), whole), whole + 1) if whole % n == 0)
