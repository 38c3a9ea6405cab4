"""Errors from running out of memory or from the compiler, reported with the option that avoids them."""

from collections.abc import Iterator
from contextlib import contextmanager

from diffusion_core.errors import InputError

# Only CUDA's allocator has an error class of its own.
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")


@contextmanager
def explained(work: str, batch_option: str, batch_size: int) -> Iterator[None]:
    """`batch_option` sets how many samples `work` takes at once, which is now `batch_size`."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0][:200]
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            remedy = f"add --set {batch_option}={batch_size // 2}" if batch_size > 1 else "use smaller models"
            raise InputError(f"{work} ran out of memory. Free some, or {remedy}. ({cause})") from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise InputError(
                f"torch.compile failed on {work}; it needs a C++ compiler, and on a GPU Triton. "
                f"Go on with --no-compile. ({cause})"
            ) from error
        raise
