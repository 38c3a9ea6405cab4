"""Setting samples aside, the same ones every time."""

from collections.abc import Sequence

import numpy as np

from ..store import Block
from .order import MIXED_BLOCKS, as_rows

Split = tuple[list[Block], list[Block]]
"""What is kept, and what is held out."""


def hold_out(blocks: Sequence[Block], count: int) -> Split:
    """Take `count` rows from the ends of a few blocks, so that reading them opens few files."""
    order = np.random.default_rng(0).permutation(len(blocks))
    totals = np.cumsum([len(blocks[i]) for i in order])
    needed = int(np.searchsorted(totals, count)) + 1
    chosen_totals = totals[: max(MIXED_BLOCKS, needed)].tolist()
    # Each chosen block gives in proportion to its size. Rounding the running total makes the sum exact.
    shares = np.diff([0, *(total * count // chosen_totals[-1] for total in chosen_totals)])
    taken = dict(zip(order.tolist(), shares.tolist(), strict=False))
    edges = [len(block) - taken.get(i, 0) for i, block in enumerate(blocks)]
    kept = [block[:edge] for block, edge in zip(blocks, edges, strict=True) if edge]
    held = [block[edge:] for block, edge in zip(blocks, edges, strict=True) if edge < len(block)]
    return kept, held


def hold_out_images(block: Block, image_of_row: np.ndarray, count: int) -> Split:
    """Hold out all rows of random images until there are at least `count`. One image is always kept."""
    rows = as_rows(block)
    images, numbers, sizes = np.unique(image_of_row[rows], return_inverse=True, return_counts=True)
    order = np.random.default_rng(0).permutation(len(images))
    needed = int(np.searchsorted(np.cumsum([0, *sizes[order]]), count))
    is_held = np.isin(numbers, order[: min(needed, len(images) - 1)])
    return [rows[~is_held]], [rows[is_held]]
