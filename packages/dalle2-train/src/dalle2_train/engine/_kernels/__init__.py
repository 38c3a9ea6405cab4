"""The engine's one device trick. It changes no setting of the process, and no result."""

import torch
from torch import Tensor

_BLOCK_BYTES = 24 * 2**20  # Larger than most gaps in the heap, and below glibc's 32 MiB limit for it.


def hold_heap(device: torch.device) -> Tensor | None:
    """Call this after a forward pass, and keep the result until the next one.

    glibc returns the top of its heap to the system once that is free, so a CPU step would fault in the memory
    of its activations again. A live block above them prevents that, and its own pages are never touched.
    """
    return torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device=device) if device.type == "cpu" else None
