"""The transforms of Winograd's algorithm: from pixels to overlapping tiles, back again, and of a kernel."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Where the polynomials are evaluated, besides infinity, for each side of an output tile.
# These round least in fp32 (Barabasz et al., 2020).
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
_OUTSIDE = -1  # The number of a pixel in the zero padding.


class Tiling(NamedTuple):
    """The tiles that are transformed at once: those of several small images, or a band of a large one.

    Such a part is (positions, tiles, channels) if `by_position`, and otherwise (tiles, positions, channels).
    """

    side: int
    items: int
    rows: int
    columns: int
    by_position: bool

    @classmethod
    def of(cls, shape: torch.Size, side: int, at_once: int, by_position: bool = True) -> "Tiling":
        """Cut feature maps of that shape into equal parts of at least `at_once` tiles."""
        rows, columns = shape[2] // side, shape[3] // side
        items = _divisor(shape[0], at_once / (rows * columns))
        return cls(side, items, _divisor(rows, at_once / columns), columns, by_position)

    @property
    def tiles(self) -> int:
        return self.items * self.rows * self.columns

    def read(self, x: Tensor, margin: int = 1) -> Iterator[Tensor]:
        """Each part of `x`. Without a margin, this is the transpose of `write`."""
        shape = (-1, self.tiles) if self.by_position else (self.tiles, -1)
        for place, down, across in self._parts(x.shape, margin):
            yield across(down(x.permute(0, 2, 3, 1)[place])).view(*shape, x.shape[1])

    def write(self, parts: Iterable[Tensor], shape: tuple[int, ...], margin: int = 0) -> Tensor:
        """The feature map that these products make. With a margin, this is the transpose of `read`."""
        batch, channels, height, width = shape
        overlap = margin and self.rows * self.side < height
        output = torch.empty(0)
        for (place, down, across), part in zip(self._parts(shape, margin), parts, strict=True):
            pixels = down.transposed(across.transposed(part)).view(self.items, -1, width, channels)
            if pixels.shape[:2] == (batch, height) and not overlap:
                output = pixels
                continue
            if not output.numel():
                output = (part.new_zeros if overlap else part.new_empty)(batch, height, width, channels)
            (Tensor.add_ if overlap else Tensor.copy_)(output[place], pixels)
        return output.permute(0, 3, 1, 2).detach()  # Autograd forbids changing a view in place later.

    def _parts(
        self, shape: tuple[int, ...], margin: int
    ) -> Iterator[tuple[tuple[slice, slice], "_Mix", "_Mix"]]:
        """Each part's items and rows of pixels, and its transforms."""
        band = self.rows * self.side
        for first in range(0, shape[0], self.items):
            for top in range(0, shape[2], band):
                place = slice(first, first + self.items), slice(max(top - margin, 0), top + band + margin)
                yield place, *_to_tiles(self, margin, top == 0, top + band == shape[2])


class _Mix:
    """A sparse matrix that mixes rows of channels.

    An embedding bag does so straight from the image: nothing is padded or copied, and zeros cost nothing.
    """

    def __init__(self, targets: Tensor, sources: Tensor, weights: Tensor) -> None:
        targets, order = targets.sort(stable=True)
        self.sources, self.weights = sources[order].int(), weights[order]
        self.starts = F.pad(targets.bincount().cumsum(0), (1, 0)).int()

    @classmethod
    def of(cls, matrix: Tensor, windows: Tensor, targets: Tensor) -> "_Mix":
        """Applies `matrix`, (m, n), to the rows numbered `windows`, (..., n), to give `targets`, (..., m)."""
        entries = torch.broadcast_tensors(targets[..., None], windows[..., None, :], matrix.float())
        used = (entries[1] != _OUTSIDE) & (entries[2].abs() > 1e-9)
        return cls(*(each[used] for each in entries))

    @cached_property
    def transposed(self) -> "_Mix":
        return _Mix(self.sources, torch.repeat_interleave(self.starts.diff()), self.weights)

    def __call__(self, x: Tensor) -> Tensor:
        bags = self.sources, x.detach().flatten(0, -2).contiguous(), self.starts
        return F.embedding_bag(*bags, mode="sum", per_sample_weights=self.weights, include_last_offset=True)


@lru_cache(maxsize=192)
def _to_tiles(tiling: Tiling, margin: int, at_top: bool, at_bottom: bool) -> tuple[_Mix, _Mix]:
    """From a part's pixels, with a margin above and below except at an edge: down, and then across."""
    side, items, rows, columns, by_position = tiling
    matrix, window = _toom_cook(side)[1] if margin else _toom_cook(side)[2].T, side + 2 * margin
    above, below, size = margin * at_top, margin * at_bottom, side + 2
    pixels = _numbered(items, rows * side + 2 * margin - above - below, columns * side)
    halfway = _numbered(items, rows, size, columns * side)
    tiles = _numbered(items, rows, columns, size, size)
    if by_position:
        tiles = _numbered(size, size, items, rows, columns).permute(2, 3, 4, 0, 1)
    down = F.pad(pixels, (0, 0, above, below), value=_OUTSIDE).unfold(1, window, side)
    across = F.pad(halfway, (margin, margin), value=_OUTSIDE).unfold(3, window, side)
    return _Mix.of(matrix, down, halfway.mT), _Mix.of(matrix, across, tiles.transpose(2, 3))


def transform_kernel(kernel: Tensor, side: int, scratch: Tensor | None = None) -> Tensor:
    """(out, in, 3, 3) -> (positions, out, in). It is written into `scratch`, which grows as needed."""
    matrix, flat = kernel_matrix(side), kernel.reshape(-1, 9)
    out = None if scratch is None else scratch.resize_(len(matrix), len(flat))
    return torch.mm(matrix, flat.T, out=out).view(-1, *kernel.shape[:2])


@cache
def kernel_matrix(side: int) -> Tensor:
    """The matrix, (positions, 9), that transforms a flattened 3x3 kernel."""
    matrix = _toom_cook(side)[0]
    return torch.kron(matrix, matrix).float()


def _toom_cook(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """The matrices for the kernel, the input and the output. They are transposed, so as to correlate."""
    points = torch.tensor(_POINTS[side], dtype=torch.float64, device="cpu")

    def evaluation(terms: int) -> Tensor:
        at_infinity = torch.eye(terms, dtype=torch.float64, device="cpu")[-1:]
        return torch.cat((torch.linalg.vander(points, N=terms), at_infinity))

    return evaluation(3), evaluation(side + 2).inverse().T, evaluation(side).T


def _numbered(*shape: int) -> Tensor:
    return torch.arange(math.prod(shape), device="cpu").view(shape)


@lru_cache(maxsize=256)
def _divisor(whole: int, at_least: float) -> int:
    return next(n for n in range(min(math.ceil(at_least), whole), whole + 1) if whole % n == 0)
