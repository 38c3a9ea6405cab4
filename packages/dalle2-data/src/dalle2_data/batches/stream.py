"""Endless training batches that are a pure function of the seed and the position."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from diffusion_core.errors import CheckpointError, InputError
from diffusion_core.versions import check_stamp

from ..store import Block
from .loading import Batch, Loader, collate, map_ahead
from .order import Order, Spans, cut, length

FORMAT_VERSION = 1
MAX_REDRAWS = 1000


@dataclass(frozen=True)
class Position:
    epoch: int = 0
    spans: Spans | None = None
    """The positions of the epoch that were dealt out to the ranks; None is all of them."""
    steps: int = 0
    """Batches taken from those."""
    batches: int = 0
    """Batches taken in all."""


@dataclass(frozen=True)
class Job:
    rows: np.ndarray
    neighbours: Sequence[Block]
    after: Position


class Stream:
    """Full batches without end. Each rank reads its own stretch of each epoch's order.

    Iterating goes on from the position reached, or from the one loaded before the iteration began.
    """

    def __init__(
        self,
        loader: Loader,
        blocks: Sequence[Block],
        fingerprint: str,
        batch_size: int,
        seed: int,
        rank: int,
        world_size: int,
        workers: int,
    ) -> None:
        self.batch_size, self.seed, self.rank, self.world_size = batch_size, seed, rank, world_size
        self._loader, self._blocks, self._fingerprint, self._workers = loader, blocks, fingerprint, workers
        self._count = sum(map(len, blocks))
        # Data smaller than one step's batches is gone through several times in an epoch.
        self._laps = -(-batch_size * world_size // self._count)
        self._position = Position()

    @property
    def batches_per_epoch(self) -> int:
        return self._steps_in(self._spans(Position()))

    def __iter__(self) -> Iterator[Batch]:
        with closing(map_ahead(self._load, self._jobs(self._position), self._workers)) as loaded:
            for batch, self._position in loaded:
                yield batch

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank: the epoch, and the positions in it that no rank has read yet."""
        position = self._position
        spans = self._spans(position)
        share, done = self._steps_in(spans) * self.batch_size, position.steps * self.batch_size
        left = [cut(spans, rank * share + done, (rank + 1) * share) for rank in range(self.world_size)]
        left.append(cut(spans, self.world_size * share, length(spans)))
        return {
            "format_version": FORMAT_VERSION,
            "data": self._fingerprint,
            "seed": self.seed,
            "batches": position.batches,
            "epoch": position.epoch,
            "remaining": [list(span) for part in left for span in part],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. Any number of ranks and any batch size share out the rest of its epoch."""
        check_stamp(state, FORMAT_VERSION, "The saved data position")
        if state["data"] != self._fingerprint:
            raise CheckpointError(
                "The saved data position belongs to other data, or to another split of it. "
                "Restore the data, or start a new run."
            )
        if state["seed"] != self.seed:
            raise CheckpointError(
                f"The saved data position has seed {state['seed']}, not {self.seed}. Resume with that seed."
            )
        spans = [(start, stop) for start, stop in state["remaining"]]
        spans = [(start, min(stop, self._count * self._laps)) for start, stop in spans]
        self._position = Position(state["epoch"], [(a, b) for a, b in spans if a < b], 0, state["batches"])

    def _spans(self, position: Position) -> Spans:
        return [(0, self._count * self._laps)] if position.spans is None else position.spans

    def _steps_in(self, spans: Spans) -> int:
        return length(spans) // (self.batch_size * self.world_size)

    def _jobs(self, position: Position) -> Iterator[Job]:
        size = self.batch_size
        while True:
            order = Order(self._blocks, (self.seed, position.epoch), laps=self._laps)
            steps = self._steps_in(self._spans(position))
            mine = cut(self._spans(position), self.rank * steps * size, (self.rank + 1) * steps * size)
            last_window = -1
            for step in range(position.steps, steps):
                spans = cut(mine, step * size, (step + 1) * size)
                window = order.window_at(spans[-1][1] - 1)
                if self._workers and window != last_window and order.starts[window + 1] < mine[-1][1]:
                    self._fetch_ahead(order.windows[window + 1])
                last_window = window
                position = replace(position, steps=step + 1, batches=position.batches + 1)
                yield Job(order.rows(spans), order.windows[window], position)
            position = Position(position.epoch + 1, batches=position.batches)

    def _fetch_ahead(self, blocks: Sequence[Block]) -> None:
        def fetch() -> None:
            with suppress(InputError):  # The batch that needs the file raises it again.
                self._loader.read(np.array([block[0] for block in blocks]), pictures=False)

        if len(self._blocks) > len(blocks):
            threading.Thread(target=fetch, daemon=True).start()

    def _load(self, job: Job) -> tuple[Batch, Position]:
        """An unusable sample gives its place to a seeded draw, so that all ranks stay in step."""
        random = np.random.default_rng([self.seed, job.after.batches, 2, self.rank])
        samples = [sample for sample in self._loader.load(job.rows, random) if sample]
        for attempt in range(MAX_REDRAWS):
            missing = self.batch_size - len(samples)
            if not missing:
                return collate(samples), job.after
            # Blocks that are open already come first; the others serve when those are all bad.
            blocks = (
                job.neighbours if attempt < 20 else [self._blocks[int(random.integers(len(self._blocks)))]]
            )
            sizes = np.array([len(block) for block in blocks])
            chosen = random.choice(len(blocks), missing, p=sizes / sizes.sum())
            rows = np.array([blocks[i][random.integers(sizes[i])] for i in chosen])
            samples += [sample for sample in self._loader.load(rows, random) if sample]
        store = self._loader.store
        raise InputError(
            f"Found no usable samples in {store.location} ({store.problems.lines[-1]}). "
            "`dalle2-train check` lists the problems."
        )
