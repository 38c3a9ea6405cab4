"""Endless training batches that are a pure function of the seed and the position."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.versions import check_stamp

from ..store import Block, Sample, Store
from .delivery import Delivery, Load
from .loading import Batch, Loader
from .order import MIXED_BLOCKS, Order, Share, Spans, cut, length

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_REDRAWS, NEARBY_REDRAWS = 1000, 20


@dataclass(frozen=True)
class Position:
    epoch: int
    spans: Spans
    """The positions of the epoch that are shared among the ranks."""
    steps: int = 0
    """The number of batches read from `spans`."""
    batches: int = 0
    """The number of batches read since the start of training."""


class Stream:
    """What `Source.stream` returns: full batches without end. Each rank reads its own stretch of an epoch.

    Iterating goes on from the position reached, or from the one loaded before the iteration began.
    """

    def __init__(
        self, loader: Loader, blocks: Sequence[Block], fingerprint: str, share: Share, delivery: Delivery
    ) -> None:
        self._delivery = delivery
        self._loader, self._blocks, self._fingerprint, self._share = loader, blocks, fingerprint, share
        count = sum(map(len, blocks))
        # If the data is smaller than the batches of one step, an epoch repeats it several times.
        self._laps = math.ceil(share.step_size / count)
        self._epoch_length = count * self._laps
        self._position = Position(0, [(0, self._epoch_length)])

    @property
    def batches_per_epoch(self) -> int:
        return self._epoch_length // self._share.step_size

    def __iter__(self) -> Iterator[Batch]:
        loads = self._loads(self._position)
        with closing(self._delivery.batches(loads, self._loader, self._share.batch_size)) as loaded:
            for batch, position in loaded:
                self._position = position
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank: the epoch, and the positions in it that no rank has read yet."""
        position, ranks = self._position, self._share.world_size
        spans, done = position.spans, position.steps * self._share.batch_size
        stretch = self._stretch(spans)
        left = [cut(spans, rank * stretch + done, (rank + 1) * stretch) for rank in range(ranks)]
        left.append(cut(spans, ranks * stretch, length(spans)))
        return {
            "format_version": FORMAT_VERSION,
            "data": self._fingerprint,
            "seed": self._share.seed,
            "batches": position.batches,
            "epoch": position.epoch,
            "remaining": [list(span) for part in left for span in part],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from `state`. The number of ranks and the batch size may differ from the saved ones."""
        check_stamp(state, FORMAT_VERSION, "The saved data position")
        if state["data"] != self._fingerprint:
            raise CheckpointError(
                "The saved data position belongs to other data, or to another split of it. "
                "Restore the data, or start a new run."
            )
        if state["seed"] != self._share.seed:
            raise CheckpointError(
                f"The saved data position has seed {state['seed']}, not {self._share.seed}. "
                "Resume with that seed."
            )
        end = self._epoch_length  # A smaller step may need fewer laps.
        spans = [(start, min(stop, end)) for start, stop in state["remaining"] if start < end]
        self._position = Position(state["epoch"], spans, batches=state["batches"])

    def _stretch(self, spans: Spans) -> int:
        """How many of these positions each rank reads. All ranks read the same number of full batches."""
        return length(spans) // self._share.step_size * self._share.batch_size

    def _loads(self, position: Position) -> Iterator[Load[Position]]:
        """For each batch after `position`, a function that loads it."""
        size, rank = self._share.batch_size, self._share.rank
        while True:
            order = Order(self._blocks, (self._share.seed, position.epoch), laps=self._laps)
            stretch = self._stretch(position.spans)
            mine = cut(position.spans, rank * stretch, (rank + 1) * stretch)
            last_window, coming = -1, list[Block]()
            for step in range(position.steps, stretch // size):
                spans = cut(mine, step * size, (step + 1) * size)
                window = order.window_at(spans[-1][1] - 1)
                if self._share.workers and window != last_window and order.starts[window + 1] < mine[-1][1]:
                    coming = [*order.windows[window + 1]]
                last_window = window
                position = replace(position, steps=step + 1, batches=position.batches + 1)
                # One block goes with each batch, so that the workers share the work of opening them.
                ahead = coming.pop() if coming else None
                yield partial(self._load, order.rows(spans), order.windows[window], position, ahead)
            position = Position(position.epoch + 1, [(0, self._epoch_length)], batches=position.batches)

    def _fetch(self, block: Block) -> None:
        with suppress(InputError):  # The batch that needs the file raises it again.
            self._loader.read(np.array([block[0]]), with_images=False)

    def _load(
        self, rows: np.ndarray, nearby: Sequence[Block], after: Position, ahead: Block | None
    ) -> tuple[list[Sample], Position]:
        if ahead is not None and len(self._blocks) > MIXED_BLOCKS:
            threading.Thread(target=self._fetch, args=[ahead], daemon=True).start()
        random = np.random.default_rng([self._share.seed, after.batches, 2, self._share.rank])
        load = partial(self._loader.load, random=random)
        samples = with_stand_ins(self._loader.store, load, rows, nearby, self._blocks, random)
        return list(samples), after


def with_stand_ins(
    store: Store,
    load: Callable[[np.ndarray], Iterable[T | None]],
    rows: np.ndarray,
    nearby: Sequence[Block],
    blocks: Sequence[Block],
    random: np.random.Generator,
) -> Iterator[T]:
    """One sample for each row. An unusable one is replaced by a random one, so that ranks stay in step."""
    missing = len(rows)
    for attempt in range(MAX_REDRAWS):
        for sample in filter(None, load(rows)):
            missing -= 1
            yield sample
        if not missing:
            return
        # The nearby blocks are open already. The others are used when those hold nothing usable.
        choices = nearby if attempt < NEARBY_REDRAWS else [blocks[int(random.integers(len(blocks)))]]
        sizes = np.array([len(block) for block in choices])
        chosen = random.choice(len(choices), missing, p=sizes / sizes.sum())
        rows = np.array([choices[i][random.integers(sizes[i])] for i in chosen])
    raise store.nothing_usable()
