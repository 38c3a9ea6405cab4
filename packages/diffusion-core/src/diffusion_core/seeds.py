"""Seeding a block of code, and noise with a stream per item, so that an item never depends on its batch."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from .errors import InputError

Generators = torch.Generator | Sequence[torch.Generator] | None


def item_generators(generator: Generators, batch: int) -> list[torch.Generator]:
    """One fresh generator per item, seeded from the given ones in turn, or from the global one.

    They live on the host, so that a seed gives the same noise on every device.
    """
    sources = list(generator) if isinstance(generator, Sequence) else [generator] * batch
    if len(sources) != batch:
        raise InputError(f"generator holds {len(sources)} generators, but the batch has {batch} items.")
    return [torch.Generator("cpu").manual_seed(_draw_seed(source)) for source in sources]


def _draw_seed(source: object) -> int:
    if source is not None and not isinstance(source, torch.Generator):
        raise InputError(f"generator is {source!r}, but should be like torch.Generator().manual_seed(0).")
    return int(torch.randint(2**62, (), generator=source, device=source.device if source else "cpu"))


def randn(shape: Sequence[int], generators: Sequence[torch.Generator], device: torch.device) -> Tensor:
    """Standard normal fp32 noise of `shape`, each item from its own generator. It never waits for a GPU."""
    noise = torch.empty(tuple(shape), dtype=torch.float32, device="cpu", pin_memory=device.type == "cuda")
    for item, generator in zip(noise, generators, strict=True):
        item.normal_(generator=generator)
    return noise.to(device, non_blocking=device.type == "cuda")


def reseed(seed: int, device: torch.device) -> None:
    """Seeds Python, NumPy, the CPU and `device`, at a small part of `torch.manual_seed`'s cost."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Runs the block under `seed`, and leaves the caller's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    on_host = device.type in ("cpu", "meta")
    with torch.random.fork_rng([] if on_host else [device], device_type="cpu" if on_host else device.type):
        reseed(seed, device)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
