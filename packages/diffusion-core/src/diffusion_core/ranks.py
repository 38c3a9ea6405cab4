"""Whether this process is one of several."""

import torch.distributed as dist


def distributed() -> bool:
    """True once this process has joined at least one other."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
