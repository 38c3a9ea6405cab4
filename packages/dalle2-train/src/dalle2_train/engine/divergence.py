"""Telling weights that have diverged from good ones, before they are saved."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.nn.utils import get_total_norm

from diffusion_core.seeds import seeded

from . import ranks
from .engine import Engine
from .errors import Diverged

# The loss has diverged when its rise above the best exceeds all of these. The last two are for a loss near
# zero, which changes by large shares that mean nothing.
_SHARE_OF_BEST, _SHARE_OF_PROGRESS, _SMALLEST_RISE = 0.75, 0.5, 0.1
# Exploded weights can have the loss of a constant output, which is about that of an untrained model. Sound
# training does not grow their norm by more than this between two looks, unless the loss falls steeply too.
_MOST_GROWTH = 5
# A spike may pass, so training goes on unsaved for this many looks.
_MOST_BAD_LOOKS = 3
_FIRST_LOOK = 16


class Watch:
    """Follows the training loss of one fixed batch with fixed noise, which only the weights can change.

    The steps' own losses would not do: with small batches they vary a hundredfold, and none of them shows
    what the last update did. `first` is the stage's loss before any training, if that is known.
    """

    def __init__(self, engines: Mapping[str, Engine], seed: int, first: float | None) -> None:
        self.engines, self.seed, self.first = engines, seed, first
        self.name, self.engine = next(iter(engines.items()))
        self.best = self.loss = self._good_loss = self._good_norm = math.nan
        self._inputs: Mapping[str, Any] | None = None
        self._began_at, self._bad_looks = self.engine.step, 0

    def offer(self, inputs: Mapping[str, Any]) -> None:
        """Keeps the first batch that has a finite loss."""
        if self._inputs is None and math.isfinite(loss := self._measure(inputs)):
            self._inputs, self.best, self.loss = inputs, loss, loss
            self._good_loss, self._good_norm = loss, self._norm()
            if self.first is None:  # Older checkpoints lack it. An untrained model's loss is about 1.
                self.first = max(loss, 1.0) if self._began_at else loss

    @property
    def due(self) -> bool:
        """After 16, 32, 64 steps and so on, which finds the best loss between checkpoints at no real cost."""
        steps = self.engine.step - self._began_at
        return steps >= _FIRST_LOOK and steps.bit_count() == 1

    def look(self, last: bool = False) -> bool:
        """Whether the weights are good. Raises if they stay bad, or are bad at the `last` look."""
        if self._inputs is not None:
            self.loss = self._measure(self._inputs)
        norm = self._norm()
        if not (fault := self._fault(norm)):
            self.best, self._bad_looks = min(self.best, self.loss), 0
            self._good_loss, self._good_norm = self.loss, norm
            return True
        self._bad_looks += 1
        if last or self._bad_looks >= _MOST_BAD_LOOKS:
            raise Diverged(f"{self.name} diverged: {fault} at step {self.engine.step:,}.")
        return False

    def _fault(self, norm: float) -> str | None:
        if not math.isfinite(self.loss):
            return "its training loss is not finite"
        progress = (self.first or 0) - self.best
        allowed = max(_SHARE_OF_BEST * abs(self.best), _SHARE_OF_PROGRESS * progress, _SMALLEST_RISE)
        if self.loss > self.best + allowed:
            return f"its training loss rose from {self.best:.3g} to {self.loss:.3g}"
        growth = norm / max(self._good_norm, 1)
        if growth > _MOST_GROWTH and self.loss > self._good_loss / math.sqrt(growth):
            return f"its weights grew {growth:.3g} times, and its training loss is {self.loss:.3g}"
        return None

    @torch.no_grad()
    def _norm(self) -> float:
        (norm,) = ranks.largest(float(get_total_norm(list(self.engine.module.parameters()))))
        return norm

    @torch.no_grad()
    def _measure(self, inputs: Mapping[str, Any]) -> float:
        engine = self.engine
        with seeded(self.seed, engine.device), ExitStack() as stack:
            for each in self.engines.values():
                stack.enter_context(each.buffers_kept())
            loss = float(engine.loss(max_batch_size=engine.config.max_batch_size, **inputs))
        return ranks.mean_over_samples({"loss": loss}, 1)["loss"]
