"""The order of an epoch, and its division among ranks and splits, in memory that no data set outgrows."""

from collections.abc import Sequence

import numpy as np

from ..store import Block

MIXED_BLOCKS = 4
# The blocks being read, those fetched ahead, and those of a held-out split.
OPEN_PARTS = 3 * MIXED_BLOCKS

Spans = list[tuple[int, int]]


def as_rows(block: Block) -> np.ndarray:
    return np.arange(block.start, block.stop) if isinstance(block, range) else block


class Order:
    """Maps each position of an epoch to a row.

    The blocks are shuffled, then the rows within each window of `mix` blocks. A run of positions
    therefore touches only a few files, and any position is reached without reading those before it.
    With `seed=None` the rows keep their stored order; with `mix=0` only the blocks move.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        seed: Sequence[int] | None = None,
        mix: int = MIXED_BLOCKS,
        laps: int = 1,
        shuffle_blocks: bool = True,
    ) -> None:
        self._row_seed = seed if mix else None
        width = max(mix, 1) if seed is not None else 1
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

    def __len__(self) -> int:
        return int(self.starts[-1])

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


def even_batches(count: int, batch_size: int, rank: int, world_size: int) -> Spans:
    """This rank's batches of a pass over all `count` positions. Every rank gets as many, where it can."""
    start, stop = count * rank // world_size, count * (rank + 1) // world_size
    batches = min(-(-count // (world_size * batch_size)), stop - start)
    edges = [min(start + i * batch_size, stop - (batches - i)) for i in range(batches)] + [stop]
    return [(edges[i], edges[i + 1]) for i in range(batches)]


def hold_out(blocks: Sequence[Block], count: int) -> tuple[list[Block], list[Block]]:
    """Set `count` rows aside from the ends of a few blocks, so that reading them opens few files."""
    order = np.random.default_rng(0).permutation(len(blocks))
    totals = np.cumsum([len(blocks[i]) for i in order])
    chosen = min(len(blocks), max(MIXED_BLOCKS, int(np.searchsorted(totals, count)) + 1))
    shares = np.diff([0, *(int(total) * count // int(totals[chosen - 1]) for total in totals[:chosen])])
    taken = dict(zip(order.tolist(), shares.tolist(), strict=False))
    edges = [len(block) - taken.get(i, 0) for i, block in enumerate(blocks)]
    kept = [block[:edge] for block, edge in zip(blocks, edges, strict=True) if edge]
    return kept, [block[edge:] for block, edge in zip(blocks, edges, strict=True) if edge < len(block)]


def hold_out_pictures(
    rows: np.ndarray, picture_of_row: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Set aside the rows of random pictures, `count` or the next few more; one picture always stays."""
    pictures, numbers, sizes = np.unique(picture_of_row[rows], return_inverse=True, return_counts=True)
    order = np.random.default_rng(0).permutation(len(pictures))
    chosen = int(np.searchsorted(np.cumsum([0, *sizes[order]]), count))
    held = np.isin(numbers, order[: min(chosen, len(pictures) - 1)])
    return rows[~held], rows[held]
