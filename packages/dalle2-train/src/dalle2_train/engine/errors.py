"""The two ways in which training stops before its budget is spent."""

from signal import Signals

from diffusion_core.errors import InputError


class Interrupted(Exception):
    """A signal ended training, after a checkpoint was saved."""

    def __init__(self, stage: str, step: int, signal_number: int) -> None:
        super().__init__(
            f"Stopped by {Signals(signal_number).name}. {stage} is saved at step {step:,}; "
            "the same command goes on from there."
        )
        self.exit_status = 128 + signal_number


class Diverged(InputError):
    """The loss or the gradient stayed non-finite."""
