"""The statistics of a model's steps. They stay on its device, so that counting causes no host sync."""

import math

import torch
from torch import Tensor


class StepStats:
    def __init__(self, device: torch.device) -> None:
        self.skipped = torch.zeros((), dtype=torch.long, device=device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self._sums = torch.zeros(3, device=device)  # Of the loss, the gradient norm and the steps taken.

    def count(self, taken: Tensor, loss: Tensor, norm: Tensor) -> None:
        self._sums += torch.stack([loss, norm, torch.ones_like(norm)]).where(taken, 0)
        self.skipped.add_(~taken)
        self.skipped_in_a_row.add_(1).mul_(~taken)

    def read(self) -> dict[str, float]:
        """The means are over the steps taken since the last call. This waits for the device."""
        loss, norm, taken = self._sums.tolist()
        self._sums.zero_()
        return {
            "loss": loss / taken if taken else math.nan,
            "grad_norm": norm / taken if taken else math.nan,
            "skipped_steps": int(self.skipped),
        }
