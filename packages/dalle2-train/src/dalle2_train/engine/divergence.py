"""Telling weights that have diverged from good ones, before they are saved."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from diffusion_core.ranks import shared_coins
from diffusion_core.seeds import seeded

from . import ranks
from .batches import batch_size
from .engine import Engine
from .errors import Diverged
from .shards import total_norm

# The loss has diverged when its rise above the best exceeds all of these. The last two are for a loss near
# zero, which changes by large shares that mean nothing.
_SHARE_OF_BEST, _SHARE_OF_PROGRESS, _SMALLEST_RISE = 0.75, 0.5, 0.1
# Exploded weights can have the loss of a constant output, which is about that of an untrained model. Sound
# training does not grow their norm by more than this between two looks, unless the loss falls steeply too.
_MOST_GROWTH = 5
# A spike may pass, so training goes on unsaved for this many looks.
_MOST_BAD_LOOKS = 3
_FIRST_LOOK = 16
_ENOUGH_SAMPLES = 32


class Watch:
    """Follows the training loss of one fixed batch with fixed noise, which only the weights can change.

    The steps' own losses would not do: with small batches they vary a hundredfold, and none of them shows
    what the last update did. Sound training can move the loss of a few samples too, so a small batch is
    joined by the next ones, whose mean must confirm a rise. `first` is the stage's loss before any training,
    if that is known.
    """

    def __init__(self, engines: Mapping[str, Engine], seed: int, first: float | None) -> None:
        self.engines, self.seed, self.first = engines, seed, first
        self.name, self.engine = next(iter(engines.items()))
        self._batches: list[Mapping[str, Any]] = []
        self._wanted = 0
        self._best = self._good_loss = self._good_norm = math.nan
        self._best_mean: float | None = None
        self._began_at, self._bad_looks = self.engine.step, 0

    def offer(self, inputs: Mapping[str, Any]) -> None:
        """Keeps the first batch that has a finite loss, and those that join it."""
        if not self._batches and math.isfinite(loss := self._measure(inputs, 0)):
            self._best, self._good_loss, self._good_norm = loss, loss, self._norm()
            (size,) = ranks.largest(batch_size(inputs.values()))
            self._wanted = min(math.ceil(_ENOUGH_SAMPLES / max(size, 1)), _FIRST_LOOK)
            if self.first is None:  # Older checkpoints lack it. An untrained model's loss is about 1.
                self.first = max(loss, 1.0) if self._began_at else loss
        if len(self._batches) < self._wanted:
            self._batches.append(inputs)

    @property
    def due(self) -> bool:
        """After 16, 32, 64 steps and so on, which finds the best loss between checkpoints at no real cost."""
        steps = self.engine.step - self._began_at
        return steps >= _FIRST_LOOK and steps.bit_count() == 1

    def look(self, last: bool = False) -> bool:
        """Whether the weights are good. Raises if they stay bad, or are bad at the `last` look."""
        losses = [self._measure(inputs, index) for index, inputs in enumerate(self._batches)] or [math.nan]
        loss, mean, norm = losses[0], sum(losses) / len(losses), self._norm()
        if not (fault := self._fault(loss, mean, norm)):
            self._best, self._good_loss, self._good_norm = min(self._best, loss), loss, norm
            if len(losses) == self._wanted and math.isfinite(mean):
                self._best_mean = mean if self._best_mean is None else min(self._best_mean, mean)
            self._bad_looks = 0
            return True
        self._bad_looks += 1
        if last or self._bad_looks >= _MOST_BAD_LOOKS:
            raise Diverged(f"{self.name} diverged: {fault} at step {self.engine.step:,}.")
        return False

    def _fault(self, loss: float, mean: float, norm: float) -> str | None:
        if not math.isfinite(loss):
            return "its training loss is not finite"
        # Only the first batch was measured before this command's steps could harm the weights.
        best_mean = self._best if self._best_mean is None else self._best_mean
        if not (self._is_near(loss, self._best) or self._is_near(mean, best_mean)):
            return f"its training loss rose from {self._best:.3g} to {loss:.3g}"
        growth = norm / max(self._good_norm, 1)
        if growth > _MOST_GROWTH and loss > self._good_loss / math.sqrt(growth):
            return f"its weights grew {growth:.3g} times, and its training loss is {loss:.3g}"
        return None

    def _is_near(self, loss: float, best: float) -> bool:
        progress = (self.first or 0) - best
        return loss <= best + max(_SHARE_OF_BEST * abs(best), _SHARE_OF_PROGRESS * progress, _SMALLEST_RISE)

    @torch.no_grad()
    def _norm(self) -> float:
        (norm,) = ranks.largest(float(total_norm(self.engine.module.parameters())))
        return norm

    @torch.no_grad()
    def _measure(self, inputs: Mapping[str, Any], index: int) -> float:
        engine = self.engine
        with seeded(self.seed + index, engine.device), shared_coins(index), ExitStack() as stack:
            for each in self.engines.values():
                stack.enter_context(each.buffers_kept())
            loss = float(engine.loss(max_batch_size=engine.config.max_batch_size, **inputs))
        return ranks.mean_over_samples({"loss": loss}, 1)["loss"]
