"""The two ways in which training stops before its budget is spent."""

from diffusion_core.errors import InputError


class Interrupted(Exception):
    """A signal ended training, after a checkpoint was saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number


class Diverged(InputError):
    """The loss or the gradient stayed non-finite."""
