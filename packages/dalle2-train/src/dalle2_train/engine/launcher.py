"""What `torchrun` and `accelerate launch` tell a process through its environment."""

import os
from contextlib import AbstractContextManager

from accelerate.utils import patch_environment

from diffusion_core.errors import InputError

from .config import ShardOver

_NOT_OFFERED = {
    "FSDP_OFFLOAD_PARAMS": "Turn it off.",
    "FSDP_ACTIVATION_CHECKPOINTING": "Turn it off, and set a Unet's checkpoint_during_training instead.",
}


def launched() -> bool:
    """Whether this process is one of several."""
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def neighbours() -> int:
    """The number of processes on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def asked_sharding() -> ShardOver | None:
    """How Accelerate's config asks for FSDP, if it does."""
    strategies = os.getenv("FSDP_SHARDING_STRATEGY", ""), os.getenv("FSDP_RESHARD_AFTER_FORWARD", "")
    names = {strategy.upper() for strategy in strategies}  # The first may also be a number.
    if not is_on("ACCELERATE_USE_FSDP") or names & {"NO_SHARD", "3"}:
        return None
    for variable, remedy in _NOT_OFFERED.items():
        if is_on(variable):
            raise InputError(f"Accelerate's {variable.lower()} is not supported. {remedy}")
    if not is_on("ACCELERATE_USE_PARALLELISM_CONFIG"):
        return "node" if names & {"HYBRID_SHARD", "4", "HYBRID_SHARD_ZERO2", "5"} else "all"
    if any(int(os.getenv(f"PARALLELISM_CONFIG_{kind}_SIZE", "1")) > 1 for kind in ("TP", "CP", "SP")):
        raise InputError("Tensor, context and sequence parallelism are not supported. Set their sizes to 1.")
    return int(os.getenv("PARALLELISM_CONFIG_DP_SHARD_SIZE", "1"))


def shard_size(over: ShardOver | None, processes: int) -> int:
    """How many processes hold one copy of a model between them."""
    size = processes if over == "all" else neighbours() if over == "node" else over or 1
    if processes % (size := min(size, processes)):
        raise InputError(
            f"shard_over asks for groups of {size} processes, but there are {processes} in all. "
            "Give it a number that divides theirs, or all."
        )
    return size


def without_fsdp() -> AbstractContextManager[None]:
    """Make every Accelerator inside this. Its own FSDP plugin would silently give replicas on a CPU."""
    return patch_environment(accelerate_use_fsdp="false", accelerate_use_parallelism_config="false")
