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
    """The loss ended non-finite or far above its best, and those weights were not saved."""

    def __str__(self) -> str:
        return (
            f"{super().__str__()} Models and checkpoints saved before are intact. Start again with a lower "
            "learning rate, which goes on from the last good checkpoint. If that does not help, train in "
            "fp32 or check the data."
        )
