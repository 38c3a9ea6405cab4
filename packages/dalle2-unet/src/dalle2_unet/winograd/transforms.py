"""The linear maps between pixels and transformed tiles. They act on tensors with one row per position."""

import math
from functools import cache, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Where the polynomials are evaluated, besides infinity, for each side of an output tile.
# These round least in fp32 (Barabasz et al., 2020).
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
_OUTSIDE = -1  # The number of a pixel in the zero padding.


class Part(NamedTuple):
    """The tiles that are transformed at once: those of several small pictures, or a band of a large one."""

    side: int
    items: int
    rows: int
    columns: int


class _Mix:
    """Applies `matrix`, (outputs, n), to each of the `windows`, (..., n), of numbered rows.

    An embedding bag does so straight from the picture: nothing is padded or copied, and zeros cost nothing.
    """

    def __init__(self, matrix: Tensor, windows: Tensor) -> None:
        sources, weights = torch.broadcast_tensors(windows[..., None, :], matrix.float())
        used = (sources != _OUTSIDE) & (weights.abs() > 1e-9)
        self.sources, self.weights = sources[used].int(), weights[used]
        self.starts = F.pad(used.sum(-1).flatten().cumsum(0), (1, 0)).int()
        self.numbers = _numbered(*used.shape[:-1])  # Of the rows that come out.

    def __call__(self, x: Tensor) -> Tensor:
        bags = self.sources, x, self.starts
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=self.weights, include_last_offset=True)


class Transform(NamedTuple):
    down: _Mix
    across: _Mix

    def __call__(self, x: Tensor) -> Tensor:
        return self.across(self.down(x.flatten(0, -2).contiguous()))


@cache
def kernel_transform(side: int) -> Tensor:
    """(positions, 9)."""
    matrix = _toom_cook(side)[0]
    return torch.kron(matrix, matrix).float()


def transformed_kernel(kernel: Tensor, side: int) -> Tensor:
    """(out, in, 3, 3) -> (positions, out, in)."""
    return (kernel_transform(side) @ kernel.reshape(-1, 9).T).view(-1, *kernel.shape[:2])


@lru_cache(maxsize=64)
def input_transform(part: Part, at_top: bool, at_bottom: bool) -> Transform:
    """The part's pixels, with the rows above and below unless it is at an edge -> (tiles, positions)."""
    side, matrix = part.side, _toom_cook(part.side)[1]
    pixels = _numbered(part.items, part.rows * side + 2 - at_top - at_bottom, part.columns * side)
    padded = F.pad(pixels, (0, 0, int(at_top), int(at_bottom)), value=_OUTSIDE)
    down = _Mix(matrix, padded.unfold(1, side + 2, side))
    padded = F.pad(down.numbers, (0, 0, 1, 1), value=_OUTSIDE)
    return Transform(down, _Mix(matrix, padded.unfold(2, side + 2, side)))


@lru_cache(maxsize=64)
def output_transform(part: Part, positions_first: bool) -> Transform:
    """(tiles, positions), or (positions, tiles) -> the part's pixels."""
    matrix, tiles, positions = _toom_cook(part.side)[2], part[1:], (part.side + 2,) * 2
    if positions_first:
        products = _numbered(*positions, *tiles).movedim((0, 1), (3, 4))
    else:
        products = _numbered(*tiles, *positions)
    down = _Mix(matrix, products.mT)
    return Transform(down, _Mix(matrix, down.numbers.movedim(-1, 2)))


@lru_cache(maxsize=64)
def transposed_output_transform(part: Part) -> Transform:
    """The part's pixels -> (tiles, positions)."""
    side, matrix = part.side, _toom_cook(part.side)[2].T
    down = _Mix(matrix, _numbered(part.items, part.rows * side, part.columns * side).unfold(1, side, side))
    return Transform(down, _Mix(matrix, down.numbers.unfold(2, side, side)))


def _toom_cook(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """For the kernel, the input and the output: evaluate, multiply, interpolate; transposed, to correlate."""
    points = torch.tensor(_POINTS[side], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]
        return torch.cat((torch.linalg.vander(points, N=terms), at_infinity))

    return evaluation(3), evaluation(side + 2).inverse().T, evaluation(side).T


def _numbered(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)
