"""The ways in which work on a device stops early."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import Signals

from diffusion_core.errors import InputError

# Only CUDA's allocator has an error class of its own.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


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


@contextmanager
def remedies(work: str, for_memory: str | Callable[[], str], for_compiler: str) -> Iterator[None]:
    """Reports running out of memory, or a failed compiler, with what the user can do about it."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][:200]
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            remedy = for_memory() if callable(for_memory) else for_memory
            raise InputError(f"{work} ran out of memory. Free some, or {remedy}. ({cause})") from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise InputError(
                f"{work} failed in torch.compile, which needs a C++ compiler, and on a GPU Triton. "
                f"{for_compiler}. ({cause})"
            ) from error
        raise
