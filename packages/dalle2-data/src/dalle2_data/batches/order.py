"""The order of an epoch, each rank's share of it and the splits, computed without listing all samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from diffusion_core.errors import InputError

from ..store import Block

MIXED_BLOCKS = 4
# The blocks being read, those fetched ahead, and those of a held-out split.
OPEN_PARTS = 3 * MIXED_BLOCKS

Spans = list[tuple[int, int]]
"""Ranges (start, stop) of positions in an epoch."""
Split = tuple[list[Block], list[Block]]
"""What is kept, and what is held out."""


def as_rows(block: Block) -> np.ndarray:
    return np.arange(block.start, block.stop) if isinstance(block, range) else block


def in_pieces(blocks: Sequence[Block], size: int) -> list[Block]:
    return [block[start : start + size] for block in blocks for start in range(0, len(block), size)]


class Order:
    """Maps each position of an epoch to a row.

    The blocks are shuffled, then the rows within each window of `mix` blocks. A run of positions
    therefore touches only a few files, and any position is reached without reading those before it.
    With `seed=None` the rows keep their stored order; with `mix=0` only the blocks move. An epoch goes
    through the blocks `laps` times.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        seed: Sequence[int] | None = None,
        mix: int = MIXED_BLOCKS,
        laps: int = 1,
        shuffle_blocks: bool = True,
    ) -> None:
        self.blocks, self._row_seed = blocks, seed if mix else None
        width = 1 if self._row_seed is None else mix
        self.windows: list[list[Block]] = []
        for lap in range(laps):
            order = np.arange(len(blocks))
            if seed is not None and shuffle_blocks:
                np.random.default_rng([*seed, 0, lap]).shuffle(order)
            self.windows += [
                [blocks[i] for i in order[at : at + width]] for at in range(0, len(order), width)
            ]
        self.starts = np.cumsum([0, *(sum(map(len, window)) for window in self.windows)])
        self._current: tuple[int, np.ndarray] = (-1, np.empty(0, np.int64))

    def window_at(self, position: int) -> int:
        return int(np.searchsorted(self.starts, position, side="right")) - 1

    def rows(self, spans: Spans) -> np.ndarray:
        pieces = [np.empty(0, np.int64)]
        for start, stop in spans:
            while start < stop:
                window = self.window_at(start)
                offset = self.starts[window]
                pieces.append(self._window_rows(window)[start - offset : stop - offset])
                start += len(pieces[-1])
        return np.concatenate(pieces)

    def _window_rows(self, window: int) -> np.ndarray:
        if self._current[0] != window:
            rows = np.concatenate([as_rows(block) for block in self.windows[window]])
            if self._row_seed is not None:
                np.random.default_rng([*self._row_seed, 1, window]).shuffle(rows)
            self._current = (window, rows)
        return self._current[1]


def length(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)


def cut(spans: Spans, begin: int, end: int) -> Spans:
    """The slice [begin:end] of the positions that `spans` list."""
    pieces = []
    for start, stop in spans:
        if max(begin, 0) < min(end, stop - start):
            pieces.append((start + max(begin, 0), min(start + end, stop)))
        begin, end = begin - (stop - start), end - (stop - start)
    return pieces


@dataclass(frozen=True)
class Share:
    """The part that one process has in reading a data set."""

    batch_size: int = 1
    rank: int = 0
    world_size: int = 1
    workers: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in {"batch_size": 1, "workers": 0, "seed": 0}.items():
            if getattr(self, name) < least:
                raise InputError(f"{name} is {getattr(self, name)}, but must be at least {least}.")
        if not 0 <= self.rank < self.world_size:
            raise InputError(
                f"rank is {self.rank}, but must be at least 0 and below world_size ({self.world_size})."
            )

    @property
    def step_size(self) -> int:
        """The samples in one batch of every rank."""
        return self.batch_size * self.world_size

    def batches(self, count: int) -> Spans:
        """This rank's batches in a pass over `count` positions. All ranks get the same number if possible."""
        start, stop = count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size
        batches = min(math.ceil(count / self.step_size), stop - start)
        # A rank with one sample fewer shortens an earlier batch, so that its last batch is not empty.
        starts = [min(start + i * self.batch_size, stop - (batches - i)) for i in range(batches)]
        return list(pairwise([*starts, stop]))


def hold_out(
    blocks: Sequence[Block], count: int, images_at: Callable[[Block], np.ndarray | None] = lambda _: None
) -> Split:
    """Take `count` rows from a few blocks, so that reading them opens few files.

    They are a block's last rows, or those of random images where `images_at` numbers the images.
    """
    order = np.random.default_rng(0).permutation(len(blocks))
    totals = np.cumsum([len(blocks[i]) for i in order])
    needed = int(np.searchsorted(totals, count)) + 1
    chosen_totals = totals[: max(MIXED_BLOCKS, needed)].tolist()
    # Each chosen block gives in proportion to its size. Rounding the running total makes the sum exact.
    shares = np.diff([0, *(total * count // chosen_totals[-1] for total in chosen_totals)])
    taken = dict(zip(order.tolist(), shares.tolist(), strict=False))
    kept, held = [], []
    for i, block in enumerate(blocks):
        edge = len(block) - taken.get(i, 0)
        if 0 < edge < len(block) and (images := images_at(block)) is not None:
            (rest,), (out,) = hold_out_images(block, images, taken[i])
        else:
            rest, out = block[:edge], block[edge:]
        kept.append(rest)
        held.append(out)
    return list(filter(len, kept)), list(filter(len, held))


def hold_out_images(block: Block, image_of_each: np.ndarray, count: int) -> Split:
    """Hold out all rows of random images until there are at least `count`. One image is always kept."""
    rows = as_rows(block)
    images, numbers, sizes = np.unique(image_of_each, return_inverse=True, return_counts=True)
    order = np.random.default_rng(0).permutation(len(images))
    needed = int(np.searchsorted(np.cumsum([0, *sizes[order]]), count))
    is_held = np.isin(numbers, order[: min(needed, len(images) - 1)])
    return [rows[~is_held]], [rows[is_held]]
