"""Randomness that depends on a number alone, so that there is no generator state to save."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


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
