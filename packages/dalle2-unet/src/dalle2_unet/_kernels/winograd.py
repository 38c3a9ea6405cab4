"""3x3 convolutions in a quarter of the multiplications, on a CPU in fp32 (Lavin and Gray, 2016).

The tiles and the kernel are transformed so that convolving them is one matrix product per position in a tile.
"""

import math
from collections.abc import Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv2d_input, conv2d_weight

from diffusion_core._kernels import kernels_apply

from . import TensorMap, packed

_NARROWEST = 64  # In narrower layers the transforms cost what they save.
_TILES_AT_ONCE = 64  # Few enough to stay in the cache, and enough to pay for reading the kernel.
_TILES_IN_ALL = 1024  # Transforming a kernel takes as long as a few hundred tiles save, and much memory.
_STREAMED_TILES, _STREAMED_CHANNELS = range(32, _TILES_IN_ALL), 160
_FEWEST_TRAINING_TILES = 128
_TRAINING_TILES = 4, 512  # Their side, and how many are transformed at once.
# The kernel's gradient comes from MKL, which leaves AVX-512 unused on AMD, unlike a plain convolution.
_TRAINING_GAINS = torch.backends.cpu.get_cpu_capability() == "AVX2"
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


def streaming_side(layer: nn.Conv2d, x: Tensor) -> int | None:
    """The side of the tile for `streamed`, if the kernel is so much larger than the tiles that it pays."""
    sides = (4, 2) if _width(layer) >= 512 else (4,) if _width(layer) >= 256 else ()
    return next((side for side in sides if _tile_count(layer, x, side) in _STREAMED_TILES), None)


def streamed(kernel: Tensor, bias: Tensor, x: Tensor, side: int) -> Tensor:
    """The convolution by a wide kernel that is not kept. It is transformed by slices, never whole."""
    tiling, transform = Tiling.of(x.shape, side, _TILES_IN_ALL), kernel_transform(side)
    positions, (width_out, width_in) = len(transform), kernel.shape[:2]

    def multiply(row: Tensor) -> Tensor:
        tiles = row.permute(0, 2, 3, 1).view(-1, positions, width_in).transpose(0, 1)
        products = x.new_empty(tiling.tiles, positions, width_out)
        memory = x.new_empty(positions * _STREAMED_CHANNELS * width_in)
        for part, place in zip(
            kernel.split(_STREAMED_CHANNELS), products.split(_STREAMED_CHANNELS, 2), strict=True
        ):
            transformed = memory[: positions * len(part) * width_in].view(positions, -1)
            torch.mm(transform, part.reshape(-1, 9).T, out=transformed)
            place.copy_((tiles @ transformed.view(positions, -1, width_in).mT).transpose(0, 1))
        products[:, side + 3] += bias  # At position (1, 1), as in `prepared`.
        return products.view(1, 1, tiling.tiles, -1).permute(0, 3, 1, 2)

    return tiling.map(multiply, x, width_out)


class WinogradConvolution(torch.autograd.Function):
    """For a kernel that changes at every step. Like torch's own, it keeps only its input for backward."""

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return prepared(kernel, bias, x.shape, *_TRAINING_TILES)(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        x, kernel = ctx.saved_tensors
        grad_bias = grad.sum((0, 2, 3))
        if torch.is_grad_enabled() or not kernels_apply(grad):
            grad_x = conv2d_input(x.shape, kernel, grad, padding=1)
            return grad_x, conv2d_weight(x, kernel.shape, grad, padding=1), grad_bias
        mirrored, tiling = kernel.flip(2, 3).transpose(0, 1), Tiling.of(x.shape, *_TRAINING_TILES)
        grad_x = prepared(mirrored, x.new_zeros(x.shape[1]), grad.shape, *_TRAINING_TILES)(grad)
        if not ctx.needs_input_grad[1]:
            return grad_x, None, grad_bias
        transform = kernel_transform(tiling.side)
        grad_transformed = kernel.new_zeros(len(transform), *kernel.shape[:2])
        for outputs, inputs in zip(tiling.read(grad, margin=0), tiling.read(x), strict=True):
            grad_transformed.baddbmm_(outputs.permute(1, 2, 0), inputs.transpose(0, 1))
        return grad_x, (grad_transformed.flatten(1).T @ transform).view(kernel.shape), grad_bias
