"""What became of a model's steps, kept on its device so that counting waits for nothing."""

import math

import torch
from torch import Tensor

_FIRST_LOSS_SCALE = 2.0**16
_LOSS_SCALE_DOUBLES_EVERY = 2000


class Tally:
    def __init__(self, device: torch.device) -> None:
        self.skipped = torch.zeros((), dtype=torch.long, device=device)
        self.skipped_in_a_row = torch.zeros_like(self.skipped)
        self.taken_in_a_row = torch.zeros_like(self.skipped)
        self.loss_scale = torch.full((), _FIRST_LOSS_SCALE, device=device)
        self._sums = torch.zeros(3, device=device)  # Of the loss, the gradient norm and the steps taken.

    def count(self, taken: Tensor, loss: Tensor, norm: Tensor) -> None:
        self._sums += torch.stack([loss, norm, torch.ones_like(norm)]).where(taken, 0)
        self.skipped.add_(~taken)
        self.skipped_in_a_row.add_(1).mul_(~taken)

    def adjust_loss_scale(self, taken: Tensor) -> None:
        """The rule of torch's GradScaler, which serves only optimizers of torch's own class."""
        self.taken_in_a_row.add_(1).mul_(taken)
        doubling = self.taken_in_a_row % _LOSS_SCALE_DOUBLES_EVERY == 0
        factor = torch.where(taken, 1 + doubling.float(), 0.5)
        self.loss_scale.mul_(factor).clamp_(min=1)

    def statistics(self) -> dict[str, float]:
        """The means are over the steps taken since the last call. Waits for the device."""
        loss, norm, taken = self._sums.tolist()
        self._sums.zero_()
        return {
            "loss": loss / taken if taken else math.nan,
            "grad_norm": norm / taken if taken else math.nan,
            "skipped_steps": int(self.skipped),
        }

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "skipped": self.skipped,
            "skipped_in_a_row": self.skipped_in_a_row,
            "taken_in_a_row": self.taken_in_a_row,
            "loss_scale": self.loss_scale,
        }
